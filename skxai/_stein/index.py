"""The training rows as points of a Stein kernel, ready to be scored against others."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from .._kernels import Coordinates, paired_inner
from .._models.gradients import Gradients, GradientSource
from .._utils.blocks import Buffers, tiles
from .._utils.rows import stack
from .._utils.typing import Array
from .bandwidth import auto_gamma
from .kernel import Points, Scored, SteinKernel


class SteinIndex:
    """Holds training `rows` from `source`, as points ``[x / units, onehot(y)]``.

    `gamma` is a number or ``"auto"``. The latter may call `as_queries`, which
    differentiates the training rows at some positions under their predicted classes.
    """

    def __init__(
        self,
        source: GradientSource,
        rows: Gradients,
        kernel: str,
        gamma: float | str,
        units: Array | None,
        as_queries: Callable[[Array], Gradients],
    ) -> None:
        self.source, self.proba, self.targets = source, rows.proba, rows.targets
        self.width, self._units = rows.features.shape[1], units
        self.space = Coordinates(rows.features, kernel, units)
        self._basis, self._to_basis = source.basis, None
        if source.basis is not None and units is not None:
            self._basis, triangle = np.linalg.qr(source.basis * units[:, None])
            self._to_basis = triangle.T
        scored = self._scored(rows)
        if gamma == "auto":
            slopes = scored.s[:, : rows.slopes.shape[1]]
            gamma = auto_gamma(
                scored,
                paired_inner(slopes, slopes),
                rows.proba,
                rows.targets,
                lambda positions: self._scored(as_queries(positions)),
            )
        self.kernel = SteinKernel(kernel, float(gamma))
        self.points = self.kernel.points(*scored)

    def _scored(self, rows: Gradients) -> Scored:
        """Return the points, their scores, and the points in the scores' basis."""
        slopes, basis = rows.slopes, self._basis
        (x, marks), dtype = self.space(rows.features), self.space.dtype
        if self._units is not None:
            slopes = slopes * self._units if basis is None else slopes @ self._to_basis
        classes = rows.targets[:, None] == np.arange(rows.proba.shape[1])
        labels = np.hstack([classes, marks])
        return Scored(
            stack([x, labels], axis=1),
            np.hstack([slopes, rows.proba, np.zeros(marks.shape)], dtype=dtype),
            None if basis is None else np.hstack([x @ basis, labels], dtype=dtype),
        )

    def embed(self, rows: Gradients) -> Points:
        """Return other rows as points."""
        if (width := rows.features.shape[1]) != self.width:
            raise ValueError(
                f"These rows have {width} values at this layer, but the training rows "
                f"had {self.width}. Pad both to the same length."
            )
        return self.kernel.points(*self._scored(rows))

    def against(self, queries: Points, rows: Points) -> Iterator[Array]:
        """Yield the kernel between `queries` and runs of `rows`, each over the last."""
        buffers = Buffers()
        for tile in tiles(len(rows.own), len(queries.own)):
            yield self.kernel(queries, rows.take(tile), buffers)

    def sum_with_earlier(self, points: Points, run: Array) -> float:
        """Sum the kernel between each point in a `run` and the points before it."""
        own = points.take(slice(run[0], run[-1] + 1))
        within = np.tril(self.kernel(own, own), -1)
        earlier = self.against(own, points.take(slice(run[0])))
        return sum(float(x.sum(dtype=np.float64)) for x in chain([within], earlier))
