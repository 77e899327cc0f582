"""Images that take some regions from an original and the rest from a distorted copy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .._ssim import MAX_TILE, Tile, multiscale
from .._utils.blocks import runs
from .._utils.image_rows import HeldImage
from .._utils.images import ImageLayout, cast_pixels, edges, resample, shrink, thinned
from .._utils.rows import as_rows
from .._utils.threads import one_blas_thread
from .._utils.typing import Array
from .distortions import BY_REGION, distort
from .masks import balanced_masks
from .ranges import UnitScale

# Patches and their temporaries should stay in the processor's cache.
_PATCH_CELLS = 2**17
_MIN_TILE = 16
_THUMBNAIL_SIDE = 128
# Copying a rectangle takes as long to start as choosing this many values one by one.
_VALUES_PER_RECTANGLE = 400


@dataclass(frozen=True)
class Blends:
    """The samples for one segmentation of one image, in the user's layout."""

    layout: ImageLayout
    image: Array
    distorted: Array
    #: Each pixel's region, numbered from 0. It may be a smaller copy of that map.
    regions: Array
    #: Shape (samples, regions): true where a sample keeps the original.
    masks: Array

    def renderer(self) -> Callable[[Array], Array]:
        """Return a function that makes the samples for some masks."""
        is_new_row = np.append(
            True, (self.regions[1:] != self.regions[:-1]).any(axis=1)
        )
        is_start = np.diff(self.regions[is_new_row], prepend=-1) != 0
        if is_start.sum() * _VALUES_PER_RECTANGLE < self.image.size:
            return self._by_rectangles(np.flatnonzero(is_new_row), is_start)
        shape = self.layout.to_last(self.image).shape
        regions = resample(self.regions, self.layout.size)[..., None]
        regions = self.layout.from_last(np.broadcast_to(regions, shape))
        regions = np.ascontiguousarray(regions)

        def render(masks: Array) -> Array:
            samples = self.distorted[None].repeat(len(masks), axis=0)
            np.copyto(samples, self.image, where=masks.take(regions, axis=1))
            return samples

        return render

    def _by_rectangles(self, tops: Array, is_start: Array) -> Callable[[Array], Array]:
        """Render by bands of equal rows, in which each region starts where marked."""
        rows, columns = map(edges, self.layout.size, self.regions.shape)
        bands = pairwise([*tops, len(self.regions)])
        sources = self.layout.to_last(self.distorted), self.layout.to_last(self.image)
        rectangles = [
            (
                np.s_[rows[top] : rows[bottom], columns[left] : columns[right]],
                self.regions[top, left],
            )
            for (top, bottom), starts in zip(bands, is_start, strict=True)
            for left, right in pairwise([*np.flatnonzero(starts), len(starts)])
        ]

        def render(masks: Array) -> Array:
            samples = np.empty((len(masks), *self.image.shape), self.image.dtype)
            views = self.layout.to_last(samples)
            for sample, mask in zip(views, masks.tolist(), strict=True):
                for area, region in rectangles:
                    sample[area] = sources[mask[region]][area]
            return samples

        return render

    def thumbnails(self, samples: Array) -> Array:
        """Return small channels-last copies of some samples."""
        image, distorted = (
            thinned(self.layout.to_last(x), _THUMBNAIL_SIDE)
            for x in (self.image, self.distorted)
        )
        kept = self.masks[samples][:, resample(self.regions, image.shape), None]
        return np.where(kept, image, distorted)

    @one_blas_thread()
    def ms_ssim(self, unit: UnitScale) -> Array:
        """Return each sample's exact MS-SSIM to the image, without making any.

        A tile of windows sees only a few regions, so among any number of samples it
        takes only a few forms. Each form is measured once. A large image is
        compared at the size of `unit.image`.
        """
        size = unit.image.shape[:2]
        change = unit.apply(shrink(self.layout.to_last(self.distorted), size))
        change -= unit.image
        regions = resample(self.regions, size)

        def similarity(tile: Tile) -> Array:
            present, changes = _changes(tile, regions, change)
            off, form = ~self.masks[:, present], np.arange(len(self.masks))
            if 2 ** len(present) < 4 * len(off):
                codes = off @ 2 ** np.arange(len(present))
                _, first, form = np.unique(codes, True, True)
                off = off[first]
            x, forms = tile.patch(unit.image[None]), off.astype(np.float32)
            measure, sums = tile.similarity_to(x), []
            for run in runs(len(forms), _PATCH_CELLS // x.size):
                y = (forms[run] @ changes).reshape(len(x), -1, *x.shape[2:])
                y += x
                sums.append(measure(y))
            return np.concatenate(sums)[form]

        region_side = np.sqrt(regions.size / self.masks.shape[1])
        side = int(np.clip(region_side / 2, _MIN_TILE, MAX_TILE))
        return multiscale(size, similarity, side)


def _changes(tile: Tile, regions: Array, change: Array) -> tuple[Array, Array]:
    """Return a tile's regions, and what switching each off adds to its patch.

    The second has shape (height, regions, channels x width).
    """
    regions, change = regions[tile.area], change[tile.area]
    is_present = np.bincount(regions.ravel()) > 0
    present, local = np.flatnonzero(is_present), np.cumsum(is_present) - 1
    rows, columns = (np.arange(n) // tile.pooling for n in regions.shape)
    shape = rows[-1] + 1, len(present), columns[-1] + 1
    cells = ((rows[:, None] * shape[1] + local[regions]) * shape[2] + columns).ravel()
    sums = [
        np.bincount(cells, channel.ravel(), np.prod(shape)).reshape(shape)
        for channel in np.moveaxis(change, -1, 0)
    ]
    return present, np.concatenate(sums, axis=-1, dtype=np.float32) / tile.pooling**2


def draw_blends(
    image: HeldImage,
    unit: UnitScale,
    label_maps: Sequence[Array],
    budgets: Array,
    distortion: str | Callable[[Array, float], Array],
    intensity: float,
    seed: int,
) -> Iterator[Blends]:
    """Yield the samples for each segmentation, so that only one's images are held."""
    layout, pixels = image.layout, np.ascontiguousarray(image.pixels)
    rng, distorted = np.random.default_rng(seed), None
    for regions, budget in zip(label_maps, budgets, strict=True):
        if distorted is None or distortion in BY_REGION:
            if callable(distortion):
                distorted = _checked(distortion(pixels.copy(), intensity), pixels)
            else:
                last = distort(distortion, image.last, unit, regions, intensity, seed)
                distorted = layout.from_last(last)
            distorted = np.ascontiguousarray(distorted)
            differs = resample(layout.to_last(distorted != pixels), regions.shape)
            is_changed = differs.any(axis=-1)
        varies = np.bincount(regions[is_changed], minlength=regions.max() + 1) > 0
        masks = balanced_masks(varies, int(budget), rng)
        yield Blends(layout, pixels, distorted, regions, masks)


def _checked(distorted: Array, image: Array) -> Array:
    """Return what the user's distortion gave, in the image's dtype."""
    if (distorted := as_rows(distorted)).shape != image.shape:
        raise ValueError(
            f"distortion turned an image of shape {image.shape} into one of shape "
            f"{distorted.shape}."
        )
    return cast_pixels(distorted, image.dtype)
