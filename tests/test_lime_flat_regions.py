"""Image LIME's default sees flat regions, and refuses images on another scale."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from skimage import data
from skimage.transform import resize

from skxai import LimeImageExplainer

FLAT, TEXTURE = np.s_[6:22, 6:22], np.s_[42:58, 42:58]
PHOTO = resize(data.astronaut(), (48, 48))


def explain(model, X, **options):
    return LimeImageExplainer(model, **options).fit(X).explain(X[:1])


def pixels(batch, area):
    return batch[:, *area].reshape(len(batch), -1).astype(float)


def brightness(batch):
    return pixels(batch, FLAT).mean(axis=1)


def mostly_brightness(batch):
    return 10 * brightness(batch) + pixels(batch, TEXTURE).std(axis=1)


def scene(level, n_channels=3):
    """Return a flat image with a patch of texture, whose mean is 0.5."""
    image = np.full((64, 64, n_channels), float(level))
    image[TEXTURE] = np.random.default_rng(0).uniform(0.2, 0.8, (16, 16, 1))
    image[63, :2], image[63, 2:4] = 0, 1
    return image


def test_the_sky_outranks_the_texture_in_a_photograph():
    X = resize(data.camera(), (96, 96))[None]

    def model(batch):
        return 10 * batch[:, 2:18, 70:94].mean((1, 2)) + batch[:, 60:84, 44:68].std(
            (1, 2)
        )

    found = explain(model, X).attribution[0]
    assert found[2:18, 70:94].mean() > 5 * found[60:84, 44:68].mean() > 0


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("level", [0, 0.2, 0.48, 0.5, 0.52, 0.9, 1])
@pytest.mark.parametrize("n_channels", [1, 3, 30])
def test_a_flat_region_of_any_brightness_is_seen(n_channels, level, noise):
    image = scene(level, n_channels)
    image += np.random.default_rng(1).normal(0, noise, image.shape)
    why = explain(mostly_brightness, image.clip(0, 1)[None], channel_axis=-1)
    found = abs(why.attribution[0])
    assert found[FLAT].mean() > 1.25 * found[TEXTURE].mean()
    if level >= 0.5:
        assert (why.attribution[0][FLAT] > 0).all()


def test_blur_still_leaves_a_flat_region_alone():
    found = explain(mostly_brightness, scene(0.5)[None], distortion="blur").attribution
    assert abs(found[0][FLAT]).max() < 0.1 * found[0][TEXTURE].mean()


@pytest.mark.parametrize("level", np.linspace(0.3, 0.7, 9))
def test_one_band_at_its_mean_is_seen_between_a_lighter_and_a_darker_part(level):
    image = np.random.default_rng(0).random(8) * np.ones((64, 64, 1))
    image[32:, :32], image[32:, 32:], image[:32, :, 5] = 1, 0, level
    why = explain(lambda batch: brightness(batch[..., 5]), image[None], channel_axis=-1)
    found = abs(why.attribution[0])
    assert found[FLAT].mean() > 0.01
    assert found[48:].max() < 1e-6


@pytest.mark.parametrize(
    ("value", "dtype"), [(0, float), (0.3, float), (1, "f4"), (128, "u1"), (1, bool)]
)
def test_a_wholly_flat_image_shows_what_the_model_reads(value, dtype):
    found = explain(brightness, np.full((1, 64, 64, 3), value, dtype)).attribution[0]
    assert (np.sign(found[FLAT]) == (1 if value else -1)).all()
    assert abs(found[48:]).max() < 1e-6 * abs(found).max()


def test_a_flat_channel_varies_only_if_it_did_in_training():
    X = np.stack([scene(0.5, 4), scene(0.9, 4)])
    X[0, ..., 1], X[..., 3] = 0.4, 1

    def green(batch):
        assert (batch[..., 3] == 1).all()
        return brightness(batch[..., 1])

    assert abs(explain(green, X).attribution[0][FLAT]).min() > 0.001


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_a_flat_region_of_a_binary_image_is_seen(dtype):
    image = np.ones((64, 64), dtype)
    image[TEXTURE] = 0
    found = explain(brightness, image[None]).attribution[0]
    assert found[FLAT].min() > 1e-3 > 1e-6 > abs(found[TEXTURE]).max()


@pytest.mark.parametrize(
    ("area", "value"),
    [(np.s_[100, 100], 300), (np.s_[100, 100], 1e5), (np.s_[100:], -9999)],
)
def test_hot_pixels_and_no_data_do_not_set_the_strength_of_the_fade(area, value):
    image = resize(data.camera(), (128, 128))
    hot = image.copy()
    hot[area] = value
    plain, found = (explain(brightness, x[None]).attribution[0] for x in (image, hot))
    assert_allclose(found[FLAT].mean(), plain[FLAT].mean(), rtol=0.5)


SCALES = {
    "unit": lambda x: x.astype(np.float32),
    "8-bit": lambda x: (255 * x).astype(np.uint8),
    "8-bit floats": lambda x: 255 * x,
    "16-bit": lambda x: (65535 * x).astype(np.uint16),
    "standardised": lambda x: (x - 0.45) / 0.22,
    "signed": lambda x: 2 * x - 1,
    "dark 8-bit": lambda x: (9 * x).astype(np.uint8),
    "dark": lambda x: x / 100,
    "noisy": lambda x: x + np.random.default_rng(0).normal(0, 0.2, x.shape),
    "black": lambda x: 0 * x,
}


def with_scales(fitted, asked):
    explainer = LimeImageExplainer(brightness, n_samples=40)
    return explainer.fit(SCALES[fitted](PHOTO)[None]).explain(
        SCALES[asked](PHOTO)[None]
    )


@pytest.mark.parametrize(
    ("fitted", "asked"),
    [
        ("unit", "8-bit"),
        ("unit", "8-bit floats"),
        ("unit", "dark 8-bit"),
        ("unit", "standardised"),
        ("unit", "signed"),
        ("standardised", "8-bit"),
        ("8-bit", "unit"),
        ("8-bit floats", "unit"),
        ("8-bit", "standardised"),
        ("8-bit", "16-bit"),
    ],
)
def test_another_scale_is_refused(fitted, asked):
    with pytest.raises(ValueError, match="Scale it as they were"):
        with_scales(fitted, asked)


@pytest.mark.parametrize(
    ("fitted", "asked"),
    [
        ("dark", "unit"),
        ("unit", "dark"),
        ("unit", "noisy"),
        ("dark 8-bit", "8-bit"),
        ("8-bit", "8-bit floats"),
        ("8-bit floats", "black"),
        ("black", "8-bit floats"),
    ],
)
def test_a_lighter_or_darker_image_is_explained(fitted, asked):
    assert with_scales(fitted, asked).attribution.any()


def test_the_scale_is_not_judged_by_the_first_image_and_covers_pil():
    X = np.stack([PHOTO, 255 * PHOTO, 200 * PHOTO])
    assert LimeImageExplainer(brightness).fit(X).explain(X[2:]).attribution.any()
    picture = Image.fromarray(SCALES["8-bit"](PHOTO))
    with pytest.raises(ValueError, match="uint8 runs from 0 to 2"):
        LimeImageExplainer(brightness).fit(X[:1]).explain([picture])


@pytest.mark.parametrize("tint", [0.08, 0.12, 0.3])
def test_a_colour_that_the_model_looks_for_supports(tint):
    image = scene(0.5)
    image[:28, :28] += [-0.3, tint, -0.3]

    def green(batch):
        return brightness(batch[..., 1])

    assert (explain(green, image[None]).attribution[0][FLAT] > 0).all()
