"""Influence, TracIn and representer points for networks, against dense autograd."""

import copy

import numpy as np
import pytest
import torch
from captum.influence import TracInCP
from helpers import blobs, convnet, images, mlp, train
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import logit
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Checkpoint
from skorch.dataset import ValidSplit
from torch import nn
from torch.func import functional_call, grad, jacrev
from torch.utils.data import TensorDataset

from skxai import InfluenceExplainer, RepresenterExplainer, TracInExplainer
from skxai.callbacks import RecordCheckpoints

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore:.*no better than chance"
)
X, y = blobs(40)
numbers = X[:, 0] * X[:, 1]


def close(found, expected, tol=1e-6):
    expected = np.asarray(expected)
    assert_allclose(found, expected, atol=tol * np.abs(expected).max())


class Dense:
    """A module as a function of one flat parameter vector."""

    def __init__(self, module):
        self.module = copy.deepcopy(module).eval()
        self.like = {k: p for k, p in self.module.named_parameters() if p.requires_grad}
        self.theta = torch.cat([p.detach().flatten() for p in self.like.values()])

    def __call__(self, theta, x):
        parts = theta.split([p.numel() for p in self.like.values()])
        weights = {
            k: part.view_as(p)
            for (k, p), part in zip(self.like.items(), parts, strict=True)
        }
        return functional_call(self.module, weights, (torch.as_tensor(x)[None],))[0]

    def loss(self, theta, x, label, criterion=nn.functional.cross_entropy):
        return criterion(self(theta, x)[None], torch.tensor([label]))

    def margin(self, theta, x, label):
        logits = self(theta, x)
        return logits[label] - logits[torch.arange(len(logits)) != label].logsumexp(0)

    def gradients(self, function, X, y, *args):
        theta = self.theta.clone().requires_grad_()
        rows = [
            torch.autograd.grad(function(theta, x, int(t), *args), theta)[0]
            for x, t in zip(X, y, strict=True)
        ]
        return torch.stack(rows).numpy()

    def gauss_newton(self, X):
        total = 0
        for x in X:
            J, p = jacrev(self)(self.theta, x), self(self.theta, x).softmax(0)
            total = total + J.T @ (p.diag() - p.outer(p)) @ J
        return total.numpy()


@pytest.fixture(scope="module")
def net():
    return train(mlp(6, 5, 3).double(), X, y, optimizer__weight_decay=0.01)


@pytest.mark.parametrize("target", ["output", "loss"])
@pytest.mark.parametrize("solver", ["auto", "exact", "cg", "lissa"])
def test_solvers_match_a_dense_oracle(net, solver, target):
    oracle = Dense(net.module_)
    H = oracle.gauss_newton(X)
    H += np.eye(len(H)) * (40 * 0.01 + 0.3 * H.diagonal().mean())
    G = oracle.gradients(oracle.loss, X, y)
    Q = -G if target == "loss" else oracle.gradients(oracle.margin, X, y)
    expected = -Q @ np.linalg.solve(H, G.T)
    explainer = InfluenceExplainer(
        net, solver=solver, target=target, damping=0.3, tol=1e-9
    ).fit(X, y)
    close(explainer.transform(X, y), expected)
    close(explainer.self_influence(), expected.diagonal())


def test_kronecker_factors_match_a_dense_oracle(net):
    a = torch.tensor(X)
    outputs = [net.module_[0](a)]
    inputs = [a, outputs[0].tanh()]
    outputs.append(logits := net.module_[2](inputs[1]))
    others = logits - 1e9 * torch.eye(3)[y]
    margins = logits[range(40), y] - others.logsumexp(1)
    expected, w = 0, (-margins).sigmoid().sqrt().detach().numpy()
    for a, d in zip(inputs, torch.autograd.grad(margins.sum(), outputs), strict=True):
        a, d = np.column_stack([a.detach(), np.ones(40)]), d.numpy()
        A, S = (
            m + damping * m.diagonal().mean() * np.eye(len(m))
            for m, damping in [(a.T * w @ a / 40, 0.3), (d.T * w @ d / 40, 30)]
        )
        G = np.einsum("ni,no->nio", a, d).reshape(40, -1)
        expected += G @ np.linalg.solve(np.kron(A, S), G.T) / 40
    expected *= w
    explainer = InfluenceExplainer(net, solver="kfac", damping=0.3).fit(X, y)
    close(explainer.transform(X, y), expected, 1e-4)
    assert "ranking" in explainer.units_


