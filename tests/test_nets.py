"""skorch nets: their inputs, outputs and layers."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, convnet, images, mlp, train
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.helper import SliceDataset, SliceDict
from torch import nn
from torch.utils.data import TensorDataset

from skxai import KSDExplainer
from skxai._models import adapt
from skxai._models.features import gradient_source

X, y = blobs()
X = X.astype(np.float32)


class Fields(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, left, right):
        return self.inner(torch.cat([left, right], dim=1)), "an extra output"


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 2)  # defined first, run last
        self.embedding = nn.Embedding(10, 4)
        self.rnn = nn.GRU(4, 6, batch_first=True)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0].mean(dim=1))


def close(found, expected):
    expected = np.asarray(expected)
    assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("layer", "depth"), [("input", 0), ("1", 2), ("last", 6)])
def test_gradients_match_a_net_cut_by_hand(layer, depth):
    X, y = images()
    net = train(convnet(), X, y, batch_size=25)
    module = copy.deepcopy(net.module_).eval()
    hidden = module[:depth](torch.tensor(X)).detach().requires_grad_()
    log_p = module[depth:](hidden.clone()).log_softmax(1)
    (slopes,) = torch.autograd.grad(log_p[range(60), y].sum(), hidden)

    model, inputs = adapt(net, X, None)
    found = gradient_source(model, inputs, layer, 0)(inputs, y)
    close(found.features, hidden.detach().flatten(1))
    close(found.slopes, slopes.flatten(1))


def test_net_and_global_state_are_untouched():
    X, y = images()
    net = train(convnet(), X, y)
    weights, rng = copy.deepcopy(net.module_.state_dict()), torch.get_rng_state()
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    explainer = KSDExplainer(net, n_jobs=2).fit(dataset)
    assert_array_equal(explainer.transform(X), explainer.transform(X))
    assert net.module_.training
    assert torch.is_grad_enabled()
    assert torch.get_rng_state().equal(rng)
    assert all(weights[k].equal(v) for k, v in net.module_.state_dict().items())


@pytest.mark.parametrize("layer", ["input", "last"])
@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        lambda X: X.astype(np.float64),
        lambda X: X[::-1].copy()[::-1],
        lambda X: pd.DataFrame(X, columns=list("abcdef")),
        sparse.csr_matrix,
        lambda X: TensorDataset(torch.tensor(X), torch.tensor(y)),
        lambda X: SliceDataset(TensorDataset(torch.tensor(X), torch.tensor(y))),
    ],
)
def test_containers(convert, layer):
    net = train(mlp(6, 5, 3), X, y)
    explainer = KSDExplainer(net, layer=layer)
    expected = explainer.fit_transform(X, y)
    with torch.no_grad():
        close(explainer.fit_transform(convert(X), y), expected)
    explainer.explain(convert(X)).plot()


@pytest.mark.parametrize("layer", ["input", "last"])
@pytest.mark.parametrize("container", [dict, SliceDict])
def test_dicts(container, layer):
    net = train(mlp(6, 5, 3), X, y)
    split = NeuralNetClassifier(Fields(net.module_), criterion=nn.CrossEntropyLoss)
    fields = container(left=X[:, :2], right=X[:, 2:])
    explainer = KSDExplainer(split.initialize(), layer=layer).fit(fields, y)
    expected = KSDExplainer(net, layer=layer).fit_transform(X, y)
    close(explainer.transform(fields), expected)
    close(explainer.transform(dict(reversed(fields.items()))), expected)
    assert len(explainer.explain(fields).to_frame())


@pytest.mark.parametrize(
    ("kind", "criterion", "width", "link"),
    [
        (NeuralNetClassifier, nn.CrossEntropyLoss, 2, nn.Identity()),
        (NeuralNetClassifier, nn.NLLLoss, 2, nn.Softmax(dim=1)),
        (NeuralNetBinaryClassifier, nn.BCEWithLogitsLoss, 1, nn.Identity()),
        (NeuralNetBinaryClassifier, nn.BCELoss, 1, nn.Sigmoid()),
    ],
)
def test_each_kind_of_output_equals_logistic_regression(kind, criterion, width, link):
    model = LogisticRegression().fit(X, y % 2)
    linear = nn.Linear(6, width).requires_grad_(False)
    linear.weight.zero_()[-1] = torch.tensor(model.coef_[0])
    linear.bias.zero_()[-1] = float(model.intercept_[0])
    net = kind(nn.Sequential(linear, link), criterion=criterion).initialize()
    close(*(KSDExplainer(m).fit_transform(X, y % 2) for m in (net, model)))


def test_named_classes():
    net = train(mlp(6, 3), X, y, classes=["c", "a", "b"])
    names = np.array(net.classes)
    for labels in y, names[y]:
        why = KSDExplainer(net).fit(X, labels).explain(X)
        assert_array_equal(why.labels, names[net.predict(X)])


def test_tokens_work_at_hidden_layers_only():
    tokens = np.random.default_rng(0).integers(10, size=(80, 5))
    labels = tokens[:, 0] % 2
    net = train(Tokens, tokens, labels, max_epochs=30)
    for layer in "last", "embedding", "rnn":
        explainer = KSDExplainer(net, layer=layer).fit(tokens, labels)
        assert_array_equal(
            labels[explainer.explain(tokens).indices[:, 0]], net.predict(tokens)
        )
    with pytest.raises(ValueError, match="holds tokens"):
        KSDExplainer(net, layer="input").fit(tokens, labels)


def test_errors_name_the_cause():
    net = train(mlp(6, 5, 3), X, y)
    with pytest.raises(ValueError, match="no layer 'fc'"):
        KSDExplainer(net, layer="fc").fit(X, y)
    with pytest.raises(ValueError, match=r"batch of shape and type \(\(2, 4\)"):
        KSDExplainer(net).fit(X[:, :4], y)
    with pytest.raises(ValueError, match="NaN"):
        KSDExplainer(net).fit(X, y).explain(X * np.nan)
    with pytest.raises(ValueError, match=r"not probabilities.*CrossEntropyLoss"):
        KSDExplainer(NeuralNetClassifier(mlp(6, 3)).initialize()).fit(X, y)
    with pytest.raises(ValueError, match="needs a classifier"):
        KSDExplainer(NeuralNetRegressor(mlp(6, 1)).initialize()).fit(X, y)
    pictures, labels = images()
    explainer = KSDExplainer(train(convnet(), pictures, labels)).fit(pictures, labels)
    with pytest.raises(ValueError, match=r"shape \(3, 8, 7\)"):
        explainer.explain(pictures[..., :7])


class Imputing(nn.Sequential):
    def forward(self, X):
        return super().forward(X.nan_to_num())


def test_nan_is_accepted_where_the_net_takes_it():
    gappy = np.where(X > 2.5, np.nan, X)
    net = train(Imputing(*mlp(6, 5, 3)), gappy, y)
    close(
        *(
            KSDExplainer(net).fit_transform(rows, y)
            for rows in (gappy, np.nan_to_num(gappy))
        )
    )
    with pytest.raises(ValueError, match="hold NaN"):
        KSDExplainer(net, layer="input").fit(gappy, y)


def test_search_over_a_sliced_dataset():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    search = GridSearchCV(
        KSDExplainer(train(mlp(6, 5, 3), X, y)), {"gamma": [0.1, 1]}, cv=2
    )
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    search.fit(SliceDataset(dataset), SliceDataset(dataset, idx=1))
    close(search.cv_results_["mean_test_score"], expected)
