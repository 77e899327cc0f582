"""Images that take some regions from an original and the rest from a distorted copy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._ssim import MAX_TILE, Tile, multiscale
from .._utils.blocks import runs
from .._utils.images import ImageLayout
from .._utils.threads import one_blas_thread
from .._utils.typing import Array
from .ranges import UnitScale

# Patches and their temporaries should stay in the processor's cache.
_PATCH_CELLS = 2**17
_MIN_TILE = 16
_THUMBNAIL_SIDE = 128


@dataclass(frozen=True)
class Blends:
    """The samples for one segmentation of one image, in the user's layout."""

    layout: ImageLayout
    image: Array
    distorted: Array
    #: Each pixel's region, numbered from 0.
    regions: Array
    #: Shape (samples, regions): true where a sample keeps the original.
    masks: Array

    def renderer(self) -> Callable[[Array], Array]:
        """Return a function that makes the samples for some masks."""
        shape = self.layout.to_last(self.image).shape
        regions = np.broadcast_to(self.regions[..., None], shape)
        regions = np.ascontiguousarray(self.layout.from_last(regions))

        def render(masks: Array) -> Array:
            samples = self.distorted[None].repeat(len(masks), axis=0)
            np.copyto(samples, self.image, where=masks.take(regions, axis=1))
            return samples

        return render

    def thumbnails(self, samples: Array) -> Array:
        """Return small channels-last copies of some samples."""
        step = -(-max(self.layout.size) // _THUMBNAIL_SIDE)
        image, distorted = (
            self.layout.to_last(x)[::step, ::step] for x in (self.image, self.distorted)
        )
        kept = self.masks[samples][:, self.regions[::step, ::step], None]
        return np.where(kept, image, distorted)

    @one_blas_thread()
    def ms_ssim(self, unit: UnitScale) -> Array:
        """Return each sample's exact MS-SSIM to the image, without making any.

        A tile of windows sees only a few regions, so among any number of samples it
        takes only a few forms. Each form is measured once.
        """
        change = unit.apply(self.layout.to_last(self.distorted)) - unit.image

        def similarity(tile: Tile) -> Array:
            present, changes = self._changes(tile, change)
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

        region_side = np.sqrt(self.regions.size / self.masks.shape[1])
        side = int(np.clip(region_side / 2, _MIN_TILE, MAX_TILE))
        return multiscale(self.layout.size, similarity, side)

    def _changes(self, tile: Tile, change: Array) -> tuple[Array, Array]:
        """Return a tile's regions, and what switching each off adds to its patch.

        The second has shape (height, regions, channels x width).
        """
        regions, change = self.regions[tile.area], change[tile.area]
        is_present = np.bincount(regions.ravel()) > 0
        present, local = np.flatnonzero(is_present), np.cumsum(is_present) - 1
        rows, columns = (np.arange(n) // tile.pooling for n in regions.shape)
        shape = rows[-1] + 1, len(present), columns[-1] + 1
        cells = (
            (rows[:, None] * shape[1] + local[regions]) * shape[2] + columns
        ).ravel()
        sums = [
            np.bincount(cells, channel.ravel(), np.prod(shape)).reshape(shape)
            for channel in np.moveaxis(change, -1, 0)
        ]
        return present, np.concatenate(
            sums, axis=-1, dtype=np.float32
        ) / tile.pooling**2