def test_last_layer_is_the_influence_of_logistic_regression():
    model = LogisticRegression(tol=1e-12, fit_intercept=False, solver="newton-cg").fit(
        X, y % 2
    )
    linear = nn.Linear(6, 1, bias=False).double()
    linear.weight.data = torch.tensor(model.coef_)
    net = NeuralNetBinaryClassifier(linear, optimizer__weight_decay=1 / 40).initialize()
    close(
        InfluenceExplainer(net, damping=0).fit_transform(X, y % 2),
        InfluenceExplainer(model, leverage=False).fit_transform(X, y % 2),
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(
            3, 4, (3, 2), stride=2, padding=(1, 0), padding_mode="reflect"
        )
        self.depthwise = nn.Conv2d(4, 6, 3, padding="same", groups=2, dilation=2)
        self.mix, self.line = nn.Conv2d(6, 4, 1, bias=False), nn.Conv1d(4, 4, 3)
        self.norm, self.group = nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.twice, self.head = nn.Linear(4, 4), nn.Linear(8, 3)
        self.wide = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        x = self.stem(x).relu_()
        out = self.norm(self.mix(self.depthwise(x)))
        out += x
        x = self.line(self.group(out.relu_()).flatten(2)).transpose(1, 2)
        x = self.twice(self.twice(x).relu_().mean(1))
        x = self.wide(x.reshape(-1, 2)).reshape(-1, 2, 8).mean(1)
        return self.head(nn.functional.dropout(x, 0.3, self.training))


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embedding = nn.Embedding(12, 4, padding_idx=0)
        self.block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=batch_first)
        self.head, self.axis = nn.Linear(4, 3), int(batch_first)

    def forward(self, tokens):
        x = self.embedding(tokens).movedim(1, self.axis)
        return self.head(
            self.block(x, src_key_padding_mask=tokens == 0).mean(self.axis)
        )


def frozen_backbone():
    module = convnet()
    module[:2].requires_grad_(False)
    return module


def tokens():
    ids = np.random.default_rng(0).integers(1, 12, size=(15, 3))
    ids[::2, -1] = 0
    return ids, ids[:, 0] % 3


def pictures():
    pixels, labels = images(15)
    return pixels.astype(float), labels


ARCHITECTURES = pytest.mark.parametrize(
    ("make", "data"),
    [
        (Residual, pictures),
        (frozen_backbone, pictures),
        (lambda: Encoder(True), tokens),
        (lambda: Encoder(False), tokens),
    ],
    ids=["residual", "frozen", "transformer", "sequence first"],
)


@ARCHITECTURES
def test_every_parameter_of_a_real_architecture_counts(make, data):
    X, y = data()
    torch.manual_seed(0)
    net = train(make().double(), X, y, max_epochs=2, batch_size=3, lr=0.01)
    oracle = Dense(net.module_)
    G = oracle.gradients(oracle.loss, X, y)
    explainer = TracInExplainer(net).fit(X, y)
    close(explainer.transform(X, y), G @ G.T)
    close(explainer.self_influence(), np.square(G).sum(axis=1))


