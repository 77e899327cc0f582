"""Gradients of scikit-learn classifiers, against their own probabilities."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, people, texts
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    AdaBoostClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.naive_bayes import CategoricalNB, ComplementNB, GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from skxai import KSDExplainer
from skxai._models import adapt
from skxai._models.features import gradient_source
from skxai._models.gradients.table import TableEmbedding
from skxai._utils.scaling import typical_differences

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def slopes(estimator, X, y, layer="input"):
    model, inputs = adapt(estimator, X, None)
    source = gradient_source(model, inputs, layer, 0, by_steps=True)
    return source(inputs, model.encode(y)).slopes @ source.basis.T


def finite_differences(estimator, X, y):
    model, _ = adapt(estimator, X, None)

    def log_p(X):
        return np.log(model.proba(X)[np.arange(len(y)), y])

    steps = 1e-6 * np.eye(X.shape[1])
    return np.column_stack([log_p(X + h) - log_p(X - h) for h in steps]) / 2e-6


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        SGDClassifier("log_loss", alpha=0.1, random_state=0),
        LinearSVC(),
        RidgeClassifier(),
        LinearDiscriminantAnalysis(),
        MultinomialNB(),
        ComplementNB(),
        *(
            MLPClassifier((7, 5), activation, max_iter=30, random_state=0)
            for activation in ("relu", "tanh", "logistic")
        ),
    ],
    ids=repr,
)
def test_closed_forms(estimator, n_classes):
    X, y = blobs(n_classes=n_classes)
    X = X - X.min() + 1
    estimator.fit(X, y)
    assert_allclose(
        slopes(estimator, X, y), finite_differences(estimator, X, y), atol=1e-5
    )


def test_last_layer_of_an_mlp_is_a_linear_model_of_its_activations():
    X, y = blobs()
    net = MLPClassifier((7, 5), learning_rate_init=0.01, random_state=0).fit(X, y)
    hidden = X
    for weight, bias in zip(net.coefs_[:2], net.intercepts_[:2], strict=True):
        hidden = np.maximum(hidden @ weight + bias, 0)
    head = LogisticRegression().fit(hidden, y)
    head.coef_, head.intercept_ = net.coefs_[2].T, net.intercepts_[2]
    expected = KSDExplainer(head, scale=False).fit_transform(hidden, y)
    for layer in "last", "hidden_2":
        assert_allclose(KSDExplainer(net, layer=layer).fit_transform(X, y), expected)
    with pytest.raises(ValueError, match="'hidden_1', 'hidden_2'"):
        KSDExplainer(net, layer="fc").fit(X, y)


@pytest.mark.parametrize("estimator", [SVC(), GaussianNB(var_smoothing=1)], ids=repr)
def test_smoothed_estimate_is_close_for_a_smooth_model(estimator):
    X, y = blobs(n_classes=2)
    X = X * [1, 2, 0.5, 1, 1, 1]
    found, exact = (
        slopes(estimator.fit(X, y), X, y),
        finite_differences(estimator, X, y),
    )
    assert np.linalg.norm(found - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "estimator",
    [DecisionTreeClassifier(), RandomForestClassifier(10), KNeighborsClassifier()],
    ids=repr,
)
def test_smoothed_estimate_finds_a_step(estimator):
    X = np.random.default_rng(0).normal(size=(400, 3))
    y = (X[:, 1] > 0).astype(int)
    towards_class_1 = (2 * y - 1) @ slopes(estimator.fit(X, y), X, y)
    assert towards_class_1[1] > 4 * np.abs(towards_class_1[[0, 2]]).max()


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(10, random_state=0),
        GradientBoostingClassifier(n_estimators=5, random_state=0),
        HistGradientBoostingClassifier(max_iter=5),
        CalibratedClassifierCV(
            AdaBoostClassifier(n_estimators=5, random_state=0), cv=2
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_rescaling_a_column_changes_nothing_for_trees(estimator):
    X, y = blobs()
    X[:, 5] = 3
    assert_allclose(
        KSDExplainer(estimator).fit_transform(X * [1024, 1, 1 / 64, 1, 1, 8], y),
        KSDExplainer(estimator).fit_transform(X, y),
        atol=1e-8,
    )


def test_category_codes_have_no_order():
    X, _ = blobs(n_classes=2)
    X[:, 0] = np.arange(120) % 4
    table = TableEmbedding(X, np.arange(6) == 0, rescale=True)
    rows = np.tile(X[0], (4, 1))
    rows[:, 0] = range(4)
    points = table.encode(rows)
    assert_allclose(np.square(points[1:] - points[0]).sum(axis=1), 2)
    assert_allclose(table.decode(points), rows)


def test_frame_with_gaps_and_categories_round_trips():
    X, _ = people()
    table = TableEmbedding(X, None, rescale=True)
    decoded = table.decode(table.encode(X)).set_index(X.index)
    pd.testing.assert_frame_equal(decoded.astype({"owner": bool}), X)


def test_pandas_and_polars_agree_on_a_mixed_table():
    X, y = people()
    town = X["town"].astype(object).where(X["town"].notna(), None).tolist()
    polars = pl.DataFrame({name: X[name].to_numpy() for name in ("age", "income")})
    polars = polars.with_columns(
        town=pl.Series(town, dtype=pl.Categorical), owner=X["owner"].to_numpy()
    )
    explainer = KSDExplainer(HistGradientBoostingClassifier(max_iter=10))
    assert_allclose(explainer.fit_transform(polars, y), explainer.fit_transform(X, y))
    why = explainer.explain(X[:20])
    assert (y[why.indices] == why.labels[:, None]).mean() > 0.95


def test_sparse_equals_dense_for_a_forest_on_wide_text():
    X, y = texts()
    X = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(X)
    explainer = KSDExplainer(RandomForestClassifier(10, random_state=0).fit(X, y))
    assert_allclose(
        explainer.fit_transform(X, y),
        explainer.fit_transform(X.toarray(), y),
        atol=1e-6,
    )


def test_svc_on_raw_text():
    X, y = texts()
    why = KSDExplainer(make_pipeline(TfidfVectorizer(), SVC())).fit(X, y).explain(X[:9])
    assert_array_equal(y[why.indices[:, 0]], why.labels)


def test_categorical_naive_bayes_gets_valid_codes():
    X = np.random.default_rng(0).integers(4, size=(100, 3))
    y = X[:, 0] % 2
    why = KSDExplainer(CategoricalNB()).fit(X, y).explain(X[:9])
    assert_array_equal(X[why.indices[:, 0]], X[:9])


def test_sentinels_do_not_flatten_the_slopes_of_a_wide_table():
    X, y = blobs(200, 2, n_features=70)
    model = GaussianNB().fit(X, y)
    expected = slopes(model, X, y)[20:, :-1]
    X[:20, -1] = 999_999
    found = slopes(model, X, y)[20:, :-1]
    assert np.linalg.norm(found) > 0.5 * np.linalg.norm(expected)
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.7


def test_categorical_naive_bayes_has_a_gradient():
    X = np.random.default_rng(0).integers(2, size=(200, 3))
    y = X[:, 0]
    by_column = np.abs(slopes(CategoricalNB().fit(X, y), X, y)).mean(0).reshape(3, 2)
    assert by_column[0].min() > 1.5 * by_column[1:].max() > 0


@pytest.mark.parametrize("model", [SVC(), HistGradientBoostingClassifier(max_iter=5)])
@pytest.mark.parametrize(
    "convert", [lambda X: X.astype(object), lambda X: pd.DataFrame(X, dtype=object)]
)
def test_numbers_held_as_objects_are_numbers(model, convert):
    X, y = blobs()
    explainer = KSDExplainer(model)
    assert_allclose(
        explainer.fit_transform(convert(X), y), explainer.fit_transform(X, y), atol=1e-9
    )


def test_dates_and_numbers_held_as_text_are_numbers_and_decode_as_they_were():
    X = pd.DataFrame(
        {
            "day": pd.to_datetime([0, 1, None, 5], unit="D"),
            "price": ["1.5", "2", "3", "4"],
            "zip": ["01", "02", "01", "10"],
        }
    )
    table = TableEmbedding(X)
    points = table.encode(X)
    assert_allclose(points[:, :2].T, [86400 * np.array([0, 1, 2, 5]), [1.5, 2, 3, 4]])
    assert points.shape == (4, 2 + 1 + 3)
    pd.testing.assert_frame_equal(table.decode(points + 0.1), X)
    with pytest.raises(ValueError, match="Column 'price' held numbers"):
        table.encode(X.assign(price="?"))


@pytest.mark.parametrize("step", [OneHotEncoder(), FunctionTransformer(np.log)])
def test_a_step_inside_the_model_gets_only_values_that_it_can_take(step):
    X = np.random.default_rng(0).integers(1, 5, size=(200, 3)) ** 3
    y = X[:, 0] > 10
    inner = make_column_transformer((step, [0, 1, 2]))
    model = CalibratedClassifierCV(make_pipeline(inner, LogisticRegression())).fit(X, y)
    by_column = np.abs(slopes(model, X, y)).mean(axis=0)
    assert by_column[0] > 2 * by_column[1:].max()


def test_typical_differences_match_brute_force():
    X = np.array([[0, 0, 5, 1], [0, 1, 5, np.nan], [0, 0, 5, 4], [2, 1, 5, -1]])
    expected = [2, 1, 0, np.sqrt(np.mean(np.square([3, 2, 5])))]
    assert_allclose(typical_differences(X), expected)
    assert_allclose(typical_differences(sparse.csr_array(X)), expected)


def test_nan_is_refused_where_the_model_cannot_take_it():
    X, y = blobs()
    explainer = KSDExplainer(SVC()).fit(X, y)
    with pytest.raises(ValueError, match="NaN"):
        explainer.explain(X * np.nan)
