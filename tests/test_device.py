"""A net on another device. torch's lazy one refuses tensors that are on the host."""

import copy

import pytest
import torch
from architectures import close, pictures, positions, table, tokens, used_twice
from helpers import mlp
from skorch import NeuralNetClassifier
from torch import nn

from benchmarks.traffic import Leaving
from skxai import (
    InfluenceExplainer,
    KSDExplainer,
    RepresenterExplainer,
    TracInExplainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")


def convolutional(width=2):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=2),
        nn.Tanh(),
        nn.Conv2d(width, width, 10),
        nn.Flatten(),
        nn.Linear(width, 3),
    )


def on(device, module):
    options = {"criterion": nn.CrossEntropyLoss, "train_split": None, "device": device}
    return NeuralNetClassifier(copy.deepcopy(module), **options).initialize()


@pytest.fixture(scope="module")
def lazy():
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


@pytest.mark.parametrize(
    ("make", "data", "Explainer", "options"),
    [
        (
            convolutional,
            pictures,
            InfluenceExplainer,
            {"solver": "kfac", "index": True},
        ),
        (positions, tokens, TracInExplainer, {"index": True}),
        (used_twice, table, InfluenceExplainer, {}),
        (lambda: mlp(6, 3), table, InfluenceExplainer, {"solver": "cg", "tol": 1e-5}),
        (lambda: mlp(6, 4, 3), table, RepresenterExplainer, {}),
        (lambda: mlp(6, 4, 3), table, KSDExplainer, {}),
    ],
)
def test_results_equal_the_hosts(lazy, make, data, Explainer, options):
    torch.manual_seed(0)
    module, (X, y) = make(), data(6)
    found, expected = (
        Explainer(on(device, module), **options).fit(X, y) for device in (lazy, "cpu")
    )
    close(found.transform(X[:2]), expected.transform(X[:2]), 1e-3)
    close(found.explain(X[:2]).scores, expected.explain(X[:2]).scores, 1e-3)


@pytest.mark.parametrize("options", [{"solver": "kfac"}, {"solver": "exact"}])
def test_what_leaves_the_device_does_not_grow_with_the_net(options):
    def leaving(width):
        explainer = InfluenceExplainer(on("cpu", convolutional(width)), **options)
        with Leaving() as count:
            explainer.fit(*pictures()).transform(pictures()[0])
        return count.total

    assert 0 < leaving(1) == leaving(3)
