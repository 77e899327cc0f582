import numpy as np
import pandas as pd
import polars as pl
import pytest
import pytorch_msssim
import torch
from helpers import blobs, mlp, people, texts, train
from scipy.stats import spearmanr
from skimage import data
from skimage.metrics import structural_similarity
from skimage.transform import resize
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skxai import InfluenceExplainer, KSDExplainer, metrics
from skxai.metrics import coverage, hit_rate, linear_datamodeling_score
from skxai.metrics._datamodeling import mean_spearman
from skxai.metrics._perturbation import Perturbation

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


class Spy(KSDExplainer):
    """Keeps the queries that `hit_rate` makes."""

    seen = []

    def explain(self, X, y=None):
        self.seen.append(X)
        return super().explain(X, y)


def flat(images):
    return images.reshape(len(images), -1) / 16


@pytest.mark.parametrize("shape", [(64,), (8, 8)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, object])
def test_integer_images_get_noise_as_floats_do(dtype, shape):
    pixels, labels = (part[:300] for part in load_digits(return_X_y=True))
    pixels = pixels.reshape(-1, *shape)
    model = make_pipeline(FunctionTransformer(flat), LogisticRegression())
    floats, whole = (Spy(model).fit(X, labels) for X in (pixels, pixels.astype(dtype)))
    assert hit_rate(whole, noise=0.5) == pytest.approx(hit_rate(floats, noise=0.5), 0.1)
    assert hit_rate(whole, noise=20) < 0.2 < 0.9 < hit_rate(whole)
    queries = Spy.seen[-1]
    assert queries.dtype == dtype
    assert 0 <= queries.min() < queries.max() <= 16
    changes = queries.astype(float) - pixels[np.random.RandomState(0).permutation(300)]
    assert 0 < abs(changes).mean() < 0.05


def every_kind(n=200):
    rng = np.random.default_rng(0)
    return {
        "float": rng.normal(size=n).astype(np.float32),
        "int": rng.integers(1000, size=n).astype(np.int16),
        "code": rng.choice([10, 20, 70], n),
        "flag": rng.random(n) < 0.5,
        "town": rng.choice(["New York", "San Jose", "Ayr"], n).tolist(),
        "day": np.datetime64("2020-01-01", "us")
        + rng.integers(99, size=n) * 86_400_000_000,
        "text": texts(n)[0],
    }


@pytest.mark.parametrize("library", [pd, pl])
def test_every_column_is_perturbed_and_keeps_its_dtype_and_levels(library):
    rows = library.DataFrame(every_kind())
    faint, strong = (Perturbation(x, np.random.RandomState(0))(rows) for x in (0.01, 1))
    assert list(strong.dtypes) == list(rows.dtypes)
    for name in rows.columns:
        own, little, much = (table[name].to_numpy() for table in (rows, faint, strong))
        assert (much != own).mean() > 0.1
        if name in {"code", "flag", "town"}:
            assert set(much) == set(own)
            assert (little != own).mean() < 0.04
    assert 0.7 < np.std(strong["int"].to_numpy() - rows["int"].to_numpy()) / 289 < 1.1


def test_gaps_stay_gaps_under_noise():
    columns = {"a": [1.5, None, 2.5] * 9, "b": [None, 1, 7] * 9}
    for rows in pl.DataFrame(columns), pd.DataFrame(columns).convert_dtypes():
        found = Perturbation(5, np.random.RandomState(0))(rows)
        assert list(found.dtypes) == list(rows.dtypes)
        for name, cells in columns.items():
            gaps = [cell is None or cell is pd.NA for cell in found[name].to_list()]
            assert gaps == [cell is None for cell in cells]


def test_records_and_a_single_query_get_noise():
    records = [dict(enumerate(row)) for row in X.tolist()]
    model = make_pipeline(DictVectorizer(sparse=False), LogisticRegression())
    explainer = KSDExplainer(model).fit(records, y)
    assert hit_rate(explainer, noise=10) < 0.3 < 0.9 < hit_rate(explainer)
    hit_rate(Spy(LogisticRegression()).fit(X, y), n_queries=1, noise=1)
    assert not np.isin(Spy.seen[-1], X).any()


def test_hit_rate_refuses_rows_that_it_cannot_perturb():
    words = [f"word{i}" for i in range(len(y))]
    explainer = KSDExplainer(make_pipeline(TfidfVectorizer(), LogisticRegression()))
    with pytest.raises(ValueError, match="perturb"):
        hit_rate(explainer.fit(words, y))
    with pytest.raises(ValueError, match="120 rows into 1"):
        hit_rate(explainer, perturb=lambda rows: rows[:1])


def test_columns_in_another_order_are_matched_or_refused():
    rows = pd.DataFrame(X).add_prefix("c")
    turned = rows[rows.columns[::-1]]

    def gap(attribution, background):
        return metrics.deletion_gap(
            lambda X: X.sum(axis=1), rows, attribution, background=background
        )

    assert gap(turned, rows) == gap(X, rows) > 1
    assert not metrics.explanation_distance(rows, turned).any()
    with pytest.raises(ValueError, match="same order"):
        gap(X, turned)
    with pytest.raises(ValueError, match="same order"):
        metrics.mmd(rows, turned)
    with pytest.raises(ValueError, match="NaN"):
        gap(X * np.nan, rows)


@pytest.mark.parametrize("shape", [(6, 6), (3, 6, 6), (6, 6, 3)])
def test_deletion_gap_takes_pixels_from_a_background_image(shape):
    rng = np.random.default_rng(0)
    (image, background), attribution = rng.random((2, *shape)), rng.random((1, 6, 6))

    def gap(image, background):
        return metrics.deletion_gap(
            lambda X: X.reshape(len(X), -1).sum(axis=1),
            image[None],
            attribution,
            background=background,
        )

    assert gap(image, background) == pytest.approx(gap(image - background, 0))
    with pytest.raises(ValueError, match="one image of shape"):
        gap(image, np.stack([background] * 18))


def test_ms_ssim_refuses_integers_beyond_its_range():
    with pytest.raises(ValueError, match="more than data_range=1"):
        metrics.ms_ssim(data.camera() / 255, data.camera(), data_range=1)
