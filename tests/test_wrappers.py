"""Influence through meta-estimators, against real refits of the whole."""

import pickle

import numpy as np
import pytest
from explainers import assert_close, logistic
from helpers import texts
from numpy.testing import assert_allclose, assert_array_equal
from refits import FoldColumn, refit_error, relative_error, table
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    StratifiedKFold,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import skxai
from skxai import InfluenceExplainer
from skxai._influence import calibration


def calibrated(estimator, **options):
    return CalibratedClassifierCV(estimator, **{"cv": FoldColumn()} | options)


def vote(*members, **options):
    named = [(f"m{i}", member) for i, member in enumerate(members)]
    if is_classifier(members[0]):
        return VotingClassifier(named, voting="soft", **options)
    return VotingRegressor(named, **options)


def in_logs(regressor):
    return TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp)


STIFF = logistic().set_params(C=0.02)
HAS_TEMPERATURE = "temperature" in str(CalibratedClassifierCV._parameter_constraints)
METHODS = ["sigmoid", "isotonic", *["temperature"] * HAS_TEMPERATURE]
CASES = [
    (FixedThresholdClassifier(logistic(), threshold=0.2), 2),
    (TunedThresholdClassifierCV(make_pipeline(StandardScaler(), logistic()), cv=2), 2),
    (in_logs(lm.Ridge()), 0),
    (TransformedTargetRegressor(lm.Ridge(), transformer=StandardScaler()), 0),
    (vote(logistic(), "drop", STIFF, weights=[1, 5, 3]), 3),
    (vote(lm.Ridge(), in_logs(lm.Ridge(50)), lm.PoissonRegressor(tol=1e-8)), 0),
    (OneVsRestClassifier(logistic()), 2),
    (OneVsRestClassifier(logistic()), 3),
    (OneVsRestClassifier(LinearSVC(C=0.1, tol=1e-8)), 3),
    *(
        (calibrated(logistic(), method=method, ensemble=ensemble), n_classes)
        for method in METHODS
        for ensemble in (True, False)
        for n_classes in (2, 3)
    ),
    (calibrated(SVC(gamma=0.1)), 2),
    (calibrated(LinearSVC(tol=1e-8)), 2),
    (calibrated(vote(logistic(), STIFF)), 3),
    (calibrated(OneVsRestClassifier(logistic())), 3),
    (OneVsRestClassifier(calibrated(logistic())), 3),
    (vote(calibrated(logistic()), OneVsRestClassifier(STIFF)), 3),
    (FixedThresholdClassifier(calibrated(vote(logistic(), STIFF)), threshold=0.7), 2),
    (in_logs(vote(lm.Ridge(), lm.HuberRegressor())), 0),
]


def each(cases):
    return pytest.mark.parametrize(
        ("estimator", "n_classes"), cases, ids=lambda x: type(x).__name__[:12]
    )


@each(CASES)
def test_against_refits(estimator, n_classes):
    X, y, queries = table(n_classes)
    if n_classes:
        y = np.array(["a", "b", "c"])[y]
    assert refit_error(estimator, X, y, queries) < 0.15


@each([CASES[2], (vote(logistic(), STIFF), 3), (calibrated(logistic()), 3)])
def test_sample_weights_reach_the_parts(estimator, n_classes):
    X, y, queries = table(n_classes)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    assert refit_error(estimator, X, y, queries, weights) < 0.15


@each([CASES[i] for i in (1, 2, 4, 7, 9, 13)])
def test_the_rest_of_the_contract(estimator, n_classes):
    X, y, queries = table(n_classes, n=120)
    explainer = InfluenceExplainer(estimator, n_subsets=10).fit(X, y)
    scores = explainer.transform(queries)
    assert_close(explainer.self_influence(), explainer.transform(X, y).diagonal())
    assert_close(pickle.loads(pickle.dumps(explainer)).transform(queries), scores)
    assert_close(explainer.set_params(batch_size=3).transform(queries), scores)
    assert_array_equal(explainer.explain(queries).indices[:, 0], scores.argmax(axis=1))
    # Single removals say little of how a step function answers to half the rows.
    is_stepped = getattr(estimator, "method", None) == "isotonic"
    assert explainer.score(queries) > (0 if is_stepped else 0.4)
    for rows in (X[::-1], y), (X, np.roll(y, 1)), (X[:80], y[:80]):
        with pytest.warns(UserWarning, match="not those it was trained on"):
            InfluenceExplainer(explainer.estimator_).fit(*rows)


@each([CASES[i] for i in (1, 4, 8, 9, 13)])
def test_mislabel_scores(estimator, n_classes):
    X, y, _ = table(n_classes)
    y = logistic().fit(X, y).predict(X)
    flipped = np.arange(len(y)) < 20
    explainer = InfluenceExplainer(estimator).fit(X, (y + flipped) % n_classes)
    assert roc_auc_score(flipped, explainer.mislabel_scores()) > 0.9


