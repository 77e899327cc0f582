"""What a net's training did: the loss in its own step, and the rows it held out."""

import copy
import pickle

import numpy as np
import pytest
import torch
from architectures import (
    Module,
    close,
    row_gradients,
    table,
    tokens,
    tracin_by_autograd,
)
from helpers import mlp, train
from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit
from skorch import NeuralNetClassifier, NeuralNetRegressor
from skorch.dataset import ValidSplit
from torch import nn
from torch.nn import functional as F
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from skxai import InfluenceExplainer, RepresenterExplainer, TracInExplainer

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")
X, y = table(15)


def tracin(net, X=X, y=y, **options):
    return TracInExplainer(net, **options).fit(X, y).transform(X, y)


def body():
    return nn.Sequential(*mlp(6, 5), nn.Tanh(), nn.Dropout(0.5), nn.Linear(5, 3))


def trained(**methods):
    kind = type("Net", (NeuralNetClassifier,), methods)
    options = {"train_split": None, "verbose": 0, "max_epochs": 1, "batch_size": 4}
    return kind(body(), criterion=nn.CrossEntropyLoss, **options).fit(X, y)


def confident(module, x, t):
    logits = module(x)
    return F.cross_entropy(logits, t) + 0.3 * logits.logsumexp(1).square().mean()


def consistent(module, x, t):
    logits = module(x)
    return F.cross_entropy(logits, t) + F.mse_loss(module(x.flip(1)), logits)


def hidden(module, x, t):
    return F.cross_entropy(module(x), t) + module[0](x).square().mean()


def adversarial(module, x, t):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(module(x), t), x)
    return F.cross_entropy(module(x.detach() + 0.3 * slope.sign()), t)


def in_single(loss):
    def train_step_single(self, batch):
        self.module_.train()
        (value := loss(self.module_, *batch)).backward()
        return {"loss": value, "y_pred": None}

    return {"train_step_single": train_step_single}


def in_step(loss):
    def train_step(self, batch):
        self.optimizer_.zero_grad()
        value = loss(self.module_, *batch)
        if torch.__version__ < "2.6":  # where the function cannot be watched
            value.backward()
        else:
            torch.autograd.backward([value])
        nn.utils.clip_grad_norm_(self.module_.parameters(), 0.1)
        if len(self.history[-1, "batches"]) % 2:
            self.optimizer_.step()
        return {"loss": value, "y_pred": None}

    return {"train_step": train_step}


def in_get_loss(loss):
    return {"get_loss": lambda self, _, t, X, training: loss(self.module_, X, t)}


@pytest.mark.parametrize("place", [in_single, in_step, in_get_loss])
@pytest.mark.parametrize("loss", [confident, consistent, hidden, adversarial])
def test_the_loss_is_the_one_sent_backward(place, loss):
    net = trained(**place(loss))
    before, history = copy.deepcopy(net.module_.eval()), copy.deepcopy(net.history)
    rows = zip(torch.tensor(X)[:, None], torch.tensor(y)[:, None], strict=True)
    G = row_gradients(before.parameters(), (loss(before, *row) for row in rows))
    explainer = TracInExplainer(net).fit(X, y)
    close(explainer.transform(X, y), G @ G.T)
    assert explainer.estimator_.module_[0].weight.equal(before[0].weight)
    assert explainer.estimator_.history == history


def test_a_second_backward_with_a_penalty():
    def train_step_single(self, batch):
        step = NeuralNetClassifier.train_step_single(self, batch)
        extra = 0.3 * self.infer(batch[0]).logsumexp(1).square().mean()
        (extra + sum(p.square().sum() for p in self.module_.parameters())).backward()
        return step

    net = trained(train_step_single=train_step_single)
    plain = NeuralNetClassifier(
        net.module_, train_split=None, optimizer__weight_decay=2, batch_size=4
    )
    plain.set_params(criterion=nn.CrossEntropyLoss).initialize()
    plain.get_loss = lambda logits, t, **_: confident(lambda _: logits, None, t)
    close(*(InfluenceExplainer(n).fit_transform(X, y) for n in (net, plain)))


