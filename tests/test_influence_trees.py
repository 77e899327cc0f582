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


@each([BOOSTERS[1], BOOSTERS[4]])
def test_a_boosted_regressors_scores_sum_to_its_prediction(estimator):
    explainer = InfluenceExplainer(estimator).fit(X, numbers, weights)
    total = explainer.transform(queries).sum(axis=1) + np.average(numbers, 0, weights)
    assert_allclose(total, explainer.estimator_.predict(queries), atol=1e-5)


@pytest.mark.parametrize("target", ["output", "loss"])
@each(FORESTS[2:4] + BOOSTERS)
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