@ARCHITECTURES
def test_solvers_on_a_real_architecture(make, data):
    X, y = data()
    net = train(make().double(), X, y, max_epochs=2, lr=0.01)
    before = copy.deepcopy(net.module_.state_dict())
    exact, cg = (
        InfluenceExplainer(net, solver=s, damping=3).fit(X, y).transform(X[:2])
        for s in ("exact", "cg")
    )
    close(cg, exact, 1e-4)
    factored = InfluenceExplainer(net, solver="kfac").fit(X, y)
    close(factored.self_influence(), factored.transform(X, y).diagonal())
    close(
        InfluenceExplainer(net, solver="kfac", batch_size=4, n_jobs=2).fit_transform(
            X, y
        ),
        factored.transform(X),
    )
    assert net.module_.training
    assert all(before[k].equal(v) for k, v in net.module_.state_dict().items())


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(
            weight=torch.tensor([1.0, 3, 0.5]).double(), label_smoothing=0.1
        ),
        nn.MultiMarginLoss(),
    ],
)
def test_the_nets_own_criterion(net, criterion):
    softmax = nn.Softmax(dim=1)
    other = NeuralNetClassifier(
        net.module_, criterion=criterion, predict_nonlinearity=softmax
    ).initialize()
    oracle, summed = Dense(net.module_), copy.deepcopy(criterion)
    summed.reduction = "sum"
    G = oracle.gradients(oracle.loss, X, y, summed)
    close(TracInExplainer(other, batch_size=7).fit(X, y).transform(X, y), G @ G.T)


def test_probability_outputs_equal_logits(net):
    module = nn.Sequential(*net.module_, nn.Softmax(dim=1))
    other = NeuralNetClassifier(module, optimizer__weight_decay=0.01).initialize()
    for solver in "exact", "kfac":
        close(
            *(
                InfluenceExplainer(n, solver=solver).fit_transform(X, y)
                for n in (other, net)
            )
        )


