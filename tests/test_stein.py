import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, texts
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits, make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch.func import grad, jacrev, vmap

from skxai import KSDExplainer
from skxai._stein.kernel import SteinKernel
from skxai.metrics import hit_rate

GAMMA = 0.3
BASE_KERNELS = {
    "rbf": lambda a, b: torch.exp(-GAMMA * (a - b).square().sum()),
    "imq": lambda a, b: (1 + GAMMA * (a - b).square().sum()) ** -0.5,
    "linear": lambda a, b: a @ b,
}
every_kernel = pytest.mark.parametrize("kernel", BASE_KERNELS)


def stein_by_autograd(kernel, z, s):
    k = BASE_KERNELS[kernel]

    def pair(a, s_a, b, s_b):
        by_a, by_b = grad(k, (0, 1))(a, b)
        trace = jacrev(grad(k, 0), 1)(a, b).trace()
        return k(a, b) * s_a @ s_b + s_a @ by_b + s_b @ by_a + trace

    z, s = torch.as_tensor(z), torch.as_tensor(s)
    return vmap(vmap(pair, (None, None, 0, 0)), (0, 0, None, None))(z, s, z, s).numpy()


@every_kernel
def test_kernel_is_the_stein_operator(kernel):
    z, s = np.random.default_rng(0).normal(size=(2, 9, 4))
    stein = SteinKernel(kernel, GAMMA)
    points = stein.points(z, s)
    assert_allclose(stein(points, points), stein_by_autograd(kernel, z, s), atol=1e-12)


@every_kernel
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scale", [False, True])
def test_explainer_is_the_stein_operator_on_the_models_score(kernel, container, scale):
    X, y = blobs(24)
    model = LogisticRegression().fit(X, y)
    units = X.std(axis=0) if scale else np.ones(6)
    x = torch.tensor(X / units, requires_grad=True)
    log_p = (
        x @ torch.tensor((model.coef_ * units).T) + torch.tensor(model.intercept_)
    ).log_softmax(1)
    (slopes,) = torch.autograd.grad(log_p[range(24), y].sum(), x)
    z = np.hstack([X / units, np.eye(3)[y]])
    expected = stein_by_autograd(kernel, z, np.hstack([slopes, model.predict_proba(X)]))

    X = container(X)
    explainer = KSDExplainer(
        model, kernel=kernel, gamma=GAMMA, scale=scale, batch_size=7
    ).fit(X, y)
    assert_allclose(explainer.transform(X, y), expected, atol=1e-11)
    assert_allclose(
        explainer.discrepancy(X, y, statistic="stein"),
        expected[~np.eye(24, dtype=bool)].mean(),
    )


@every_kernel
def test_steins_identity_on_a_gaussian(kernel):
    """The kernel averages to zero under the distribution whose score it uses."""
    stein = SteinKernel(kernel, GAMMA)
    sample = np.random.default_rng(0).normal(1, 2, size=(100_000, 2))

    def standard_errors_from_zero(z):
        points = stein.points(z, -(z - 1) / 4)
        values = stein(points.take(slice(5)), points)
        return np.abs(values.mean(1)) / values.std(1) * np.sqrt(len(z))

    assert standard_errors_from_zero(sample).max() < 4
    assert standard_errors_from_zero(sample + 0.5).max() > 10


def test_float32_survives_a_large_offset():
    X, y = blobs()
    model = LogisticRegression().fit(X, y)
    expected = KSDExplainer(model).fit_transform(X, y)
    model.intercept_ -= model.coef_.sum(axis=1) * 1000
    found = KSDExplainer(model).fit_transform((X + 1000).astype(np.float32), y)
    assert found.dtype == np.float32
    assert_allclose(found, expected, atol=1e-3 * expected.max())


def test_wide_sparse_rows_stay_sparse():
    rows = np.repeat(np.arange(2000), 2)
    y = np.arange(2000) % 2
    columns = np.column_stack([y, np.arange(2000) * 500 + 2]).ravel()
    X = sparse.csr_matrix((np.ones(4000), (rows, columns)))  # 16 GB if dense
    model = LogisticRegression(solver="liblinear").fit(X, y)
    why = KSDExplainer(model).fit(X, y).explain(X[:4])
    assert_array_equal(why.indices[:, 0], range(4))


def test_empty_texts_do_not_explain_everything():
    X, y = texts()
    X[:3] = ["", "?", ":)"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=100))
    explainer = KSDExplainer(model, gamma=1).fit(X[:70], y[:70])
    assert explainer.explain(X[70:]).indices.min() >= 3


@pytest.mark.filterwarnings("ignore:.*chance")
def test_explanation_depends_on_the_weights_of_a_text_model():
    X, y = texts(300)
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(X[:250], y[:250])
    before = KSDExplainer(model).fit(X[:250], y[:250]).explain(X[250:])
    model[-1].coef_ = np.random.default_rng(0).permuted(model[-1].coef_, axis=1)
    explainer = KSDExplainer(model).fit(X[:250], y[:250])
    after = explainer.explain(X[250:], before.labels)
    assert (before.indices == after.indices).mean() < 0.6


def test_discrepancy_grows_as_the_data_shifts():
    X, y = blobs(600)
    explainer = KSDExplainer(LogisticRegression()).fit(X[:300], y[:300])
    values = [explainer.discrepancy(X[300:] + shift, y[300:]) for shift in (0, 1, 2)]
    assert values == sorted(values)


