"""The range of an image's values, and whether it is on the training images' scale."""

from collections.abc import Sequence

import numpy as np

from .._utils.images import shrink
from .._utils.rows import spaced
from .._utils.typing import Array

_PIXELS_READ = 1021
# Images of twice this side or more are worked on in a smaller copy.
_WORKING_SIDE = 256
# An outlying pixel is this many interquartile ranges of the distinct levels away.
_FENCE, _LEAST_LEVELS = 100, 16
# Unit and standardised scales stay below the first, and 8-bit images pass the second.
_SMALL, _LARGE = 10, 32


class UnitScale:
    """The map from each channel's own range to [0, 1]. A flat channel maps to 0.

    Given the channels-last training images `known`, a flat channel takes its range
    from them, and hot pixels and no-data values are left out of a range.
    """

    def __init__(self, image: Array, known: Sequence[Array] | None = None) -> None:
        self._low, self._high = _extremes([image], robust=known is not None)
        if known is not None and (is_flat := self._low == self._high).any():
            alike = [x for x in known if x.shape[-1] == image.shape[-1]]
            low, high = _extremes([*alike, image], robust=True)
            if (low == high).all():
                white = 255 if image.dtype == np.uint8 else 1
                low, high = np.minimum(low, 0), np.maximum(high, white)
            self._low[is_flat], self._high[is_flat] = low[is_flat], high[is_flat]
        #: The width of each channel's range.
        self.span = self._high - self._low
        #: The channels-last image that set the ranges, on this scale and shrunk.
        self.image = self.shrunk(image, working_size(image.shape[:2]))

    def clip(self, image: Array) -> Array:
        """Bring a channels-last image on the original scale within the ranges."""
        return image.clip(self._low, self._high)

    def shrunk(self, image: Array, size: tuple[int, ...]) -> Array:
        """Return a channels-last image on this scale, within it, and at this size."""
        return self.apply(self.clip(shrink(image, size)))

    def apply(self, image: Array) -> Array:
        """Return a channels-last image on this scale."""
        span = np.where(self.span > 0, self.span, self.span.max() or 1)
        return ((image - self._low) / span).astype(np.float32, order="C")

    def undo(self, image: Array) -> Array:
        """Return a channels-last image on the original scale."""
        return np.minimum(self._low + self.span * image, self._high)


def working_size(size: tuple[int, ...], most: float = np.inf) -> tuple[int, ...]:
    """Return the size at which to work on an image: at `most` so many times smaller."""
    step = max(1, int(min(np.sqrt(np.prod(size)) // _WORKING_SIDE, *size, most)))
    return tuple(n // step for n in size)


def _extremes(images: Sequence[Array], *, robust: bool) -> Array:
    """Return each channel's least values, and its greatest."""
    found = []
    for i in range(images[0].shape[-1]):
        channel = np.concatenate([image[..., i].ravel() for image in images])
        low, high = float(channel.min()), float(channel.max())
        if robust:
            levels = np.unique(channel[spaced(channel.size, _PIXELS_READ)])
            n = len(levels)
            first, third = float(levels[n // 4]), float(levels[3 * n // 4])
            fences = first - _FENCE * (third - first), third + _FENCE * (third - first)
            if n >= _LEAST_LEVELS and (low < fences[0] or high > fences[1]):
                usual = channel[(fences[0] <= channel) & (channel <= fences[1])]
                low, high = float(usual.min()), float(usual.max())
        found.append((low, high))
    return np.transpose(found)


def telling_images(images: Sequence[Array]) -> Array:
    """Return the positions of a few images that show the model's input form and scale.

    They are the first, the darkest, the lightest and the one with most channels in use.
    The images are channels-last.
    """
    low = [float(image.min()) for image in images]
    high = [float(image.max()) for image in images]
    corner, n_varied = images[0][0, 0], [0]
    if any((images[0][..., i] == value).all() for i, value in enumerate(corner)):
        n_varied = [
            sum((x[..., i] != value).any() for i, value in enumerate(corner))
            if x.shape[-1] == len(corner)
            else 0
            for x in images
        ]
    return np.unique([0, np.argmin(low), np.argmax(high), np.argmax(n_varied)])


def check_scale(images: Sequence[Array], known: Sequence[Array]) -> None:
    """Refuse images that are plainly on another scale than the `known` ones.

    A model takes them without complaint, and its outputs then mean nothing.
    """
    low, high = min(float(x.min()) for x in known), max(float(x.max()) for x in known)
    if low == high:
        return
    for image in images:
        if _is_on_another_scale(image, low, high, known[0].dtype):
            raise ValueError(
                f"An image of {image.dtype} runs from {image.min():.3g} to "
                f"{image.max():.3g}, but those given to fit were {known[0].dtype} from "
                f"{low:.3g} to {high:.3g}. Scale it as they were. If the model does "
                "take this scale, call fit with such images."
            )


def _is_on_another_scale(
    image: Array, low: float, high: float, dtype: np.dtype[np.generic]
) -> bool:
    reach, own = max(-low, high), max(-float(image.min()), float(image.max()))
    is_float = image.dtype.kind == "f"
    if low >= 0 and own <= _SMALL and np.mean(image < -0.5) > 0.1:
        return True  # standardised
    if reach <= _SMALL and dtype.kind in "fb":
        # One hot pixel does not change a scale, so floats need a hundredth of them.
        if is_float and (image % 1).any():
            return bool(np.mean(np.abs(image) > _SMALL * max(reach, 1)) > 0.01)
        return own > max(3 * reach, 3)
    if reach >= _LARGE and is_float and own <= 1:
        return bool((image % 1).any())
    return dtype == np.uint8 and bool(np.mean(image > 4 * 255.0) > 0.01)
