"""Cutting an image into regions with scikit-image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from skimage import segmentation
from skimage.transform import downscale_local_mean

from .._utils.rows import as_rows
from .._utils.typing import Array
from .distortions import blur
from .masks import block_size

SEGMENTERS = {"slic", "quickshift", "felzenszwalb"}
#: The regions that successive segmentations aim for.
COUNTS = (36, 16, 49, 25)
#: A fade shows where regions end, so it is averaged over more of them for its cost.
FADE_COUNTS = (36, 16, 25, 20, 30, 49)
# Images of twice this side or more are shrunk first: regions need no finer edges.
_WORKING_SIDE = 256


def usual_samples(size: tuple[int, ...]) -> int:
    """Return the default budget, which is lower where there is less detail to find."""
    return 320 if size[0] * size[1] >= 64**2 else 128


def segmentations(
    segmenter: Any,
    n: int | str,
    budget: int | None,
    image: Array,
    unit_image: Array,
    counts: tuple[int, ...] = COUNTS,
) -> list[Array]:
    """Return the label maps that a `segmenter` parameter stands for.

    A named segmenter gives `n` maps that `budget` samples can explain. It sees
    `unit_image`, which is channels-last and runs from 0 to 1.
    """
    is_list = isinstance(segmenter, list | tuple) and np.ndim(segmenter[0]) != 1
    maps, parts = [], segmenter if is_list else [segmenter]
    for part in parts:
        if isinstance(part, str):
            maps += _named(part, n, (budget or np.inf) / len(parts), unit_image, counts)
        else:
            maps.append(as_rows(part(image.copy()) if callable(part) else part))
        if maps[-1].shape != unit_image.shape[:2]:
            raise ValueError(
                f"segmenter gave a label map of shape {maps[-1].shape}, but the "
                f"images' height and width are {unit_image.shape[:2]}."
            )
    return maps


def _named(
    name: str, n: int | str, budget: float, image: Array, counts: tuple[int, ...]
) -> list[Array]:
    if name not in SEGMENTERS:
        raise ValueError(f"There is no segmenter {name!r}: use {sorted(SEGMENTERS)}.")
    if isinstance(n, str):
        needs = np.cumsum([2 * block_size(count) for count in counts])
        affordable = needs <= min(budget, usual_samples(image.shape))
        n = max(1, int(affordable.sum())) if name == "slic" else 1
    height, width = image.shape[:2]
    step = int(np.clip(np.sqrt(height * width) // _WORKING_SIDE, 1, min(height, width)))
    if step > 1:
        whole = image[: height - height % step, : width - width % step]
        image = downscale_local_mean(whole, (step, step, 1))
    if name == "slic":
        # Regions that followed fine detail would move with noise in the image.
        image = blur(image, np.sqrt(image[..., 0].size) / 75)
    rows = np.minimum(np.arange(height) // step, image.shape[0] - 1)
    columns = np.minimum(np.arange(width) // step, image.shape[1] - 1)

    maps = []
    for count in [*counts, *np.arange(8, 8 + n) ** 2][:n]:
        labels = _segment(name, image, count)
        while count > 1 and 2 * labels.max() > budget / n:
            labels = _segment(name, image, count := count * 2 // 3)
        maps.append(labels[rows][:, columns])
    return maps


def _segment(name: str, image: Array, count: int) -> Array:
    """Return a label map with roughly `count` regions."""
    side, n_channels = np.sqrt(image[..., 0].size), image.shape[-1]
    if name == "slic":
        compactness = 0.3 * np.sqrt(n_channels)
        return segmentation.slic(image, count, compactness, 5, convert2lab=False)
    if name == "quickshift":
        return segmentation.quickshift(
            image.astype(np.float64),
            ratio=0.2 if n_channels == 3 else 20,  # Lab runs to 100
            kernel_size=max(1, side / np.sqrt(count) / 8),
            max_dist=200,
            convert2lab=n_channels == 3,
            rng=0,
        )
    colours = image if n_channels <= 3 else image.mean(axis=-1, keepdims=True)
    return segmentation.felzenszwalb(
        colours, scale=side / 4, min_size=round(side**2 / count / 3)
    )


def renumber(labels: Array) -> Array:
    """Replace the distinct labels by 0, 1, 2 and so on, in order."""
    if labels.dtype.kind == "i" and 0 <= labels.min() <= labels.max() < labels.size:
        return (np.cumsum(np.bincount(labels.ravel()) > 0) - 1)[labels]
    return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)


def overlay(maps: Sequence[Array]) -> Array:
    """Return the pieces into which renumbered segmentations cut one another."""
    pieces, *others = maps
    for regions in others:
        pieces = renumber(pieces * (regions.max() + 1) + regions)
    return pieces
