"""`discrepancy` and `goodness_of_fit`: their level, their power and their inputs."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import blobs, convnet, images, people, texts, train
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_moons
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from skxai import KSDExplainer
from skxai._kernels import distances_between, median_squared_distance
from skxai._stein.drift.permutation import Draws
from skxai._stein.drift.reading import Reader
from skxai._stein.drift.space import Nystroem
from skxai._utils.rows import take

QUICK = {"n_permutations": 99}


def split(X, y, n):
    return take(X, slice(n)), y[:n], take(X, slice(n, None)), y[n:]


def flipped(y, share):
    classes, codes = np.unique(y, return_inverse=True)
    return classes[(codes + (np.arange(len(y)) < share * len(y))) % len(classes)]


@pytest.fixture(scope="module")
def moons():
    X, y, X_new, y_new = split(*make_moons(1600, noise=0.2, random_state=0), 1000)
    return KSDExplainer(LogisticRegression()).fit(X, y), X_new, y_new


def test_squared_distance_is_the_unbiased_mmd():
    X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    is_new = np.arange(300) < 100
    X[is_new] += 0.5
    K = rbf_kernel(X, gamma=2 / median_squared_distance(distances_between(X)))
    np.fill_diagonal(K, np.nan)
    within, across = K[:100, :100], K[:100, 100:]
    expected = np.nanmean(within) + np.nanmean(K[100:, 100:]) - 2 * across.mean()
    features = Nystroem(X, (2.0,))
    found = Draws(0, 0).squared_distance(
        lambda rows: features(X[rows]), [np.arange(300)], is_new
    )
    assert_allclose(found, expected, rtol=0.02)


def test_discrepancy_is_near_zero_and_rises_with_each_kind_of_drift(moons):
    explainer, X, y = moons

    def turned(angle):
        cos, sin = np.cos(angle), np.sin(angle)
        return (X - X.mean(0)) @ [[cos, sin], [-sin, cos]] + X.mean(0), y

    def thinned(share):
        kept = (X[:, 0] > 0.5) | (np.arange(len(y)) >= share * len(y))
        return X[kept], y[kept]

    clean = abs(explainer.discrepancy(X, y))
    assert clean < 0.003
    assert abs(explainer.discrepancy(explainer.X_train_, explainer.y_train_)) < 0.005
    for change in turned, thinned, lambda a: (X + a, y), lambda a: (X, flipped(y, a)):
        values = [explainer.discrepancy(*change(amount)) for amount in (0.3, 0.5, 0.8)]
        assert 3 * clean < values[0] < values[1] < values[2]
    assert explainer.discrepancy(X + 0.5) > 10 * abs(explainer.discrepancy(X))


def test_level_holds_for_a_model_that_memorised_its_rows_and_vocabulary():
    rng, found = np.random.default_rng(0), []
    for _ in range(20):
        X = [" ".join(f"w{i}" for i in rng.zipf(1.3, 8)) for _ in range(160)]
        X, y, X_new, y_new = split(X, rng.integers(2, size=160), 80)
        model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=1e4))
        fit = (
            KSDExplainer(model, gamma=1)
            .fit(X, y)
            .goodness_of_fit(X_new, y_new, **QUICK)
        )
        found.append([fit.inputs_pvalue, fit.labels_pvalue, fit.calibration_pvalue])
    rejected = (np.array(found) <= 0.05).sum(axis=0)
    assert rejected[:2].max() <= 2
    assert rejected[2] >= 18


def test_labels_drawn_from_a_poor_model_are_not_rejected(moons):
    explainer, X, _ = moons
    p = explainer.estimator_.predict_proba(X[:200])[:, 1]
    draws = (np.random.default_rng(0).random((20, 200)) < p).astype(int)
    found = [
        explainer.goodness_of_fit(X[:200], y, **QUICK).labels_pvalue for y in draws
    ]
    assert (np.array(found) <= 0.05).sum() <= 3


def test_each_test_answers_its_own_question(moons):
    explainer, X, y = moons
    fit = explainer.goodness_of_fit(X, flipped(y, 0.1), **QUICK)
    assert fit.labels_pvalue == 0.01 < 0.1 < fit.inputs_pvalue
    assert (fit.labels_indices < 60).all()
    fit = explainer.goodness_of_fit(X[X[:, 0] > 0.3], y[X[:, 0] > 0.3], **QUICK)
    assert fit.inputs_pvalue == 0.01 < 0.05 < fit.labels_pvalue
    fit = explainer.goodness_of_fit(X, **QUICK)
    assert fit.labels_pvalue is fit.labels_indices is None
    assert set(fit.to_frame()["test"]) == {"inputs"}


def test_copies_are_no_drift_but_a_flood_of_one_row_is(moons):
    explainer, X, y = moons
    rows = np.repeat(np.arange(100), 6)
    for data in (X[rows], y[rows]), (explainer.X_train_, explainer.y_train_):
        fit = explainer.goodness_of_fit(*data, **QUICK)
        assert min(fit.inputs_pvalue, fit.labels_pvalue) > 0.05
    fit = explainer.goodness_of_fit(np.vstack([np.zeros((40, 2)), X[:200]]), **QUICK)
    assert fit.inputs_pvalue == 0.01
    assert (fit.inputs_indices < 40).all()


def test_rows_that_are_equal_by_chance_all_count():
    rng = np.random.default_rng(0)
    X, X_new = rng.random((400, 8)) < 0.5, rng.random((300, 8)) < 0.6
    explainer = KSDExplainer(LogisticRegression()).fit(X, X[:, 0])
    assert explainer.goodness_of_fit(X_new, **QUICK).inputs_pvalue == 0.01


def test_a_frame_names_its_shifted_columns_and_rows():
    X, y, X_new, y_new = split(*people(900), 600)
    explainer = KSDExplainer(HistGradientBoostingClassifier(max_iter=10)).fit(X, y)
    assert explainer.goodness_of_fit(X_new, y_new, **QUICK).inputs_pvalue > 0.05
    is_changed = np.arange(300) < 120
    for name, value in ("age", 999.0), ("income", np.nan), ("town", "Bude"):
        changed = X_new.assign(**{name: X_new[name].mask(is_changed, value)})
        fit = explainer.goodness_of_fit(changed, y_new, **QUICK)
        assert fit.inputs_pvalue == 0.01
        assert f"most in {name}" in repr(fit)
    table = pickle.loads(pickle.dumps(fit)).to_frame()
    assert_array_equal(table["row"][:5], X_new.index[fit.inputs_indices])
    assert_array_equal(table["label"][5:], y_new[fit.labels_indices])
    assert (table["town"][:5] == "Bude").all()
    assert "town" in fit._repr_html_()
    assert fit.plot().get_title().startswith("GoodnessOfFit of 300 rows")


def test_columns_that_the_model_drops_do_not_count():
    X, y = people(400)
    X, y, X_new, _ = split(X.assign(number=np.arange(400)), y, 300)
    for columns, is_rejected in (["age"], False), (["age", "number"], True):
        first = make_column_transformer(("passthrough", columns))
        explainer = KSDExplainer(make_pipeline(first, DecisionTreeClassifier()))
        fit = explainer.fit(X, y).goodness_of_fit(X_new, **QUICK)
        assert (fit.inputs_pvalue <= 0.05) == is_rejected
        assert set(fit.columns) == set(columns)


def test_a_category_that_the_model_would_refuse_is_found():
    X, y, X_new, _ = split(*people(400), 300)
    first = make_column_transformer((OneHotEncoder(), ["town"]))
    explainer = KSDExplainer(make_pipeline(first, LogisticRegression())).fit(X, y)
    X_new = X_new.assign(town=[*X_new["town"][:85], *["Deal"] * 15])
    fit = explainer.goodness_of_fit(X_new, **QUICK)
    assert fit.inputs_pvalue == 0.01
    assert fit.inputs_indices.min() >= 85


def test_text_with_a_new_word_or_wrong_labels():
    X, y, X_new, y_new = split(*texts(600), 400)
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=100))
    explainer = KSDExplainer(model).fit(X, y)
    X_new = [f"{text} <b>$x^</b>" if i >= 170 else text for i, text in enumerate(X_new)]
    fit = explainer.goodness_of_fit(X_new, flipped(y_new, 0.1), **QUICK)
    assert fit.inputs_pvalue == fit.labels_pvalue == 0.01
    assert fit.inputs_indices.min() >= 170
    assert fit.labels_indices.max() < 20
    assert "<b>" not in fit._repr_html_()


def test_images_as_arrays_and_as_a_dataset():
    X, y, X_new, y_new = split(*images(400), 300)
    explainer = KSDExplainer(train(convnet(), X, y, max_epochs=3)).fit(X, y)
    held_out = X_new[50:], y_new[50:]
    for options in QUICK, QUICK | {"reference": held_out}:
        fit = explainer.goodness_of_fit(X_new[:50], y_new[:50], **options)
        assert min(fit.inputs_pvalue, fit.labels_pvalue) > 0.05
        data = torch.tensor(1.3 * X_new[:50]), torch.tensor(flipped(y_new[:50], 0.5))
        fit = explainer.goodness_of_fit(
            torch.utils.data.TensorDataset(*data), **options
        )
        assert fit.inputs_pvalue == fit.labels_pvalue == 0.01
    assert len(fit.plot().images) == 10


def as_records(X):
    return [dict(zip("abcdef", row, strict=True)) for row in X]


def as_pictures(X):
    rows = np.tile(128 + 15 * X, 6).clip(0, 255).astype(np.uint8).reshape(-1, 6, 6)
    return [Image.fromarray(row[: 5 + i % 2]) for i, row in enumerate(rows)]


def first_lines(pictures):
    return np.array([np.asarray(picture)[0] for picture in pictures]) / 15 - 8


@pytest.mark.parametrize(
    ("convert", "step"),
    [
        (lambda X: X.astype(object), "passthrough"),
        (pl.DataFrame, "passthrough"),
        (lambda X: pd.DataFrame(X).astype("Float32"), "passthrough"),
        (sparse.csr_matrix, "passthrough"),
        (as_records, DictVectorizer()),
        (as_pictures, FunctionTransformer(first_lines)),
    ],
)
def test_any_container_shows_a_rescaled_column(convert, step):
    X, y, X_new, y_new = split(*blobs(400, seed=1), 280)
    explainer = KSDExplainer(make_pipeline(step, LogisticRegression())).fit(
        convert(X), y
    )
    clean = explainer.goodness_of_fit(convert(X_new), y_new, **QUICK)
    assert min(clean.inputs_pvalue, clean.labels_pvalue) > 0.05
    X_new[:, 2] *= 4
    assert explainer.goodness_of_fit(convert(X_new), **QUICK).inputs_pvalue == 0.01


def test_padding_does_not_change_token_ids():
    ids = np.random.default_rng(0).integers(1, 50, (4, 6))
    reader = Reader(short := {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    long = {name: np.pad(field, [(0, 0), (0, 3)]) for name, field in short.items()}
    assert_array_equal(reader(long).hashes(), reader(short).hashes())
    assert len(set(reader(short).hashes())) == 4


@pytest.mark.parametrize("n", [2, 3, 9])
@pytest.mark.parametrize("spread", [0, 1])
def test_tiny_and_constant_samples_prove_nothing(n, spread):
    X, y = spread * blobs()[0], np.arange(120) % 2
    explainer = KSDExplainer(DummyClassifier()).fit(X[:n], y[:n])
    fit = explainer.goodness_of_fit(X[-1:], y[-1:], **QUICK)
    assert min(fit.inputs_pvalue, fit.labels_pvalue) > 0.05
    assert np.isfinite(explainer.discrepancy(X[-2:], y[-2:]))


def test_a_second_fit_forgets_the_first_training_set():
    X, y = blobs(300)
    explainer = KSDExplainer(LogisticRegression())
    assert explainer.fit(X[100:] + 3, y[100:]).discrepancy(X[:100]) > 0.1
    assert explainer.fit(X[100:], y[100:]).discrepancy(X[:100]) < 0.02


def test_bad_requests_are_refused(moons):
    explainer, X, y = moons
    with pytest.raises(ValueError, match="needs the labels"):
        explainer.discrepancy(X, statistic="stein")
    with pytest.raises(ValueError, match="pair of rows and labels"):
        explainer.goodness_of_fit(X, y, reference=(X,))
    with pytest.raises(ValueError, match="600 rows, but y has 5"):
        explainer.goodness_of_fit(X, y[:5])