@pytest.mark.parametrize("solver", ["exact", "kfac"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kind", ["multiclass", "binary", "regression"])
def test_scikit_learn_mlps_equal_the_same_net_in_torch(kind, container, solver):
    Model, Net, labels, options = {
        "multiclass": (
            MLPClassifier,
            NeuralNetClassifier,
            y,
            {"criterion": nn.CrossEntropyLoss},
        ),
        "binary": (MLPClassifier, NeuralNetBinaryClassifier, y % 2, {}),
        "regression": (MLPRegressor, NeuralNetRegressor, numbers, {}),
    }[kind]
    model = Model(
        hidden_layer_sizes=(5,), activation="tanh", alpha=0, random_state=0
    ).fit(X, labels)
    module = mlp(6, 5, model.n_outputs_).double()
    for layer, weight, bias in zip(
        module[::2], model.coefs_, model.intercepts_, strict=True
    ):
        layer.weight.data, layer.bias.data = (
            torch.tensor(weight.T.copy()),
            torch.tensor(bias),
        )
    ours = InfluenceExplainer(model, solver=solver).fit(container(X), labels)
    theirs = InfluenceExplainer(Net(module, **options).initialize(), solver=solver).fit(
        X, labels
    )
    # torch's squared error is twice scikit-learn's, which only a Hessian undoes.
    scale = 2 if (kind, solver) == ("regression", "kfac") else 1
    close(scale * ours.transform(container(X)), theirs.transform(X))
    close(
        scale * ours.perturbation_influence(X[:2], [3]),
        theirs.perturbation_influence(X[:2], [3]),
        1e-5,
    )


def test_perturbation_influence_matches_a_dense_oracle(net):
    oracle = Dense(net.module_)
    H = oracle.gauss_newton(X)
    H += np.eye(len(H)) * (40 * 0.01 + H.diagonal().mean())
    mixed = jacrev(grad(oracle.loss), 1)(oracle.theta, torch.tensor(X[7]), int(y[7]))
    expected = -oracle.gradients(oracle.margin, X[:2], y[:2]) @ np.linalg.solve(
        H, mixed.numpy()
    )
    found = (
        InfluenceExplainer(net, damping=1)
        .fit(X, y)
        .perturbation_influence(X[:2], [1, 7], y[:2])
    )
    close(found[:, 1], expected)


def test_perturbation_influence_has_the_images_shape():
    X, y = images()
    explainer = InfluenceExplainer(train(convnet(), X, y), solver="kfac").fit(X, y)
    found = explainer.perturbation_influence(X[:2], [5])
    assert found.shape == (2, 1, 3, 8, 8)
    assert np.abs(found).max() > 0


@pytest.mark.filterwarnings("ignore::UserWarning:captum")
def test_tracin_matches_captum(tmp_path):
    recorder = RecordCheckpoints(3)
    net = train(mlp(6, 5, 3).double(), X, y, callbacks=[recorder], max_epochs=9)
    assert len(recorder.checkpoints_) == 3

    def load(module, checkpoint):
        module.load_state_dict(checkpoint[0])
        return checkpoint[1]

    data = torch.tensor(X), torch.tensor(y)
    peer = TracInCP(
        copy.deepcopy(net.module_),
        TensorDataset(*data),
        recorder.checkpoints_,
        load,
        loss_fn=nn.CrossEntropyLoss(reduction="none"),
        batch_size=16,
    )
    expected = peer.influence(data).numpy()
    close(TracInExplainer(net).fit(X, y).transform(X, y), expected)
    paths = [tmp_path / f"{i}.pt" for i in range(3)]
    for (state, _), path in zip(recorder.checkpoints_, paths, strict=True):
        torch.save(state, path)
    close(
        0.05 * clone(TracInExplainer(net, checkpoints=paths)).fit(X, y).transform(X, y),
        expected,
    )


def test_representer_values_rebuild_the_refitted_logits(net):
    explainer = RepresenterExplainer(net).fit(X, y)
    hidden = net.module_[:2](torch.tensor(X)).detach().numpy()
    logits = hidden @ explainer.coef_.T + explainer.intercept_
    close(explainer.transform(X, y).sum(axis=1), logits[range(40), y], 1e-5)
    # The same refit by scikit-learn, with the soft labels as weights.
    refit = LogisticRegression(C=1 / (2 * 0.003 * 40), fit_intercept=False, tol=1e-10)
    features = np.column_stack([hidden, np.ones(40)])
    refit.fit(
        features.repeat(3, axis=0), np.tile(range(3), 40), net.predict_proba(X).ravel()
    )
    close(logits, refit.decision_function(features), 1e-5)


def test_layers(net):
    assert InfluenceExplainer(net).fit(X, y).layers_ == ["0", "2"]
    parts = [
        TracInExplainer(net, layers=layers).fit_transform(X, y)
        for layers in (["0"], "last", None)
    ]
    close(parts[0] + parts[1], parts[2])
    with pytest.raises(ValueError, match=r"no layer 'fc'.*'0', '2'"):
        InfluenceExplainer(net, layers="fc").fit(X, y)


def test_copies_are_averaged(net):
    other = train(mlp(6, 5, 3, seed=1).double(), X, y)
    both = clone(InfluenceExplainer(net, copies=[other])).fit(X, y).transform(X)
    each = [
        InfluenceExplainer(n).fit(X, y).transform(X, net.predict(X))
        for n in (net, other)
    ]
    close(both, np.mean(each, axis=0))


@pytest.mark.parametrize(
    "Explainer", [InfluenceExplainer, TracInExplainer, RepresenterExplainer]
)
@pytest.mark.parametrize(
    "fit",
    [
        lambda X: train(
            mlp(6, 3).double(), X, y, train_split=ValidSplit(5, stratified=True)
        ),
        lambda X: MLPClassifier(
            early_stopping=True, validation_fraction=0.2, max_iter=1, random_state=0
        ).fit(X, y),
    ],
    ids=["skorch", "scikit-learn"],
)
def test_held_out_rows_get_no_influence(Explainer, fit):
    model = fit(X)
    idle = ~Explainer(model).fit_transform(X, y).any(axis=0)
    assert idle.sum() == 8
    assert_array_equal(fit(X + idle[:, None]).predict_proba(X), model.predict_proba(X))


def test_an_unseeded_split_is_reported():
    net = train(mlp(6, 3).double(), X, y, train_split=ValidSplit(0.2))
    with pytest.warns(UserWarning, match="integer random_state"):
        InfluenceExplainer(net).fit(X, y)


def test_a_dataset_is_streamed():
    pixels, labels = images()
    net = train(convnet(), pixels, labels)
    dataset = TensorDataset(torch.tensor(pixels), torch.tensor(labels))
    explainer = InfluenceExplainer(net, solver="kfac", batch_size=16)
    close(
        explainer.fit(dataset).transform(pixels[:3]),
        explainer.fit(pixels, labels).transform(pixels[:3]),
        1e-4,
    )
    assert not explainer._engine.terms[0].training.is_held


def test_score_retrains_without_touching_files_or_global_state(tmp_path):
    X, y = blobs(160)
    X = X.astype(np.float32)
    saver = Checkpoint(monitor=None, dirname=tmp_path / "saved")
    net = train(
        mlp(6, 3),
        X[:120],
        y[:120],
        callbacks=[saver],
        optimizer__weight_decay=0.05,
        max_epochs=40,
    )
    saved, rng = (tmp_path / "saved/params.pt").read_bytes(), torch.get_rng_state()
    explainer = InfluenceExplainer(net, n_subsets=12, memory=tmp_path / "cache")
    scores = [
        explainer.fit(X[:120].astype(float), y[:120]).score(X[120:]) for _ in range(2)
    ]
    assert scores[0] == scores[1] > 0.3
    # One entry for the retrained nets, and one for the check against chance.
    assert len(list(tmp_path.rglob("output.pkl"))) == 2
    assert (tmp_path / "saved/params.pt").read_bytes() == saved
    assert torch.get_rng_state().equal(rng)


@pytest.mark.parametrize(
    "Explainer", [InfluenceExplainer, TracInExplainer, RepresenterExplainer]
)
def test_mislabel_scores_find_flipped_labels(Explainer):
    X, y = blobs(300)
    flipped = np.arange(300) < 30
    explainer = Explainer(MLPClassifier((20,), random_state=0)).fit(
        X, (y + flipped) % 3
    )
    assert roc_auc_score(flipped, explainer.mislabel_scores()) > 0.9


def test_refusals(net):
    with pytest.raises(ValueError, match="does not support SVC"):
        TracInExplainer(SVC()).fit(X, y)
    with pytest.raises(ValueError, match="for neural networks"):
        InfluenceExplainer(SVC(), solver="kfac").fit(X, y)
    with pytest.raises(ValueError, match=r"exact Hessian would be 40003 x 40003.*kfac"):
        InfluenceExplainer(MLPClassifier((4000,), max_iter=1), solver="exact").fit(X, y)
    with pytest.raises(RuntimeError, match="did not converge"):
        InfluenceExplainer(net, solver="lissa", max_iter=3).fit(X, y).explain(X)


def test_batch_size_changes_nothing_where_positions_are_sampled():
    pixels, labels = images()
    pixels = pixels.repeat(2, axis=2).repeat(2, axis=3)
    net = train(convnet(), pixels, labels, max_epochs=2)
    explainers = (InfluenceExplainer(net, solver="kfac", batch_size=n) for n in (7, 60))
    close(*(e.fit(pixels, labels).transform(pixels[:3]) for e in explainers), 1e-4)


def test_the_default_kfac_predicts_real_retraining():
    pixels, digits = load_digits(return_X_y=True)
    X, y, queries = pixels[:300] / 16, digits[:300], pixels[300:400] / 16

    def fitted(rows, seed):
        model = MLPClassifier((32,), solver="lbfgs", alpha=0.1, max_iter=60)
        return model.set_params(random_state=seed).fit(X[rows], y[rows])

    model, rng = fitted(slice(None), 0), np.random.default_rng(0)
    halves = np.array([rng.permutation(300) < 150 for _ in range(40)])
    own = range(100), model.predict(queries)
    margins = [
        logit(fitted(h, i).predict_proba(queries)[own]) for i, h in enumerate(halves)
    ]

    def agreement(explainer):
        predicted = halves @ explainer.fit(X, y).transform(queries).T
        pairs = zip(predicted.T, np.transpose(margins), strict=True)
        return np.mean([spearmanr(*pair).statistic for pair in pairs])

    influence = InfluenceExplainer(model)
    found, plain = map(agreement, (influence, TracInExplainer(model, target="output")))
    assert "ranking" in influence.units_
    assert found > max(0.5, plain)
