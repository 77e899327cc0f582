"""Influence for tree models, against their predictions and real refits."""

import numpy as np
import pytest
from helpers import blobs, people
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import ensemble, tree
from sklearn.base import clone, is_classifier
from sklearn.metrics import roc_auc_score

from skxai import InfluenceExplainer

X, labels = blobs(300)
numbers = X[:, 0] + X[:, 1] ** 2 + labels
weights = np.random.default_rng(0).uniform(0.5, 2, 300)
queries = X[:8] + 0.3

FORESTS = [
    tree.DecisionTreeClassifier(min_samples_leaf=5, class_weight={0: 3, 1: 1, 2: 1}),
    tree.DecisionTreeRegressor(min_samples_leaf=3),
    ensemble.RandomForestClassifier(20, class_weight="balanced_subsample", max_depth=4),
    ensemble.RandomForestRegressor(20, max_samples=0.7),
    ensemble.ExtraTreesClassifier(20),
    ensemble.ExtraTreesRegressor(20),
    ensemble.RandomForestRegressor(10, criterion="absolute_error", min_samples_leaf=4),
    ensemble.RandomForestRegressor(20, monotonic_cst=[1, 0, -1, 0, 0, 0]),
]
BOOSTERS = [
    ensemble.GradientBoostingClassifier(n_estimators=20),
    ensemble.GradientBoostingRegressor(n_estimators=20),
    ensemble.GradientBoostingRegressor(n_estimators=20, loss="huber", subsample=0.8),
    ensemble.HistGradientBoostingClassifier(max_iter=20, class_weight="balanced"),
    ensemble.HistGradientBoostingRegressor(max_iter=20, l2_regularization=1),
]


def each(estimators):
    seeded = [estimator.set_params(random_state=0) for estimator in estimators]
    return pytest.mark.parametrize("estimator", seeded, ids=lambda e: type(e).__name__)


def y_for(estimator):
    return labels if is_classifier(estimator) else numbers


def output(model, X, explained):
    if is_classifier(model):
        return model.predict_proba(X)[np.arange(len(X)), explained]
    return model.predict(X)


@each(FORESTS)
def test_forest_scores_sum_to_the_prediction(estimator):
    y = y_for(estimator)
    explainer = InfluenceExplainer(estimator).fit(X, y, weights)
    explained = explainer.estimator_.predict(queries)
    truth = y[:, None] == explained if is_classifier(estimator) else y
    assert_allclose(
        explainer.transform(queries).sum(axis=1) + np.average(truth, 0, weights),
        output(explainer.estimator_, queries, explained),
    )


def test_a_constrained_classifiers_scores_sum_to_its_probability():
    y = labels % 2
    model = ensemble.RandomForestClassifier(
        10, monotonic_cst=[1, -1] * 3, random_state=0
    )
    scores = InfluenceExplainer(model).fit(X, y).transform(X, np.ones(300, int))
    assert_allclose(
        scores.sum(axis=1) + y.mean(),
        model.fit(X, y).predict_proba(X)[:, 1],
        atol=1e-12,
    )


@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.parametrize("class_weight", [None, "balanced", "balanced_subsample"])
def test_forest_scores_are_shares_of_the_weights_that_the_trees_got(
    class_weight, bootstrap, monkeypatch
):
    given, fit = [], tree.DecisionTreeClassifier._fit

    def recording_fit(self, X, y, sample_weight, **params):
        given.append(sample_weight)
        return fit(self, X, y, sample_weight, **params)

    monkeypatch.setattr(tree.DecisionTreeClassifier, "_fit", recording_fit)
    model = ensemble.RandomForestClassifier(
        5, class_weight=class_weight, bootstrap=bootstrap, random_state=0
    )
    model.fit(X, labels, weights)
    expected, is_class = np.zeros(300), labels == 1
    for part, own in zip(model.estimators_, given, strict=True):
        path = part.decision_path(queries[:1]).indices
        members = part.decision_path(X).toarray().T[path] * own
        region = next(
            m
            for m in [*members]
            if np.count_nonzero(m) <= 32 or (m == members[-1]).all()
        )
        expected += (
            region / region.sum() * (is_class - np.average(is_class, 0, weights))
        )
        if (region != (leaf := members[-1])).any():
            expected += leaf / leaf.sum() * (is_class - np.average(is_class, 0, region))
    scores = (
        InfluenceExplainer(model).fit(X, labels, weights).transform(queries[:1], [1])
    )
    assert_allclose(scores[0], expected / 5, atol=1e-12)


@pytest.mark.parametrize("index", [0, 1])
@each(
    [
        tree.DecisionTreeClassifier(max_depth=4, class_weight="balanced"),
        ensemble.RandomForestClassifier(10, class_weight="balanced_subsample"),
        ensemble.ExtraTreesRegressor(10, min_samples_leaf=3),
    ]
)
def test_one_output_of_several(estimator, index):
    Y = np.column_stack([X[:, 2] > 0, y_for(estimator)])
    model = clone(estimator).fit(X, Y)
    explainer = InfluenceExplainer(model, output_index=index).fit(X, Y)
    if is_classifier(model):
        scores = explainer.transform(queries, np.ones(8))
        expected = model.predict_proba(queries)[index][:, 1] - np.mean(Y[:, index] == 1)
    else:
        scores = explainer.transform(queries)
        expected = model.predict(queries)[:, index] - Y[:, index].mean()
    assert_allclose(scores.sum(axis=1), expected, atol=1e-12)


