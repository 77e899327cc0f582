"""Tabular LIME where the training values reach far beyond a query's neighbours.

For an additive model the truth is a column's term at the query, less its training mean.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from skxai import LimeTabularExplainer

TERMS = {
    "clipped": lambda x: np.clip(x, 18, 90) / 10,
    "imputed": lambda x: np.where((x < 0) | (x > 120), 50, x) / 10,
    "linear": lambda x: x / 10,
    "logarithm": np.arcsinh,
    "far threshold": lambda x: 3.0 * (x > 33),
    "parabola": lambda x: (np.clip(x, 0, 100) - 50) ** 2 / 200,
}


def table(kind, n=5000, n_columns=3):
    """Return rows whose first column is of this kind, and is 75 in the first row."""
    rng = np.random.default_rng(0)
    X, ages = rng.normal(size=(n, n_columns)), rng.uniform(20, 80, n)
    X[:, 0] = {
        "plain": ages,
        "one outlier": np.append(ages[1:], 999999),
        "outliers both ways": np.append(ages[3:], [1e12, -1e9, 999]),
        "rare sentinel": np.where(rng.random(n) < 0.01, -999, ages),
        "common sentinel": np.where(rng.random(n) < 0.3, 9999, ages),
        "log-normal": rng.lognormal(3.5, 2, n),
        "Cauchy": 50 + 10 * rng.standard_cauchy(n),
        "mostly zeros": rng.lognormal(3.5, 2, n) * (rng.random(n) < 0.05),
    }[kind]
    X[0, 0] = 75
    return X


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "clean", [lambda X: X.clip(-9, 90), lambda X: np.where(X > 120, np.nan, X)]
)
def test_one_impossible_age_before_a_logistic_model(clean, seed):
    X = np.random.default_rng(seed).permutation(table("one outlier", 10_000))
    y = X[:, 0] / 10 + X[:, 1] + np.random.default_rng(9).logistic(size=len(X)) > 5
    steps = FunctionTransformer(clean), SimpleImputer(), LogisticRegression()
    model, query = make_pipeline(*steps).fit(X, y), np.array([[75.0, 1, 0]])
    why = LimeTabularExplainer(model, random_state=seed).fit(X).explain(query)
    cleaned, coef = model[:-1].transform(X), model[-1].coef_
    assert_allclose(why.attribution, coef * (query - cleaned.mean(axis=0)), atol=1e-6)
    assert_allclose(why.coef, coef, atol=1e-6)
    assert why.intercept[0] == pytest.approx(model.decision_function(X).mean())


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "one outlier",
        "outliers both ways",
        "rare sentinel",
        "common sentinel",
        "log-normal",
        "Cauchy",
        "mostly zeros",
    ],
)
def test_any_term_of_any_column_is_right_within_its_stated_error(kind, name):
    X, term = table(kind), TERMS[name]
    queries = X[[0, abs(X[:, 0]).argmax()]]
    explainer = LimeTabularExplainer(lambda X: term(X[:, 0]) + np.tanh(X[:, 1]))
    why = explainer.fit(X).explain(queries)
    truth = term(queries[:, 0]) - term(X[:, 0]).mean()
    size = abs(truth) + np.ptp(np.quantile(term(X[:, 0]), [0.02, 0.98]))
    errors = abs(why.attribution[:, 0] - truth)
    assert (errors < 0.025 * size).all()
    assert (errors < 4 * why.std_error[:, 0] + 0.002 * size).all()
    other = np.tanh(queries[:, 1]) - np.tanh(X[:, 1]).mean()
    assert_allclose(why.attribution[:, 1], other, atol=0.02)
    assert not why.attribution[:, 2].any()


@pytest.mark.parametrize("n_columns", [2, 40, 600])
@pytest.mark.parametrize("kind", ["one outlier", "common sentinel"])
def test_the_slope_is_the_one_at_the_query(kind, n_columns):
    X = table(kind, 300, n_columns)
    explainer = LimeTabularExplainer(lambda X: TERMS["clipped"](X[:, 0])).fit(X)
    queries = X[[0, 0]]
    queries[1, 0] = 1e7
    why = explainer.explain(queries)
    assert_allclose(why.coef[:, 0], [0.1, 0], atol=0.01)
    truth = TERMS["clipped"](queries[:, 0]) - TERMS["clipped"](X[:, 0]).mean()
    assert_allclose(why.attribution[:, 0], truth, atol=0.05)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_largest_float_as_a_sentinel(dtype):
    X = table("plain", 300).astype(dtype)
    X[-2:, 0] = np.finfo(dtype).min, np.finfo(dtype).max
    why = LimeTabularExplainer(lambda X: X[:, 0].clip(0, 90)).fit(X).explain(X[:1])
    assert why.attribution[0, 0] == pytest.approx(75 - X[:, 0].clip(0, 90).mean(), 1e-4)


def test_an_outlier_spoils_neither_another_column_nor_the_fit():
    def model(X):
        return X[:, 0] / 10 * np.sin(3 * X[:, 1]) * np.cos(2 * X[:, 2])

    plain, spoiled = (
        LimeTabularExplainer(model).fit(X).explain(X[:3])
        for X in (table("plain", 200), table("plain", 200) + np.eye(200, 3, -199) * 1e6)
    )
    assert_allclose(spoiled.attribution[:, 1:], plain.attribution[:, 1:], atol=0.15)
    assert_allclose(spoiled.r2, plain.r2, atol=0.1)
    assert spoiled.r2.max() < 0.9


def test_rare_levels_and_rare_gaps_count_in_the_mean():
    rng = np.random.default_rng(0)
    shares = 0.7 ** np.arange(18)
    X = pd.DataFrame(
        {
            "shop": rng.choice(
                list("abcdefghijklmnopqr"), 20_000, p=shares / sum(shares)
            ),
            "size": np.where(np.arange(20_000) == 9, np.nan, rng.normal(size=20_000)),
        }
    )
    effects = dict(zip("abcdefghijklmnopqr", 1 / shares, strict=True))

    def parts(X):
        return np.column_stack([X["shop"].map(effects), X["size"].fillna(1e5)])

    why = LimeTabularExplainer(lambda X: parts(X).sum(axis=1)).fit(X).explain(X[:3])
    assert_allclose(why.attribution, parts(X[:3]) - parts(X).mean(axis=0), atol=1e-6)


def test_a_pipeline_with_many_levels_is_right_within_its_stated_error():
    rng = np.random.default_rng(0)
    codes = rng.integers(150, size=6000)
    X = pd.DataFrame(
        {"zip": codes.astype(str), "x": codes / 50 + rng.normal(size=6000)}
    )
    y = codes / 30 - X["x"] + rng.logistic(size=6000) > 1
    prepare = make_column_transformer(
        (OneHotEncoder(), ["zip"]), (StandardScaler(), ["x"])
    )
    model = make_pipeline(prepare, LogisticRegression()).fit(X, y)
    why = LimeTabularExplainer(model).fit(X).explain(X[:20], [True] * 20)
    term = model[0].transform(X)[:, :150] @ model[1].coef_[0, :150]
    errors = abs(why.attribution[:, 0] - (term[:20] - term.mean()))
    assert errors.max() < 0.15 * term.std()
    assert (errors < 4 * why.std_error[:, 0] + 1e-6).all()


def test_the_model_is_called_no_more_than_asked():
    X, asked = table("one outlier"), []

    def model(rows):
        asked.append(rows.copy())
        return rows[:, 0]

    explainer = LimeTabularExplainer(model, n_samples=300).fit(X)
    explainer.explain(X[:1])
    assert len(asked[-1]) == 300
    assert_allclose(explainer.sample(X[:1]), asked[-1])


def nearby(query, n, rng):
    return query + 1e-3 * rng.normal(size=(n, 3))


def test_own_sampler_gives_attributions_free_of_rounding_noise():
    X = table("plain", 300)
    explainer = LimeTabularExplainer(lambda X: np.sin(X).sum(axis=1), sampler=nearby)
    why = explainer.fit(X).explain(X[:20])
    expected = np.cos(X[:20]) * (X[:20] - X.mean(axis=0))
    assert_allclose(why.attribution, expected, atol=0.1)


def test_own_sampler_is_told_when_outliers_set_the_mean():
    explainer = LimeTabularExplainer(lambda X: X[:, 0].clip(0, 90), sampler=nearby)
    with pytest.warns(UserWarning, match="outliers.*'x0'"):
        explainer.fit(table("one outlier"))
