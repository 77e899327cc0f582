"""Images as users hold them: grey or in bands, channels first or last, or flat."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from sklearn.utils import check_array

from .rows import dense, is_frame, like
from .typing import Array, Rows


def find_channel_axis(shape: tuple[int, ...], channel_axis: int | None) -> int | None:
    """Return the axis of one image that holds its channels, or None if it is grey.

    By default it is the one end axis of size 1, 3 or 4.
    """
    if len(shape) == 2:
        return None
    if channel_axis is not None:
        return channel_axis
    found = [axis for axis in (0, -1) if shape[axis] in {1, 3, 4}]
    if len(found) != 1:
        raise ValueError(
            f"Cannot tell which axis of an image of shape {shape} holds the channels. "
            "Set channel_axis to 0 or -1."
        )
    return found[0]


@dataclass(frozen=True)
class ImageLayout:
    """The shape of one image in the user's order, and where its channels are."""

    shape: tuple[int, ...]
    channel_axis: int | None

    @classmethod
    def of(
        cls, X: Rows, image_shape: tuple[int, ...] | None, channel_axis: int | None
    ) -> Self:
        """Find the layout of a batch of images or of flat rows."""
        row = np.shape(X)[1:]
        is_one_image = len(row) == 2 and row[1] in {3, 4} and row[0] > 4
        if image_shape is None and (len(row) not in {2, 3} or is_one_image):
            raise ValueError(
                f"X must be a batch of images, but has shape {np.shape(X)}. Pass one "
                "image as X[None]. For images held as flat rows, set image_shape."
            )
        try:
            shape = np.empty(row, bool).reshape(image_shape or row).shape
        except ValueError:
            shape = ()
        if len(shape) not in {2, 3}:
            raise ValueError(
                f"image_shape={image_shape} does not make an image of a row of shape "
                f"{row}."
            )
        return cls(shape, find_channel_axis(shape, channel_axis))

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width."""
        return self.shape[1:] if self.channel_axis == 0 else self.shape[:2]

    def images(self, X: Rows) -> Array:
        """Return the rows of `X` as an array of finite images in their own dtype."""
        if is_frame(X):
            X = check_array(X, input_name="X")
        images = check_array(dense(X), allow_nd=True, input_name="X")
        return images.reshape(-1, *self.shape)

    def rows(self, images: Array, X: Rows) -> Rows:
        """Return images in the shape and container of `X`."""
        return like(X, images.reshape(-1, *X.shape[1:]))

    def to_last(self, images: Array) -> Array:
        """View one image, or a batch, with the channels last."""
        if self.channel_axis is None:
            return images[..., None]
        return np.moveaxis(images, -3, -1) if self.channel_axis == 0 else images

    def from_last(self, images: Array) -> Array:
        """Undo `to_last`."""
        if self.channel_axis is None:
            return images[..., 0]
        return np.moveaxis(images, -1, -3) if self.channel_axis == 0 else images


def cast_pixels(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return the nearest values that an image of this dtype can hold."""
    if dtype.kind == "b":
        return values > 0.5
    if dtype.kind in "iu" and values.dtype != dtype:
        limits = np.iinfo(dtype.str)
        values = np.clip(np.rint(values, dtype=np.float64), limits.min, limits.max)
    return values.astype(dtype, copy=False)


def _sources(n: int, of: int) -> Array:
    """Return the line of `of` that lies under the centre of each line of `n`."""
    return (2 * np.arange(n) + 1) * of // (2 * n)


def resample(values: Array, size: tuple[int, ...], axis: int = 0) -> Array:
    """Give `axis` and the next this size, by taking the nearest values."""
    for at, n in (axis + 1, size[1]), (axis, size[0]):
        if values.shape[at] != n:
            values = values.take(_sources(n, values.shape[at]), axis=at)
    return values


def edges(n: int, cells: int) -> Array:
    """Return where the cells that `resample` spreads over `n` lines start and end."""
    return _sources(n, cells).searchsorted(np.arange(cells + 1))


def shrink(image: Array, size: tuple[int, ...]) -> Array:
    """Give a channels-last image a size that is no larger, by averaging."""
    if image.shape[:2] == size:
        return image
    rows, columns = map(edges, image.shape[:2], size)
    bands = [image[a:b].mean(axis=0, dtype=np.float64) for a, b in pairwise(rows)]
    return np.add.reduceat(bands, columns[:-1], axis=1) / np.diff(columns)[:, None]


def thinned(image: Array, side: int) -> Array:
    """View as few of an image's rows and columns as fit within `side`."""
    step = -(-max(image.shape[:2]) // side)
    return image[::step, ::step]


def renumber(labels: Array) -> Array:
    """Replace the distinct labels by 0, 1, 2 and so on, in order."""
    if labels.dtype.kind == "i" and 0 <= labels.min() <= labels.max() < labels.size:
        return (np.cumsum(np.bincount(labels.ravel()) > 0) - 1)[labels]
    return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
