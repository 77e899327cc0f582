"""The result of explaining predictions by regions of images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.images import renumber, thinned
from .._utils.optional import require
from .._utils.typing import Array, Rows
from . import display, heatmaps
from .base import ROUNDING, QueryResult
from .markup import Picture, html_table, html_text

_REGIONS_PRINTED = 5
# In pixels.
_SIDE_DRAWN, _SIDE_IN_HTML = 1024, 160


def _one(maps: Any, at: tuple[int, ...]) -> Array:
    """Index an array of maps, or a list."""
    return maps[at[0]][at[1:]]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ImageExplanation(QueryResult):
    """The regions of images that some predictions rest on.

    Where k classes were explained for each image, `attribution`, `std_error`,
    `labels`, `intercept` and `r2` have a second axis of length k. Where the images
    differ in size, `attribution`, `std_error` and `segments` are lists of arrays.

    Attributes
    ----------
    attribution : ndarray of shape (n_images, height, width)
        At each pixel, how much more the model outputs with that pixel's region intact
        than distorted, averaged over the segmentations. Positive means support.
    std_error : ndarray of shape (n_images, height, width)
        How far other masks would move `attribution`. It is 0 where all were tried.
    segments : ndarray of shape (n_images, height, width)
        The regions that tables and `top_regions` report: the label map or, for
        several segmentations, the pieces into which they cut one another. If any piece
        would be a sliver, it is the finest segmentation.
    labels : ndarray of shape (n_images,)
        The class, or a regressor's value, that is explained.
    class_names : ndarray or None
        The names that the explainer gave to the model's columns.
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

    attribution: Any
    std_error: Any
    segments: Any
    labels: Array
    class_names: Array | None
    intercept: Array
    r2: Array
    effective_sample_size: Array
    units: str
    queries: Rows
    _images: Sequence[Array]
    #: Each image's number of regions. Format 1 has more segments, as it kept slivers.
    _n_regions: Array
    _neighbours: Sequence[Array]
    _neighbour_weights: Array

    _added_in_format = {2: {"class_names": None}}

    def _maps(self, images: Array) -> list[tuple[int, ...]]:
        """Index the attribution maps of some images."""
        return [(i, *k) for i in images for k in np.ndindex(self.labels.shape[1:])]

    def _regions(self, at: tuple[int, ...]) -> dict[str, Array]:
        """Describe the segments of one map, the most supportive first."""
        segments = self.segments[at[0]]
        number = renumber(segments).ravel()
        sizes = np.bincount(number)
        names = np.empty(len(sizes), segments.dtype)
        names[number] = segments.ravel()

        def means(values: Array) -> Array:
            weights = np.broadcast_to(values, segments.shape).ravel()
            return np.bincount(number, weights) / sizes

        rows, columns = np.indices(segments.shape, sparse=True)
        table = {
            "segment": names,
            "attribution": means(_one(self.attribution, at)),
            "std_error": means(_one(self.std_error, at)),
            "pixels": sizes,
            "row": means(rows),
            "column": means(columns),
        }
        order = np.argsort(-table["attribution"], kind="stable")
        return {name: values[order] for name, values in table.items()}

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each image, class and segment.

        Its columns are ``query``, ``label``, ``segment``, its mean ``attribution`` and
        ``std_error``, its size in ``pixels``, and the ``row`` and ``column`` of its
        centre. The most supportive segments come first.
        """
        pd, names = require("pandas", extra="plot"), self._query_names()
        tables = []
        for at in self._maps(np.arange(len(self))):
            regions = self._regions(at)
            n = len(regions["segment"])
            query = {"query": [names[at[0]]] * n, "label": self.labels[at]}
            tables.append(pd.DataFrame(query | regions))
        return pd.concat(tables, ignore_index=True)

    def top_regions(self, n: int = 5) -> Any:
        """Return a boolean mask of each image's most supportive regions.

        Parameters
        ----------
        n : int, default=5
            How many of the `segments`. One that does not support is left out.

        Returns
        -------
        ndarray, or list of them, with the shape of `attribution`
        """
        masks = [self._top(at, n) for at in self._maps(np.arange(len(self)))]
        k = len(masks) // len(self)
        by_image = [
            np.reshape(masks[i * k : (i + 1) * k], values.shape)
            for i, values in enumerate(self.attribution)
        ]
        return by_image if isinstance(self.attribution, list) else np.stack(by_image)

    def _top(self, at: tuple[int, ...], n: int) -> Array:
        regions, n_regions = self._regions(at), self._n_regions[at[0]]
        sizes, values = regions["pixels"], regions["attribution"]
        if len(sizes) == n_regions:
            sizes = np.ones_like(sizes)
        is_top = np.cumsum(sizes) - sizes < n * sizes.sum() / n_regions
        supports = values > ROUNDING * abs(values).max()
        return np.isin(self.segments[at[0]], regions["segment"][is_top & supports])

    def _caption(self, at: tuple[int, ...]) -> str:
        name = display.cell(self._query_names()[at[0]], 12)
        label = display.prediction_name(self.labels[at], self.units, 24)
        return f"image {name}: {label}"

    def _picture(self, at: tuple[int, ...], side: int) -> Array:
        return display.to_rgb(thinned(self._images[at[0]], side))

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
        pictures = [self._picture(at, _SIDE_DRAWN) for at in maps]
        captions = [self._caption(at) for at in maps]
        if kind == "overlay":
            values = [thinned(_one(self.attribution, at), _SIDE_DRAWN) for at in maps]
            return heatmaps.overlay(pictures, values, captions, self.units, ax)
        if kind == "regions":
            masks = [thinned(self._top(at, top), _SIDE_DRAWN) for at in maps]
            return heatmaps.regions(pictures, masks, captions, ax)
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

    def _repr_html_(self) -> str:
        parts = []
        maps = self._maps(self._chosen(None))
        for at, cells in zip(maps, self._tables(160), strict=True):
            values = thinned(_one(self.attribution, at), 2 * _SIDE_IN_HTML)
            picture = self._picture(at, 2 * _SIDE_IN_HTML)
            tinted = heatmaps.tinted(picture, values / (abs(values).max() or 1))
            parts.append(
                '<div style="display: flex; flex-wrap: wrap; align-items: center; '
                f'gap: 1em; margin-bottom: 1em">{Picture(tinted).html(_SIDE_IN_HTML)}'
                f"{html_table(cells)}</div>"
            )
        title = f"{self._title()} Blue supports, and orange opposes."
        return f"<div>{html_text(title, 'p')}{''.join(parts)}</div>"
