"""LimeImageExplainer, against models whose answers are known."""

import tracemalloc
from itertools import product

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import convnet, images, train
from lime import lime_image
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage, sparse
from scipy.special import expit, logit
from skimage import data
from skimage.transform import resize
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skxai
from skxai import LimeImageExplainer
from skxai._surrogate.distortions import blur
from skxai._surrogate.masks import balanced_masks, block_size
from skxai.metrics import deletion_gap, ms_ssim

PHOTO = resize(data.astronaut(), (48, 48))
GRID = np.arange(48)[:, None] // 12 * 4 + np.arange(48) // 12
DIGITS, DIGIT_LABELS = load_digits(return_X_y=True)


def explain(model, X, y=None, **options):
    return LimeImageExplainer(model, **options).fit(X).explain(X, y)


def curved(batch):
    """Two classes, which depend on three patches and on their interactions."""
    a, b, c = (
        batch[:, i : i + 14, j : j + 14].std(axis=(1, 2, 3))
        for i, j in [(2, 14), (20, 5), (30, 30)]
    )
    p = expit(12 * a - 8 * b + 60 * a * b * c + 4 * c - 2)
    return np.column_stack([1 - p, p])


def scene(height, width, n_channels):
    """Return a dim textured image with a bright patch, and the patch's place."""
    image = np.random.default_rng(0).uniform(0.1, 0.3, (height, width, n_channels))
    patch = slice(height // 8, 3 * height // 8), slice(5 * width // 8, 7 * width // 8)
    image[patch] += 0.7
    return image, patch


def first(image):
    return np.moveaxis(image, -1, 0)


FORMS = {
    "rgb": ((32, 40, 3), lambda x: x, {}),
    "grey": ((32, 40, 1), lambda x: x[..., 0], {}),
    "one channel first": ((32, 40, 1), first, {}),
    "uint8": ((32, 40, 3), lambda x: (255 * x).astype(np.uint8), {}),
    "uint16": ((32, 40, 3), lambda x: (4095 * x).astype(np.uint16), {}),
    "int64": ((32, 40, 3), lambda x: (16 * x - 8).astype(np.int64), {}),
    "bool": ((32, 40, 1), lambda x: x[..., 0] > 0.5, {"intensity": 3}),
    "float16": ((32, 40, 3), lambda x: x.astype(np.float16), {}),
    "standardised": ((32, 40, 3), lambda x: first(4 * x - [1, 2, 3]).astype("f"), {}),
    "offset": ((32, 40, 3), lambda x: 1e9 + x, {}),
    "rgba": ((32, 40, 3), lambda x: np.dstack([x, np.ones(x.shape[:2])]), {}),
    "bands last": ((32, 40, 12), lambda x: x, {"channel_axis": -1}),
    "bands first": ((32, 40, 12), first, {"channel_axis": 0}),
    "tiny": ((8, 8, 3), lambda x: x, {}),
    "large": ((530, 611, 1), lambda x: (255 * x[..., 0]).astype(np.uint8), {}),
}


@pytest.mark.parametrize("distortion", ["fade", "blur", "contrast", "noise"])
@pytest.mark.parametrize("form", FORMS)
def test_a_known_patch_is_traced_in_the_users_own_form(form, distortion):
    shape, convert, options = FORMS[form]
    image, patch = scene(*shape)
    image = convert(image)
    read = np.zeros(shape, bool)
    read[patch] = True
    read = read[..., 0] if image.ndim == 2 else read
    read = first(read) if image.shape[:2] != shape[:2] else read
    read = np.broadcast_to(read[..., :1], image.shape) if form == "rgba" else read

    def likeness(batch):
        assert batch.dtype == image.dtype
        assert batch.shape[1:] == image.shape
        assert image.min() <= batch.min() <= batch.max() <= image.max()
        return -abs(batch[:, read].astype(float) - image[read]).mean(axis=1)

    why = explain(likeness, image[None], distortion=distortion, **options)
    assert why.attribution.shape == why.segments.shape == (1, *shape[:2])
    found = why.attribution[0]
    assert found[patch].max() == found.max() > 0
    assert abs(found[-shape[0] // 4 :]).max() < 1e-6 * found.max()
    assert why.r2[0] == pytest.approx(1)


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        lambda X: pd.DataFrame(X).add_prefix("p").astype("Float64"),
        pl.DataFrame,
        sparse.csr_matrix,
        np.asfortranarray,
    ],
)
def test_flat_rows_reach_the_model_in_their_container(convert):
    X = convert(DIGITS[:2])

    def model(rows):
        assert type(rows) is type(X)
        assert list(getattr(rows, "dtypes", [])) == list(getattr(X, "dtypes", []))
        rows = rows.toarray() if sparse.issparse(rows) else np.asarray(rows, float)
        return np.sqrt(rows[:, 10:30].sum(axis=1))

    expected = explain(
        lambda batch: np.sqrt(batch.reshape(-1, 64)[:, 10:30].sum(axis=1)),
        DIGITS[:2].reshape(2, 8, 8),
    )
    found = explain(model, X, image_shape=(8, 8))
    assert_allclose(found.attribution, expected.attribution, atol=1e-9)


def test_a_model_that_cannot_take_pil_images_gets_their_arrays():
    pixels = (255 * PHOTO).astype(np.uint8)
    picture = Image.fromarray(pixels)
    assert_array_equal(
        explain(lambda batch: curved(batch / 255), [picture]).attribution,
        explain(lambda batch: curved(batch / 255), pixels[None]).attribution,
    )


def test_classic_settings_agree_with_lime():
    peer = lime_image.LimeImageExplainer(random_state=0).explain_instance(
        PHOTO,
        curved,
        top_labels=None,
        num_samples=4000,
        segmentation_fn=lambda _: GRID,
    )
    expected = [weight for _, weight in sorted(peer.local_exp[1])]
    why = explain(
        curved,
        PHOTO[None],
        [1],
        distortion="mean",
        weighting="cosine",
        kernel_width=0.25 * 2**0.5,
        segmenter=GRID,
        n_samples=4000,
    )
    # The tolerance is for the sampling error of lime's independent masks.
    assert_allclose(why.attribution[0, ::12, ::12].ravel(), expected, atol=0.004)
    assert max(expected) > 0.1
    assert why.intercept[0] == pytest.approx(peer.intercept[1], abs=0.005)
    assert why.r2[0] == pytest.approx(peer.score, abs=0.01)


def test_few_regions_get_every_mask_and_the_exact_fit():
    quarters = 7 + 10 * (np.arange(48)[:, None] // 24 * 2 + np.arange(48) // 24)
    masks = np.array(list(product([False, True], repeat=4)))
    samples = masks[:, quarters // 10, None] * PHOTO
    distances = [1 - ms_ssim(PHOTO, sample, data_range=1) for sample in samples]
    root = np.exp(-0.5 * np.square(distances) / 0.7**2)
    design = np.column_stack([masks, np.ones(16)])
    *coef, intercept = np.linalg.lstsq(
        root[:, None] * design, root * curved(samples)[:, 1], rcond=None
    )[0]

    why = explain(
        curved,
        PHOTO[None],
        [1],
        segmenter=quarters,
        kernel_width=0.7,
        distortion=lambda image, intensity: 0 * image,
        weighting=lambda image, batch: [
            1 - ms_ssim(image, sample, data_range=1) for sample in batch
        ],
    )
    assert_allclose(why.attribution[0, ::24, ::24].ravel(), coef, atol=1e-8)
    assert why.intercept[0] == pytest.approx(intercept)
    assert why.effective_sample_size[0] == pytest.approx(
        (root**2).sum() ** 2 / (root**4).sum()
    )
    assert not why.std_error.any()
    assert_array_equal(why.segments[0], quarters)


@pytest.mark.parametrize("shape", [(7, 9, 1), (48, 48, 3), (101, 93, 2), (180, 200, 3)])
def test_tabulated_weights_equal_each_samples_own_ms_ssim(shape):
    image = resize(PHOTO, shape)
    image -= image.min(axis=(0, 1))
    image /= image.max(axis=(0, 1))

    def one_by_one(image, batch):
        return [1 - ms_ssim(image, x, data_range=1, channel_axis=-1) for x in batch]

    found, expected = (
        explain(
            lambda batch: batch.std(axis=(1, 2, 3)),
            image[None],
            weighting=weighting,
            n_samples=60,
            channel_axis=-1,
        )
        for weighting in ("ms_ssim", one_by_one)
    )
    assert_allclose(found._neighbour_weights, expected._neighbour_weights, atol=1e-4)
    assert_allclose(found.effective_sample_size, expected.effective_sample_size, 1e-4)
    assert_allclose(found.attribution, expected.attribution, atol=1e-7)


def test_blur_is_a_gaussian_filter():
    expected = ndimage.gaussian_filter(PHOTO, (3, 3, 0), truncate=8)
    assert_allclose(blur(PHOTO, 3), expected, atol=1e-8)


@pytest.mark.parametrize("n_features", [9, 16, 36, 49, 100])
def test_masks_are_orthogonal_and_come_with_their_complements(n_features):
    n = 4 * block_size(n_features)
    signs = (
        2.0 * balanced_masks(np.ones(n_features, bool), n, np.random.default_rng(0)) - 1
    )
    assert_array_equal(signs.T @ signs, n * np.eye(n_features))
    assert_array_equal(signs[: n // 2], -signs[n // 2 :])


def test_standard_errors_match_the_spread_between_seeds():
    runs = [
        explain(curved, PHOTO[None], segmenter=GRID, n_samples=100, random_state=seed)
        for seed in range(20)
    ]
    spread = np.std([why.attribution for why in runs], axis=0).mean()
    assert 0.7 < np.mean([why.std_error for why in runs]) / spread < 1.5


@pytest.mark.parametrize("intensity", [0.1, 1])
def test_default_weights_matter_at_any_intensity(intensity):
    why = explain(curved, PHOTO[None], intensity=intensity)
    assert 0.5 < why.effective_sample_size[0] / 128 < 0.99


def test_several_classes_cost_no_more_calls():
    sizes = []

    def model(batch):
        sizes.append(len(batch))
        return curved(batch)

    X = np.stack([PHOTO, PHOTO[::-1]])
    explainer = LimeImageExplainer(model, n_samples=200).fit(X)
    sizes.clear()
    both = explainer.explain(X, [[0, 1], [1, 0]])
    assert 380 < sum(sizes) <= 400
    assert both.attribution.shape == (2, 2, 48, 48)
    assert_allclose(both.attribution[:, 1], explainer.explain(X, [1, 0]).attribution)
    assert_allclose(both.attribution[:, 0], -both.attribution[:, 1], atol=1e-12)
    assert both.to_frame()["label"].unique().tolist() == [0, 1]
    with pytest.raises(ValueError, match="one class for each row"):
        explainer.transform(X, [[0, 1], [1, 0]])


def test_a_list_of_segmenters_is_averaged():
    maps = [GRID // 4, GRID % 4]
    alone = [explain(curved, PHOTO[None], segmenter=m).attribution for m in maps]
    why = explain(curved, PHOTO[None], segmenter=[maps[0], lambda image: maps[1]])
    assert_allclose(why.attribution, np.mean(alone, axis=0))
    assert_array_equal(why.segments[0], GRID)


@pytest.mark.parametrize("segmenter", ["slic", "quickshift", "felzenszwalb"])
@pytest.mark.parametrize("n_channels", [1, 3, 6])
@pytest.mark.parametrize("side", [8, 48])
def test_named_segmenters_give_a_useful_number_of_regions(segmenter, n_channels, side):
    why = explain(
        lambda batch: batch.std(axis=(1, 2, 3)),
        resize(PHOTO, (side, side, n_channels))[None],
        segmenter=segmenter,
        n_segmentations=1,
        channel_axis=-1,
    )
    assert (2 if side == 8 else 10) <= len(np.unique(why.segments)) <= 100


@pytest.mark.parametrize("distortion", ["blur", "noise", "contrast", "mean"])
def test_a_blank_image_gives_zeros(distortion):
    why = explain(curved, np.full((1, 48, 48, 3), 0.3), distortion=distortion)
    assert not why.attribution.any()
    assert not why.std_error.any()
    for kind in "overlay", "regions", "neighbours":
        why.plot(kind=kind)


def test_log_odds_of_a_linear_model_are_exact_however_confident():
    model = LogisticRegression().fit(DIGITS, DIGIT_LABELS == 0)
    model.coef_ *= 20
    pixels = np.arange(64).reshape(8, 8)
    why = explain(
        model,
        DIGITS[:1],
        image_shape=(8, 8),
        output="log_odds",
        segmenter=pixels,
        distortion=lambda image, intensity: 0 * image,
    )
    assert_allclose(why.attribution.ravel(), model.coef_[0] * DIGITS[0], atol=1e-5)
    assert why.labels.tolist() == [True]


def test_log_odds_of_a_function_and_of_a_certain_forest():
    assert_allclose(
        explain(curved, PHOTO[None], [1], output="log_odds").attribution,
        explain(lambda batch: logit(curved(batch)[:, 1]), PHOTO[None]).attribution,
    )
    forest = RandomForestClassifier(3, random_state=0).fit(DIGITS, DIGIT_LABELS)
    why = explain(forest, DIGITS[:3], image_shape=(8, 8), output="log_odds")
    assert 0 < abs(why.attribution).max() < 5


def test_a_net_equals_a_function_that_calls_it():
    X, y = images()
    net = train(convnet(), X, y)
    found = explain(net, X[:2].astype(np.float64))
    assert_allclose(
        found.attribution, explain(net.predict_proba, X[:2]).attribution, atol=1e-5
    )
    assert_array_equal(found.labels, net.predict(X[:2]))
    assert_array_equal(explain(net, torch.tensor(X[:2])).segments, found.segments)


@pytest.mark.parametrize("n_images", [1, 3])
@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_batches_workers_and_company_change_nothing(n_images, backend):
    X = np.stack([PHOTO, PHOTO[::-1], PHOTO[:, ::-1]])
    expected = explain(curved, X, distortion="noise").attribution[-n_images:]
    with joblib.parallel_config(backend):
        why = explain(
            curved, X[-n_images:], distortion="noise", n_jobs=2, batch_size=30
        )
    assert_allclose(why.attribution, expected, atol=1e-12)


def test_samples_are_never_all_held():
    image = resize(PHOTO, (300, 300))
    tracemalloc.start()
    explain(lambda batch: batch[:, :50, :50].mean(axis=(1, 2, 3)), image[None])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 320 * image.nbytes / 10


def test_a_model_that_writes_to_its_input_harms_nothing():
    def careless(batch):
        output = curved(batch)
        batch[:] = 0
        return output

    X = PHOTO[None].copy()
    assert_allclose(explain(careless, X).attribution, explain(curved, X).attribution)
    assert_array_equal(X[0], PHOTO)


def test_a_search_rejects_degenerate_settings():
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model.fit(DIGITS, DIGIT_LABELS.astype(str))
    grid = {
        "distortion": ["blur", "noise"],
        "intensity": [0.01, 1],
        "kernel_width": [1e-3, "auto"],
    }
    search = GridSearchCV(LimeImageExplainer(model, image_shape=(8, 8)), grid, cv=2)
    search.fit(DIGITS[:8])
    assert search.best_params_ == {
        "distortion": "blur",
        "intensity": 1,
        "kernel_width": "auto",
    }
    why = skxai.explain(search, DIGITS[:8])
    assert why.labels.tolist() == list("01234567")
    gap = deletion_gap(model, DIGITS[:8], why, image_shape=(8, 8))
    assert search.score(DIGITS[:8]) == gap > 0.4


def test_memory_spares_calls_but_never_mixes_up_models(tmp_path):
    def scaled(factor):
        return lambda batch: factor * curved(batch)[:, 1]

    explain(scaled(1), PHOTO[None], memory=tmp_path)
    stored = len(list(tmp_path.rglob("output.pkl")))
    found = explain(scaled(1), PHOTO[None], memory=tmp_path, weighting="cosine")
    assert len(list(tmp_path.rglob("output.pkl"))) == stored == 2
    doubled = explain(scaled(2), PHOTO[None], memory=tmp_path, weighting="cosine")
    assert_allclose(doubled.attribution, 2 * found.attribution)


def test_top_regions_are_the_most_supportive():
    why = explain(curved, PHOTO[None], [1], segmenter=GRID)
    best = why.to_frame()["segment"][:2]
    assert_array_equal(why.top_regions(2)[0], np.isin(GRID, best))
    assert_array_equal(why.top_regions(16), why.attribution > 0)
    averaged = explain(curved, PHOTO[None], [1])
    assert 0.05 < averaged.top_regions(3).mean() < 0.15


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.ones((1, 3, 9, 3)), {}, "channel_axis"),
        (np.ones((1, 9, 9, 9)), {}, "channel_axis"),
        (DIGITS[:2], {}, "image_shape"),
        (PHOTO, {}, r"one image as X\[None\]"),
        (DIGITS[:2], {"image_shape": (7, 7)}, "image_shape"),
        (PHOTO[None] * np.nan, {}, "NaN"),
        (PHOTO[None], {"segmenter": GRID[1:]}, "label map of shape"),
        (PHOTO[None], {"segmenter": ["watershed"]}, "no segmenter"),
        (PHOTO[None], {"segmenter": GRID, "n_samples": 10}, "too few"),
        (PHOTO[None], {"distortion": lambda image, _: image[0]}, "distortion turned"),
        (PHOTO[None], {"weighting": lambda *_: 1}, "one distance for each"),
    ],
)
def test_errors_name_the_cause(X, options, message):
    with pytest.raises(ValueError, match=message):
        explain(curved, X, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda batch: batch, r"shape \(n,\) or \(n, classes\)"),
        (lambda batch: np.full(len(batch), np.nan), "NaN"),
        (convnet(), "skxai.wrap"),
    ],
)
def test_unusable_models_are_refused(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explain(model, PHOTO[None], output="log_odds")