@each(FORESTS)
def test_wrong_training_data_is_named(estimator):
    y, order = y_for(estimator), np.random.default_rng(0).permutation(300)
    plain, weighted = clone(estimator).fit(X, y), clone(estimator).fit(X, y, weights)
    cases = [
        (plain, (X, y[order]), "other labels"),
        (plain, (X, y, weights), "without a sample_weight"),
        (weighted, (X, y), "sample_weight"),
        (
            plain,
            (X + np.random.default_rng(0).normal(size=X.shape), y),
            "do not hold these rows",
        ),
    ]
    if getattr(estimator, "bootstrap", False):
        cases.append((plain, (X[order], y[order]), "in this order"))
    for model, data, cause in cases:
        with pytest.warns(UserWarning, match=cause):
            explainer = InfluenceExplainer(model).fit(*data)
        assert np.isfinite(explainer.transform(queries)).all()
        assert np.isfinite(explainer.mislabel_scores()).all()


@each(FORESTS[2:4])
def test_pooled_effects_are_sums_of_single_ones(estimator):
    engine = InfluenceExplainer(estimator).fit(X, y_for(estimator))._engine
    pooling = np.random.default_rng(0).normal(size=(2, 8))
    expected = pooling @ engine.effects(queries, 0)
    assert_allclose(engine.pooled_effects(queries, pooling[None]), expected, atol=1e-12)


@each(FORESTS + BOOSTERS)
def test_removing_supporters_hurts_more_than_removing_random_rows(estimator):
    y = y_for(estimator)
    explainer = InfluenceExplainer(estimator, top_k=15).fit(X, y)
    why, model = explainer.explain(queries), explainer.estimator_

    def drop(i, rows):
        keep = np.setdiff1d(range(300), rows)
        twin = clone(estimator).fit(X[keep], y[keep])
        return (output(model, queries, why.labels) - output(twin, queries, why.labels))[
            i
        ]

    top = np.mean([drop(i, why.indices[i][why.scores[i] > 0]) for i in range(8)])
    random = np.mean(
        [drop(i, np.random.default_rng(i).choice(300, 15)) for i in range(8)]
    )
    assert top > random + 0.05


@pytest.mark.parametrize("target", ["output", "loss"])
@each(FORESTS[2:] + BOOSTERS)
def test_self_influence_is_the_diagonal(estimator, target):
    y = y_for(estimator)
    explainer = InfluenceExplainer(estimator, target=target).fit(X, y)
    assert_allclose(
        explainer.self_influence(), explainer.transform(X, y).diagonal(), atol=1e-12
    )


@each([e for e in FORESTS + BOOSTERS if is_classifier(e)])
def test_mislabel_scores_find_flipped_labels(estimator):
    flipped = np.arange(300) < 30
    explainer = InfluenceExplainer(estimator).fit(X, (labels + flipped) % 3)
    assert roc_auc_score(flipped, explainer.mislabel_scores()) > 0.88


@each(
    [
        ensemble.GradientBoostingClassifier(n_estimators=5, n_iter_no_change=2),
        ensemble.HistGradientBoostingClassifier(max_iter=5, early_stopping=True),
    ]
)
def test_early_stopping_rows_get_no_influence(estimator):
    explainer = InfluenceExplainer(estimator).fit(X, labels)
    idle = ~explainer.transform(X).any(axis=0)
    assert idle.sum() == 30
    twin = clone(estimator).fit(np.where(idle[:, None], X + 0.01, X), labels)
    assert_allclose(twin.predict_proba(X), explainer.estimator_.predict_proba(X))


def test_unseeded_validation_split_is_reported():
    model = ensemble.GradientBoostingClassifier(n_estimators=2, n_iter_no_change=2)
    with pytest.warns(UserWarning, match="integer random_state"):
        InfluenceExplainer(clone(model).fit(X, labels)).fit(X, labels)
    assert (~InfluenceExplainer(model).fit_transform(X, labels).any(axis=0)).sum() == 30


@each([FORESTS[2], BOOSTERS[0], BOOSTERS[3]])
def test_other_rows_are_reported(estimator):
    with pytest.warns(UserWarning, match="do not hold these rows"):
        InfluenceExplainer(clone(estimator).fit(X, labels)).fit(X[:200], labels[:200])


@each([FORESTS[2], BOOSTERS[0]])
def test_sparse_rows(estimator):
    explainer = InfluenceExplainer(clone(estimator).fit(X, labels))
    assert_allclose(
        explainer.fit_transform(sparse.csr_matrix(X), labels),
        explainer.fit_transform(X, labels),
    )


def test_frame_with_categories_and_gaps():
    frame, y = people()
    explainer = InfluenceExplainer(ensemble.HistGradientBoostingClassifier(max_iter=10))
    table = explainer.fit(frame, y).explain(frame[:20]).to_frame()
    agrees = (table["label"] == table["row_label"]).groupby(table["role"]).mean()
    assert agrees["supports"] > 0.9 > 0.6 > agrees["opposes"]
