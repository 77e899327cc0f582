import numpy as np
import pytest
from helpers import blobs, people, texts
from scipy.stats import spearmanr
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skxai import InfluenceExplainer, KSDExplainer
from skxai.metrics import coverage, hit_rate, linear_datamodeling_score
from skxai.metrics._datamodeling import mean_spearman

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


def test_datamodeling_score_is_one_for_an_additive_model_and_zero_for_noise():
    """A mean of equally many labels is exactly a sum over them."""
    rows, labels = np.ones((60, 1)), np.random.default_rng(0).normal(size=60)
    explainer = InfluenceExplainer(Ridge(fit_intercept=False)).fit(rows, labels)
    assert linear_datamodeling_score(explainer, rows[:2]) == pytest.approx(1)
    explainer.y_train_ = labels[::-1]
    assert abs(linear_datamodeling_score(explainer, rows[:2], n_subsets=200)) < 0.3


def test_mean_spearman_matches_scipy():
    A, B = np.random.default_rng(0).integers(5, size=(2, 20, 3))
    expected = np.mean([spearmanr(a, b)[0] for a, b in zip(A.T, B.T, strict=True)])
    assert mean_spearman(A, B) == pytest.approx(expected)
