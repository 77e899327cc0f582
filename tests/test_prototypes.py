"""Both selectors, against brute force and on awkward data."""

import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, convnet, images, people, texts, train
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, load_digits, make_blobs, make_moons
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import pairwise_distances, roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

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


def test_a_sample_keeps_a_rare_class_whole(monkeypatch):
    monkeypatch.setattr(selector, "EXACT_ROWS", 100)
    X = np.append(np.random.default_rng(0).normal(size=5000), [20, 21, 22, 23, 24])
    found = PrototypeSelector(2).fit(X[:, None], X > 10)
    assert 22 in X[found.prototype_indices_]


@every_method
@pytest.mark.parametrize(("n", "labelled"), [(100_000, False), (500, True)])
def test_gross_outliers_are_the_first_criticisms(method, n, labelled, monkeypatch):
    monkeypatch.setattr(selector, "EXACT_ROWS", 2000)
    X, y = make_blobs(n, 4, center_box=(-3, 3), random_state=0)
    y = y if labelled else None
    clean = PrototypeSelector(method=method).fit(X, y)
    queries = X[:300].copy()
    X[[311, 333, 444], [0, 0, 2]] = 1e6, 1e6, -60
    found = PrototypeSelector(method=method).fit(X, y)
    assert found.criticism_indices_[0] in {311, 333}
    assert found.criticism_indices_[1] == 444
    assert not {311, 333, 444} & set(found.prototype_indices_)
    assert_allclose(found.score(queries), clean.score(queries), rtol=0.1)


@pytest.mark.parametrize("metric", ["mmd", "local_mmd"])
def test_graph_selector_picks_a_gross_outlier(metric):
    X, y = make_blobs(2000, 8, center_box=(-3, 3), random_state=0)
    X[1555] += 50
    assert GraphInfluenceSelector(metric=metric).fit(X, y).indices_[0] == 1555


def survey(n=3000):
    """Few distinct rows, with the rarer answer sorted first, and each row's chance."""
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(n, 4))
    chance = np.where(X[:, 0] & X[:, 1], 0.8, 0.15)
    y = rng.random(n) < chance
    order = np.argsort(~y, kind="stable")
    return X[order], y[order], chance[order]


@every_method
def test_equal_rows_take_the_label_that_most_of_them_have(method):
    X, y, chance = survey()
    assert_array_equal(
        PrototypeSelector(16, method=method).fit(X, y).predict(X), chance > 0.5
    )
    assert PrototypeSelector(8, method=method).fit(X, y).score(X, y) > 0.65


def test_equal_rows_see_a_fair_sample_of_one_another():
    X, y, chance = survey()
    found = GraphInfluenceSelector(metric="label").fit(X, y)
    assert roc_auc_score(y != (chance > 0.5), found.scores_) > 0.98
    assert (y != (chance > 0.5))[found.indices_].all()
    assert len(np.unique(X[found.indices_], axis=0)) == 10


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_rows_repeated_under_the_opposite_label(order):
    X, y = make_blobs(200, 4, centers=2, random_state=0)
    rows, labels = np.vstack([X, X[:5]])[order], np.append(y, 1 - y[:5])[order]
    wrong = set(np.flatnonzero((np.arange(205) >= 200)[order]))
    found = GraphInfluenceSelector(5, metric="label").fit(rows, labels)
    assert set(found.indices_) == wrong
    assert not wrong & set(PrototypeSelector(200).fit(rows, labels).prototype_indices_)


def test_equal_rows_are_different_nodes_of_a_given_graph():
    ring = np.roll(np.eye(9), 1, axis=1)
    found = GraphInfluenceSelector(2, metric="label")
    found.fit(np.ones((9, 1)), np.arange(9) == 4, graph=ring + ring.T)
    assert found.indices_[0] == 4


@pytest.mark.parametrize(("rows_each", "spread"), [(4, 1), (2, 1), (4, 30)])
def test_many_small_integer_classes_are_classes(rows_each, spread):
    X, y = make_blobs(
        100 * rows_each, 10, centers=100, cluster_std=spread, random_state=0
    )
    y = 7 * y + 3
    by_number, by_name = (
        PrototypeSelector(100).fit(X, labels).predict(X)
        for labels in (y, np.char.zfill(y.astype(str), 3))
    )
    assert_array_equal(by_number, by_name.astype(int))


