"""Choosing the samples of a table's queries, as sources (see `density`)."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._utils.blocks import runs
from .._utils.rows import n_rows, take
from .._utils.tables import concatenate, gather
from .._utils.typing import Array, Rows
from .columns import Cells, Columns
from .density import Neighbourhoods, as_drawn
from .paths import Paths
from .profiles import probe_samples


class Plan(NamedTuple):
    """The samples of some queries."""

    #: The rows that the samples' cells come from, as the user holds them and encoded.
    table: Rows
    cells: Cells
    #: Each query's row in the table, and its paths.
    paths: dict[int, Paths]
    #: Shape (columns, samples): each query's probes, its paths' samples and itself.
    sources: Array
    #: How many each query has.
    sizes: Array


class Planner:
    """Plans samples by the explainer's `sampler`, around training rows `X`."""

    def __init__(
        self, X: Rows, columns: Columns, n_samples: int, seed: int, sampler: Any
    ) -> None:
        self._columns, self._sampler = columns, sampler
        self._n_samples, self._seed = n_samples, seed
        knots = columns.knots
        #: The sample of training rows, and then the rows of knots.
        self.reference = concatenate(take(X, columns.rows), self.rows(X, knots.rows))
        self._n_probes = 0 if callable(sampler) else int(knots.is_knot.sum())
        self._neighbourhoods = Neighbourhoods(
            columns,
            max(n_samples - self._n_probes, len(columns.names) + 1),
            seed,
            independent=sampler != "density",
        )

    def rows(self, table: Rows, sources: Array) -> Rows:
        """Make the rows for `sources`. A group's cells all come from one row."""
        columns = self._columns
        return gather(table, sources[columns.owners] if columns.groups else sources)

    def plans(
        self,
        queries: Rows,
        size: int,
        width: float | str,
        check: Callable[[Rows], Rows],
    ) -> Iterator[Plan]:
        """Plan for `size` queries at a time. A sampler's rows must pass `check`."""
        columns, n, parts = self._columns, n_rows(self.reference), [queries]
        if callable(self._sampler):
            for i in range(n_rows(queries)):
                query, rng = (
                    take(queries, slice(i, i + 1)),
                    np.random.default_rng(self._seed),
                )
                parts.append(check(self._sampler(query, self._n_samples, rng)))
        table = concatenate(self.reference, *parts)
        new = columns.encode(take(table, slice(n, None)))
        cells = Cells.join(columns.reference, columns.at_knots, new)
        ends = n + np.cumsum([n_rows(part) for part in parts])

        def paths_of(i: int) -> Paths:
            query = cells.take([n + i])
            if callable(self._sampler):
                return as_drawn(
                    columns, cells, np.arange(*ends[i : i + 2]), query, width
                )
            return self._neighbourhoods.paths(query, width)

        for run in runs(n_rows(queries), size):
            paths = {n + i: paths_of(i) for i in range(run.start, run.stop)}
            yield Plan(table, cells, paths, *self._sources(paths, ends[-1]))

    def _sources(self, paths: dict[int, Paths], n_table: int) -> tuple[Array, Array]:
        columns, n_probes = self._columns, self._n_probes
        sizes = np.array([n_probes + path.n_samples for path in paths.values()])
        sources = np.empty(
            (len(columns.names), sizes.sum()), np.min_scalar_type(n_table)
        )
        parts = np.split(sources, sizes.cumsum()[:-1], axis=1)
        for (own, path), out in zip(paths.items(), parts, strict=True):
            if n_probes:
                probe_samples(columns.knots, len(columns.rows), own, out[:, :n_probes])
            path.samples(own, out[:, n_probes:])
        return sources, sizes
