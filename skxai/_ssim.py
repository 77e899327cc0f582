"""Multi-scale structural similarity (Wang, Simoncelli and Bovik 2003), tile by tile.

Pixels are in units of the data range. A tile's patches are held with shape (height,
images, channels, width), so that filtering both axes takes two matrix products.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ._utils.blocks import runs
from ._utils.typing import Array

_EXPONENTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])
_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2
#: The side of a tile, in windows, beyond which its filters are mostly zeros.
MAX_TILE = 64


class Tile(NamedTuple):
    """A rectangle of windows at one scale."""

    #: The rows and columns of the full-size image that its windows cover.
    area: tuple[slice, slice]
    #: The side of the squares of pixels that are averaged into one.
    pooling: int
    window: tuple[int, int]
    has_luminance: bool

    def patch(self, images: Array) -> Array:
        """Cut this tile out of channels-last images, and pool it."""
        patch = images[:, *self.area].transpose(1, 0, 3, 2)
        for _ in range(self.pooling.bit_length() - 1):
            patch = patch[::2] + patch[1::2]
            patch = (patch[..., ::2] + patch[..., 1::2]) / 4
        return np.ascontiguousarray(patch)

    def similarity_to(self, x: Array) -> Callable[[Array], Array]:
        """Return a function that sums the windows' similarities to the patch `x`.

        It takes patches, and gives a number for each image and channel.
        """
        mean_x = self._filter(x)
        square_x = mean_x * mean_x
        variance_x = self._filter(x * x) - square_x + _C2

        def similarity(y: Array) -> Array:
            mean_y = self._filter(y)
            both, square_y = mean_x * mean_y, mean_y * mean_y
            ratio = self._filter(x * y)
            ratio -= both
            ratio += _C2 / 2
            variances = self._filter(y * y)
            variances -= square_y
            variances += variance_x
            ratio /= variances
            if self.has_luminance:
                ratio *= (2 * both + _C1) / (square_x + square_y + _C1)
            return 2 * ratio.sum(axis=0).sum(axis=-1, dtype=np.float64)

        return similarity

    def _filter(self, patch: Array) -> Array:
        height, *middle, width = patch.shape
        down = _windows(height, self.window[0], patch.dtype.char)
        across = _windows(width, self.window[1], patch.dtype.char)
        filtered = (down.T @ patch.reshape(height, -1)).reshape(-1, width) @ across
        return filtered.reshape(down.shape[1], *middle, -1)


@cache
def _windows(length: int, size: int, dtype: str) -> Array:
    """Return the matrix whose columns are the Gaussian windows that fit in a line."""
    offset = np.arange(length)[:, None] - np.arange(length - size + 1) - (size - 1) / 2
    sigma = _SIGMA * size / _WINDOW
    matrix = np.exp(-0.5 * (offset / sigma) ** 2) * (abs(offset) < size / 2)
    return (matrix / matrix.sum(axis=0)).astype(dtype)


def multiscale(
    shape: tuple[int, ...], similarity: Callable[[Tile], Array], side: int = MAX_TILE
) -> Array:
    """Return each image's MS-SSIM, given a function that sums a tile's similarity.

    Images under 176 pixels have fewer than five scales, whose exponents are scaled
    up to the same total. Under 11 pixels, the window shrinks too.
    """
    window = (min(shape[0], _WINDOW), min(shape[1], _WINDOW))
    exponents = _EXPONENTS[: max(1, (min(shape[:2]) // _WINDOW).bit_length())]
    exponents = exponents * _EXPONENTS.sum() / exponents.sum()
    result = np.ones(1)
    for level, exponent in enumerate(exponents):
        pooling, is_last = 2**level, level == len(exponents) - 1
        counts = [
            n // pooling - size + 1 for n, size in zip(shape, window, strict=False)
        ]
        spans = [
            [
                slice(run.start * pooling, (run.stop + size - 1) * pooling)
                for run in runs(n, -(-n // max(1, round(n / side))))
            ]
            for n, size in zip(counts, window, strict=True)
        ]
        total = sum(
            similarity(Tile((rows, columns), pooling, window, is_last))
            for rows, columns in product(*spans)
        )
        result = result * np.clip(total / np.prod(counts), 0, 1) ** exponent
    return result.mean(axis=-1)
