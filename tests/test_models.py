"""One suite for every adapter in the table. Each kind's own file has its settings."""

import pickle
from pkgutil import resolve_name

import numpy as np
import pytest
from catboost import CatBoostClassifier
from explainers import assert_close, logistic
from helpers import mlp, train
from lightgbm import LGBMClassifier
from refits import FoldColumn, refit_error, table
from sklearn import ensemble
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import ComplementNB
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVR
from xgboost import XGBRegressor

import skxai
from skxai import _models
from skxai._models import capabilities

#: Each model, and its limit of error against single refits, if its scores are those.
MODELS = [
    (logistic(), 0.15),
    (lm.HuberRegressor(), 0.15),
    (SVR(gamma=0.1), 0.15),
    (ComplementNB(), 1e-9),
    (FixedThresholdClassifier(logistic(), threshold=0.4), 0.15),
    (CalibratedClassifierCV(logistic(), cv=FoldColumn()), 0.15),
    (ensemble.VotingRegressor([("a", lm.Ridge()), ("b", lm.Ridge(90))]), 1e-9),
    (OneVsRestClassifier(logistic()), 0.15),
    (TransformedTargetRegressor(lm.Ridge(), func=np.log, inverse_func=np.exp), 1e-9),
    (ensemble.RandomForestClassifier(20, random_state=0), None),
    (ensemble.GradientBoostingRegressor(n_estimators=15, random_state=0), None),
    (ensemble.HistGradientBoostingClassifier(max_iter=15), None),
    (XGBRegressor(n_estimators=15, max_depth=3, n_jobs=1), None),
    (LGBMClassifier(n_estimators=15, verbose=-1, n_jobs=1), None),
    (
        CatBoostClassifier(15, verbose=0, allow_writing_files=False, thread_count=1),
        None,
    ),
    (MLPClassifier(4, "tanh", solver="lbfgs", alpha=1, tol=0.01, random_state=0), None),
    ("net", None),
]
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


@pytest.fixture(scope="module", params=MODELS, ids=lambda case: type(case[0]).__name__)
def case(request):
    model, limit = request.param
    X, y, queries = table(2 if model == "net" or is_classifier(model) else 0)
    if isinstance(model, ComplementNB):
        X, queries = np.exp(X), np.exp(queries)
    if model == "net":
        return train(mlp(6, 4, 2), X.astype(np.float32), y), X, y, queries, limit
    return clone(model).fit(X, y), X, y, queries, limit


def test_every_adapter_with_influence_is_here():
    wrappers = capabilities.Delegates, capabilities.Combines, capabilities.Calibrates
    adapters = {
        resolve_name(f"skxai._models.{name}")
        for names in _models._ADAPTERS.values()
        for name in names
    }
    X, y, _ = table(2)
    tested = {
        _models.adapter_for(
            train(mlp(6, 2), X.astype(np.float32), y)
            if m == "net"
            else clone(m).fit(abs(X), y + (not is_classifier(m)))
        )
        for m, _ in MODELS
    }
    assert {
        a for a in adapters if issubclass(a, capabilities.TRAINED + wrappers)
    } == tested


def test_scores_predict_refits(case):
    model, X, y, queries, limit = case
    if limit:
        assert refit_error(model, X, y, queries) < limit
    assert skxai.InfluenceExplainer(model, n_subsets=12).fit(X, y).score(queries) > 0.3


def test_other_labels_are_noticed(case):
    model, X, y, *_ = case
    with pytest.warns(UserWarning, match="labels|chance"):
        skxai.InfluenceExplainer(model).fit(X, np.random.default_rng(0).permutation(y))


@pytest.mark.parametrize("target", ["output", "loss"])
def test_scores_are_finite_and_survive_saving(case, target):
    model, X, y, *_ = case
    explainer = skxai.InfluenceExplainer(model, target=target).fit(X, y)
    far = np.vstack([X[:3], 50 * X[3:6]]) if "Transformed" not in repr(model) else X[:6]
    loaded = pickle.loads(pickle.dumps(explainer))
    assert_close(loaded.transform(far, y[:6]), explainer.transform(far, y[:6]), 1e-5)
    assert np.isfinite([explainer.mislabel_scores(), explainer.self_influence()]).all()


def test_the_explainers_that_only_call_it_take_it(case):
    model, X, y, queries, _ = case
    assert skxai.LimeTabularExplainer(model, n_samples=200).fit(X).score(queries) > 0
    if y.dtype.kind == "i":
        assert skxai.KSDExplainer(model).fit(X, y).score(X) > 0.3
