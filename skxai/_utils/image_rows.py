"""Images in any container: an array, a table, a list of any sizes, PIL or a Dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from narwhals.dependencies import is_into_series
from PIL import Image

from .images import ImageLayout
from .rows import (
    LABEL_KEYS,
    Pictures,
    as_rows,
    dense,
    is_dataset,
    is_pictures,
    n_rows,
    not_empty,
    spaced,
    take,
)
from .typing import Array, Rows

T = TypeVar("T")

# A sample of the training images has at most so many, and about so many values.
_SAMPLE_IMAGES, _SAMPLE_VALUES = 64, 2**26


@dataclass(frozen=True)
class HeldImage:
    """One image, and the form in which its model takes it."""

    #: In the user's dtype and order of axes.
    pixels: Array
    layout: ImageLayout
    #: The PIL image, or else rows of the container, whose values do not matter.
    form: Any

    @property
    def is_picture(self) -> bool:
        """Whether the model takes PIL images."""
        return isinstance(self.form, Image.Image)

    @property
    def last(self) -> Array:
        """The pixels, with the channels last."""
        return self.layout.to_last(self.pixels)

    @property
    def kind(self) -> tuple[Any, ...]:
        """What the images of one batch must have in common."""
        return self.layout, self.pixels.dtype

    def rows(self, batch: Array) -> Rows:
        """Return variants of the image as the model takes them."""
        if self.is_picture:
            return Pictures(_picture_like(self.form, pixels) for pixels in batch)
        return self.layout.rows(batch, self.form)


def _picture_like(original: Image.Image, pixels: Array) -> Image.Image:
    if original.mode == "1":  # whose bytes are packed
        picture = Image.fromarray(pixels)
    else:
        picture = Image.frombytes(original.mode, original.size, pixels.tobytes())
    picture.info = dict(original.info)  # which may tell the model to rotate it
    return picture


def _without_palette(picture: Image.Image) -> Image.Image:
    """Return a picture whose values are colours, which can be blended."""
    if not picture.mode.startswith("P"):
        return picture
    return picture.convert("RGBA" if picture.has_transparency_data else "RGB")


def _is_one_by_one(X: Rows) -> bool:
    """Tell whether each of these `image_rows` is an object of its own."""
    is_objects = isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1
    return is_pictures(X) or (is_objects and len(X) > 0 and np.ndim(X[0]) > 1)


def image_rows(X: Rows) -> Rows:
    """Return what `as_rows` does, but keep PIL images as they are."""
    if isinstance(X, Image.Image):
        raise ValueError("X is a single image. Pass a list of them, such as [image].")
    if is_into_series(X) or (isinstance(X, np.ndarray) and X.ndim == 1):
        first = next(iter(X), None)
        X = list(X) if isinstance(first, Image.Image | np.ndarray) else X
    return Pictures(X) if is_pictures(X) else as_rows(X)


def read_images(X: Rows) -> Rows:
    """Return `image_rows`, and read a Dataset's images into memory."""
    if is_dataset(X := image_rows(X)):
        return image_rows([_image_in(X[i]) for i in range(len(X))])
    return X


def sample_of_images(X: Rows) -> Rows:
    """Read some evenly spaced rows, of those that have no gap."""
    first = read_images(take(X, slice(1)))
    size = np.prod(np.shape(first[0] if _is_one_by_one(first) else first))
    n = int(np.clip(_SAMPLE_VALUES // size, 4, _SAMPLE_IMAGES))
    if _is_one_by_one(X := read_images(take(X, spaced(n_rows(X), n)))):
        rows = [np.asarray(image) for image in X]
    else:
        rows = list(dense(X))
    is_whole = [x.dtype.kind != "f" or np.isfinite(x).all() for x in rows]
    return take(X, np.flatnonzero(is_whole))


def _image_in(item: Any) -> Any:
    """Return the image in an item of a Dataset."""
    if isinstance(item, Mapping):
        fields = {key: x for key, x in item.items() if key not in LABEL_KEYS}
        keys = [key for key, field in fields.items() if np.ndim(field) > 1]
        if len(keys) != 1:
            raise ValueError(
                f"An item of the Dataset must hold one image, but has {list(item)}. "
                "Pass a list of the images."
            )
        item = item[keys[0]]
    elif isinstance(item, tuple | list):
        return _image_in(item[0])
    return item if isinstance(item, Image.Image) else as_rows(item)


def _as_arrays(pictures: Rows) -> Rows:
    """Turn PIL images into rows of arrays."""
    return as_rows([np.asarray(_without_palette(picture)) for picture in pictures])


def _as_pictures(X: Rows) -> Rows:
    """Turn rows of arrays into PIL images."""
    for pixels in X:
        shape, dtype = np.shape(pixels), getattr(pixels, "dtype", None)
        if dtype != np.uint8 or len(shape) < 2 or shape[2:] not in {(), (3,), (4,)}:
            raise ValueError(
                "The model got PIL images in fit. Pass those, or channels-last images "
                f"of uint8, not of {dtype} with shape {shape}."
            )
    return Pictures(map(Image.fromarray, X))


def pictures_or_arrays(attempt: Callable[[Rows], T], X: Rows) -> T:
    """Try a model on PIL images, and on their arrays if it cannot take them."""
    try:
        return attempt(X)
    except Exception:
        if not is_pictures(X):
            raise
        return attempt(_as_arrays(X))


def held_images(
    X: Rows, image_shape: tuple[int, ...] | None, channel_axis: int | None
) -> list[HeldImage]:
    """Split the rows that `read_images` gave."""
    if is_pictures(not_empty(X)):
        return [_held_picture(_without_palette(picture)) for picture in X]
    if _is_one_by_one(X):
        batches = (np.asarray(pixels)[None] for pixels in X)
        return [held_images(one, image_shape, channel_axis)[0] for one in batches]
    layout, form = ImageLayout.of(X, image_shape, channel_axis), take(X, slice(0))
    return [HeldImage(pixels, layout, form) for pixels in layout.images(X)]


def _held_picture(picture: Image.Image) -> HeldImage:
    pixels = np.asarray(picture)
    if picture.mode == "1":
        pixels = pixels.view(np.uint8) > 0  # PIL's true is 255
    layout = ImageLayout(pixels.shape, -1 if pixels.ndim == 3 else None)
    return HeldImage(layout.images(pixels[None])[0], layout, picture)


def images_like(
    X: Rows, known: HeldImage, image_shape: tuple[int, ...] | None
) -> list[HeldImage]:
    """Split rows into images of any size, but otherwise in the form of a known one."""
    if known.is_picture != is_pictures(not_empty(X)):
        X = _as_pictures(X) if known.is_picture else _as_arrays(X)
    images = held_images(X, image_shape, known.layout.channel_axis or 0)
    for image in [] if known.is_picture else images:
        found, expected = ((x.pixels.ndim, x.last.shape[-1]) for x in (image, known))
        if found != expected:
            raise ValueError(
                f"An image has shape {image.layout.shape}, but one given to fit had "
                f"shape {known.layout.shape}. Only the height and the width may differ."
            )
    return images


def batch_of(images: Sequence[HeldImage]) -> Rows:
    """Return copies of images of one kind, as their model takes them."""
    if images[0].is_picture:
        return Pictures(x.rows(x.pixels[None])[0] for x in images)
    return images[0].rows(np.stack([image.pixels for image in images]))


def first_batch(images: Sequence[HeldImage]) -> Rows:
    """Return the first two images as a batch, or the first twice if they differ."""
    kinds = {image.kind for image in images[:2]}
    return batch_of(images[:2] if len(kinds) == 1 else [images[0]] * 2)
