"""What a region of an image looks like when it is switched off.

Images are channels-last. The helpers take channels that run from 0 to 1.
"""

import numpy as np
from scipy import fft

from .._utils.blocks import runs
from .._utils.images import cast_pixels, renumber, resample
from .._utils.typing import Array
from .ranges import UnitScale, working_size

# At an intensity of 1.
_BLUR_SHARE_OF_SIDE = 0.15
_NOISE_SHARE_OF_RANGE = 0.25
_CONTRAST_LEFT = 0.2
_FADE_CONTRAST_LEFT, _LEAST_CHANGE = 0.5, 0.15
# A blur is made on a smaller copy, on which its deviation is at least so many pixels.
_LEAST_SIGMA = 16
_CELLS_AT_A_TIME = 2**18

DISTORTIONS = {"fade", "blur", "noise", "contrast", "mean"}
#: Those that depend on the segmentation.
BY_REGION = ("fade", "mean")


def blur(image: Array, sigma: float) -> Array:
    """Apply a Gaussian filter with mirrored edges, at one cost for any `sigma`."""
    down, across = (
        np.exp(-0.5 * (sigma * np.pi * np.arange(n) / n) ** 2).astype(image.dtype)
        for n in image.shape[:2]
    )
    spectrum = fft.dctn(image, axes=(0, 1)) * np.outer(down, across)[..., None]
    return fft.idctn(spectrum, axes=(0, 1))


def _region_means(image: Array, regions: Array) -> Array:
    """Return shape (regions, channels)."""
    labels = regions.ravel()
    sums = [np.bincount(labels, each.ravel()) for each in np.moveaxis(image, -1, 0)]
    return np.column_stack(sums) / np.bincount(labels)[:, None]


def _shifted(faded: Array, image: Array, regions: Array, step: float) -> Array:
    """Move each region's colour further, until the region has changed by `step`.

    Fading leaves alone a flat region that has the image's mean colour, and can undo
    what blurring did to another. Lost texture counts as change, since a needless shift
    only adds edges, but every channel's mean moves by a third of `step` at least.
    """
    own = _region_means(image, regions)
    signs = _directions(own, image.mean(axis=(0, 1), dtype=np.float64), step)
    moved = signs * (_region_means(faded, regions) - own)
    variance = _region_means(np.square(image, dtype=np.float64), regions) - own**2
    change = (moved.clip(0) + np.sqrt(variance.clip(0))).mean(axis=1, keepdims=True)
    wanted = np.maximum(moved.clip(0) + (step - change).clip(0), step / 3)
    return faded + (signs * (wanted - moved))[regions]


def _directions(own: Array, mean: Array, step: float) -> Array:
    """Return -1 to darken a channel of a region, or 1 to lighten it.

    Each goes towards the image's `mean`. One that is already there follows the others,
    and a tie goes to the darker side.
    """
    offsets = (own - mean) / step
    is_darkened = offsets.mean(axis=1, keepdims=True) > -1 / 4
    is_darkened = np.where(abs(offsets) > 1 / 3, offsets > 0, is_darkened)
    # A black background cannot be darkened, nor a white one lightened.
    is_darkened &= (own > step / 2) | (offsets > 1 / 8)
    is_darkened |= (own > 1 - step / 2) & (offsets > -1 / 8)
    return np.where(is_darkened, -1, 1)


def _towards_mean(image: Array, whole: Array, left: float) -> Array:
    mean = whole.mean(axis=(0, 1), dtype=np.float64)
    return mean + left * (image - mean)


def distort(
    name: str,
    image: Array,
    unit: UnitScale,
    regions: Array,
    intensity: float,
    seed: int,
) -> Array:
    """Return the image with every region distorted, within its range and dtype.

    `regions` may be a smaller copy of the label map.
    """
    size = image.shape[:2]
    if name == "mean":
        regions = resample(regions, size)
        return cast_pixels(unit.clip(_region_means(image, regions)), image.dtype)[
            regions
        ]
    if name in {"noise", "contrast"}:
        return _pixel_by_pixel(name, image, unit, intensity, seed)

    sigma = intensity * max(1, _BLUR_SHARE_OF_SIDE * np.sqrt(np.prod(size)))
    small, small_size = unit.image, working_size(size, sigma / _LEAST_SIGMA)
    if small.shape[:2] != small_size:
        small = unit.shrunk(image, small_size)
    values = blur(small, sigma * (len(small) / len(image)))
    if name == "fade":
        faded = _towards_mean(values, values, _FADE_CONTRAST_LEFT**intensity)
        regions = renumber(resample(regions, small_size))
        values = _shifted(faded, small, regions, intensity * _LEAST_CHANGE)
    values = unit.undo(np.clip(values, 0, 1))
    if name == "fade" and image.dtype.kind != "f":
        values = _dithered(values, unit.span, seed)
    return resample(cast_pixels(values, image.dtype), size)


def _pixel_by_pixel(
    name: str, image: Array, unit: UnitScale, intensity: float, seed: int
) -> Array:
    """Add noise or lower the contrast, some rows at a time."""
    distorted, rng = np.empty_like(image), np.random.default_rng(seed)
    for rows in runs(len(image), _CELLS_AT_A_TIME // image[0].size):
        values = unit.apply(image[rows])
        if name == "noise":
            noise = rng.standard_normal(values.shape, np.float32)
            values = values + intensity * _NOISE_SHARE_OF_RANGE * noise
        else:
            values = _towards_mean(values, unit.image, _CONTRAST_LEFT**intensity)
        distorted[rows] = cast_pixels(unit.undo(np.clip(values, 0, 1)), image.dtype)
    return distorted


def _dithered(values: Array, span: Array, seed: int) -> Array:
    """Prepare a fade for rounding, which would undo it in a channel of few levels."""
    is_coarse = (span > 0) & (span * _LEAST_CHANGE / 3 < 0.5)
    if not is_coarse.any():
        return values
    noise = np.random.default_rng(seed).uniform(-0.499, 0.499, values.shape[:2])
    return values + is_coarse * noise[..., None]
