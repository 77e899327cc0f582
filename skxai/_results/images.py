"""The result of explaining predictions by regions of images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array, Rows
from . import display, heatmaps
from .base import QueryResult

_REGIONS_PRINTED = 5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ImageExplanation(QueryResult):
    """The regions of images that some predictions rest on.

    Where k classes were explained for each image, `attribution`, `std_error`,
    `labels`, `intercept` and `r2` have a second axis of length k.

    Attributes
    ----------
    attribution : ndarray of shape (n_images, height, width)
        At each pixel, how much more the model outputs with that pixel's region intact
        than distorted, averaged over the segmentations. Positive means support.
    std_error : ndarray of shape (n_images, height, width)
        How far other masks would move `attribution`. It is 0 where all were tried.
    segments : ndarray of shape (n_images, height, width)
        The label map or, for several segmentations, the pieces into which they cut
        one another. The attribution is constant on each segment.
    labels : ndarray of shape (n_images,)
        The class, or a regressor's value, that is explained.
    intercept : ndarray of shape (n_images,)
        The surrogate's output with every region distorted.
    r2 : ndarray of shape (n_images,)
        The share of the weighted variance of the outputs that the surrogate explains.
    effective_sample_size : ndarray of shape (n_images,)
        How many equally weighted samples the weighted ones are worth.
    units : str
        What an attribution is a change in.
    queries : array-like
        The images that were explained.
    """

    attribution: Array
    std_error: Array
    segments: Array
    labels: Array
    intercept: Array
    r2: Array
    effective_sample_size: Array
    units: str
    queries: Rows
    _images: Array
    #: The mean number of regions in an image's segmentations.
    _n_regions: Array
    _neighbours: Array
    _neighbour_weights: Array

    def _maps(self, images: Array) -> list[tuple[int, ...]]:
        """Index the attribution maps of some images."""
        return [(i, *k) for i in images for k in np.ndindex(self.labels.shape[1:])]

    def _regions(self, at: tuple[int, ...]) -> dict[str, Array]:
        """Describe the segments of one map, the most supportive first."""
        segments = self.segments[at[0]]
        names, first, number, sizes = np.unique(segments, True, True, True)
        rows, columns = (
            np.bincount(number.ravel(), axis.ravel()) / sizes
            for axis in np.indices(segments.shape)
        )
        table = {
            "segment": names,
            "attribution": self.attribution[at].ravel()[first],
            "std_error": self.std_error[at].ravel()[first],
            "pixels": sizes,
            "row": rows,
            "column": columns,
        }
        order = np.argsort(-table["attribution"], kind="stable")
        return {name: values[order] for name, values in table.items()}

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each image, class and segment.

        Its columns are ``query``, ``label``, ``segment``, ``attribution``,
        ``std_error``, the segment's size in ``pixels``, and the ``row`` and ``column``
        of its centre. The most supportive segments come first.
        """
        pd, names = require("pandas", extra="plot"), self._query_names()
        tables = []
        for at in self._maps(np.arange(len(self))):
            regions = self._regions(at)
            n = len(regions["segment"])
            query = {"query": [names[at[0]]] * n, "label": self.labels[at]}
            tables.append(pd.DataFrame(query | regions))
        return pd.concat(tables, ignore_index=True)

    def top_regions(self, n: int = 5) -> Array:
        """Return a boolean mask of each image's most supportive regions.

        Parameters
        ----------
        n : int, default=5
            How many regions. For an average of segmentations, the mask covers the
            area of that many typical ones. It holds only positive attributions.

        Returns
        -------
        ndarray with the shape of `attribution`
        """
        masks = self.attribution > 0
        for at in self._maps(np.arange(len(self))):
            values, sizes = (
                self._regions(at)[key] for key in ("attribution", "pixels")
            )
            n_regions = self._n_regions[at[0]]
            if len(sizes) == n_regions:
                sizes = np.ones_like(sizes)
            is_top = np.cumsum(sizes) - sizes < n * sizes.sum() / n_regions
            masks[at] &= self.attribution[at] >= values[is_top].min(initial=np.inf)
        return masks

    def _caption(self, at: tuple[int, ...]) -> str:
        name = display.cell(self._query_names()[at[0]], 12)
        return f"image {name}: {display.cell(self.labels[at], 18)}"

    def plot(
        self,
        queries: int | Sequence[int] | None = None,
        *,
        kind: str = "overlay",
        top: int = 5,
        ax: Any = None,
    ) -> Any:
        """Draw the attributions, the top regions or some of the samples.

        Parameters
        ----------
        queries : int or sequence of int, optional
            Positions of the images to draw. The first five by default.
        kind : {"overlay", "regions", "neighbours"}, default="overlay"
            The signed attributions over each image, its `top_regions` alone, or a
            strip of samples from the highest weight to the lowest.
        top : int, default=5
            How many regions ``kind="regions"`` shows.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure of a fitting size.

        Returns
        -------
        matplotlib.axes.Axes
        """
        chosen = self._chosen(queries)
        maps = self._maps(chosen)
        pictures = [display.to_rgb(self._images[at[0]]) for at in maps]
        captions = [self._caption(at) for at in maps]
        if kind == "overlay":
            values = [self.attribution[at] for at in maps]
            return heatmaps.overlay(pictures, values, captions, self.units, ax)
        if kind == "regions":
            masks = self.top_regions(top)
            return heatmaps.regions(pictures, [masks[at] for at in maps], captions, ax)
        if kind == "neighbours":
            strips = [display.to_rgb(self._neighbours[i]) for i in chosen]
            return heatmaps.neighbours(strips, self._neighbour_weights[chosen], ax)
        raise ValueError(
            f'kind must be "overlay", "regions" or "neighbours", not {kind!r}.'
        )

    def _about(self) -> str:
        return f"Attributions: change in {self.units}"

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        for at in self._maps(self._chosen(None)):
            lines = list(zip(*self._regions(at).values(), strict=True))
            head = f"{self._caption(at)} (R² {self.r2[at]:.2f})"
            yield [[head, "attribution", "pixels", "centre"]] + [
                [
                    f"segment {name}",
                    f"{value:+.3g} ± {error:.2g}",
                    str(size),
                    f"({row:.0f}, {column:.0f})",
                ]
                for name, value, error, size, row, column in lines[:_REGIONS_PRINTED]
            ]
