"""Gradients from kernels and leaves, against the models' own probabilities."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from helpers import blobs, texts
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import norm
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC, LinearSVC, NuSVC
from sklearn.tree import DecisionTreeClassifier
from test_gradients import finite_differences
from xgboost import XGBClassifier, XGBRFClassifier

import skxai
from skxai import KSDExplainer
from skxai._models import adapt
from skxai._models.features import gradient_source
from skxai._models.gradients.chained import ChainedGradients
from skxai._models.gradients.smoothed import SmoothedGradients

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:.*`?probability`? parameter:FutureWarning"),
]


def name(estimator):
    return type(estimator).__name__


def chained(estimator, X, y):
    """Return the source, and the slopes along the axes of its table."""
    model, inputs = adapt(estimator, X)
    source = gradient_source(model, inputs, "input", 0)
    assert isinstance(source, ChainedGradients)
    rows = source(inputs, model.encode(y))
    assert_allclose(rows.proba, model.proba(inputs), atol=1e-5)
    return source, rows.slopes if source.basis is None else rows.slopes @ source.basis.T


def catboost(**params):
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return CatBoostClassifier(8, learning_rate=0.3, depth=3, **quiet, **params)


def lgbm(**params):
    return LGBMClassifier(n_estimators=8, num_leaves=8, verbose=-1, n_jobs=1, **params)


def forest():
    return ensemble.RandomForestClassifier(8, random_state=0)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "estimator",
    [
        *(SVC(kernel=kernel, coef0=0.5) for kernel in ("rbf", "poly", "linear")),
        SVC(kernel="sigmoid", gamma=0.02),
        NuSVC(),
        CalibratedClassifierCV(make_pipeline(StandardScaler(), SVC()), cv=2),
        CalibratedClassifierCV(LinearSVC(), ensemble=False),
        OneVsRestClassifier(SVC()),
        ensemble.VotingClassifier(
            [
                ("net", MLPClassifier((5,), "tanh", max_iter=20, random_state=0)),
                ("linear", make_pipeline(MinMaxScaler(), LogisticRegression())),
            ],
            voting="soft",
            weights=[1, 2],
        ),
        ensemble.StackingClassifier([("a", SVC()), ("b", LogisticRegression())], cv=2),
    ],
    ids=name,
)
def test_closed_forms(estimator, n_classes):
    X, y = blobs(80, n_classes)
    X *= [1, 2, 0.5, 1, 1, 1]
    expected = finite_differences(estimator.fit(X, y), X, y)
    assert_allclose(chained(estimator, X, y)[1], expected, atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_libsvms_probabilities(n_classes):
    X, y = blobs(200, n_classes)
    model = SVC(probability=True, random_state=0).fit(X, y)
    # libsvm stops its iterations early, so a short step would see their jumps.
    ahead, behind = (
        np.log(
            [model.predict_proba(X + h)[np.arange(200), y] for h in step * np.eye(6)]
        )
        for step in (0.05, -0.05)
    )
    expected = (ahead - behind).T / 0.1
    error = chained(model, X, y)[1] - expected
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(expected)


def test_a_precomputed_kernel():
    X, y = blobs(40)
    model = SVC(kernel="precomputed").fit(X := X @ X.T, y)
    assert_allclose(chained(model, X, y)[1], finite_differences(model, X, y), atol=1e-5)


def test_a_huge_sentinel_leaves_the_other_rows_explanations():
    X, y = blobs(200, 2)
    model = lgbm().fit(X, y)
    expected = KSDExplainer(model).fit(X, y).explain(X[1:] + 0.1).indices[:, 0]
    X[0] = 1e30
    found = KSDExplainer(model).fit(X, y).explain(X[1:] + 0.1).indices[:, 0]
    assert (found == expected).mean() > 0.95


def test_wide_sparse_rows_keep_the_gradient_that_their_basis_spans():
    X, y = texts(100)
    X = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(X)
    source, found = chained(SVC().fit(X, y), X, y)
    expected = chained(SVC().fit(X.toarray(), y), X.toarray(), y)[1]
    assert_allclose(found, expected @ source.basis @ source.basis.T, atol=1e-6)
    assert np.linalg.norm(found) > 0.9 * np.linalg.norm(expected)


def test_a_stump_has_the_slope_of_a_blurred_step():
    X = np.random.default_rng(0).uniform(-1, 1, (60, 2)) * [1, 50]
    y = (X[:, 1] > 0).astype(int)
    model = DecisionTreeClassifier().fit(X, y)
    source, found = chained(model, X, y)
    cut = model.tree_.threshold[0] * source.table.inverse[1]
    density = norm.pdf(source.table.encode(X)[:, 1], cut, 1 / 3)
    expected = (2 * y - 1) * (np.bincount(y, density) / np.bincount(y))[y]
    assert_array_equal(found[:, 0], 0)
    assert_allclose(found[:, 1] / expected, found[0, 1] / expected[0], rtol=0.1)
    assert 1 < found[0, 1] / expected[0] < 2


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        forest(),
        ensemble.ExtraTreesClassifier(8, random_state=0),
        ensemble.BaggingClassifier(max_features=5, random_state=0),
        ensemble.AdaBoostClassifier(
            DecisionTreeClassifier(max_depth=3), n_estimators=8
        ),
        ensemble.GradientBoostingClassifier(n_estimators=8),
        ensemble.HistGradientBoostingClassifier(max_iter=8),
        XGBClassifier(n_estimators=8, n_jobs=1),
        XGBRFClassifier(n_estimators=4, n_jobs=1),
        lgbm(sigmoid=2),
        lgbm(boosting_type="rf", subsample=0.7, subsample_freq=1),
        catboost(),
        catboost(grow_policy="Lossguide"),
        CalibratedClassifierCV(lgbm(), cv=2, method="isotonic"),
        ensemble.VotingClassifier(
            [
                ("a", make_pipeline(StandardScaler(), forest())),
                ("b", LogisticRegression()),
            ],
            voting="soft",
        ),
    ],
    ids=name,
)
def test_leaves_point_where_noise_would_raise_the_probability(estimator, n_classes):
    X, y = blobs(400, n_classes)
    X *= [1, 20, 0.1, 1, 1, 1]
    source, found = chained(estimator.fit(X, y), X, y)
    table, draws = source.table, np.random.default_rng(0).normal(size=(60, 6))
    draws, noise = np.vstack([draws, -draws]), table.spread / 3
    moved = table.decode((table.encode(X[:50])[:, None] + draws * noise).reshape(-1, 6))
    proba = estimator.predict_proba(moved).reshape(50, len(draws), -1)
    expected = np.log(proba[np.arange(50), :, y[:50]] + 0.01) @ draws / len(draws)
    found, by_class = found[:50] * noise, np.eye(n_classes)[y[:50]].T
    for pooling, least in (np.eye(50), 0.4), (by_class, 0.6):
        pair = (pooling @ expected).ravel(), (pooling @ found).ravel()
        assert np.corrcoef(pair)[0, 1] > least


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.HistGradientBoostingClassifier(max_iter=8),
        XGBClassifier(n_estimators=8, enable_categorical=True, n_jobs=1),
        lgbm(),
        catboost(cat_features=["town", "shop"]),
    ],
    ids=name,
)
def test_categories_and_gaps(estimator):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "noise": rng.normal(size=600),
            "debt": np.where(rng.random(600) < 0.3, np.nan, rng.normal(size=600)),
            "shop": pd.Categorical(rng.choice(list("xyz"), 600)),
            "town": pd.Categorical(rng.choice(list("abc"), 600)),
        }
    )
    y = ((X["town"] == "b") | X["debt"].isna()).to_numpy(int)
    towards_1 = (2 * y - 1) @ chained(estimator.fit(X, y), X, y)[1]
    noise, _, missing, *shops, a, b, c = towards_1
    assert min(missing, b, -a, -c) > 3 * np.abs([noise, *shops]).max()


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:numpy")  # in binning
@pytest.mark.parametrize(
    "estimator",
    [ensemble.HistGradientBoostingClassifier(max_iter=8), lgbm(), catboost()],
    ids=name,
)
def test_infinity_is_a_value_beyond_all_others(estimator):
    X, y = blobs(200, 2)
    X[:20, 0] = [np.inf, -np.inf] * 10
    explainer = KSDExplainer(estimator).fit(X, y)
    assert_array_equal(explainer.explain(X[:4], y[:4]).indices[:, 0], range(4))
    assert np.isfinite(explainer.transform(np.full((1, 6), np.inf))).all()
    assert explainer.goodness_of_fit(X, y, n_permutations=19).inputs_pvalue > 0.1
    assert explainer.discrepancy(np.abs(X)) > 0.01


def test_wide_trees_keep_the_columns_that_they_split():
    X = sparse.random(300, 400, density=0.1, format="csr", random_state=0)
    y = X[:, [333]].toarray().ravel() > 0
    source, found = chained(DecisionTreeClassifier().fit(X, y), X, y)
    assert source.basis.shape == (400, 128)
    assert_array_equal(np.flatnonzero(found.any(axis=0)), [333])


def test_other_ways_to_hold_a_booster_give_its_gradient():
    X, y = blobs(200, 2)
    model = lgbm().fit(X, y)
    expected = chained(model, X, y)[1]
    native = skxai.wrap(lightgbm.Booster(model_str=model.booster_.model_to_string()))
    for other in native, FixedThresholdClassifier(lgbm(), threshold=0.3).fit(X, y):
        assert_allclose(chained(other, X, y)[1], expected, atol=1e-4)


class Sharpened(SVC):
    def decision_function(self, X):
        return 3 * super().decision_function(X)


@pytest.mark.parametrize(
    "estimator",
    [
        Sharpened(),
        SVC(kernel=lambda A, B: A @ B.T),
        lgbm(linear_tree=True),
        XGBClassifier(n_estimators=3, booster="dart", n_jobs=1),
        ensemble.GradientBoostingClassifier(n_estimators=3, init=LogisticRegression()),
        ensemble.VotingClassifier(
            [("a", forest()), ("b", KNeighborsClassifier())], voting="soft"
        ),
    ],
    ids=name,
)
def test_what_cannot_be_read_is_estimated_from_predictions(estimator):
    X, y = blobs(60, 2)
    source = gradient_source(*adapt(estimator.fit(X, y), X), "input", 0)
    assert isinstance(source, SmoothedGradients)


@pytest.mark.parametrize("gradient", ["auto", "steps"])
def test_loading_uses_the_saved_gradients_unless_they_are_stale(gradient, monkeypatch):
    X, y = blobs(300)
    explainer = KSDExplainer(forest(), gradient=gradient).fit(X, y)
    expected, state = explainer.transform(X[:3]), explainer.__getstate__()
    kind, sizes = type(explainer._index.source), []
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, X, y: sizes.append(len(X)) or call(self, X, y)
    )
    loaded = pickle.loads(pickle.dumps(explainer)).set_params(kernel="imq")
    assert_allclose(pickle.loads(pickle.dumps(loaded)).transform(X[:3]), expected)
    assert max(sizes) < 20
    slopes, proba = state["_saved_gradients"]
    stale = object.__new__(KSDExplainer)
    stale.__setstate__(state | {"_saved_gradients": (2 * slopes, proba)})
    assert_allclose(stale.transform(X[:3]), expected)