def test_a_whole_number_quantity_is_no_set_of_classes():
    X = np.random.default_rng(0).normal(size=(1000, 4))
    for rows, target in load_diabetes(return_X_y=True), (X, np.round(50 + 9 * X[:, 0])):
        found = PrototypeSelector().fit(rows, target.astype(int))
        assert found.classes_ is None
        assert_array_equal(
            found.prototype_indices_, PrototypeSelector().fit(rows).prototype_indices_
        )
    declared = pd.Series(target, dtype="category")
    assert len(PrototypeSelector().fit(rows, declared).classes_) == len(set(target))


@pytest.mark.parametrize("Selector", [PrototypeSelector, GraphInfluenceSelector])
def test_a_raw_mixed_frame_needs_no_model(Selector):
    frame, answers = people()
    frame["joined"] = pd.to_datetime(np.arange(150) % 37, unit="D")
    frame["name"] = frame.index
    by_hand = np.column_stack(
        [
            frame["age"],
            frame["income"].fillna(frame["income"].mean()),
            np.arange(150) % 37,
            frame["owner"],
            frame["income"].isna(),
            pd.get_dummies(frame["town"], dummy_na=True),
        ]
    ).astype(float)
    expected = Selector().fit_transform(by_hand, answers)
    cells = frame.astype(object).where(frame.notna(), None)
    for rows in pl.DataFrame(cells.to_dict("list")), cells.to_numpy(), frame:
        found = Selector().fit(rows, answers)
        assert_allclose(found.transform(rows), expected, atol=1e-9)
    table = found.explain(frame[:2].assign(town="Derry")).to_frame()
    assert_array_equal(table["age"], frame.loc[table["row"], "age"])
    assert_array_equal(table["name"], table["row"])


def test_many_categories_stay_sparse():
    codes = np.arange(3000) % 1000
    frame = pd.DataFrame({"shop": pd.Categorical(codes), "size": np.arange(3000) % 7})
    by_hand = np.column_stack([np.eye(1000)[codes], frame["size"]])
    found = PrototypeSelector(3, 0, method="mmd").fit(frame)
    assert sparse.issparse(found._points.X)
    by_hand[:, -1] /= by_hand[:, -1].std()
    expected = rbf_kernel(by_hand[:50], by_hand[found.prototype_indices_], found.gamma_)
    assert_allclose(found.transform(frame[:50]), expected)


@pytest.mark.parametrize("Selector", [PrototypeSelector, GraphInfluenceSelector])
@pytest.mark.parametrize("is_fitted", [True, False])
def test_a_transformer_is_applied(Selector, is_fitted, tmp_path):
    columns = make_column_transformer(
        (StandardScaler(), ["age"]), (OneHotEncoder(), ["town"])
    )
    for transformer, (rows, labels) in [
        (make_pipeline(StandardScaler(), PCA(2)), (X, y)),
        (TfidfVectorizer(), texts()),
        (columns, people()),
    ]:
        points = clone(transformer).fit(rows).transform(rows)
        given = transformer.fit(rows) if is_fitted else transformer
        found = Selector(estimator=given, memory=tmp_path).fit(rows, labels)
        expected = Selector().fit_transform(points, labels)
        for each in found, pickle.loads(pickle.dumps(found)):
            assert_allclose(each.transform(rows), expected, atol=1e-9)


@pytest.mark.parametrize("Selector", [PrototypeSelector, GraphInfluenceSelector])
@pytest.mark.parametrize("estimator", [None, KNeighborsClassifier(), PCA(3)])
def test_output_index_chooses_a_column_of_y(Selector, estimator):
    both = np.column_stack([X[:, 0] > 0, y])
    found = Selector(estimator=estimator, output_index=1).fit(X, both)
    expected = Selector(estimator=estimator).fit(X, y)
    assert_allclose(found.transform(X, both), expected.transform(X, y))
    assert found.score(X, both) == expected.score(X, y)
    assert_array_equal(found.explain(X, both).labels, y)
    with pytest.raises(ValueError, match="output_index, from 0 to 1"):
        expected.fit(X, both)


