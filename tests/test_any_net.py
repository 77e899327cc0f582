"""Any layer, head and loss, against plain autograd and the net's own methods."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from architectures import (
    ARCHITECTURES,
    FACTORED,
    Module,
    close,
    pruned,
    row_gradients,
    table,
    tracin_by_autograd,
    weight,
    weight_normed,
)
from helpers import mlp, train
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from skorch import (
    NeuralNet,
    NeuralNetBinaryClassifier,
    NeuralNetClassifier,
    NeuralNetRegressor,
)
from skorch.dataset import ValidSplit
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import Dataset

from skxai import (
    InfluenceExplainer,
    KSDExplainer,
    LimeTabularExplainer,
    RepresenterExplainer,
    TracInExplainer,
    wrap,
)
from skxai._models import adapt
from skxai.callbacks import RecordCheckpoints

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")
X, y = table(23)
numbers = np.abs(X[:, :1])


def ready(module, kind=NeuralNetClassifier, **options):
    if issubclass(kind, NeuralNetClassifier):
        options.setdefault("criterion", nn.CrossEntropyLoss)
    return kind(module, train_split=None, verbose=0, **options).initialize()


def tracin(net, X=X, y=y, **options):
    return TracInExplainer(net, **options).fit(X, y).transform(X, y)


@pytest.mark.parametrize("make", ARCHITECTURES, ids=lambda make: make.__name__)
def test_every_trainable_parameter_counts(make):
    torch.manual_seed(0)
    (X, y), net = ARCHITECTURES[make](), ready(make(), batch_size=5)
    explainer = TracInExplainer(net).fit(X, y)
    expected = tracin_by_autograd(net.module_, X, y)
    close(explainer.transform(X, y), expected)
    close(explainer.self_influence(), expected.diagonal())
    network = explainer._engine.terms[0].training.network
    assert network._is_row_by_row == (make not in FACTORED)
    first, second = (
        InfluenceExplainer(net, solver="kfac", batch_size=n).fit(X, y) for n in (3, 14)
    )
    close(first.transform(X, y), second.transform(X, y), 1e-3)
    close(first.self_influence(), second.transform(X, y).diagonal(), 1e-3)
    assert KSDExplainer(net).fit(X, y).transform(X[:1]).any()


def test_an_untapped_layer_has_the_same_curvature():
    class Opaque(nn.Linear):
        def forward(self, x):
            return torch.einsum("ni,oi->no", x, self.weight) + self.bias * 1.0

    plain = mlp(6, 4, 3)
    other = nn.Sequential(Opaque(6, 4), *plain[1:])
    other.load_state_dict(plain.state_dict())
    for solver in "exact", "cg":
        first, second = (
            InfluenceExplainer(ready(m, optimizer__weight_decay=0.1), solver=solver)
            for m in (other, plain)
        )
        close(first.fit_transform(X, y), second.fit_transform(X, y))
        close(*(e.perturbation_influence(X[:2], [3]) for e in (first, second)))


def test_a_module_that_needs_two_rows():
    module = Module(
        lambda m, x: m.head(m.prelu(x).squeeze()).log_softmax(1),
        prelu=nn.PReLU(),
        head=nn.Linear(6, 3),
    )
    plain = nn.Sequential(module.prelu, module.head)
    close(tracin(ready(module)), tracin_by_autograd(plain, X, y))


class ByHand(nn.Module):
    def forward(self, x):
        powers = (x - x.max(1, keepdim=True).values).exp()
        return powers / powers.sum(1, keepdim=True)


@pytest.mark.parametrize(
    "Explainer", [InfluenceExplainer, TracInExplainer, KSDExplainer]
)
@pytest.mark.parametrize(
    ("head", "options"),
    [
        (nn.Softmax(-1), {"criterion": nn.NLLLoss}),
        (nn.LogSoftmax(1), {"criterion": nn.NLLLoss}),
        (nn.LogSoftmax(1), {"criterion": nn.NLLLoss, "kind": NeuralNet}),
        (nn.LogSoftmax(1), {"predict_nonlinearity": torch.exp}),
        (nn.Identity(), {"predict_nonlinearity": None}),
        (ByHand(), {"criterion": nn.NLLLoss}),
    ],
)
def test_a_saturated_head_equals_its_logits(Explainer, head, options):
    module = mlp(6, 5, 3)
    module[-1].weight.data *= 150
    logits = module(torch.tensor(X)).detach()
    assert (logits.max(1).values - logits.min(1).values).max() > 110
    labels = logits.argmax(1).numpy() if isinstance(head, ByHand) else y
    found, expected = (
        Explainer(net).fit(X, labels).transform(X)
        for net in (ready(nn.Sequential(*module, head), **options), ready(module))
    )
    for own, other in zip(found, expected, strict=True):
        close(own, other, 1e-3)


def test_a_saturated_sigmoid_equals_its_logit():
    module = mlp(6, 5, 1)
    module[-1].weight.data *= 200
    squashed = nn.Sequential(*module, nn.Sigmoid())
    close(
        tracin(
            ready(squashed, NeuralNetBinaryClassifier, criterion=nn.BCELoss), y=y % 2
        ),
        tracin(ready(module, NeuralNetBinaryClassifier), y=y % 2),
    )


class Focal(nn.Module):
    def forward(self, logits, y):
        loss = F.cross_entropy(logits, y, reduction="none")
        return ((1 - (-loss).exp()) ** 2 * loss).mean()


def test_a_focal_loss():
    net = ready(mlp(6, 5, 3), criterion=Focal, batch_size=10)
    close(tracin(net), tracin_by_autograd(net.module_, X, y, Focal()))
    assert_array_equal(KSDExplainer(net).fit(X, y).explain(X).labels, net.predict(X))


def with_loss(function, kind=NeuralNetClassifier):
    """Return a class of nets whose loss is ``function(net, output, y, X)``."""

    class Net(kind):
        def get_loss(self, y_pred, y_true, X=None, training=False):
            return function(self, y_pred, y_true, X)

    return Net


def penalised(power):
    def loss(net, logits, y, X):
        size = sum(p.abs().pow(power).sum() for p in net.module_.parameters())
        return net.criterion_(logits, y) + 0.05 * size

    return with_loss(loss)


@pytest.mark.parametrize("make", [lambda: mlp(6, 5, 3), weight_normed])
def test_a_penalty_belongs_to_no_row(make):
    net = ready(make(), penalised(1), batch_size=11)
    close(tracin(net), tracin_by_autograd(net.module_, X, y))


def test_an_l2_penalty_is_weight_decay():
    nets = (
        ready(mlp(6, 5, 3), penalised(2)),
        ready(mlp(6, 5, 3), optimizer__weight_decay=0.1),
    )
    close(*(InfluenceExplainer(n, damping=0).fit_transform(X, y) for n in nets))


class Weighted(nn.Sequential):
    def forward(self, data, w):
        return super().forward(data)


@pytest.mark.parametrize("is_normalised", [False, True])
def test_row_weights_in_X(is_normalised):
    def loss(net, logits, y, X):
        total = (X["w"] * net.criterion_(logits, y)).sum()
        return total / (X["w"].sum() if is_normalised else len(y))

    plain, w = mlp(6, 5, 3), np.linspace(0.5, 1.5, 23, dtype=np.float32)
    net = ready(Weighted(*plain), with_loss(loss), criterion__reduction="none")
    found = [tracin(net, {"data": X, "w": w}, batch_size=n) for n in (4, 23)]
    close(*found)
    expected = tracin_by_autograd(plain, X, y) * np.outer(w, w)
    close(found[0], expected, 0.05 if is_normalised else 1e-4)


def autoencoder(function):
    torch.manual_seed(0)
    parts = {"body": nn.Linear(6, 4), "head": nn.Linear(4, 3), "back": nn.Linear(4, 6)}
    return Module(lambda m, x: function(m, m.body(x).tanh(), x), **parts)


def keeping(m, h, x):
    m.error = m.back(h) - x
    return m.head(h)


@pytest.mark.parametrize(
    ("forward", "loss"),
    [
        (
            lambda m, h, x: (m.head(h), m.back(h)),
            lambda net, out, y, X: net.criterion_(out[0], y) + F.mse_loss(out[1], X),
        ),
        (
            lambda m, h, x: {"hidden": h, "logits": m.head(h), "x": m.back(h)},
            lambda net, out, y, X: (
                net.criterion_(out["logits"], y) + F.mse_loss(out["x"], X)
            ),
        ),
        (
            lambda m, h, x: (m.head(h), F.mse_loss(m.back(h), x)),
            lambda net, out, y, X: net.criterion_(out[0], y) + out[1],
        ),
        (
            keeping,
            lambda net, out, y, X: (
                net.criterion_(out, y) + net.module_.error.square().mean()
            ),
        ),
    ],
    ids=["tuple", "dict", "pooled", "kept"],
)
def test_a_loss_on_several_outputs(forward, loss):
    net = ready(autoencoder(forward), with_loss(loss), batch_size=10)
    rows = zip(torch.tensor(X)[:, None], torch.tensor(y)[:, None], strict=True)
    losses = (loss(net, net.module_(x), label, x) for x, label in rows)
    G = row_gradients(net.module_.parameters(), losses)
    close(tracin(net), G @ G.T)
    exact, cg = (InfluenceExplainer(net, solver=s).fit(X, y) for s in ("exact", "cg"))
    close(exact.transform(X), cg.transform(X))
    close(exact.self_influence(), exact.transform(X, y).diagonal())


@pytest.mark.parametrize("kind", ["two outputs", "weight norm", "product"])
def test_last_is_the_layer_behind_the_output(kind):
    module = autoencoder(lambda m, h, x: (m.head(h), m.back(h)))
    plain = nn.Sequential(module.body, nn.Tanh(), copy.deepcopy(module.head))
    if kind == "weight norm":
        nn.utils.parametrizations.weight_norm(module.head)
    if kind == "product":
        module = autoencoder(
            lambda m, h, x: torch.addmm(m.head.bias, h, m.head.weight.T)
        )
    net = ready(module)
    for Explainer in RepresenterExplainer, KSDExplainer:
        close(*(Explainer(n).fit_transform(X, y) for n in (net, ready(plain))))
    first = Module(lambda m, x: m.m(x) if kind == "product" else m.m(x)[0], m=module)
    expected = tracin_by_autograd(first, X, y, parameters=[*module.head.parameters()])
    close(tracin(net, layers="last"), expected)
    assert RepresenterExplainer(net).fit(X, y).layers_[0] == "head"


@pytest.mark.parametrize(
    ("kind", "criterion", "labels", "n_decays"),
    [
        (NeuralNetClassifier, nn.CrossEntropyLoss(reduction="sum"), y, 3),
        (NeuralNetClassifier, nn.CrossEntropyLoss(label_smoothing=0.2), y, 23),
        (NeuralNetRegressor, nn.HuberLoss(), numbers, 23),
        (NeuralNetRegressor, nn.PoissonNLLLoss(), numbers, 23),
    ],
)
def test_curvature_is_the_hessian_of_the_objective(kind, criterion, labels, n_decays):
    torch.manual_seed(0)
    module = nn.Linear(6, 3 if labels is y else 1, bias=False).double()
    net = ready(
        module, kind, criterion=criterion, batch_size=8, optimizer__weight_decay=0.1
    )
    data = torch.tensor(X).double()
    targets = torch.tensor(y) if labels is y else torch.tensor(labels).double()

    def row_losses(w):
        outputs = data @ w.T
        return [criterion(outputs[[i]], targets[[i]]) for i in range(23)]

    w = module.weight
    H = torch.autograd.functional.hessian(lambda w: sum(row_losses(w)), w)
    H = H.reshape(w.numel(), -1).numpy() + 0.1 * n_decays * np.eye(w.numel())
    G = np.array(
        [
            torch.autograd.grad(v, w, retain_graph=True)[0].flatten()
            for v in row_losses(w)
        ]
    )
    explainer = InfluenceExplainer(net, target="loss", damping=0).fit(X, labels)
    close(explainer.transform(X, labels), G @ np.linalg.solve(H, G.T), 1e-6)


def test_an_absolute_error_keeps_its_units():
    def scores(scale):
        module = nn.Linear(6, 1).requires_grad_(False)
        module.weight.fill_(scale / 9), module.bias.zero_()
        net = ready(module, NeuralNetRegressor, criterion=nn.L1Loss)
        return InfluenceExplainer(net).fit_transform(X, scale * numbers)

    close(scores(100), 100 * scores(1))


def test_a_regressors_nonlinearity():
    options = {"kind": NeuralNetRegressor, "criterion": nn.PoissonNLLLoss}
    plain = ready(mlp(6, 4, 1), **options)
    net = ready(plain.module_, predict_nonlinearity=torch.exp, **options)
    explainer = InfluenceExplainer(net).fit(X, numbers)
    assert_allclose(explainer.explain(X).labels, net.predict(X)[:, 0], rtol=1e-5)
    expected = net.predict(X) * InfluenceExplainer(plain).fit_transform(X, numbers)
    close(explainer.transform(X), expected)


class Tempered(NeuralNetClassifier):
    def predict_proba(self, X):
        return softmax(self.forward(X).numpy() / 3 + [0, 0.2, 0], axis=1)


class Mirrored(NeuralNetClassifier):
    def predict_proba(self, X):
        return (super().predict_proba(X) + super().predict_proba(-X)) / 2


class Rescaled(NeuralNetRegressor):
    def predict(self, X):
        return 10 * super().predict(X) + 5


def test_overridden_predictions_are_the_ones_explained():
    net = ready(mlp(6, 5, 3), Tempered)
    shift = torch.tensor([0, 0.2, 0])
    same = ready(net.module_, predict_nonlinearity=lambda z: (z / 3 + shift).softmax(1))
    for Explainer in InfluenceExplainer, KSDExplainer:
        close(*(Explainer(n).fit_transform(X, y) for n in (net, same)))
    assert_array_equal(TracInExplainer(net).fit(X, y).explain(X).labels, net.predict(X))

    nets = (ready(mlp(6, 1), kind) for kind in (Rescaled, NeuralNetRegressor))
    found, plain = (InfluenceExplainer(n).fit_transform(X, numbers) for n in nets)
    close(found, 10 * plain)


def test_predictions_that_have_no_gradient_are_left_to_lime():
    net = ready(mlp(6, 5, 3), Mirrored)
    close(adapt(net, X)[0].proba(X), net.predict_proba(X))
    assert LimeTabularExplainer(net, n_samples=64).fit(X).transform(X[:1]).any()
    with pytest.raises(ValueError, match=r"predict_proba is overridden.*LIME"):
        InfluenceExplainer(net).fit(X, y)


class Small(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("make", "split", "files"),
    [
        (lambda: Small, {}, ["f_params"]),
        (Small, {"train_split": ValidSplit(4)}, ["f_params"]),
        (Small, {}, ["f_params", "f_history"]),
    ],
)
def test_load_params_keeps_the_held_out_rows(make, split, files, tmp_path):
    def net():
        return NeuralNetClassifier(make(), criterion=nn.CrossEntropyLoss, **split)

    trained, loaded = net().fit(X, y), net().initialize()
    trained.save_params(**(paths := {name: tmp_path / name for name in files}))
    loaded.load_params(**paths)
    assert not tracin(trained).any(axis=0).all()
    close(tracin(loaded), tracin(trained))


class TwoModules(NeuralNetClassifier):
    def initialize_module(self):
        super().initialize_module()
        self.head_ = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3))
        return self

    def infer(self, x):
        return self.head_(super().infer(x))


def test_a_second_module():
    recorder = RecordCheckpoints(2)
    net = train(mlp(6, 4), X, y, TwoModules, callbacks=[recorder], max_epochs=4)
    found, expected = tracin(net), 0
    whole = nn.Sequential(net.module_, net.head_)
    for weights, rate in recorder.checkpoints_:
        whole.load_state_dict(
            dict(zip(whole.state_dict(), weights.values(), strict=True))
        )
        expected += rate * tracin_by_autograd(whole, X, y)
    close(found, expected)


def test_dropout_that_ignores_eval_mode():
    plain = mlp(6, 5, 3)
    module = Module(lambda m, x: m.inner(F.dropout(x, 0.5)), inner=plain)
    close(tracin(ready(module)), tracin_by_autograd(plain, X, y))


def test_a_module_that_samples_is_repeatable():
    net = ready(Module(lambda m, x: m.inner(x + torch.randn_like(x)), inner=mlp(6, 3)))
    close(tracin(net, batch_size=5), tracin(net, batch_size=23))


def test_rows_without_a_gradient_of_their_own_are_refused():
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    with pytest.raises(ValueError, match="rest of its batch"):
        tracin(ready(nn.Sequential(nn.Linear(6, 4), norm, nn.Linear(4, 3))))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module():
    plain = mlp(6, 4, 3)
    for make in ready, wrap:
        close(tracin(make(torch.jit.script(plain))), tracin_by_autograd(plain, X, y))


def test_inference_mode():
    net = ready(mlp(6, 4, 3))
    with torch.inference_mode():
        close(adapt(net, X)[0].proba(X), net.predict_proba(X))
        with pytest.raises(ValueError, match="inference_mode"):
            tracin(net)


def test_a_pruned_net_is_saved_and_retrained():
    explainer = InfluenceExplainer(train(pruned(), X, y), n_subsets=3).fit(X, y)
    for twin in pickle.loads(pickle.dumps(explainer)), copy.deepcopy(explainer):
        close(twin.transform(X), explainer.transform(X))
    assert explainer.score(X) != 0


class Augmented(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return len(y)

    def __getitem__(self, i):
        noise = np.random.rand() + random.random() + self.rng.random()  # noqa: NPY002
        return torch.tensor(X[i]) + torch.randn(6) * noise, y[i]


def test_random_augmentation_is_repeatable():
    net, state = ready(mlp(6, 5, 3)), torch.get_rng_state()
    first, second = (
        TracInExplainer(net, batch_size=n).fit(Augmented()).transform(X)
        for n in (4, 23)
    )
    close(first, second)
    assert torch.get_rng_state().equal(state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_net():
    plain = ready(mlp(6, 5, 3))
    net = ready(mlp(6, 5, 3), compile=True, compile__backend="eager")
    for Explainer in InfluenceExplainer, KSDExplainer:
        close(*(Explainer(n).fit_transform(X, y) for n in (net, plain)))
    close(tracin(net, checkpoints=[net.module_.state_dict()]), tracin(plain))


def test_bfloat16():
    half, rows = mlp(6, 5, 3).bfloat16(), torch.tensor(X).bfloat16()
    explainer = TracInExplainer(ready(half)).fit(rows, y)
    expected = tracin_by_autograd(copy.deepcopy(half).float(), rows.float(), y)
    close(explainer.transform(rows, y), expected)
    close(pickle.loads(pickle.dumps(explainer)).transform(rows, y), expected)
    assert half[0].weight.dtype == torch.bfloat16


class Sentences(Dataset):
    def __len__(self):
        return len(y)

    def __getitem__(self, i):
        return torch.arange(2 + i % 5) * (i + 1) % 19 + 1, y[i]


def padded(items):
    rows, labels = zip(*items, strict=True)
    return pad_sequence(rows, batch_first=True), torch.tensor(labels)


def packed(items):
    rows, labels = zip(*items, strict=True)
    return pack_sequence(rows, enforce_sorted=False), torch.tensor(labels)


@pytest.mark.parametrize(
    ("forward", "collate"),
    [
        (
            lambda m, x: m.head((m.mix(m.emb(x)).tanh() * (x > 0)[..., None]).sum(1)),
            padded,
        ),
        (lambda m, x: m.head(m.mix(m.emb(x)).tanh().mean(1)), padded),
        (lambda m, x: m.head(m.rnn(x._replace(data=m.emb(x.data)))[1][0]), packed),
    ],
    ids=["masked", "unmasked", "packed"],
)
def test_batches_that_are_collated(forward, collate):
    torch.manual_seed(0)
    parts = {"emb": nn.Embedding(20, 4), "mix": nn.Linear(4, 4), "rnn": nn.GRU(4, 4)}
    module, data = Module(forward, head=nn.Linear(4, 3), **parts), Sentences()
    net = ready(module, iterator_valid__collate_fn=collate, batch_size=6)
    rows = (collate([data[i]]) for i in range(23))
    G = row_gradients(
        module.parameters(), (F.cross_entropy(module(x), t) for x, t in rows)
    )
    explainer = TracInExplainer(net).fit(data)
    close(explainer.transform(data, y), G @ G.T)
    assert len(explainer.explain(data).to_frame())
    assert "row" in repr(explainer.explain(data))
    for other in InfluenceExplainer(net, solver="kfac"), KSDExplainer(net):
        fits = (other.set_params(batch_size=n).fit(data) for n in (2, 23))
        close(*(each.transform(data) for each in fits), 1e-3)


def test_a_collate_fn_that_only_training_has():
    module = Module(lambda m, x: m.head(m.emb(x).sum(1)), head=nn.Linear(4, 3))
    module.emb = nn.Embedding(20, 4, padding_idx=0)
    nets = (
        ready(module, **{f"iterator_{k}__collate_fn": padded})
        for k in ("train", "valid")
    )
    close(*(tracin(net, Sentences()) for net in nets))


def test_retraining_forgets_bare_parameters():
    module = Module(lambda m, x: x @ m.W + m.b, W=weight(6, 3), b=weight(3))
    module.frozen = weight(2).requires_grad_(False)
    net = train(module, X, y)
    net.lr = 0
    new = adapt(net, X)[0].retrained(X, y, 0).estimator.module_
    assert (
        abs(np.corrcoef(new.W.detach().ravel(), module.W.detach().ravel())[0, 1]) < 0.6
    )
    assert not new.b.allclose(module.b)
    assert new.frozen.equal(module.frozen)
