import numpy as np
import pytest
from helpers import blobs, people, texts
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skxai import KSDExplainer
from skxai.metrics import coverage, hit_rate

X, y = blobs()


def top_three(explainer, queries):
    return np.argsort(-explainer.transform(queries))[:, :3]


def test_hit_rate_matches_a_count():
    explainer = KSDExplainer(LogisticRegression(), top_k=1).fit(X, y)
    hits = [i in row for i, row in enumerate(top_three(explainer, X + 0.6))]
    assert 0 < np.mean(hits) < 1
    assert hit_rate(explainer, perturb=lambda rows: rows + 0.6) == np.mean(hits)
    assert explainer.top_k == 1


def test_coverage_matches_a_count():
    explainer = KSDExplainer(LogisticRegression()).fit(X, y)
    assert (
        coverage(explainer, X[:40])
        == len(np.unique(top_three(explainer, X[:40]))) / 120
    )
    assert coverage(explainer, X[:40] + 100) == 0


@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (KSDExplainer(HistGradientBoostingClassifier(max_iter=5)), people()),
        (KSDExplainer(make_pipeline(TfidfVectorizer(), LogisticRegression())), texts()),
        (make_pipeline(TfidfVectorizer(), KSDExplainer(LogisticRegression())), texts()),
    ],
    ids=["frame", "text", "sparse"],
)
def test_more_noise_gives_fewer_hits(estimator, data):
    estimator.fit(*data)
    assert hit_rate(estimator, noise=10) < hit_rate(estimator) > 0.9


def test_as_scorers():
    scoring = {"hit": hit_rate, "coverage": coverage}
    grid = {"gamma": [1e-6, 0.3]}
    search = GridSearchCV(
        KSDExplainer(LogisticRegression()), grid, scoring=scoring, refit="hit"
    )
    results = search.fit(X, y).cv_results_
    assert results["rank_test_hit"].tolist() == [2, 1]
    assert results["rank_test_coverage"].tolist() == [2, 1]