def test_bad_rows_and_labels_name_a_way_on():
    with pytest.raises(ValueError, match=r"estimator=TfidfVectorizer\(\)"):
        PrototypeSelector().fit(texts()[0])
    with pytest.raises(ValueError, match="y has missing values"):
        PrototypeSelector().fit(X, ["a", None] * 30)


def test_the_plot_shows_the_share_of_rows_nearest_to_each_prototype():
    found = PrototypeSelector(6).fit(X, y)
    rows = X / X.std(axis=0)
    nearest = pairwise_distances(rows, rows[found.prototype_indices_]).argmin(axis=1)
    written = [text.get_text() for text in found.plot().texts]
    assert [text for text in written if text.endswith("%)")] == [
        f"{count} rows ({count / 60:.0%})" for count in np.bincount(nearest)
    ]


def test_large_data_without_pynndescent(monkeypatch):
    X, _ = blobs(300, n_features=9)
    expected = GraphInfluenceSelector().fit(X).scores_
    monkeypatch.setitem(sys.modules, "pynndescent", None)
    monkeypatch.setattr(graph, "EXACT_NEIGHBOR_ROWS", 100)
    assert_allclose(GraphInfluenceSelector().fit(X).scores_, expected)
    monkeypatch.setattr(graph, "_BRUTE_FORCE_ROWS", 200)
    assert len(GraphInfluenceSelector().fit(X[:, :8]).indices_) == 10
    with pytest.raises(ImportError, match=r'pip install "skxai\[neighbors\]"'):
        GraphInfluenceSelector().fit(X)


def test_approximate_neighbours_and_means_are_close(monkeypatch):
    pytest.importorskip("pynndescent")
    X, _ = blobs(5000, n_features=9)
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
        PrototypeSelector(4, scale=False).fit_transform(hidden),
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


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_raw_column_beside_components_or_percentages_is_rescaled(unit):
    rng = np.random.default_rng(0)
    components = PCA().fit_transform(rng.normal(size=(300, 6)) * np.arange(1, 7))
    percentages = rng.uniform(0, 100, (300, 38))
    raw = rng.uniform(size=(300, 1))
    for shared, small in (components, unit), (percentages, min(unit, 1)):
        selector = PrototypeSelector(5).fit(np.hstack([shared, raw * small]))
        spreads = np.hstack([shared, raw * small]).std(axis=0) / selector.scale_
        assert spreads[-1] == pytest.approx(np.median(spreads), rel=0.2)


@pytest.mark.parametrize("Selector", [PrototypeSelector, GraphInfluenceSelector])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_matrix])
def test_infinity_is_a_boosters_most_extreme_value(Selector, convert):
    rows = X.copy()
    rows[:20, 0] = np.inf
    labels = np.isinf(rows[:, 0])
    model = LGBMClassifier(n_estimators=3, min_child_samples=3, verbose=-1)
    found = Selector(8, estimator=model).fit(convert(rows), labels)
    extreme = rows[:1].copy()
    extreme[0, 0] = rows[20:, 0].max() + np.ptp(rows[20:, 0]) / 10
    assert_allclose(
        found.transform(convert(rows[:1])), found.transform(convert(extreme)), atol=0.1
    )
    assert found.to_frame()["n_rows"].sum() == len(rows)


@pytest.mark.parametrize(("gamma", "n_classes"), [(0.3, 1), (0.3, 3), (1e-5, 1)])
def test_screening_in_single_precision_changes_no_pick(gamma, n_classes):
    rng = np.random.default_rng(0)
    # Each row has a twin that single precision cannot tell from it.
    rows = np.tile(rng.normal(size=(1024, 5)), (2, 1)) + 1e-7 * rng.normal(
        size=(2048, 5)
    )
    labels = np.tile(np.arange(1024) % n_classes, 2)
    K = np.exp(-gamma * cdist(rows, rows, "sqeuclidean")) * (labels[:, None] == labels)
    means, picks = K.mean(axis=1), []
    for size in range(1, 13):
        gains = means - K[picks].sum(axis=0) / size
        gains[picks] = -np.inf
        picks.append(gains.argmax())
    selector = PrototypeSelector(12, 0, method="mmd", gamma=gamma, scale=False)
    found = selector.fit(rows, labels).prototype_indices_
    # Under a flat kernel, twins differ by less than double precision's rounding.
    period = 2048 if gamma > 0.1 else 1024
    assert_array_equal(found % period, np.array(picks) % period)
