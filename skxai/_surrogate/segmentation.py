"""Cutting an image into regions, by grids or with scikit-image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage
from skimage import segmentation

from .._utils.image_rows import HeldImage
from .._utils.images import renumber, resample
from .._utils.rows import as_rows
from .._utils.typing import Array
from .distortions import blur
from .masks import block_size

SEGMENTERS = {"grid", "slic", "quickshift", "felzenszwalb"}
#: The regions that successive segmentations aim for.
COUNTS = (36, 16, 49, 25)
#: A fade shows where regions end, so it is averaged over more of them for its cost.
FADE_COUNTS = (36, 16, 25, 20, 30, 49)
_GRID_COUNTS = (36, 16, 25, 49, 64, 81)
# Quickshift's regions under this share of the mean size join their neighbours.
_SPECK = 1 / 5


def usual_samples(size: tuple[int, ...]) -> int:
    """Return the default budget, which is lower where there is less detail to find."""
    return 320 if size[0] * size[1] >= 64**2 else 128


def segmentations(
    segmenter: Any,
    n: int | str,
    budget: int | None,
    image: HeldImage,
    unit_image: Array,
    counts: tuple[int, ...] = COUNTS,
) -> list[Array]:
    """Return the label maps that a `segmenter` parameter stands for.

    A named segmenter gives `n` maps that `budget` samples can explain. It sees
    `unit_image`, which is channels-last, runs from 0 to 1 and may be smaller than
    `image`. Unless the user's own maps are among them, so are the maps.
    """
    is_list = isinstance(segmenter, list | tuple) and np.ndim(segmenter[0]) != 1
    maps, parts = [], segmenter if is_list else [segmenter]
    for part in parts:
        if isinstance(part, str):
            maps += _named(part, n, (budget or np.inf) / len(parts), unit_image, counts)
            continue
        maps.append(as_rows(part(image.pixels.copy()) if callable(part) else part))
        if maps[-1].shape != image.layout.size:
            raise ValueError(
                f"segmenter gave a label map of shape {maps[-1].shape}, but the "
                f"image's height and width are {image.layout.size}."
            )
    largest = max(labels.shape for labels in maps)
    return [resample(labels, largest) for labels in maps]


def _named(
    name: str, n: int | str, budget: float, image: Array, counts: tuple[int, ...]
) -> list[Array]:
    if name not in SEGMENTERS:
        raise ValueError(f"There is no segmenter {name!r}: use {sorted(SEGMENTERS)}.")
    counts = _GRID_COUNTS if name == "grid" else counts
    if isinstance(n, str):
        needs = np.cumsum([2 * block_size(count) for count in counts])
        is_open = name == "grid" and budget < np.inf
        limit = budget if is_open else min(budget, usual_samples(image.shape))
        n = max(1, int((needs <= limit).sum())) if name in {"grid", "slic"} else 1
    if name == "slic":
        # Regions that followed fine detail would move with noise in the image.
        image = blur(image, np.sqrt(image[..., 0].size) / 75)

    maps, finer = [], np.arange(int(max(counts) ** 0.5) + 1, 10 + n) ** 2
    for count in (wanted := [*counts, *finer][:n]):
        labels = _segment(name, image, count)
        share = budget * count / sum(wanted) if name == "grid" else budget / n
        while count > 1 and 2 * labels.max() > share:
            labels = _segment(name, image, count := count * 2 // 3)
        maps.append(labels)
    return maps


def _grid(size: tuple[int, ...], count: int) -> Array:
    """Return at most `count` cells, as square as may be."""
    height, width = size
    down = min(max(1, round((count * height / width) ** 0.5)), height, count)
    across = min(count // down, width)
    return resample(np.arange(down * across).reshape(down, across), size)


def _without_specks(labels: Array) -> Array:
    sizes = np.bincount(labels.ravel())
    is_speck = (sizes < _SPECK * sizes.mean())[labels]
    nearest = ndimage.distance_transform_edt(is_speck, None, False, True)
    return renumber(labels[*nearest])


def _segment(name: str, image: Array, count: int) -> Array:
    """Return a label map with roughly `count` regions."""
    side, n_channels = np.sqrt(image[..., 0].size), image.shape[-1]
    if name == "grid":
        return _grid(image.shape[:2], count)
    if name == "slic":
        compactness = 0.3 * np.sqrt(n_channels)
        return segmentation.slic(image, count, compactness, 5, convert2lab=False)
    if name == "quickshift":
        labels = segmentation.quickshift(
            image.astype(np.float64),
            ratio=0.2 if n_channels == 3 else 20,  # Lab runs to 100
            kernel_size=max(1, side / np.sqrt(count) / 8),
            max_dist=200,
            convert2lab=n_channels == 3,
            rng=0,
        )
        return _without_specks(labels)
    colours = image if n_channels <= 3 else image.mean(axis=-1, keepdims=True)
    return segmentation.felzenszwalb(
        colours, scale=side / 4, min_size=round(side**2 / count / 3)
    )


def overlay(maps: Sequence[Array]) -> Array:
    """Return the pieces into which renumbered segmentations cut one another."""
    pieces, *others = maps
    for regions in others:
        pieces = renumber(pieces * (regions.max() + 1) + regions)
    return pieces
