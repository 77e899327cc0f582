"""Models with several outputs or labels, and those that predict no class or number."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from explainers import MAKERS, assert_close, logistic
from helpers import mlp, train
from numpy.testing import assert_allclose, assert_array_equal
from refits import FoldColumn, refit_error, table
from scipy import sparse
from sklearn import cluster
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.mixture import GaussianMixture
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import (
    ClassifierChain,
    MultiOutputClassifier,
    MultiOutputRegressor,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM
from skorch import NeuralNet, NeuralNetRegressor
from torch import nn

import skxai
from skxai import InfluenceExplainer, KSDExplainer, LimeTabularExplainer
from skxai.metrics import deletion_gap

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, tags, queries = table(2, n=150, n_outputs=3)
numbers = table(n=150, n_outputs=3)[1]
LOGS = {"func": np.log, "inverse_func": np.exp}


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (lm.Ridge(alpha=np.array([1, 10, 100])), 0),
        (lm.LinearRegression(), 0),
        (lm.ElasticNet(1e-4, tol=1e-10), 0),
        (KernelRidge(kernel="rbf", alpha=np.array([1, 2, 3])), 0),
        (lm.RidgeClassifier(), 2),
        (MultiOutputRegressor(TransformedTargetRegressor(lm.Ridge(), **LOGS)), 0),
        (TransformedTargetRegressor(MultiOutputRegressor(lm.Ridge()), **LOGS), 0),
        (TransformedTargetRegressor(lm.Ridge(), transformer=PCA()), 0),
        (MultiOutputClassifier(make_pipeline(StandardScaler(), logistic())), 3),
        (MultiOutputClassifier(CalibratedClassifierCV(logistic(), cv=FoldColumn())), 2),
        (OneVsRestClassifier(logistic()), 2),
    ],
    ids=lambda x: type(x).__name__[:14],
)
def test_influence_against_refits(estimator, n_classes):
    rows = table(n_classes, n_outputs=3)
    assert refit_error(estimator, *rows, output_index=2) < 0.15


@pytest.mark.parametrize("name", MAKERS)
def test_one_model_for_each_output_is_that_model(name):
    wrapper = MultiOutputClassifier(logistic()).fit(X, tags)
    expected = MAKERS[name](wrapper.estimators_[1]).fit(X, tags[:, 1])
    found = MAKERS[name](wrapper, output_index=1).fit(X, pd.DataFrame(tags))
    for explainer in found, pickle.loads(pickle.dumps(found)):
        assert_close(explainer.transform(queries), expected.transform(queries))
    for y in tags[:4], tags[:4, 1]:
        assert_close(found.transform(X[:4], y), expected.transform(X[:4], tags[:4, 1]))
    assert found.score(X[:9], tags[:9]) == pytest.approx(
        expected.score(X[:9], tags[:9, 1])
    )
    with pytest.raises(ValueError, match="output_index"):
        MAKERS[name](wrapper).fit(X, tags)
    with pytest.raises(ValueError, match="output_index"):
        MAKERS[name](wrapper, output_index=3).fit(X, tags)


def multilabel_net():
    labels = X.astype(np.float32), tags.astype(np.float32)
    return train(mlp(6, 8, 3), *labels, NeuralNet, criterion=nn.BCEWithLogitsLoss)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomForestClassifier(10, random_state=0).fit(X, tags),
        lambda: KNeighborsClassifier().fit(X, tags),
        lambda: MLPClassifier(8, solver="lbfgs", random_state=0).fit(X, tags),
        lambda: ClassifierChain(logistic()).fit(X, tags),
        lambda: OneVsRestClassifier(logistic()).fit(X, sparse.csr_array(tags)),
        multilabel_net,
    ],
)
def test_multilabel_classifiers(make):
    model = make()
    proba = model.predict_proba(queries.astype(np.float32))
    proba = proba[2][:, 1] if isinstance(proba, list) else proba.reshape(10, -1)[:, -1]
    why = (
        KSDExplainer(model, output_index=2)
        .fit(X, sparse.csr_array(tags))
        .explain(queries)
    )
    assert_array_equal(why.labels, proba > 0.5)
    assert (tags[why.indices[:, 0], 2] == why.labels).mean() > 0.6
    lime = LimeTabularExplainer(model, output_index=2, n_samples=300).fit(X)
    assert_array_equal(lime.explain(queries).labels, proba > 0.5)
    gap = deletion_gap(
        model, queries, lime.explain(queries), background=X, output_index=2
    )
    assert gap == pytest.approx(lime.score(queries))
    assert gap > 0.1
    with pytest.raises(ValueError, match=r"3 outputs.*output_index"):
        LimeTabularExplainer(model).fit(X)
    with pytest.raises(ValueError, match="Pass fit all of them"):
        KSDExplainer(model, output_index=2).fit(X, tags[:, 2])


def test_lime_explains_the_output_that_is_asked_for():
    weights = np.diag([1.0, 2, 3])
    linear = nn.Linear(3, 3, bias=False)
    linear.weight.data = torch.tensor(weights, dtype=torch.float32)
    rows = X[:, :3]
    for model in (
        NeuralNetRegressor(linear).initialize(),
        lm.LinearRegression().fit(rows, rows @ weights),
        lambda rows: rows @ weights,
    ):
        why = LimeTabularExplainer(model, output_index=2).fit(rows).explain(rows[:1])
        assert_allclose(why.coef, [[0, 0, 3]], atol=1e-3)


@pytest.mark.parametrize("is_classifier", [False, True])
def test_tracin_takes_the_whole_loss_of_a_row_and_one_output_of_a_query(is_classifier):
    rows, y = (
        X.astype(np.float32),
        (tags if is_classifier else numbers).astype(np.float32),
    )
    net = (
        multilabel_net()
        if is_classifier
        else train(mlp(6, 8, 3), rows, y, NeuralNetRegressor, criterion=nn.MSELoss)
    )

    def gradient(value):
        parts = torch.autograd.grad(value, list(net.module_.parameters()))
        return torch.cat([part.flatten() for part in parts])

    upward = gradient(net.module_(torch.tensor(rows[0]))[1])
    expected = [
        -gradient(net.criterion_(net.module_(torch.tensor(x)), torch.tensor(t)))
        @ upward
        for x, t in zip(rows, y, strict=True)
    ]
    explainer = skxai.TracInExplainer(net, target="output", output_index=1).fit(rows, y)
    assert_close(explainer.transform(rows[:1], [1])[0], np.array(expected), 1e-4)
    diagonal = explainer.transform(rows, y).diagonal()
    assert_close(explainer.self_influence(), diagonal, 1e-4)


@pytest.mark.parametrize(
    ("kind", "y"), [(MLPRegressor, numbers), (MLPClassifier, tags)]
)
def test_a_net_of_shared_layers_predicts_its_retraining(kind, y):
    net = kind(hidden_layer_sizes=6, activation="tanh", solver="lbfgs", alpha=3)
    explainer = InfluenceExplainer(net, output_index=2, n_subsets=15).fit(X, y)
    assert explainer.score(queries) > 0.5


def test_outputs_that_share_a_penalty_are_refused():
    for model in lm.MultiTaskLasso(0.01), lm.MultiTaskElasticNet(0.01):
        with pytest.raises(ValueError, match="does not support MultiTask"):
            InfluenceExplainer(model, output_index=0).fit(X, numbers)


@pytest.mark.parametrize(
    "model",
    [
        cluster.KMeans(3, n_init=3),
        cluster.MiniBatchKMeans(3, n_init=3),
        cluster.MeanShift(bandwidth=3),
        cluster.Birch(n_clusters=3),
        GaussianMixture(3, covariance_type="tied", n_init=3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_lime_explains_membership_of_a_cluster(model):
    """Each group stands out in one column, whatever number it is given."""
    rows = X[:, :4] + 6 * np.eye(4)[np.arange(150) % 3]
    fitted = clone(model).fit(rows)
    why = (
        LimeTabularExplainer(fitted, sampler="independent").fit(rows).explain(rows[:6])
    )
    assert_array_equal(why.labels, fitted.predict(rows[:6]))
    assert (
        why.attribution[range(6), np.arange(6) % 3] > 2 * abs(why.attribution[:, 3])
    ).all()
    assert "membership" in why.units


@pytest.mark.parametrize(
    "model", [IsolationForest(random_state=0), OneClassSVM()], ids=str
)
def test_lime_explains_an_outlier_detectors_score(model):
    outlier = np.where(np.arange(6) == 4, 6, 0.0)[None]
    explainer = LimeTabularExplainer(clone(model).fit(X), sampler="independent").fit(X)
    why = explainer.explain(outlier, [-1])
    assert why.attribution.argmax() == 4
    assert why.units == "the detector's score"


def test_a_softmax_keeps_its_log_odds_far_from_the_data():
    y = table(3, n=150)[1]
    model, far = logistic().fit(X, y), np.where(np.arange(6) == 0, 1e6, X[:1])
    why = LimeTabularExplainer(model).fit(X).explain(far)
    second, first = np.sort(model.decision_function(far)[0])[-2:]
    assert why.attribution[0, 0] == pytest.approx(first - second, rel=0.05)
