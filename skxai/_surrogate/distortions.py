"""What a region of an image looks like when it is switched off.

Each distortion takes a channels-last image whose channels run from 0 to 1.
"""

import numpy as np
from scipy import fft, ndimage

from .._utils.typing import Array

# At an intensity of 1.
_BLUR_SHARE_OF_SIDE = 0.15
_NOISE_SHARE_OF_RANGE = 0.25
_CONTRAST_LEFT = 0.2

DISTORTIONS = {"blur", "noise", "contrast", "mean"}


def blur(image: Array, sigma: float) -> Array:
    """Apply a Gaussian filter with mirrored edges, at one cost for any `sigma`."""
    down, across = (
        np.exp(-0.5 * (sigma * np.pi * np.arange(n) / n) ** 2).astype(image.dtype)
        for n in image.shape[:2]
    )
    spectrum = fft.dctn(image, axes=(0, 1)) * np.outer(down, across)[..., None]
    return fft.idctn(spectrum, axes=(0, 1))


def distort(
    name: str, image: Array, regions: Array, intensity: float, seed: int
) -> Array:
    """Return the image with every region distorted, within its range."""
    if name == "blur":
        side = np.sqrt(regions.size)
        image = blur(image, intensity * max(1, _BLUR_SHARE_OF_SIDE * side))
    elif name == "noise":
        noise = np.random.default_rng(seed).standard_normal(image.shape, np.float32)
        image = image + intensity * _NOISE_SHARE_OF_RANGE * noise
    elif name == "contrast":
        mean = image.mean(axis=(0, 1), dtype=np.float64)
        image = mean + _CONTRAST_LEFT**intensity * (image - mean)
    else:
        numbers = np.arange(regions.max() + 1)
        means = [ndimage.mean(c, regions, numbers) for c in np.moveaxis(image, -1, 0)]
        image = np.column_stack(means)[regions]
    return np.clip(image, 0, 1)
