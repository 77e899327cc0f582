"""What must not change an explanation, on generated data."""

import numpy as np
import pandas as pd
import pytest
from explainers import EXAMPLE_EXPLAINERS, MAKERS, assert_close, logistic
from helpers import blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skxai

quick = settings(max_examples=6, deadline=None)
data_sets = st.builds(
    blobs, n=st.integers(40, 90), n_classes=st.integers(2, 4), seed=st.integers(0, 99)
)
scales = st.integers(-12, 12).map(lambda power: 10.0**power)
offsets = st.sampled_from([0, 1e3, -1e6])


@pytest.mark.parametrize("Explainer", EXAMPLE_EXPLAINERS)
@quick
@given(data_sets, st.randoms(use_true_random=False))
def test_shuffling_the_rows_shuffles_the_scores(Explainer, data, random):
    (X, y), model = data, logistic().fit(*data)
    order = random.sample(range(len(y)), len(y))
    explainer, shuffled = (
        Explainer(model).fit(X, y),
        Explainer(model).fit(X[order], y[order]),
    )
    assert_close(shuffled.transform(X[:4]), explainer.transform(X[:4])[:, order], 1e-6)
    assert_close(shuffled.mislabel_scores(), explainer.mislabel_scores()[order], 1e-6)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@quick
@given(
    data_sets,
    st.integers(1, 300),
    st.sampled_from(
        [pd.DataFrame, sparse.csr_array, sparse.csc_matrix, np.asfortranarray]
    ),
)
def test_batches_and_containers_change_nothing(make, data, batch_size, convert):
    (X, y), model = data, logistic().fit(*data)
    found = (
        make(model, batch_size=batch_size).fit(convert(X), y).transform(convert(X[:4]))
    )
    assert_close(found, make(model).fit(X, y).transform(X[:4]), 1e-6)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@quick
@given(data_sets, scales, offsets)
def test_units_change_nothing_behind_a_scaler(make, data, scale, offset):
    X, y = data
    found, expected = (
        make(make_pipeline(StandardScaler(), logistic()))
        .fit(rows, y)
        .transform(rows[:4])
        for rows in ((X + offset) * scale, X)
    )
    assert_close(found, expected, 1e-4)


@quick
@given(data_sets, scales, offsets)
def test_units_do_not_change_a_least_squares_influence(data, scale, offset):
    X, y = data
    found, expected = (
        skxai.InfluenceExplainer(LinearRegression()).fit(rows, y).transform(rows[:4])
        for rows in ((X + offset) * scale, X)
    )
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize(
    "Selector", [skxai.PrototypeSelector, skxai.GraphInfluenceSelector]
)
@quick
@given(data_sets, scales, offsets)
def test_units_do_not_change_a_selection(Selector, data, scale, offset):
    X, y = data
    found, expected = (
        Selector(5).fit(rows, y).transform(rows[:4])
        for rows in ((X + offset) * scale, X)
    )
    assert_close(found, expected, 1e-5)


def test_rounding_does_not_settle_a_selections_ties():
    """The rows of an isolated pair tie, as do nodes with the same neighbourhood."""
    rng = np.random.default_rng(0)
    pairs = 30 * rng.normal(size=(8, 4)).repeat(2, axis=0) + rng.normal(size=(16, 4))
    for selector, X in [
        (skxai.PrototypeSelector(8), pairs),
        (skxai.GraphInfluenceSelector(20), blobs(40, 2, seed=11)[0]),
    ]:
        expected = selector.fit(X).transform(X)
        for scale in 0.1, 3, 1e5:
            assert_close(selector.fit(X * scale).transform(X * scale), expected, 1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "imq", "linear"])
@quick
@given(data_sets, scales, offsets)
def test_a_stein_kernel_is_finite_and_positive_definite(kernel, data, scale, offset):
    (X, y), model = data, logistic().fit(*data)
    model.intercept_ -= offset * model.coef_.sum(axis=1)
    model.coef_ /= scale
    rows = (X + offset) * scale
    matrix = skxai.KSDExplainer(model, kernel=kernel).fit(rows, y).transform(rows, y)
    assert_close(matrix, matrix.T, 1e-6)
    assert np.linalg.eigvalsh(matrix)[0] > -1e-6 * matrix.max()
