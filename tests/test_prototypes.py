"""Both selectors, against brute force and on awkward data."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, convnet, images, people, texts, train
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from sklearn.datasets import load_digits, make_blobs, make_moons
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import pairwise_distances, roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skxai
from skxai import GraphInfluenceSelector, PrototypeSelector
from skxai._prototypes import critic, graph, selector
from skxai.metrics import mmd

X, y = blobs(60)
K = rbf_kernel(X, gamma=0.1)
every_method = pytest.mark.parametrize("method", ["auto", "mmd", "graph"])


def squared_mmd(K, a, b):
    return K[np.ix_(a, a)].mean() - 2 * K[np.ix_(a, b)].mean() + K[np.ix_(b, b)].mean()


def greedy(objective, candidates, n):
    picks = []
    for _ in range(n):
        picks.append(
            max(set(candidates) - set(picks), key=lambda i: objective([*picks, i]))
        )
    return picks


def test_mmd_matches_the_definition():
    expected = np.sqrt(squared_mmd(K, range(60), [3, 7, 7]))
    assert_allclose(mmd(X, X[[3, 7]], weights=[1, 2], gamma=0.1), expected)
    big = np.tile(X, (20, 1))
    assert_allclose(mmd(sparse.csr_array(big), X[[3, 7, 7]], gamma=0.1), expected)


@pytest.mark.parametrize("labels", [None, y])
def test_greedy_picks_match_brute_force(labels):
    found = PrototypeSelector(7, 4, method="mmd", gamma=0.1).fit(X, labels)
    local = K if labels is None else K * (y[:, None] == y)
    prototypes = greedy(
        lambda picks: -squared_mmd(local, range(60), picks), range(60), 7
    )
    assert_array_equal(found.prototype_indices_, prototypes)

    witness = np.abs(local.mean(axis=1) - local[:, prototypes].mean(axis=1))
    criticisms = greedy(
        lambda picks: (
            witness[picks].sum() + np.linalg.slogdet(K[np.ix_(picks, picks)])[1]
        ),
        set(range(60)) - set(prototypes),
        4,
    )
    assert_array_equal(found.criticism_indices_, criticisms)


@pytest.mark.parametrize("metric", ["mmd", "local_mmd"])
def test_leave_out_mmd_and_the_filter_match_brute_force(metric):
    found = GraphInfluenceSelector(
        metric=metric, n_neighbors=4, n_hops=2, gamma=0.1
    ).fit(X, y)
    neighbourhoods = np.argsort(pairwise_distances(X))[:, :5]
    signal, A = np.empty(60), np.zeros((60, 60))
    for i, gone in enumerate(neighbourhoods):
        rows = np.flatnonzero((y == y[i]) | (metric == "mmd"))
        signal[i] = np.sqrt(squared_mmd(K, rows, np.setdiff1d(rows, gone)))
        A[i, gone[1:]] = 1 / 4
    assert_allclose(found.signal_, signal)
    assert_allclose(
        found.scores_, np.abs(signal - (A + A @ A) @ signal / 2), atol=1e-10
    )


def test_default_beats_mmd_critic_and_random_rows_and_stays_typical():
    X, y = load_digits(return_X_y=True)
    rows, held_out = (X[:1200], y[:1200]), (X[1200:], y[1200:])
    auto, critic = (PrototypeSelector(30, method=m).fit(*rows) for m in ("auto", "mmd"))
    chosen = auto.prototype_indices_
    neighbours = KNeighborsClassifier(1).fit(X[chosen], y[chosen])
    assert_array_equal(auto.predict(held_out[0]), neighbours.predict(held_out[0]))
    assert auto.score(*held_out) > critic.score(*held_out)
    assert mmd(rows[0], X[chosen], weights=auto.weights_) < mmd(rows[0], X[:1200:40])


@every_method
def test_weights_score_and_explain(method):
    found = PrototypeSelector(6, method=method, gamma=0.1).fit(X)
    distances = pairwise_distances(X, X[found.prototype_indices_])
    best = minimize(
        lambda w: mmd(X, X[found.prototype_indices_], weights=w, gamma=0.1),
        np.ones(6),
        bounds=[(0, None)] * 6,
    ).x
    assert_allclose(found.weights_, best / best.sum(), atol=2e-3)
    assert_allclose(found.score(X), -distances.min(axis=1).mean(), rtol=1e-6)
    assert_allclose(found.transform(X), K[:, found.prototype_indices_])
    assert_array_equal(
        found.explain(X).indices, found.prototype_indices_[np.argsort(distances)[:, :3]]
    )


def test_y_limits_an_explanation_to_a_class():
    names = np.array(["a", "b", "c"])[y]
    table = PrototypeSelector(6).fit(X, names).explain(X[:5], ["b"] * 5).to_frame()
    assert set(table["row_label"]) == set(table["label"]) == {"b"}


def test_a_criticism_shows_a_small_missed_cluster():
    X, y = make_blobs([100, 100, 6], centers=[[0, 0], [10, 0], [5, 30]], random_state=0)
    found = PrototypeSelector(2, 3, method="mmd").fit(X)
    assert set(y[found.prototype_indices_]) == {0, 1}
    assert 2 in y[found.criticism_indices_]


@every_method
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "imq", "linear"])
def test_duplicates_constant_columns_and_a_class_of_one(method, container, kernel):
    rows = np.column_stack([np.tile(X[:8], (5, 1)), np.ones(40)])
    labels = np.tile(y[:8], 5)
    rows, labels = np.vstack([rows, np.zeros(7)]), np.append(labels, 9)
    found = PrototypeSelector(5, 4, method=method, kernel=kernel).fit(
        container(rows), labels
    )
    picks = np.append(found.prototype_indices_, found.criticism_indices_)
    assert len(np.unique(rows[picks], axis=0)) == 9
    assert_allclose(found.weights_.sum(), 1)
    if method == "auto":
        assert 40 in found.prototype_indices_
    with pytest.raises(
        ValueError, match="cannot pick 10 rows from n_samples=41, of which 9"
    ):
        found.set_params(n_criticisms=5).fit(container(rows))
    assert not len(
        found.set_params(n_criticisms=0).fit(container(rows)).criticism_indices_
    )


@every_method
@pytest.mark.parametrize(
    "convert",
    [sparse.csr_matrix, pd.DataFrame, lambda X: X + 1e7, lambda X: X.reshape(-1, 2, 3)],
)
def test_containers_and_offsets_change_nothing(method, convert):
    expected, found = (
        PrototypeSelector(6, method=method, batch_size=7).fit(rows, y)
        for rows in (X, convert(X))
    )
    assert_array_equal(found.prototype_indices_, expected.prototype_indices_)
    assert_allclose(found.transform(convert(X)), expected.transform(X), atol=1e-7)


def test_sparse_text_with_empty_messages():
    messages, labels = texts()
    messages[0] = "?"
    pipeline = make_pipeline(TfidfVectorizer(), PrototypeSelector(8)).fit(
        messages, labels
    )
    assert 0 not in pipeline[-1].prototype_indices_
    assert pipeline.score(messages, labels) > 0.9
    assert messages[1] in repr(skxai.explain(pipeline, messages[1:2]))


def test_a_large_data_set_is_sampled_with_every_class(monkeypatch):
    monkeypatch.setattr(selector, "EXACT_ROWS", 100)
    X, y = make_blobs([3000, 1000, 1], random_state=0)
    found = PrototypeSelector(3).fit(X, y)
    assert_array_equal(y[found.prototype_indices_], [0, 1, 2])


def test_approximate_neighbours_and_means_are_close(monkeypatch):
    X, _ = blobs(5000)
    exact = GraphInfluenceSelector().fit(X)
    monkeypatch.setattr(graph, "EXACT_NEIGHBOR_ROWS", 100)
    monkeypatch.setattr(critic, "EXACT_ROWS", 100)
    approximate = GraphInfluenceSelector().fit(X)
    assert exact.graph_.multiply(approximate.graph_).sum() > 0.98 * 50_000
    assert np.corrcoef(exact.scores_, approximate.scores_)[0, 1] > 0.95


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_rows_are_compared_at_a_models_layer():
    net = MLPClassifier((5,), random_state=0).fit(X, y)
    hidden = np.maximum(X @ net.coefs_[0] + net.intercepts_[0], 0)
    assert_allclose(
        PrototypeSelector(4, estimator=net).fit_transform(X),
        PrototypeSelector(4).fit_transform(hidden),
    )

    pixels, labels = images()
    found = PrototypeSelector(3, 2, estimator=train(convnet(), pixels, labels)).fit(
        pixels, labels
    )
    assert found.score(pixels, labels) == 1
    assert len(found.plot().images) == 5

    frame, answers = people()
    found = PrototypeSelector(
        8, estimator=HistGradientBoostingClassifier(max_iter=3)
    ).fit(frame, answers)
    written = [text.get_text() for text in found.plot().texts]
    assert {"Prototypes", "Criticisms", f"row id{found.prototype_indices_[0]}"} <= set(
        written
    )


@pytest.mark.parametrize(
    ("method", "labelled"),
    [("auto", True), ("mmd", True), ("mmd", False)],
)
def test_best_gamma_lies_inside_a_wide_grid(method, labelled):
    X, y = load_digits(return_X_y=True)
    search = GridSearchCV(
        PrototypeSelector(20, 0, method=method), {"gamma": np.logspace(-8, 1, 10)}, cv=2
    )
    search.fit(X[:800], y[:800] if labelled else None)
    scores = search.cv_results_["mean_test_score"]
    assert scores.max() > max(scores[0], scores[-1])


@pytest.mark.parametrize(
    ("Selector", "size"),
    [(PrototypeSelector, "n_prototypes"), (GraphInfluenceSelector, "n_select")],
)
def test_in_the_middle_of_a_searched_pipeline(Selector, size):
    X, y = make_moons(300, noise=0.1, random_state=0)
    pipeline = make_pipeline(StandardScaler(), Selector(), LogisticRegression(C=100))
    key = f"{Selector.__name__.lower()}__{size}"
    search = GridSearchCV(pipeline, {key: [1, 20]}, cv=3).fit(X, y)
    assert search.best_params_ == {key: 20}
    assert search.best_score_ > 0.95
    assert skxai.explain(search, X[:2]).indices.shape == (2, 3)
    assert (
        make_pipeline(Selector(20), Ridge(1e-3))
        .fit(X, X[:, 0] ** 2)
        .score(X, X[:, 0] ** 2)
        > 0.9
    )


def test_label_metric_finds_flipped_labels():
    X, y = blobs(300)
    flipped = np.arange(300) < 20
    found = GraphInfluenceSelector(metric="label").fit(X, (y + flipped) % 3)
    assert roc_auc_score(flipped, found.scores_) > 0.95


def test_boundary_metric_picks_rows_on_the_decision_surface_far_apart():
    X = np.random.default_rng(0).uniform(-1, 1, size=(600, 2))
    model = LogisticRegression(C=1000).fit(X, X[:, 0] > 0)
    found = GraphInfluenceSelector(5, metric="boundary", estimator=model).fit(X)
    assert np.abs(X[found.indices_, 0]).max() < 0.1
    assert not found.graph_[found.indices_][:, found.indices_].nnz


def test_own_metric_on_a_weighted_graph_with_an_isolated_node():
    edges = np.array([[5, 1, 3, 0], [1, 0, 0, 0], [3, 0, 0, 0], [0, 0, 0, 0]])
    found = GraphInfluenceSelector(4, metric=lambda X, y, graph: X[:, 0])
    for adjacency in edges, sparse.coo_matrix(edges):
        found.fit([[0.0], [4], [8], [100]], graph=adjacency)
        assert_allclose(found.scores_, [7, 4, 8, 0])
        assert_array_equal(found.indices_, [2, 1, 3, 0])


def test_autoencoder_picks_one_node_of_each_community():
    rng = np.random.default_rng(0)
    community = np.repeat(range(4), [90, 50, 30, 30])
    edges = rng.random((200, 200)) < np.where(
        community[:, None] == community, 0.2, 0.002
    )
    edges[0] = edges[:, 0] = False
    features = rng.normal(size=(200, 20)) + np.eye(20)[community]
    found = GraphInfluenceSelector(4, metric="autoencoder").fit(
        features, graph=edges | edges.T
    )
    assert sorted(community[found.indices_]) == [0, 1, 2, 3]
    assert found.scores_[0] == 0


@pytest.mark.parametrize(
    ("params", "fit_params", "message"),
    [
        ({"metric": "label"}, {}, "needs class labels"),
        ({"metric": "boundary"}, {}, "needs a classifier"),
        ({"metric": lambda *_: [1]}, {}, r"each of the 60 rows.*\(1,\)"),
        ({}, {"graph": np.ones((5, 2))}, r"shape \(60, 60\)"),
        ({}, {"graph": -np.ones((60, 60))}, "Negative"),
        ({"n_select": 61}, {}, "cannot pick 61 rows"),
    ],
)
def test_refusals(params, fit_params, message):
    with pytest.raises(ValueError, match=message):
        GraphInfluenceSelector(**params).fit(X, **fit_params)
