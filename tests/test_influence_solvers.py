"""The fast paths of influence for convex models, against exact solves and refits."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import refits
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC

from skxai import InfluenceExplainer
from skxai._influence import dual


def logistic(**params):
    return lm.LogisticRegression(solver="newton-cg", tol=1e-8, **params)


def texts(n, width, n_classes, length=20):
    """TF-IDF of words that follow Zipf's law, and a tenth of the rows twice."""
    rng = np.random.default_rng(0)
    y, rows = rng.integers(n_classes, size=n), np.arange(n).repeat(length)
    words = (width ** rng.random(len(rows))).astype(np.int32)
    words = (words + 7 * y[rows] * (rng.random(len(rows)) < 0.3)) % width
    counts = sparse.csr_matrix((np.ones(len(rows)), (rows, words)), (n, width))
    order = np.arange(n) % (n - n // 10)
    return TfidfTransformer().fit_transform(counts[order]), y[order]


def clusters(n, width, n_classes):
    rng = np.random.default_rng(0)
    y = np.arange(n) % n_classes
    return rng.normal(size=(n_classes, width))[y] + rng.normal(size=(n, width)), y


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("estimator", "n_classes", "limit"),
    [
        (logistic(), 2, 0.01),
        (logistic(fit_intercept=False), 2, 0.01),
        (logistic(C=20), 2, 0.04),
        (logistic(), 4, 0.01),
        (LinearSVC(C=0.3, tol=1e-8, random_state=0), 3, 0.03),
        (lm.RidgeClassifier(tol=1e-9), 3, 0.03),
    ],
    ids=str,
)
def test_probes_agree_with_exact_leverages(estimator, n_classes, limit):
    X, y = texts(300, 2000, n_classes)
    model = clone(estimator).fit(X, y)
    cg, exact = (InfluenceExplainer(model, solver=s).fit(X, y) for s in ("cg", "exact"))
    assert error(cg.transform(X[:20]), exact.transform(X[:20])) < limit
    assert error(cg.self_influence(), exact.self_influence()) < 4 * limit


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("offset", [0, 1e3])
def test_single_precision_never_costs_the_tolerance(n_classes, offset):
    X, y = texts(300, 400, n_classes)
    column = offset + np.random.default_rng(0).normal(size=(300, 1))
    X = sparse.hstack([X, column], format="csr")
    model = lm.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y)
    queries = sparse.vstack([X[:70], 1e-3 * X[:1], 1e40 * X[:1]])
    cg, exact = (
        InfluenceExplainer(model, solver=solver, leverage=False).fit(X, y)
        for solver in ("cg", "exact")
    )
    scores = cg.transform(queries)
    assert max(map(error, scores, exact.transform(queries))) < 2e-5
    assert error(cg.transform(queries[[3]])[0], scores[3]) < 2e-6


def test_cg_holds_the_zeros_of_a_softmax():
    X, y = clusters(200, 8, 4)
    options = {"solver": "saga", "tol": 1e-9, "max_iter": 10**4, "random_state": 0}
    model = lm.LogisticRegression(C=0.1, l1_ratio=0.8, **options)
    if model.get_params().get("penalty") == "l2":
        model.set_params(penalty="elasticnet")
    assert not model.fit(X, y).coef_.all()
    cg, exact = (InfluenceExplainer(model, solver=s).fit(X, y) for s in ("cg", "exact"))
    assert error(cg.transform(X[:9]), exact.transform(X[:9])) < 0.02


@pytest.mark.parametrize("solver", ["cg", "lissa"])
def test_lone_rows_among_many_collinear_categories(solver):
    rng = np.random.default_rng(0)
    levels = (rng.random((400, 3)) ** 4 * [90, 4, 60]).astype(int)
    X = sparse.hstack(
        [OneHotEncoder().fit_transform(levels), 1e3 * rng.normal(size=(400, 1))]
    ).toarray()
    y = X[:, :-1] @ rng.normal(size=X.shape[1] - 1) + rng.normal(size=400)
    lone = np.flatnonzero(np.bincount(levels[:, 0])[levels[:, 0]] == 1)[:5]
    queries = np.vstack([X[lone], X[:1] * (np.arange(X.shape[1]) > 80)])

    def predict(keep):
        center = X[keep].mean(axis=0)
        weights = np.linalg.lstsq(X[keep] - center, y[keep], rcond=1e-11)[0]
        return (queries - center) @ weights + y[keep].mean()

    explainer = InfluenceExplainer(lm.LinearRegression().fit(X, y), solver=solver)
    scores = explainer.fit(sparse.csr_array(X), y).transform(queries)
    real = [predict(slice(None)) - predict(np.arange(400) != row) for row in lone]
    assert error(scores[:, lone].T, real) < 1e-3