def test_loss_target():
    X, y, _ = table(3)
    estimator = vote(logistic(), STIFF)

    def loss(rows):
        proba = clone(estimator).fit(X[rows], y[rows]).predict_proba(X[:1] + 0.5)
        return log_loss(y[:1], proba, labels=[0, 1, 2])

    rows = np.arange(len(y))
    real = [loss(rows != i) - loss(rows) for i in range(8)]
    explainer = InfluenceExplainer(estimator, target="loss").fit(X, y)
    assert_close(explainer.transform(X[:1] + 0.5, y[:1])[0, :8], real, 0.05)


def test_a_threshold_chooses_the_class_that_is_explained():
    X, y, _ = table(2)
    inner = logistic().fit(X, y)
    wrapper = FixedThresholdClassifier(FrozenEstimator(inner), threshold=0.9).fit(X, y)
    decisions = wrapper.predict(X)
    assert (decisions != inner.predict(X)).sum() > 20
    explainer, plain = (InfluenceExplainer(m).fit(X, y) for m in (wrapper, inner))
    assert_array_equal(explainer.explain(X).labels, decisions)
    assert_close(explainer.transform(X), plain.transform(X, decisions))
    assert_close(explainer.parameter_influence([3]), plain.parameter_influence([3]))
    assert_close(
        explainer.perturbation_influence(X, [3, 5]),
        plain.perturbation_influence(X, [3, 5], decisions),
    )


def test_rows_that_only_tuned_a_threshold_score_zero():
    X, y, queries = table(2)
    unseeded = TunedThresholdClassifierCV(logistic(), cv=0.25, refit=False)
    explainer = InfluenceExplainer(unseeded).fit(X, y)
    used = explainer.transform(queries).any(axis=0)
    inner = explainer.estimator_.estimator_
    assert_allclose(logistic().fit(X[used], y[used]).coef_, inner.coef_, atol=1e-6)
    with pytest.raises(ValueError, match=r"TunedThreshold.*random_state.*clone"):
        InfluenceExplainer(clone(unseeded).fit(X, y)).fit(X, y)


@pytest.mark.parametrize("method", METHODS)
def test_a_frozen_classifier_is_explained_by_its_calibration_rows(method):
    X, y, queries = table(2, n=400)
    frozen = FrozenEstimator(KNeighborsClassifier(25).fit(X[:200], y[:200]))
    wrapper = CalibratedClassifierCV(frozen, method=method)
    assert refit_error(wrapper, X[200:], y[200:], queries) < 0.1


def test_or_by_its_training_rows():
    X, y, queries = table(2, n=400)
    frozen = FrozenEstimator(logistic().fit(X[:200], y[:200]))
    wrapper = CalibratedClassifierCV(frozen).fit(X[200:], y[200:])
    explainer = InfluenceExplainer(wrapper).fit(X[:200], y[:200])
    assert explainer.units_ == "change in log-odds, with the calibration held fixed"

    def refit(row):
        twin, keep = pickle.loads(pickle.dumps(wrapper)), np.arange(200) != row
        inner = logistic().fit(X[:200][keep], y[:200][keep])
        twin.calibrated_classifiers_[0].estimator = inner
        return twin

    assert relative_error(explainer, queries, refit) < 0.1
    with pytest.warns(UserWarning, match="not those it was trained on"):
        InfluenceExplainer(wrapper).fit(X[100:300], y[100:300])


def test_shuffled_folds_need_a_seed_or_an_unfitted_model():
    X, y, queries = table(2)
    wrapper = CalibratedClassifierCV(logistic(), cv=StratifiedKFold(shuffle=True))
    with pytest.raises(ValueError, match=r"Calibrated.*random_state.*clone"):
        InfluenceExplainer(clone(wrapper).fit(X, y)).fit(X, y)
    assert InfluenceExplainer(wrapper).fit(X, y).transform(queries).all()
    assert wrapper.cv.random_state is None


