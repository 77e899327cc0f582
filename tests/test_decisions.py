"""metric_influence and flipping_rows, against real refits."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from architectures import ARCHITECTURES, close
from catboost import CatBoostClassifier
from explainers import logistic
from helpers import convnet, images, people, texts, train
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from lightgbm import LGBMClassifier
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from refits import FoldColumn, table
from scipy import sparse
from sklearn import linear_model as lm
from sklearn import metrics
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from skorch import NeuralNetClassifier
from xgboost import XGBClassifier

from skxai import InfluenceExplainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
COUNTING = make_pipeline(FunctionTransformer(np.abs), MultinomialNB())
TIGHT = {"tol": 1e-10, "max_iter": 10_000}


def each(*cases):
    return pytest.mark.parametrize(
        ("estimator", "n_classes"), cases, ids=lambda x: type(x).__name__[:14]
    )


def split(n_classes, n=200, n_valid=100, **options):
    X, y, _ = table(n_classes, n + n_valid, **options)
    return X[:n], y[:n], X[n:], y[n:]


def refit(estimator, X, y, removed, weights=None):
    keep = np.delete(np.arange(len(y)), removed)
    params = {} if weights is None else {"sample_weight": weights[keep]}
    rows = X.iloc[keep] if hasattr(X, "iloc") else X[keep]
    return clone(estimator).fit(rows, y[keep], **params)


def loss(model, X, y):
    if isinstance(model, lm.PoissonRegressor):
        return metrics.mean_poisson_deviance(y, model.predict(X))
    if not is_classifier(model):
        return metrics.mean_squared_error(y, model.predict(X))
    if hasattr(model, "predict_proba"):
        return metrics.log_loss(y, model.predict_proba(X), labels=model.classes_)
    signs = np.where(y[:, None] == model.classes_, 1, -1)
    margins = model.decision_function(X).reshape(len(y), -1)
    shortfall = 1 - signs[:, -margins.shape[1] :] * margins
    if isinstance(model, LinearSVC):
        return np.square(shortfall.clip(0)).sum(axis=1).mean()
    return shortfall.clip(0).mean()


def error(found, real):
    return np.linalg.norm(found - real) / np.linalg.norm(real)


def group_effects(estimator, X, y, valid, groups, weights=None):
    full = loss(refit(estimator, X, y, [], weights), *valid)
    removed = (np.flatnonzero(groups == name) for name in np.unique(groups))
    return np.array(
        [loss(refit(estimator, X, y, own, weights), *valid) - full for own in removed]
    )


@each(
    (lm.Ridge(), 0),
    (lm.PoissonRegressor(**TIGHT), 0),
    (KernelRidge(kernel="rbf", gamma=0.02), 0),
    (logistic(), 2),
    (logistic(), 3),
    (LinearSVC(C=0.1, **TIGHT), 3),
    (COUNTING, 3),
    (OneVsRestClassifier(logistic()), 3),
    (TransformedTargetRegressor(lm.Ridge(), func=np.log, inverse_func=np.exp), 0),
    (CalibratedClassifierCV(logistic(), cv=FoldColumn()), 2),
    (VotingClassifier([("a", logistic()), ("b", COUNTING)], voting="soft"), 3),
)
def test_rows_effects_on_the_loss(estimator, n_classes):
    X, y, *valid = split(n_classes, n=400, n_valid=40)
    found = InfluenceExplainer(estimator).fit(X, y).metric_influence(*valid)
    rows = np.argsort(found.scores)[[0, 1, 2, -2, -1]]
    full = loss(refit(estimator, X, y, []), *valid)
    real = [loss(refit(estimator, X, y, row), *valid) - full for row in rows]
    assert found.value == pytest.approx(full, rel=1e-5)
    is_linear = hasattr(estimator, "fit_intercept")
    assert error(found.scores[rows], real) < (0.06 if is_linear else 0.25)


def test_signed_weights_give_a_gap():
    X, y, valid, _ = split(2)
    y, is_left = np.array(["no", "yes"])[y], valid[:, 4] < 0
    weights = np.where(is_left, 1 / is_left.sum(), -1 / (~is_left).sum())
    found = (
        InfluenceExplainer(logistic())
        .fit(X, y)
        .metric_influence(valid, "yes", metric="prediction", sample_weight=weights)
    )

    def gap(removed):
        proba = refit(logistic(), X, y, removed).predict_proba(valid)[:, 1]
        return proba[is_left].mean() - proba[~is_left].mean()

    rows = np.argsort(found.scores)[[0, 1, -2, -1]]
    assert found.value == pytest.approx(gap([]))
    assert error(found.scores[rows], [gap([]) - gap(row) for row in rows]) < 0.1
    assert not len(found.harmful)


@each(
    (HistGradientBoostingClassifier(max_iter=10), 3),
    (HistGradientBoostingRegressor(loss="poisson", max_iter=10), 0),
    (XGBClassifier(n_estimators=10), 2),
    (MLPClassifier(8, max_iter=30, random_state=0), 3),
    (MLPClassifier(300, max_iter=30, random_state=0), 2),
)
def test_one_pass_equals_the_mean_over_queries(estimator, n_classes):
    X, y, *valid = split(n_classes)
    explainer = InfluenceExplainer(estimator, target="loss").fit(X, y)
    expected = explainer.transform(*valid).mean(axis=0)
    assert error(explainer.metric_influence(*valid).scores, expected) < 1e-4


@each(
    (RandomForestRegressor(10, random_state=0), 0),
    (MLPRegressor(hidden_layer_sizes=8, max_iter=30, random_state=0), 0),
)
def test_the_mean_prediction(estimator, n_classes):
    X, y, valid, _ = split(n_classes)
    explainer = InfluenceExplainer(estimator).fit(X, y)
    found = explainer.metric_influence(valid, metric="prediction")
    assert error(found.scores, explainer.transform(valid).mean(axis=0)) < 1e-5


@pytest.mark.filterwarnings("ignore:.*no better than chance")
@pytest.mark.parametrize("name", ["lstm", "tied", "bert", "resnet"])
def test_any_net_pools_its_queries(name):
    make = next(make for make in ARCHITECTURES if make.__name__ == name)
    torch.manual_seed(0)
    X, y = ARCHITECTURES[make]()
    net = NeuralNetClassifier(
        make(), criterion=torch.nn.CrossEntropyLoss, train_split=None, batch_size=5
    )
    explainer = InfluenceExplainer(net.initialize(), target="loss", solver="kfac")
    expected = explainer.fit(X, y).transform(X, y).mean(axis=0)
    close(explainer.metric_influence(X, y).scores, expected, 1e-3)


@each(
    (lm.Ridge(), 0),
    (lm.PoissonRegressor(**TIGHT), 0),
    (KernelRidge(kernel="rbf", gamma=0.1), 0),
    (logistic(), 2),
    (logistic(), 3),
    (LinearSVC(C=0.1, **TIGHT), 3),
)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_groups_by_newton_steps(estimator, n_classes, container):
    X, y, *valid = split(n_classes)
    groups = np.array(list("dcba"))[np.digitize(X[:, 0], [-1, 0, 0.3])]
    X[groups == "c", 1] *= 5
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    explainer = InfluenceExplainer(estimator).fit(container(X), y, weights)
    found = explainer.metric_influence(container(valid[0]), valid[1], groups=groups)
    assert found.units.endswith("by Newton steps")
    assert found.groups.tolist() == list("abcd")
    assert (
        error(found.scores, group_effects(estimator, X, y, valid, groups, weights))
        < 2e-3
    )


@each(
    (lm.Lasso(0.05), 0),
    (lm.LinearRegression(), 0),
    (lm.RidgeCV(), 0),
    (lm.SGDRegressor(learning_rate="constant", eta0=1e-5, random_state=0), 0),
    (XGBClassifier(n_estimators=10, subsample=0.6), 2),
    (CatBoostClassifier(10, thread_count=1, verbose=0, allow_writing_files=False), 2),
    (logistic().set_params(class_weight="balanced"), 3),
    (SVC(), 2),
    (make_pipeline(StandardScaler(), logistic().set_params(C=0.05)), 2),
    (make_sampling_pipeline(RandomUnderSampler(random_state=0), logistic()), 2),
    (LGBMClassifier(n_estimators=10, min_child_samples=5, n_jobs=1, verbose=-1), 2),
)
@pytest.mark.filterwarnings("ignore:.*(not at the optimum|no better than chance)")
def test_groups_where_a_refit_changes_more(estimator, n_classes):
    X, y, *valid = split(n_classes)
    groups = np.arange(len(y)) % 4
    X[groups == 2, :3] = 30 * X[groups == 2, :3] + 5
    found = (
        InfluenceExplainer(estimator).fit(X, y).metric_influence(*valid, groups=groups)
    )
    assert_allclose(
        found.scores, group_effects(estimator, X, y, valid, groups), atol=1e-6
    )


def test_many_groups():
    X, y, *valid = split(2)
    groups, model = np.arange(len(y)) % 10, make_pipeline(StandardScaler(), logistic())
    explainer = InfluenceExplainer(model).fit(X, y)
    found = explainer.metric_influence(*valid, groups=groups, max_refits=5)
    assert "held fixed" in found.units
    assert error(found.scores, group_effects(model, X, y, valid, groups)) < 0.1
    with pytest.raises(ValueError, match="10 groups would take as many refits"):
        InfluenceExplainer(SVC()).fit(X, y).metric_influence(
            *valid, groups=groups, max_refits=5
        )


def test_a_group_that_holds_a_whole_class_or_category():
    X, y = people()
    encode = make_column_transformer(
        (OneHotEncoder(), ["town"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age"]),
    )
    explainer = InfluenceExplainer(make_pipeline(encode, logistic())).fit(X, y)
    assert (explainer.metric_influence(X, y, groups=y).scores > 0.3).all()
    towns = explainer.metric_influence(
        X, y, groups=X["town"].astype(object).fillna("?")
    )
    assert towns.groups[towns.scores.argmax()] == "Ayr"
    with pytest.raises(ValueError, match="missing values"):
        explainer.metric_influence(X, y, groups=X["town"])
    with pytest.raises(ValueError, match="one label for each of the 150 rows"):
        explainer.metric_influence(X[:9], y[:9], groups=y[:9])


@pytest.mark.parametrize(
    "estimator", [logistic(), HistGradientBoostingClassifier(max_iter=30, max_depth=3)]
)
def test_harmful_rows_help_on_fresh_ones(estimator):
    X, y, _ = table(2, 4000)
    (X, valid, test), (y, y_valid, y_test) = (np.split(a, [1000, 2000]) for a in (X, y))
    clean = InfluenceExplainer(estimator).fit(X, y)
    harmless = refit(estimator, X, y, clean.metric_influence(valid, y_valid).harmful)
    assert loss(harmless, test, y_test) < 1.01 * loss(clean.estimator_, test, y_test)

    planted = np.flatnonzero((X[:, 5] > 0) & (y == 1))[::2]
    y[planted] = 0
    found = InfluenceExplainer(estimator).fit(X, y).metric_influence(valid, y_valid)
    before, after, best = (
        loss(refit(estimator, X, y, rows), test, y_test)
        for rows in ([], found.harmful, planted)
    )
    assert before - after > 0.6 * (before - best) > 0
    assert (np.diff(found.scores[found.harmful]) >= 0).all()


def assert_flips(estimator, X, y, queries, **budget):
    explainer = InfluenceExplainer(estimator).fit(X, y)
    found = explainer.flipping_rows(queries, **budget)
    assert_array_equal(found.labels, explainer.estimator_.predict(queries))
    assert found.flipped.all()
    model = getattr(explainer.estimator_, "best_estimator_", estimator)
    for i, rows in enumerate(found.indices):
        new = refit(model, X, y, rows).predict(queries[i : i + 1])
        assert new == found.new_labels[i] != found.labels[i]
        assert len(set(rows)) == len(rows)
    return found


@each(
    (logistic(), 2),
    (logistic(), 3),
    (lm.RidgeClassifier(), 3),
    (GridSearchCV(make_pipeline(StandardScaler(), logistic()), {}, cv=2), 2),
    (FixedThresholdClassifier(logistic(), threshold=0.2), 2),
    (TunedThresholdClassifierCV(logistic(), cv=2, thresholds=9), 2),
    (SVC(), 3),
    (COUNTING, 2),
    (DecisionTreeClassifier(max_depth=3, random_state=0), 2),
    (RandomForestClassifier(10, random_state=0), 3),
    (XGBClassifier(n_estimators=10), 2),
)
def test_a_refit_without_the_flipping_rows_flips(estimator, n_classes):
    X, y, queries = table(n_classes, n=120)
    assert_flips(estimator, X, y, queries[:2])


def test_flipping_sets_are_near_the_smallest():
    X, y, queries = table(2, n=40, width=3, seed=3)
    margins = logistic().fit(X, y).decision_function(queries)
    query, model = queries[[np.abs(margins).argmin()]], lm.RidgeClassifier()
    size = len(assert_flips(model, X, y, query).indices[0])
    label = clone(model).fit(X, y).predict(query)
    # Brute force, greedily: each time the row whose removal really helps most.
    rows = []
    while refit(model, X, y, rows).predict(query) == label:
        others = np.setdiff1d(range(len(y)), rows)
        left = [refit(model, X, y, [*rows, i]).decision_function(query) for i in others]
        rows.append(others[np.argmin((2 * label - 1) * np.ravel(left))])
    assert size <= len(rows) + 1


def test_flipping_text_refits_the_vectoriser():
    X, y = map(np.array, texts())
    assert_flips(make_pipeline(TfidfVectorizer(), lm.LogisticRegression()), X, y, X[:3])


@pytest.mark.parametrize("seed", [None, np.random.RandomState(0)])
def test_an_unseeded_forest_flips_under_other_seeds(seed):
    X, y, queries = table(2, n=120)
    forest = RandomForestClassifier(10, random_state=seed).fit(X, y)
    found = InfluenceExplainer(forest).fit(X, y).flipping_rows(queries[:1])
    assert found.flipped[0]
    assert found.n_refits[0] >= 4


@pytest.mark.parametrize("estimator", [logistic(), SVC()])
@pytest.mark.parametrize(
    "budget", [{"max_rows": 2}, {"max_rows": 0.01, "max_refits": 2}]
)
def test_says_so_when_the_budget_is_too_small(estimator, budget):
    X, y, queries = table(2)
    explainer = InfluenceExplainer(estimator).fit(X, y)
    query = queries[[np.abs(explainer.estimator_.decision_function(queries)).argmax()]]
    found = explainer.flipping_rows(query, **budget)
    assert not found.flipped[0]
    assert not len(found.indices[0])
    assert found.n_refits[0] <= found.max_refits
    assert "not flipped within 2 rows" in repr(found)
    assert found.to_frame()["row"].isna().all()
    plt.close(found.plot().figure)


def test_a_model_that_refits_do_not_give_back_is_refused(tmp_path):
    X, y, *valid = split(2)
    XGBClassifier(n_estimators=20, max_depth=1).fit(X, y).save_model(
        tmp_path / "m.json"
    )
    loaded = XGBClassifier()
    loaded.load_model(tmp_path / "m.json")
    explainer = InfluenceExplainer(loaded).fit(X, y)
    with pytest.raises(ValueError, match="lost its settings"):
        explainer.flipping_rows(X[:1])
    with pytest.raises(ValueError, match="lost its settings"):
        explainer.metric_influence(*valid, groups=np.arange(len(y)) % 2)
    with pytest.warns(UserWarning, match="No row can be shown"):
        assert not len(explainer.metric_influence(*valid).harmful)
    loaded.set_params(n_estimators=20, max_depth=1)
    assert InfluenceExplainer(loaded).fit(X, y).flipping_rows(X[:1]).flipped.all()


def test_regressors_have_nothing_to_flip():
    X, y, queries = table()
    explainer = InfluenceExplainer(lm.Ridge()).fit(X, y)
    with pytest.raises(ValueError, match="regressor"):
        explainer.flipping_rows(queries)
    with pytest.raises(ValueError, match="needs the rows' y"):
        explainer.metric_influence(queries)


def test_results_show_the_users_rows_and_can_be_saved():
    X, y = texts()
    X = pd.Series(
        [f"<b>$x$</b> {text}" for text in X], [f"m{i}" for i in range(len(y))]
    )
    model = make_pipeline(TfidfVectorizer(), lm.LogisticRegression())
    explainer = InfluenceExplainer(model).fit(X, y)
    rows, flips = explainer.metric_influence(X, y), explainer.flipping_rows(X[:2])
    sources = np.resize(["<b>a</b>", "$b$"], len(y))
    groups = explainer.metric_influence(X, y, groups=sources)
    explainer.fit(X[:50], y[:50])  # which a result must outlast
    assert rows.to_frame()["row"].iloc[0] == X.index[rows.scores.argmin()]
    assert groups.to_frame()["n_rows"].tolist() == [45, 45]
    assert flips.to_frame()["row"].tolist() == [*X.index[np.concatenate(flips.indices)]]
    for result in rows, groups, flips:
        loaded = pickle.loads(saved := pickle.dumps(result))
        assert b"skxai._" not in saved
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
        assert "<b>" in repr(loaded)
        assert "<b>" not in loaded._repr_html_()
        plt.close(loaded.plot().figure)


def test_a_net_is_retrained_for_groups():
    X, y = images()
    sources = np.arange(len(y)) // 20
    noisy = np.where(sources == 1, (y + 1) % 3, y)
    explainer = InfluenceExplainer(train(convnet(), X, noisy)).fit(X, noisy)
    found = explainer.metric_influence(X + 0.1, y, groups=sources)
    assert found.scores.argmin() == 1
    dataset = torch.utils.data.TensorDataset(torch.tensor(X + 0.1), torch.tensor(y))
    assert explainer.metric_influence(dataset).value == pytest.approx(found.value)


def test_a_net_trained_in_several_calls_is_refused():
    X, y = images()
    net = train(convnet(), X, y, max_epochs=1, lr=0.01).partial_fit(X, y, epochs=30)
    with pytest.raises(ValueError, match="in several calls"):
        InfluenceExplainer(net).fit(X, y).flipping_rows(X[:1])


def test_a_few_validation_rows_show_nothing():
    X, y, *valid = split(2, n_valid=10)
    found = InfluenceExplainer(logistic()).fit(X, y).metric_influence(*valid)
    with pytest.warns(UserWarning, match="30 validation rows, not 10"):
        assert not len(found.harmful)


def test_early_stopping_is_named():
    X, y, *valid = split(2)
    model = XGBClassifier(early_stopping_rounds=2).fit(
        X, y, eval_set=[valid], verbose=0
    )
    explainer = InfluenceExplainer(model).fit(X, y)
    assert "rounds held fixed" in repr(explainer.flipping_rows(X[:1]))
    groups = [("site", i % 2) for i in range(len(y))]
    assert (
        "rounds held fixed" in explainer.metric_influence(*valid, groups=groups).units
    )


def test_workers_change_nothing():
    X, y, *valid = split(2)
    explainer, groups = InfluenceExplainer(SVC()).fit(X, y), np.arange(len(y)) % 3
    found = []
    for n_jobs in 1, 2:
        explainer.set_params(n_jobs=n_jobs)
        scores = explainer.metric_influence(*valid, groups=groups).scores
        found.append(
            np.hstack([scores, *explainer.flipping_rows(valid[0][:2]).indices])
        )
    assert_allclose(*found)