def test_a_slow_factor_waits_for_the_first_query(monkeypatch):
    X, y = texts(1800, 20_000, 2)
    model = logistic(C=10).fit(X, y)
    exact = InfluenceExplainer(model, solver="exact").fit(X, y)
    with monkeypatch.context() as patch:
        patch.delattr(dual, "inverse_factor")
        explainer = InfluenceExplainer(model).fit(X, y)
        suspicion = explainer.mislabel_scores()
        with pytest.warns(UserWarning, match="not those it was trained on"):
            InfluenceExplainer(model).fit(X[:1400], y[:1400])
    assert error(suspicion, exact.mislabel_scores()) < 0.06
    assert_allclose(explainer.transform(X[:3]), exact.transform(X[:3]), atol=1e-9)
    assert_array_equal(explainer.mislabel_scores(), suspicion)
    assert_array_equal(
        pickle.loads(pickle.dumps(explainer)).mislabel_scores(), suspicion
    )


def test_many_rows_and_classes_need_no_matrix_for_each_row():
    X, y = clusters(2000, 4, 200)
    model = logistic(C=0.01).fit(X, y)
    tracemalloc.start()
    explainer = InfluenceExplainer(model).fit(X, y)
    explainer.explain(X[:2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2000 * 200**2 / 5

    def refit(row):
        return clone(model).fit(np.delete(X, row, axis=0), np.delete(y, row))

    assert refits.relative_error(explainer, X[:2], refit, n_rows=2) < 0.05


def test_a_dropped_explainer_frees_its_rows_at_once():
    explainer = InfluenceExplainer(logistic()).fit(*clusters(30, 3, 2))
    design = weakref.ref(explainer._engine.convex.objectives[0].design)
    gc.disable()
    del explainer
    is_freed = design() is None
    gc.enable()
    assert is_freed


def test_the_loss_among_many_classes():
    X, y = clusters(300, 5, 20)
    model = logistic(C=0.1).fit(X, y)
    explainer = InfluenceExplainer(model, target="loss").fit(X, y)
    scores = explainer.transform(X, y)
    assert_allclose(explainer.self_influence(), scores.diagonal(), atol=1e-9)

    def losses(model):
        return -model.predict_log_proba(X)[np.arange(300), y]

    rows = np.argsort(-scores.max(axis=0))[:4]
    real = [
        losses(clone(model).fit(np.delete(X, row, axis=0), np.delete(y, row)))
        for row in rows
    ]
    assert error(scores[:, rows].T, real - losses(model)) < 0.08


@pytest.mark.parametrize("unit", [1, 1e-45])
def test_tall_ridge_is_exact(unit):
    X, y, queries = refits.table(n=20_000, width=60)
    X[7, 0], X[:, 5] = 400, X[:, 4] + X[:, 5] / 10
    ridge = lm.Ridge(unit**2)
    assert refits.refit_error(ridge, unit * X, y, unit * queries) < 1e-7


def test_an_svc_of_several_classes_scores_each_pair_by_its_own_rows(monkeypatch):
    X, y = clusters(60, 3, 3)
    explainer = InfluenceExplainer(SVC(gamma=0.3, tol=1e-8), target="loss").fit(X, y)
    queries, labels, rows = X[:4] + 0.5, y[:4], np.arange(6)
    scores = explainer.transform(queries, labels)
    slopes = explainer.perturbation_influence(queries, rows, labels)
    monkeypatch.setattr("skxai._utils.blocks._TILE_CELLS", 28)
    explainer.fit(X[::-1], y[::-1])
    assert_allclose(explainer.transform(queries, labels)[:, ::-1], scores, atol=2e-3)
    found = explainer.perturbation_influence(queries, 59 - rows, labels)
    assert error(found, slopes) < 1e-2


@pytest.mark.parametrize(
    ("estimator", "solver", "title"),
    [
        (logistic(), "exact", "leverages"),
        (logistic(), "cg", "probes"),
        (SVC(), "auto", "outputs"),
    ],
)
def test_fit_shows_progress(estimator, solver, title, capsys):
    X, y = clusters(90, 3, 3)
    InfluenceExplainer(estimator, solver=solver).fit(X, y)
    assert not capsys.readouterr().err
    InfluenceExplainer(estimator, solver=solver, verbose=1).fit(X, y)
    assert title in capsys.readouterr().err
