"""Groups of columns in tabular LIME, against models whose answers are known."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from skxai import LimeTabularExplainer
from skxai.metrics import deletion_gap


def dummies(n_levels=5, n=600, **options):
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, n_levels + 1)
    towns = rng.choice(n_levels, n, p=shares / shares.sum())
    raw = pd.DataFrame({"age": rng.normal(size=n), "town": [f"t{k}" for k in towns]})
    X = pd.get_dummies(raw, **options).assign(pay=rng.normal(size=n))
    return X, raw, {"town": list(X.filter(like="town_"))}


def linear(weights):
    return lambda X: (
        np.asarray(X.toarray() if sparse.issparse(X) else X, float) @ weights
    )


@pytest.mark.parametrize("sampler", ["density", "independent"])
@pytest.mark.parametrize(
    ("n_levels", "drop_first"), [(5, False), (5, True), (150, False)]
)
def test_one_hot_columns_move_together_and_add_up(sampler, n_levels, drop_first):
    X, raw, groups = dummies(n_levels, drop_first=drop_first)
    weights = np.random.default_rng(1).normal(size=X.shape[1])
    explainer = LimeTabularExplainer(
        linear(weights), feature_groups=groups, sampler=sampler
    )
    why = explainer.fit(X).explain(X[:8])
    parts = ((X[:8] - X.mean()) * weights).to_numpy(float)
    expected = np.column_stack([parts[:, 0], parts[:, 1:-1].sum(axis=1), parts[:, -1]])
    assert_allclose(why.attribution, expected, atol=1e-6)
    samples = explainer.sample(X[:2])
    assert samples.dtypes.equals(X.dtypes)
    assert set(samples[groups["town"]].sum(axis=1)) == {1, 1 - drop_first}
    shown = why.to_frame().query("feature == 'town'")["value"].tolist()
    assert (
        shown == raw["town"][:8].replace("t0", "none" if drop_first else "t0").tolist()
    )


def test_a_group_is_explained_as_its_raw_category_is():
    X, raw, groups = dummies()
    raw["pay"], effects = X["pay"], np.array([2, -1, 0, 1, 3])

    def model(town, rows):
        return np.tanh(effects[town] * rows["age"]) + rows["pay"] * (town == 1)

    grouped = LimeTabularExplainer(
        lambda X: model(X[groups["town"]].to_numpy().argmax(axis=1), X),
        feature_groups=groups,
        n_samples=4000,
    )
    plain = LimeTabularExplainer(
        lambda X: model(X["town"].str[1].astype(int).to_numpy(), X), n_samples=4000
    )
    assert_allclose(
        grouped.fit(X).transform(X[:3]), plain.fit(raw).transform(raw[:3]), atol=1e-6
    )


def jitter(query, n, rng):
    return query + 1e-3 * rng.normal(size=(n, query.shape[1]))


@pytest.mark.parametrize("sampler", ["density", jitter])
@pytest.mark.parametrize("width", [2, 120])
def test_a_group_of_numbers_keeps_a_linear_models_weights(sampler, width):
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(3000, width + 2)) * rng.lognormal(size=width + 2)
    weights, queries = rng.normal(size=width + 2), 2 * X[:3]
    groups = [range(1, width + 1)]
    explainer = LimeTabularExplainer(
        linear(weights), feature_groups=groups, sampler=sampler
    )
    parts = (queries - X.mean(axis=0)) * weights
    found = explainer.fit(X).transform(queries)
    assert_allclose(found[:, 1], parts[:, 1:-1].sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize("sentinel", [0.0, 1e9, np.inf, np.nan])
def test_a_curved_effect_of_coordinates(sentinel):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 4))
    X[:, 3] = X[:, 0] ** 2 + 0.3 * X[:, 3]
    X[-10:, 0] = sentinel

    def downtown(X):
        return 1.0 * (np.hypot(X[:, 0], X[:, 1]) < 1)

    explainer = LimeTabularExplainer(
        lambda X: downtown(X) + X[:, 3], feature_groups={"place": [0, 1]}
    ).fit(X)
    why = explainer.explain(X[:10])
    assert_allclose(
        why.attribution[:, 0], downtown(X[:10]) - downtown(X).mean(), atol=0.06
    )
    assert why.r2.min() > 0.8
    assert {*map(bytes, explainer.sample(X[:1])[:, :2].copy())} <= {
        *map(bytes, X[:, :2].copy())
    }


@pytest.mark.parametrize(
    "convert", [pl.from_dict, pd.DataFrame, np.array, sparse.csr_array]
)
def test_containers_names_scores_and_saving(convert):
    X, _, _ = dummies(dtype=float)
    y = X["age"] + 2 * X["town_t1"] > 0.5
    is_frame = convert in (pl.from_dict, pd.DataFrame)
    rows = convert(X.to_dict("list") if is_frame else X.to_numpy())
    model = LogisticRegression().fit(rows, y)
    explainer = LimeTabularExplainer(model, feature_groups=[[5, 1, 2, 3, 4]]).fit(rows)
    names = (
        ["age", "town", "pay"] if is_frame else ["x0", "x1 + x2 + x3 + x4 + x5", "x6"]
    )
    table = explainer.set_output(transform="pandas").transform(rows[:4])
    assert table.columns.tolist() == names
    why = pickle.loads(pickle.dumps(explainer)).explain(rows[:4])
    assert_array_equal(why.attribution, table)
    gap = deletion_gap(model, rows[:4], why, background=rows)
    assert explainer.score(rows[:4]) == gap > 0


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": ["age", "city"]}, "no column 'city'"),
        ({"a": ["age", "pay"], "b": [-1]}, "'pay' is in two groups"),
        ({"a": []}, "is empty"),
        (["age", "pay"], "list of columns"),
        ({"pay": [1, 2]}, "would be called 'pay'"),
    ],
)
def test_errors_name_the_cause(groups, message):
    with pytest.raises(ValueError, match=message):
        LimeTabularExplainer(linear(np.ones(7)), feature_groups=groups).fit(
            dummies()[0]
        )


def test_a_number_that_is_also_a_label_is_ambiguous():
    X = pd.DataFrame(np.eye(4), columns=[1, 2, 3, 4])
    with pytest.raises(ValueError, match="both a position and another column's label"):
        LimeTabularExplainer(lambda X: X[1], feature_groups=[[1, 2]]).fit(X)
