"""A column's units decide nothing, and columns that share a unit keep it."""

import pickle

import numpy as np
import pytest
from explainers import assert_close, logistic
from helpers import blobs, texts
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from skxai import GraphInfluenceSelector, KSDExplainer, PrototypeSelector
from skxai._utils.scaling import column_units

rng = np.random.default_rng(0)
DIGITS, DIGIT = load_digits(return_X_y=True)
MAKERS = {
    "closed form": lambda: KSDExplainer(LinearDiscriminantAnalysis()),
    "estimated": lambda: KSDExplainer(GaussianNB(var_smoothing=0)),
    "prototypes": PrototypeSelector,
    "prototypes of a model": lambda: PrototypeSelector(estimator=GaussianNB()),
    "graph": GraphInfluenceSelector,
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("width", [6, 50])
def test_units_change_nothing_in_a_table(name, width):
    X, y = blobs(400, n_features=width)
    X[:, 0] = rng.integers(2, size=400)
    rescaled = (X + rng.normal(size=width)) * 10 ** rng.uniform(-4, 4, width)
    found = MAKERS[name]().fit(rescaled, y)
    expected = MAKERS[name]().fit_transform(X, y)
    assert_close(found.transform(rescaled), expected, 1e-5)
    assert_close(pickle.loads(pickle.dumps(found)).transform(rescaled), expected, 1e-5)


def test_a_noise_column_in_large_units_does_not_choose_the_rows():
    X = rng.normal(size=(1200, 3))
    y = X[:, 0] + X[:, 1] + rng.normal(size=1200) / 2 > 0
    X[:, 2] *= 20_000
    explainer = KSDExplainer(logistic())
    assert explainer.fit(X[200:], y[200:]).score(X[:200]) > 0.95
    assert explainer.set_params(scale=False).fit(X[200:], y[200:]).score(X[:200]) < 0.5


@pytest.mark.parametrize("gamma", ["auto", 0.1])
def test_raw_wine(gamma):
    X, y = load_wine(return_X_y=True)
    found = PrototypeSelector(gamma=gamma).fit(X[::2], y[::2])
    assert_allclose(found.scale_, X[::2].std(axis=0))
    assert found.score(X[1::2], y[1::2]) > 0.9


def test_scale_true_and_gamma_repeat_a_default_fit():
    X, y = blobs()
    default = KSDExplainer(logistic()).fit(X, y)
    pinned = KSDExplainer(logistic(), gamma=default.gamma_, scale=True).fit(X, y)
    assert_close(pinned.transform(X), default.transform(X))


@pytest.mark.parametrize(
    "X",
    [
        DIGITS,
        DIGITS + rng.normal(size=DIGITS.shape) / 100,
        PCA(3).fit_transform(DIGITS),
        PCA(20).fit_transform(DIGITS)[:600],
        TruncatedSVD(10, algorithm="arpack").fit_transform(DIGITS),
        rng.normal(size=(200, 128)) * rng.lognormal(0, 0.5, 128),
        normalize(rng.normal(size=(200, 8)) * rng.lognormal(0, 1, 8)),
        TfidfVectorizer().fit_transform(texts()[0]),
        TfidfVectorizer().fit_transform(texts()[0]).toarray(),
        CountVectorizer(ngram_range=(1, 2)).fit_transform(texts()[0]).astype(float),
    ],
)
def test_pixels_embeddings_and_words_keep_their_scale(X):
    assert column_units(X) is None


def test_what_made_or_reads_the_columns_can_fix_their_unit():
    X, y = load_wine(return_X_y=True)
    projected = make_pipeline(PCA(3), logistic()).fit(X[::2], y[::2])
    for model in projected, KNeighborsClassifier():
        assert KSDExplainer(model).fit(X, y).scale_ is None
    assert PrototypeSelector().fit(rng.normal(size=(30, 4, 4))).scale_ is None


def test_a_forests_pixels_keep_their_scale():
    X, y = DIGITS[:300], DIGIT[:300]
    forest = RandomForestClassifier(3, random_state=0)
    assert_close(
        PrototypeSelector(estimator=forest).fit_transform(X, y),
        PrototypeSelector().fit_transform(X, y),
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_few_columns_in_other_units_join_the_rest(container):
    X = rng.normal(size=(300, 100))
    X[:, [3, 7]] *= 1e4, 1e-3
    units = column_units(container(X))
    assert_array_equal(np.flatnonzero(units != 1), [3, 7])
    assert_allclose(units[[3, 7]], [1e4, 1e-3], rtol=0.15)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_wide_tables_are_standardised(container):
    X = rng.normal(size=(300, 100)) * 10 ** rng.uniform(-1, 1, 100)
    assert_allclose(column_units(container(X)), X.std(axis=0))
    X[:, 4:] = X[:, 4:] > 0
    assert_allclose(column_units(container(X)), [*X[:, :4].std(axis=0), *[1] * 96])


def test_sentinels_and_rounding_do_not_set_a_unit():
    X = np.column_stack(
        [rng.uniform(20, 80, 1000), rng.integers(2, size=1000), np.full(1000, 0.3)]
    )
    X[:50] = 999_999, 999_999, 0.1 + 0.2
    assert_allclose(column_units(X), [X[50:, 0].std(), 1, 0.3])