def test_a_large_isotonic_fit_ranks_by_a_sigmoid(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_ISOTONIC_ROWS", 100)
    X, y, queries = table(2)
    explainer = InfluenceExplainer(calibrated(logistic(), method="isotonic")).fit(X, y)
    assert explainer.units_.endswith("for ranking only")
    assert explainer.score(queries) > 0.4


def test_raw_text_through_a_search_of_wrappers():
    messages, labels = texts()
    members = [
        make_pipeline(TfidfVectorizer(), m) for m in (MultinomialNB(), logistic())
    ]
    search = GridSearchCV(CalibratedClassifierCV(vote(*members)), {"cv": [2, 3]}, cv=2)
    why = InfluenceExplainer(search).fit(messages, labels).explain(messages[:5])
    assert_array_equal(labels[why.indices[:, 0]], labels[:5])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@each(
    [
        (calibrated(RandomForestClassifier(20, random_state=0)), 2),
        (vote(logistic(), RandomForestClassifier(20)), 3),
        (TunedThresholdClassifierCV(HistGradientBoostingClassifier(max_iter=15)), 2),
        (OneVsRestClassifier(HistGradientBoostingClassifier(max_iter=10)), 3),
        (in_logs(MLPRegressor(hidden_layer_sizes=8, solver="lbfgs", alpha=5)), 0),
    ]
)
def test_trees_and_nets_inside(estimator, n_classes):
    X, y, queries = table(n_classes)
    explainer = InfluenceExplainer(estimator, n_subsets=15).fit(X, y)
    assert "," in explainer.units_
    assert explainer.score(queries) > 0.25


@pytest.mark.filterwarnings("ignore:.*probability:FutureWarning")
@pytest.mark.parametrize("n_classes", [2, 3])
def test_members_with_probabilities_of_their_own(n_classes):
    X, y, queries = table(n_classes)
    huber = lm.SGDClassifier("modified_huber", alpha=0.1, tol=None, max_iter=500)
    explainer = InfluenceExplainer(vote(SVC(probability=True), huber), n_subsets=15)
    assert explainer.fit(X, y).score(queries) > 0.4


class Clipped(lm.Ridge):
    def predict(self, X):
        return super().predict(X).clip(None, 1)


def test_each_refusal_is_short_and_its_advice_works():
    X, y, _ = table(2)
    numbers = table()[1]
    for Explainer, model, labels, words in [
        (InfluenceExplainer, KNeighborsClassifier(), y, "KSDExplainer"),
        (InfluenceExplainer, KNeighborsRegressor(), numbers, "LimeTabularExplainer"),
        (
            InfluenceExplainer,
            vote(logistic(), KNeighborsClassifier()),
            y,
            "KSDExplainer",
        ),
        (skxai.KSDExplainer, lm.Ridge(), numbers, "InfluenceExplainer"),
        (skxai.KSDExplainer, KNeighborsRegressor(), numbers, "LimeTabularExplainer"),
        (skxai.TracInExplainer, SVC(), y, "InfluenceExplainer"),
        (
            skxai.TracInExplainer,
            vote(logistic(), KNeighborsClassifier()),
            y,
            "KSDExplainer",
        ),
    ]:
        with pytest.raises(ValueError, match=words) as caught:
            Explainer(model).fit(X, labels)
        assert len(str(caught.value)) < 200
        assert len(getattr(skxai, words)(model).fit(X, labels).explain(X[:1])) == 1
    hard = vote(logistic(), STIFF).set_params(voting="hard").fit(X, y)
    with pytest.raises(ValueError, match='voting="soft"'):
        InfluenceExplainer(hard).fit(X, y)
    InfluenceExplainer(hard.set_params(voting="soft")).fit(X, y)
    for model in Clipped(), vote(lm.Ridge(), Clipped()):
        with pytest.raises(ValueError, match=r"Clipped\.predict does not give"):
            InfluenceExplainer(model).fit(X, numbers)


@pytest.mark.parametrize("ensemble", [True, False])
def test_routed_weights_are_found_whether_or_not_routing_is_still_on(ensemble):
    X, y, queries = table(2)
    weights = np.random.default_rng(0).uniform(0.1, 4, len(y))
    with config_context(enable_metadata_routing=True):
        members = (logistic().set_fit_request(sample_weight=s) for s in (True, False))
        wrapper = calibrated(vote(*members), ensemble=ensemble)
        assert refit_error(wrapper, X, y, queries, weights) < 0.15
        explainer = InfluenceExplainer(wrapper).fit(X, y, weights)
    loaded = pickle.loads(pickle.dumps(explainer))
    assert_close(loaded.transform(queries), explainer.transform(queries))


def test_weights_reach_a_pipeline_under_a_transformed_target():
    X, y, queries = table()
    weights = np.random.default_rng(0).uniform(0.1, 4, len(y))
    wrapper = in_logs(make_pipeline(StandardScaler(), lm.Ridge()))
    explainer = InfluenceExplainer(wrapper, n_subsets=10).fit(X, y, weights)
    wrapper.fit(X, y, ridge__sample_weight=weights)
    assert_close(explainer.estimator_.predict(queries), wrapper.predict(queries))
    assert explainer.score(queries) > 0.7


def test_a_frozen_member_from_other_rows_is_a_constant():
    X, y, queries = table(2, n=400)
    frozen = FrozenEstimator(logistic().fit(X[200:], y[200:]))
    assert refit_error(vote(logistic(), frozen), X[:200], y[:200], queries) < 0.1


def test_score_with_folds_that_list_positions():
    X, y, queries = table(2)
    wrapper = calibrated(logistic(), cv=list(StratifiedKFold(3).split(X, y)))
    assert InfluenceExplainer(wrapper, n_subsets=10).fit(X, y).score(queries) > 0.5
