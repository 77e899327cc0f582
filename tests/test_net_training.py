"""What a net's training did: the loss in its own step, and the rows it held out."""

import copy
import pickle

import numpy as np
import pytest
import torch
from architectures import close, row_gradients, table, tracin_by_autograd
from helpers import mlp
from sklearn.model_selection import KFold, StratifiedKFold
from skorch import NeuralNetClassifier, NeuralNetRegressor
from skorch.dataset import ValidSplit
from torch import nn
from torch.nn import functional as F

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
        torch.autograd.backward([value := loss(self.module_, *batch)])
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
