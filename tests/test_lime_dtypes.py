"""Queries whose dtypes differ from the training rows', in LIME and `deletion_gap`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from skxai import LimeTabularExplainer
from skxai.metrics import deletion_gap

SIZES = ["S", "M", "L", "XL"]
CODES = np.arange(200) % 4
NUMBERS = np.random.default_rng(0).normal(size=200)


def in_pandas(*, ordered):
    def frame(cells, levels, x):
        return pd.DataFrame({"size": pd.Categorical(cells, levels, ordered), "x": x})

    return frame


def in_polars(cells, levels, x):
    return pl.DataFrame({"size": pl.Series(cells, dtype=pl.Enum(levels)), "x": x})


LIBRARIES = pytest.mark.parametrize(
    "frame",
    [in_pandas(ordered=True), in_pandas(ordered=False), in_polars],
    ids=["ordered", "unordered", "polars"],
)


def training(frame):
    return frame([SIZES[code] for code in CODES], SIZES, NUMBERS)


def levels_of(X):
    size = X["size"]
    return list(size.dtype.categories), getattr(size.dtype, "ordered", None)


def by_codes(X):
    size = X["size"]
    codes = size.to_physical() if isinstance(X, pl.DataFrame) else size.cat.codes
    return codes.to_numpy() + X["x"].to_numpy()


def by_names(X):
    return (
        np.array([len(name) + ord(name[0]) for name in X["size"]]) + X["x"].to_numpy()
    )


@LIBRARIES
@pytest.mark.parametrize(
    "levels",
    [[*SIZES, "XXL"], ["XS", *SIZES], ["S", "M", "ML", "L", "XL"], SIZES[::-1]],
)
def test_the_model_gets_the_querys_own_levels(frame, levels):
    X, queries = training(frame), frame([levels[0], levels[-1]], levels, [0.0, 1.0])
    seen = []

    def model(rows):
        seen.append(levels_of(rows))
        return by_codes(rows)

    explainer = LimeTabularExplainer(model).fit(X)
    seen.clear()
    why = explainer.explain(queries)
    assert all(found == levels_of(queries) for found in seen)
    mean = np.mean([levels.index(size) for size in SIZES])
    assert_allclose(why.attribution[:, 0], [-mean, len(levels) - 1 - mean], atol=1e-6)
    assert_allclose(why.prediction, by_codes(queries), atol=1e-6)

    alike = frame([SIZES[code] for code in CODES], levels, NUMBERS)
    gap = deletion_gap(model, queries, why, background=X)
    assert gap == deletion_gap(model, queries, why, background=alike)
    assert gap == explainer.score(queries)
    assert all(found == levels_of(queries) for found in seen)


@LIBRARIES
def test_a_query_with_fewer_levels_gets_the_training_ones(frame):
    X, query = training(frame), frame(["M"], ["S", "M"], [0.0])
    why = LimeTabularExplainer(by_codes).fit(X).explain(query)
    assert why.attribution[0, 0] == pytest.approx(1 - 1.5)


@LIBRARIES
@pytest.mark.parametrize("level", ["L", "XXL"])
def test_codes_that_changed_their_meaning_are_refused_if_they_are_read(frame, level):
    X, query = training(frame), frame([level], [level], [0.0])
    why = LimeTabularExplainer(by_names).fit(X).explain(query)
    assert why.attribution.sum() == pytest.approx(
        by_names(query)[0] - by_names(X).mean()
    )
    with pytest.raises(ValueError, match=r"\['size'\].*astype"):
        LimeTabularExplainer(by_codes).fit(X).explain(query)
    with pytest.raises(ValueError, match=r"\['size'\].*astype"):
        deletion_gap(by_codes, query, why, background=X)


DAYS = pd.date_range("2020", periods=40, freq="7h", tz="UTC")


@pytest.mark.parametrize(
    ("known", "query", "expected"),
    [
        (pd.Series([True, False] * 20), pd.Series([1]), "query"),
        (pd.Series([True, False] * 20), pd.Series([None], dtype="boolean"), "query"),
        (pd.Series(range(40)), pd.Series([0.5], dtype="float32"), "query"),
        (pd.Series(np.arange(40) / 7), pd.Series([3]), "known"),
        (pd.Series(["a", "b"] * 20), pd.Series([np.nan]), "known"),
        (pd.Series(["a", "b"] * 20), pd.Series(["b", "a"], dtype="category"), "query"),
        (pd.Series(["a", "b"] * 20, dtype="category"), pd.Series(["c"]), "query"),
        (pd.Series(DAYS), pd.Series(DAYS[:1].tz_convert("Asia/Tokyo")), "query"),
        (pl.Series(range(40)), pl.Series([None]), "known"),
        (pl.Series(range(40), dtype=pl.Int8), pl.Series([1000]), "query"),
        (pl.Series(np.arange(40) / 7), pl.Series([3]), "known"),
        (pl.Series(np.arange(40), dtype=pl.Float32), pl.Series([0.1]), "query"),
        (pl.Series([True, False] * 20), pl.Series([2]), "query"),
        (pl.Series(["a", "b"] * 20, dtype=pl.Categorical), pl.Series(["c"]), "query"),
    ],
)
def test_samples_have_one_of_the_two_dtypes_and_the_querys_value(
    known, query, expected
):
    frame = pd.DataFrame if isinstance(known, pd.Series) else pl.DataFrame
    X, queries = frame({"a": known}), frame({"a": query})
    explainer = LimeTabularExplainer(lambda X: np.zeros(len(X)), n_samples=50).fit(X)
    samples = explainer.sample(queries)["a"]
    assert samples.dtype == (query if expected == "query" else known).dtype
    last, own = samples.to_list()[-1], query.to_list()[-1]
    assert pd.isna(last) if pd.isna(own) else last == own


def test_unseen_levels_are_told_apart():
    X = pd.DataFrame({"s": ["a", "b"] * 20})
    explainer = LimeTabularExplainer(lambda X: 5.0 * (X["s"] == "z")).fit(X)
    rows = pd.DataFrame({"s": ["w", "z"]})
    assert_allclose(explainer.surrogate_outputs(rows[1:], rows), [[0, 5]], atol=1e-6)
