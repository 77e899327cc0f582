"""Self-influence through wrappers and samplers, which scores no other pairs."""

import numpy as np
import pytest
from explainers import assert_close, logistic
from helpers import blobs
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.pipeline import make_pipeline
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import ComplementNB
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import skxai
from skxai._influence import boosting

X, y = blobs(90)
X, y = np.exp(X[(kept := (y > 0) | (np.arange(90) % 2 == 0))] / 2), y[kept]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
MODELS = [
    logistic(),
    SVC(),
    ComplementNB(norm=True),
    RandomForestClassifier(5),
    GradientBoostingClassifier(n_estimators=3),
    MLPClassifier(3, solver="lbfgs", max_iter=30),
]
WRAPPERS = {
    "smote": lambda model: make_pipeline(SMOTE(), model),
    "calibrated": lambda model: CalibratedClassifierCV(model, cv=2),
    "nested": lambda model: OneVsRestClassifier(
        make_pipeline(RandomOverSampler(), model)
    ),
}


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_it_is_the_diagonal(model, wrap):
    explainer = skxai.InfluenceExplainer(wrap(model), target="loss").fit(X, y)
    assert_close(explainer.self_influence(), explainer.transform(X, y).diagonal(), 1e-6)


@pytest.mark.parametrize("rows", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
@pytest.mark.parametrize("make", [skxai.InfluenceExplainer, skxai.RepresenterExplainer])
def test_it_is_the_diagonal_of_the_outputs_scores(make, rows):
    explainer = make(WRAPPERS["smote"](logistic())).fit(rows, y)
    assert_close(explainer.self_influence(), explainer.transform(rows, y).diagonal())


def test_a_large_boosters_is_estimated(monkeypatch):
    model = WRAPPERS["smote"](GradientBoostingClassifier(n_estimators=8))
    explainer = skxai.InfluenceExplainer(model).fit(X, y)
    exact = explainer.self_influence()
    monkeypatch.setattr(boosting, "_EXACT_DIAGONAL_CELLS", 0)
    error = np.linalg.norm(explainer.self_influence() - exact) / np.linalg.norm(exact)
    assert 0 < error < 0.3