def test_a_step_that_alters_its_inputs_has_a_curvature():
    nudged = trained(**in_single(lambda m, x, t: F.cross_entropy(m(x + 1e-5), t)))
    plain = trained().set_params(module=nudged.module_)
    close(*(InfluenceExplainer(n).fit_transform(X, y) for n in (nudged, plain)), 1e-3)


def sharpness_aware(self, batch):
    self.train_step_single(batch)
    with torch.no_grad():
        for p in self.module_.parameters():
            p += 0.01 * p.grad
    step = self.train_step_single(batch)
    self.optimizer_.step()
    return step


def through_grad(self, batch):
    x = batch[0].requires_grad_()
    self.train_step_single((x, batch[1]))
    return self.train_step_single((x.detach() + x.grad.sign(), batch[1]))


@pytest.mark.parametrize("step", [sharpness_aware, through_grad])
def test_a_step_that_cannot_be_read_is_refused(step):
    net = trained(train_step=step)
    with pytest.raises(ValueError, match=r"Net\.train_step is overridden.*get_loss"):
        tracin(net)
    assert RepresenterExplainer(net).fit_transform(X, y).any()  # which needs no loss


@pytest.mark.parametrize(
    ("kind", "labels", "folds"),
    [(NeuralNetClassifier, y, StratifiedKFold), (NeuralNetRegressor, X[:, :1], KFold)],
)
def test_a_restored_instance_must_state_its_split(kind, labels, folds, tmp_path):
    def make():
        parts = [nn.Linear(6, 3), nn.Softmax(1)] if labels is y else [nn.Linear(6, 1)]
        return kind(nn.Sequential(*parts), verbose=0, max_epochs=2)

    first, loaded = make().fit(X, labels), make().initialize()
    first.save_params(f_params=tmp_path / "weights")
    loaded.load_params(f_params=tmp_path / "weights")
    for Explainer in InfluenceExplainer, TracInExplainer, RepresenterExplainer:
        with pytest.raises(ValueError, match=rf"ValidSplit\({folds.__name__}\(5"):
            Explainer(loaded).fit(X, labels)
    loaded.set_params(train_split=ValidSplit(folds(5)))
    close(scores := tracin(loaded, y=labels), tracin(first, y=labels))
    assert scores.any(axis=0).sum() == 12
    assert tracin(loaded.set_params(train_split=None), y=labels).all()


def test_a_module_from_another_loop_was_trained_on_every_row():
    module = mlp(6, 3)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(10):
        F.cross_entropy(module(torch.tensor(X)), torch.tensor(y)).backward()
        optimizer.step()
        optimizer.zero_grad()
    net = NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss).initialize()
    close(tracin(net), tracin_by_autograd(module, X, y))


def test_held_out_rows_show_by_their_errors():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 80)).astype(np.float32), np.arange(60) % 2
    options = {"criterion": nn.CrossEntropyLoss, "verbose": 0, "lr": 1}
    module = NeuralNetClassifier(mlp(80, 2), **options).fit(X, y).module_
    net = NeuralNetClassifier(pickle.loads(pickle.dumps(module)), **options)
    with pytest.warns(UserWarning, match="fits worse those that its train_split"):
        tracin(net.initialize(), X, y)


@pytest.mark.parametrize(
    "options",
    [
        {"train_split": ValidSplit(TimeSeriesSplit(2))},
        {"iterator_train__drop_last": True, "batch_size": 4},
        {"iterator_train__sampler": SubsetRandomSampler([1, 1, 4, 9])},
        {
            "iterator_train__sampler": WeightedRandomSampler([0, 1, 3] * 4, 6000),
            "train_split": ValidSplit(5),
            "batch_size": 2000,
        },
    ],
)
def test_rows_count_as_often_as_they_were_drawn(options):
    module, seen = mlp(6, 3), []
    hook = module.register_forward_pre_hook(
        lambda m, args: seen.extend(args[0][:, 0].tolist() * m.training)
    )
    net = train(module, X, y, max_epochs=1, lr=1e-3, **options)
    hook.remove()
    counts = (np.array(seen, np.float32) == X[:, :1]).sum(axis=1)
    scores = tracin(net)
    close(scores, tracin_by_autograd(module, X, y) * counts, 0.06)
    assert (scores.any(axis=0) == (counts > 0)).all()


