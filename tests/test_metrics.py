import numpy as np
import pytest
import pytorch_msssim
import torch
from helpers import blobs, mlp, people, texts, train
from scipy.stats import spearmanr
from skimage import data
from skimage.metrics import structural_similarity
from skimage.transform import resize
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skxai import InfluenceExplainer, KSDExplainer, metrics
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


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_a_net_can_be_retrained_without_one_of_its_classes():
    rows, labels = X[y < 2].astype(np.float32), y[y < 2]
    net = train(mlp(6, 3), rows, labels, optimizer__weight_decay=0.05, max_epochs=40)
    assert InfluenceExplainer(net, n_subsets=12).fit(rows, labels).score(rows) > 0.3
    explainer = InfluenceExplainer(LogisticRegression().fit(X, y)).fit(rows, labels)
    with pytest.raises(ValueError, match="lack one of the model's classes"):
        explainer.score(rows)


def test_mean_spearman_matches_scipy():
    A, B = np.random.default_rng(0).integers(5, size=(2, 20, 3))
    expected = np.mean([spearmanr(a, b)[0] for a, b in zip(A.T, B.T, strict=True)])
    assert mean_spearman(A, B) == pytest.approx(expected)


@pytest.mark.parametrize("noise", [0, 0.03, 0.3, 3])
@pytest.mark.parametrize("n_channels", [1, 3, 5])
def test_ms_ssim_matches_pytorch_msssim(noise, n_channels):
    a = resize(data.astronaut(), (224, 256, n_channels)).transpose(2, 0, 1)
    b = a + np.random.default_rng(0).normal(0, noise, a.shape)
    expected = pytorch_msssim.ms_ssim(*torch.tensor(np.array([[a], [b]])), data_range=1)
    found = metrics.ms_ssim(255 * a, 255 * b, data_range=255, channel_axis=0)
    assert found == pytest.approx(expected.item(), abs=1e-5)


def test_ms_ssim_of_one_scale_is_ssim():
    a = data.camera()[200:220, 200:221]
    expected = structural_similarity(
        a, a // 2, gaussian_weights=True, use_sample_covariance=False
    )
    found = metrics.ms_ssim(a, a // 2, data_range=255)
    assert found == pytest.approx(expected, abs=1e-4)


def test_explanation_distance():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    squares = [np.linalg.norm(x - y) ** 2 / 20 for x, y in zip(a, b, strict=True)]
    assert np.allclose(metrics.explanation_distance(a, b), squares)
    found = metrics.explanation_distance(1e-9 * a, b + 7, scale_free=True)
    assert found[1] == pytest.approx(1 - np.corrcoef(a[1].flat, b[1].flat)[0, 1])
    assert metrics.explanation_distance(a, 0 * a, scale_free=True).tolist() == [1] * 3
    assert not metrics.explanation_distance(0 * a, 0 * a, scale_free=True).any()


def test_deletion_gap_of_a_model_that_reads_one_pixel():
    X, attribution = np.ones((1, 10, 10)), np.arange(100.0).reshape(1, 10, 10)

    def gap(attribution, row):
        return metrics.deletion_gap(
            lambda X: X[:, row, 0], X, attribution, background=0
        )

    assert gap(attribution, 9) == 1
    assert gap(-attribution, 9) == -1
    assert gap(attribution, 6) == pytest.approx(6 / 9 - 3 / 9)
    assert gap(0 * attribution, 2) == 0