@pytest.mark.parametrize("scale", [1, 1000])
def test_mislabel_scores_find_flipped_labels(scale):
    X, y = blobs(300)
    flipped = np.arange(300) < 30
    model = LogisticRegression(solver="newton-cg")
    explainer = KSDExplainer(model).fit(X * scale, (y + flipped) % 3)
    assert roc_auc_score(flipped, explainer.mislabel_scores()) > 0.9


@pytest.mark.parametrize(
    "model",
    [
        GaussianNB(),
        KNeighborsClassifier(),
        KNeighborsClassifier(1),
        DecisionTreeClassifier(random_state=0),
        RandomForestClassifier(10, random_state=0),
    ],
    ids=repr,
)
def test_mislabel_scores_refine_one_minus_p(model):
    X, y = blobs(400)
    flipped = np.arange(400) < 40
    y = (y + flipped) % 3
    doubt = 1 - model.fit(X, y).predict_proba(X)[np.arange(400), y]
    scores = KSDExplainer(model).fit(X, y).mislabel_scores()
    assert np.diff(doubt[np.argsort(scores)]).min() > -1e-12
    assert roc_auc_score(flipped, scores) >= max(roc_auc_score(flipped, doubt), 0.93)


@pytest.mark.parametrize("noise", [1, 3])
def test_balanced_class_weights_are_not_taken_for_a_poor_model(noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3300, 8))
    risk = X[:, 0] + X[:, 1] + noise * rng.normal(size=3300)
    y = risk > np.quantile(risk, 0.95)
    model = LogisticRegression(class_weight="balanced")
    explainer = KSDExplainer(model).fit(X[300:], y[300:])
    assert explainer.score(X[:300]) > 0.75
    assert np.bincount(explainer.explain(X[:300]).indices[:, 0]).max() < 8


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_modest_net_still_traces_rows_to_their_source():
    X, y = make_classification(
        2000, 30, n_informative=12, n_classes=8, class_sep=1.2, random_state=0
    )
    net = MLPClassifier((32,), max_iter=40, random_state=0).fit(X, y)
    assert 0.5 < net.score(X, y) < 0.68
    assert hit_rate(KSDExplainer(net).fit(X, y), noise=0.1) >= 0.99


@pytest.mark.filterwarnings("ignore:.*chance")
def test_a_broken_model_does_not_hide_behind_plausible_neighbours():
    X, y = load_digits(return_X_y=True)
    model = LogisticRegression(C=1e-3, max_iter=500).fit(X[100:], y[100:])
    before = KSDExplainer(model).fit(X[100:], y[100:]).explain(X[:100])
    model.coef_ = np.random.default_rng(0).permuted(model.coef_, axis=1)
    after = KSDExplainer(model).fit(X[100:], y[100:]).explain(X[:100])
    assert (before.indices[:, :, None] == after.indices[:, None]).any(2).mean() < 0.2


@pytest.mark.parametrize("value", [1e3, 1e12])
@pytest.mark.parametrize(
    "model", [LogisticRegression(), GaussianNB(), DecisionTreeClassifier()], ids=repr
)
def test_one_wild_training_value_spoils_no_other_explanation(model, value):
    X, y = blobs(400)
    X = X.astype(np.float32)
    expected = KSDExplainer(model.fit(X, y)).fit(X, y).explain(X[1:] + 0.1).indices
    X[0, 0] = value
    found = KSDExplainer(model).fit(X, y).explain(X[1:] + 0.1).indices
    assert (found[:, 0] == expected[:, 0]).mean() > 0.95


def test_float32_tells_apart_the_rows_that_share_a_sentinel():
    X, y = blobs(400)
    X[:30, 0] = 999_999
    X = X.astype(np.float32)
    model = LogisticRegression().fit(X[30:], y[30:])
    model.coef_[:, 0] = 0
    why = KSDExplainer(model).fit(X, y).explain(X[:30], y[:30])
    assert (why.indices[:, 0] == np.arange(30)).mean() > 0.9


def test_distances_that_overflow_are_refused():
    X, y = blobs()
    with pytest.raises(ValueError, match="overflow float64"):
        KSDExplainer(LogisticRegression()).fit(X, y).explain(X[:1] * 1e200)


def test_best_gamma_lies_inside_a_wide_grid():
    X, y = load_digits(return_X_y=True)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[:600], y[:600])
    grid = {"kernel": ["rbf", "imq"], "gamma": np.logspace(-6, 3, 10)}
    serial, parallel = (
        GridSearchCV(KSDExplainer(model), grid, cv=2, n_jobs=n_jobs).fit(
            X[:600], y[:600]
        )
        for n_jobs in (1, 2)
    )
    assert 1e-5 < serial.best_params_["gamma"] < 1e2
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in (serial, parallel)))
    assert_array_equal(parallel.best_estimator_.estimator_[-1].coef_, model[-1].coef_)


def test_parallel_search_around_a_net_defined_in_a_script():
    script = Path(__file__).with_name("search_script.py")
    subprocess.run([sys.executable, script], check=True)


def test_regressor_is_refused():
    with pytest.raises(ValueError, match="needs a classifier"):
        KSDExplainer(LinearRegression()).fit(*blobs())