def test_a_layer_outside_the_optimizer_is_frozen():
    def initialize_optimizer(self):
        self.optimizer_ = torch.optim.SGD(self.module_[-1].parameters(), 0.1)
        return self

    net = trained(initialize_optimizer=initialize_optimizer)
    head = list(net.module_[-1].parameters())
    close(tracin(net), tracin_by_autograd(net.module_, X, y, parameters=head))
    assert net.module_[0].weight.requires_grad


def loss_gradients(module, loss, labels):
    rows = zip(torch.tensor(X)[:, None], torch.tensor(labels)[:, None], strict=True)
    return row_gradients(module.parameters(), (loss(module(x), t) for x, t in rows))


class TwoLosses(nn.Module):
    def forward(self, outputs, labels):
        first, second = labels.T if labels.ndim > 1 else (labels, labels)
        return F.cross_entropy(outputs[0], first) + F.cross_entropy(outputs[1], second)


def two_heads(forward):
    parts = {"body": mlp(6, 4), "head": nn.Linear(4, 3), "other": nn.Linear(4, 4)}
    return Module(lambda m, x: forward(m, m.body(x).tanh()), **parts)


def test_a_head_that_only_training_runs():
    module = two_heads(
        lambda m, h: (m.head(h), m.other(h)) if m.training else m.head(h)
    )
    net = train(module, X, y, criterion=TwoLosses, max_epochs=1)
    G = loss_gradients(module.train(), TwoLosses(), y)
    close(tracin(net), G @ G.T)


def test_each_head_has_its_own_labels():
    module = two_heads(lambda m, h: (m.head(h), m.other(h)))
    labels = np.column_stack([y, np.arange(15) % 4])
    net = train(module, X, labels, criterion=TwoLosses, max_epochs=1)
    Q = loss_gradients(module, lambda out, t: F.cross_entropy(out[0], t), y)
    found = TracInExplainer(net).fit(X, labels).transform(X, y)
    close(found, Q @ loss_gradients(module, TwoLosses(), labels).T)
    assert len(InfluenceExplainer(net).fit(X, labels).explain(X).to_frame())


def test_soft_labels():
    labels = np.eye(3, dtype=np.float32)[y] * 0.7 + 0.1
    net = train(mlp(6, 4, 3), X, labels, max_epochs=1)
    Q, G = (loss_gradients(net.module_, F.cross_entropy, t) for t in (y, labels))
    close(TracInExplainer(net).fit(X, labels).transform(X, y), Q @ G.T)
    smoothed = copy.deepcopy(net)
    smoothed.criterion_.label_smoothing = 0.3
    explainer = InfluenceExplainer(net, n_subsets=4).fit(X, labels)
    close(explainer.transform(X), InfluenceExplainer(smoothed).fit_transform(X, y))
    assert explainer.score(X) != 0


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_predicts_otherwise_than_it_trained():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    module = Module(
        lambda m, x: m.head(m.body(m.emb(x), src_key_padding_mask=x == 0).mean(1)),
        emb=nn.Embedding(20, 4),
        body=nn.TransformerEncoder(layer, 1),
        head=nn.Linear(4, 3),
    )
    ids, labels = tokens(6)
    net = train(module, ids, labels, max_epochs=1)
    with pytest.raises(ValueError, match="use_nested_tensor = False"):
        tracin(net, ids, labels)
    module.body.use_nested_tensor = False
    close(tracin(net, ids, labels), tracin_by_autograd(module, ids, labels))
