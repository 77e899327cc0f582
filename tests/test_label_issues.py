"""label_issues, against planted errors, known posteriors and real refits."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import mlp, people, texts, train
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import RandomUnderSampler
from scipy.special import expit, log_softmax
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_iris, make_blobs
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import KFold, ShuffleSplit, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import skxai
from skxai import InfluenceExplainer, KSDExplainer
from skxai._labels.classes import class_posterior
from skxai._labels.refits import Refits, held_out_masks
from skxai._models import adapt

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
NAMES = np.array(["ant", "bee", "cat"])


def logistic(**options):
    return lm.LogisticRegression(solver="newton-cg", **options)


def clusters(sizes=(130, 100, 70), width=6, spread=1):
    centres = 4 * np.eye(len(sizes), max(width, len(sizes)))
    return make_blobs(list(sizes), centers=centres, cluster_std=spread, random_state=0)


def flipped(truth, share=0.1):
    rng, k = np.random.default_rng(7), truth.max() + 1
    return (
        truth + (rng.random(len(truth)) < share) * rng.integers(1, k, len(truth))
    ) % k


def f1(issues, is_wrong):
    return 2 * is_wrong[issues.indices].sum() / (len(issues) + is_wrong.sum())


def find(model, X, y, **options):
    return InfluenceExplainer(model).fit(X, y).label_issues(**options)


def check(issues, y, truth, least=0.85):
    is_wrong, rows = y != truth, issues.indices
    assert f1(issues, is_wrong) > least
    assert issues.probabilities.sum() == pytest.approx(is_wrong.sum(), rel=0.25)
    assert (issues.suggested == truth[rows])[is_wrong[rows]].mean() > 0.9
    assert (issues.labels == y[rows]).all()
    assert (issues.suggested != issues.labels).all()
    assert (np.diff(issues.probabilities[rows]) <= 0).all()


WITHOUT_REFITS = [
    logistic(class_weight="balanced"),
    lm.RidgeClassifier(),
    SVC(),
    RandomForestClassifier(60),
    CalibratedClassifierCV(LinearSVC(), method="isotonic", cv=2),
    OneVsRestClassifier(logistic()),
    VotingClassifier([("a", logistic()), ("b", logistic(C=0.1))], voting="soft"),
    make_pipeline(RandomUnderSampler(), logistic()),
]
MEMORISING = [
    DecisionTreeClassifier(),
    lightgbm.LGBMClassifier(n_estimators=30, min_child_samples=2, verbose=-1, n_jobs=1),
    make_pipeline(SMOTE(), DecisionTreeClassifier()),
    make_pipeline(RandomOverSampler(), RandomForestClassifier(15)),
]


@pytest.mark.parametrize(
    "model", WITHOUT_REFITS + MEMORISING, ids=lambda m: repr(m)[:20]
)
def test_wrong_labels_are_found_and_clean_ones_left(model):
    X, truth = clusters()
    y, truth = NAMES[flipped(truth)], NAMES[truth]
    issues = find(model, X, y)
    check(issues, y, truth)
    assert ("cross-validation" in issues.source) == (model in MEMORISING)
    assert len(find(model, X, truth)) <= 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "explainer",
    [
        KSDExplainer(KNeighborsClassifier(1)),
        skxai.TracInExplainer(MLPClassifier(32, solver="lbfgs", max_iter=100)),
        skxai.RepresenterExplainer(logistic()),
    ],
)
def test_every_explainer_also_after_saving(explainer):
    X, truth = clusters()
    issues = explainer.fit(X, y := flipped(truth)).label_issues()
    check(issues, y, truth)
    loaded = pickle.loads(pickle.dumps(explainer)).label_issues()
    np.testing.assert_allclose(loaded.probabilities, issues.probabilities)


def test_a_net_that_has_memorised_its_labels():
    X, truth = clusters(width=12)
    X, y = X.astype(np.float32), flipped(truth)
    net = train(mlp(12, 64, 3), X, y, max_epochs=70, batch_size=300)
    assert net.score(X, y) > 0.99
    check(find(net, X, y), y, truth)
    wrapped = find(skxai.wrap(net.module_), X, y)
    check(wrapped, y, truth)
    assert "cross-validation" not in wrapped.source
    with pytest.raises(ValueError, match="cannot be trained again"):
        find(skxai.wrap(net.module_), X, y, cv=3)


def test_it_warns_where_memorised_labels_cannot_be_judged():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 30)).astype(np.float32), rng.integers(2, size=60)
    net = train(mlp(30, 32, 2), X, y, max_epochs=40)
    with pytest.warns(UserWarning, match="memorised"):
        find(net, X, y, cv=None)


def test_a_step_that_saw_the_labels_is_trained_again():
    X, truth = clusters(width=60, spread=0.7)
    y = flipped(truth)
    check(find(make_pipeline(LinearDiscriminantAnalysis(), logistic()), X, y), y, truth)


@pytest.mark.parametrize(
    "steps", [[], [LinearDiscriminantAnalysis()], [SelectKBest(k=4)]]
)
def test_refits_are_those_of_cross_val_predict(steps):
    X, truth = clusters()
    y, folds = flipped(truth), KFold(4, shuffle=True, random_state=0)
    pipeline = make_pipeline(*steps, logistic())
    model = adapt(clone(pipeline).fit(X, y), X)[0]
    masks = held_out_masks(folds, model, y, 0)
    found = Refits(model, X, y, np.ones(len(y)), 0).cross_validate(masks, 1, 0)
    real = cross_val_predict(pipeline, X, y, cv=folds, method="predict_log_proba")
    np.testing.assert_allclose(log_softmax(found, axis=1), real, atol=1e-6)


@pytest.mark.parametrize("rates", [(0.1, 0.1), (0.2, 0), (0, 0)])
def test_probabilities_are_the_true_posterior(rates):
    rng = np.random.default_rng(0)
    logits = 4 * rng.normal(size=6000) - 1
    q = expit(logits)
    truth = (rng.random(len(q)) < q).astype(int)
    y = truth ^ (rng.random(len(q)) < np.take(rates, truth))
    own, rate, other = np.where(y, q, 1 - q), np.take(rates, y), np.take(rates, 1 - y)
    real = (1 - own) * other / ((1 - own) * other + own * (1 - rate))
    found = class_posterior([np.c_[0 * q, 0.3 * logits + 2]], y).probabilities
    assert abs(found - real).mean() < 0.015


@pytest.mark.parametrize("share", [0.5, 0.1])
@pytest.mark.parametrize("signal", [0, 0.5])
def test_overlap_is_not_taken_for_noise(share, signal):
    rng = np.random.default_rng(0)
    y = rng.random(1500) < share
    X = rng.normal(size=(1500, 4)) + signal * y[:, None]
    model = logistic().fit(X, y)
    assert len(find(model, X, y)) < (model.predict(X) != y).sum() / 10


@pytest.mark.parametrize("model", [logistic(), DecisionTreeClassifier()])
def test_rare_classes_are_not_taken_for_noise(model):
    X, y = clusters((150, 150, 8, 3, 2, 1))
    y[wrong := np.flatnonzero(y == 0)[:6]] = 1
    issues = find(model, X, y)
    assert set(wrong) <= set(issues.indices)
    assert issues.probabilities[y > 1].max() < 0.2


def test_many_classes():
    X, truth = make_blobs(800, 6, centers=40, cluster_std=1.5, random_state=0)
    y = flipped(truth)
    check(find(RandomForestClassifier(50, random_state=0), X, y), y, truth)
    assert len(find(RandomForestClassifier(50, random_state=0), X, truth)) <= 3


@pytest.mark.parametrize(
    "model", [logistic(), HistGradientBoostingClassifier(max_iter=9)]
)
def test_weights_and_rows_that_were_not_trained_on(model):
    X, truth = clusters()
    y, weights = flipped(truth), np.arange(len(X)) % 4
    check(InfluenceExplainer(model).fit(X, y, weights).label_issues(), y, truth)


def test_output_index():
    X, truth = clusters()
    Y = np.c_[truth, flipped(truth)]
    for model in MultiOutputClassifier(logistic()), DecisionTreeClassifier():
        clean, noisy = (
            InfluenceExplainer(model, output_index=k).fit(X, Y).label_issues()
            for k in range(2)
        )
        check(noisy, Y[:, 1], truth)
        assert len(clean) <= 2


@pytest.mark.parametrize(
    "steps", [(TfidfVectorizer(), logistic()), (CountVectorizer(), MultinomialNB())]
)
def test_texts(steps):
    X, truth = texts(200)
    y = np.array(["ham", "spam"])[flipped((truth == "spam").astype(int))]
    issues = find(make_pipeline(*steps), X, y)
    check(issues, y, truth)
    assert issues.to_frame()["text"].tolist() == [X[i] for i in issues.indices]


@pytest.mark.parametrize("encoder", [OneHotEncoder(), TargetEncoder()])
def test_frames(encoder):
    X, truth = people(400)
    y = np.array(["no", "yes"])[flipped((truth == "yes").astype(int))]
    columns = make_column_transformer((encoder, ["town"]), ("passthrough", ["age"]))
    issues = find(make_pipeline(columns, DecisionTreeClassifier()), X, y)
    check(issues, y, truth, 0.75)
    table = issues.to_frame()
    assert table["row"].tolist() == X.index[issues.indices].tolist()
    assert table["age"].tolist() == X["age"].iloc[issues.indices].tolist()
    assert table["suggested"].tolist() == issues.suggested.tolist()


def values(n=500):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 4))
    return rng, X, X @ [1, 2, -2, 3]


NOISES = {
    "heavy": lambda rng, X, f: f + rng.standard_t(2.5, len(f)),
    "skewed": lambda rng, X, f: f + rng.lognormal(0, 0.8, len(f)),
    "uneven": lambda rng, X, f: f + np.exp(X[:, 0]) * rng.normal(size=len(f)),
    "counts": lambda rng, X, f: rng.poisson(np.exp(f / 5)),
    "capped": lambda rng, X, f: np.minimum(f + rng.normal(size=len(f)), 5),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_regressors_ordinary_errors_are_left(noise):
    rng, X, f = values()
    issues = find(lm.Ridge(), X, noise(rng, X, f))
    assert len(issues) <= 2
    assert issues.probabilities.sum() < 10


@pytest.mark.parametrize(
    ("model", "factor"),
    [
        (lm.Ridge(), 0.5),
        (lm.Ridge(), 1000),
        (RandomForestRegressor(40), 2),
        (TransformedTargetRegressor(lm.Ridge(), func=np.log, inverse_func=np.exp), 2),
    ],
)
def test_wrong_values_are_found_and_mended(model, factor):
    rng, X, f = values()
    truth, is_wrong = 40 + f + rng.normal(size=len(f)), rng.random(len(f)) < 0.05
    issues = find(model, X, np.where(is_wrong, factor * truth, truth))
    assert f1(issues, is_wrong) > 0.9
    assert np.median(abs(issues.suggested - truth[issues.indices])) < 2


def test_threshold_and_cv():
    X, truth = clusters(spread=1.6)
    explainer = InfluenceExplainer(logistic()).fit(X, flipped(truth))
    issues = explainer.label_issues(threshold=0.8)
    assert set(issues.indices) == set(np.flatnonzero(issues.probabilities > 0.8))
    assert "cross-validation" in explainer.label_issues(cv=2).source
    with pytest.raises(ValueError, match="hold out each"):
        explainer.label_issues(cv=ShuffleSplit(2, random_state=0))
    with pytest.raises(ValueError, match="threshold"):
        explainer.label_issues(threshold=2)


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize("form", ["array", "pandas", "polars", "dataset"])
def test_the_result_shows_itself_and_survives_saving(form, share):
    X, truth = clusters(spread=0.5)
    y, model, names = flipped(truth, share), logistic(), [*list("abcde"), "label"]
    if form == "dataset":
        X = X.astype(np.float32)
        model = skxai.wrap(train(mlp(6, 3), X, y).module_)
        X = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    else:
        y = np.array(["<b>", "$x^$", "c"])[y]
        frames = {
            "pandas": pd.DataFrame(X, columns=names),
            "polars": pl.DataFrame(X, names),
        }
        X = frames.get(form, X)
    issues = pickle.loads(pickle.dumps(find(model, X, y)))
    assert bool(len(issues)) == bool(share)
    assert len(issues.to_frame()) == len(issues)
    assert f"{len(issues)} of 300 labels" in repr(issues)
    assert "<b>" not in issues._repr_html_()
    for ax in (
        issues.plot(4),
        issues.plot([1, 0] * bool(share) or 2, image_shape=(2, 3)),
    ):
        ax.figure.canvas.draw()
        assert sum("→" in text.get_text() for text in ax.texts) in (
            {4, 2} if share else {0}
        )


@pytest.mark.parametrize("model", [RidgeClassifier(), LogisticRegression(C=1e-4)])
def test_a_stiff_model_does_not_blame_the_class_that_it_loses(model):
    X, y = load_iris(return_X_y=True)
    assert len(InfluenceExplainer(model).fit(X, y).label_issues().indices) <= 4
