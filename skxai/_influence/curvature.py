"""Inverse curvatures of a network, applied to gradients layer by layer."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from .._models.layers import Flat, Network, Outer, Probe, prefers_factors
from .._utils.arrays import (
    beside,
    concat,
    eye,
    namespace,
    row_dots,
    to_host,
    widened,
    zeros,
)
from .._utils.blocks import rows_that_fit, runs
from .._utils.rows import spaced
from .._utils.typing import Array, DeviceArray
from .cholesky import check_exact_size, inverse_factor
from .gradients import TrainingGradients, with_rows
from .iterative import SolverOptions, solve_iteratively

#: Matrices or diagonals for a layer's inputs and deltas. None is the identity.
Sides: TypeAlias = tuple[DeviceArray | None, DeviceArray | None]

# Rows, and positions of each, that are enough to estimate a factor.
_FACTOR_ROWS, _FACTOR_POSITIONS = 1024, 64
# What ``damping="auto"`` stands for, chosen by LDS on five nets. A layer that is
# shared over positions has many more samples for its factors, and needs less.
_DENSE_DAMPING, _SHARED_DAMPING, _GAUSS_NEWTON_DAMPING = 0.2, 0.03, 2.0
# Whitening the deltas magnifies directions in which a retrained net would not agree,
# so their factor is damped this many times more than the inputs'.
_DELTA_DAMPING = 100
# A layer without factors is most often a norm layer. It can do little that the layer
# before it cannot, which is counted already.
_UNFACTORED_STIFFNESS = 10


class Curvature:
    """The identity, as TracIn has it. Subclasses stand for the Hessian.

    Where there are `whiteners`, the inverse is W Wᵀ, with W a Kronecker product for
    each layer.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        #: The two factors of each layer's W.
        self.whiteners: list[Sides] = [(None, None)] * len(network.shapes)

    def precondition(self, blocks: Iterable[Outer]) -> Iterable[Probe]:
        """Multiply gradients by the inverse."""
        return blocks

    @property
    def query_size(self) -> int:
        """How many numbers one query's preconditioned gradient takes."""
        sizes = zip(self._network.shapes, self._network.positions, strict=True)
        return sum(
            t * (a + d) if prefers_factors(a, d, t) else a * d for (a, d), t in sizes
        )

    def forces(self, forces: Array) -> Array:
        """Return the weights of the training rows' gradients, given their forces."""
        return forces

    def paired_products(self, queries: list[Outer], rows: list[Outer]) -> Array:
        """Return each query's gradient, times the inverse, times the same row's."""
        total: DeviceArray = 0
        for query, row, sides in zip(queries, rows, self.whiteners, strict=True):
            whitened = row.transformed(*sides)
            other = whitened if query is row else query.transformed(*sides)
            total = total + whitened.paired_products(other)
        return to_host(total)


class Kronecker(Curvature):
    """Each layer's curvature as inputs' moments ⊗ deltas' moments (K-FAC).

    Both moments are summed over a row's positions, which takes its pixels or tokens
    to move together. Taking them as independent would let early layers dominate.

    A classifier's rows count by √(1 - p) where the loss has 1 - p. Removing a row
    from a net does more than the nearly zero gradient at its end of training says,
    and this ranks rows better, at the price of real units.
    """

    def __init__(
        self,
        training: TrainingGradients,
        damping: float | str,
        whiteners: list[Sides] | None = None,
    ) -> None:
        super().__init__(training.network)
        self._is_classifier = training.network.model.is_classifier
        self._total = training.weights.sum()
        self.whiteners = whiteners or list(self._estimate(training, damping))

    def _estimate(
        self, training: TrainingGradients, damping: float | str
    ) -> Iterator[Sides]:
        network = training.network
        if not training.is_held:
            trained = np.flatnonzero(training.weights)
            training = training.take(trained[spaced(len(trained), _FACTOR_ROWS)])
        moments: list[list[DeviceArray]] = [[0, 0] for _ in network.shapes]
        for batch in training.shown("curvature"):
            weights = training.weights[batch.rows] / training.weights.sum()
            if self._is_classifier:  # only the rows that it is unsure of curve its loss
                weights = weights * np.sqrt(batch.forces)
            for block, sums in zip(batch.blocks, moments, strict=True):
                sample = _sample_positions(block, batch.rows, weights)
                sums[0] += block.input_moments(*sample)
                sums[1] += block.delta_moments(*sample)
        for (inputs, deltas), positions in zip(moments, network.positions, strict=True):
            auto = _DENSE_DAMPING if positions == 1 else _SHARED_DAMPING
            amount = auto if isinstance(damping, str) else max(damping, 1e-5)
            if len(inputs) == 1:
                inputs = inputs * _UNFACTORED_STIFFNESS
            yield _whitener(inputs, amount), _whitener(deltas, amount * _DELTA_DAMPING)

    def precondition(self, blocks: Iterable[Outer]) -> Iterator[Probe]:
        for block, sides in zip(blocks, self.whiteners, strict=True):
            yield block.transformed(*sides).transformed(*map(_transposed, sides))

    def forces(self, forces: Array) -> Array:
        return (np.sqrt(forces) if self._is_classifier else forces) / self._total


def _transposed(matrix: DeviceArray) -> DeviceArray:
    return matrix.T if matrix.ndim == 2 else matrix


def _whitener(moments: DeviceArray, damping: float) -> DeviceArray:
    """Return W, or its diagonal, such that W Wᵀ inverts the damped moments."""
    diagonal = moments if moments.ndim == 1 else moments.diagonal()
    shift = damping * float(diagonal.mean()) or 1.0
    if moments.ndim == 1:
        return (moments + shift) ** -0.5
    wide = widened(moments)
    factor = inverse_factor(wide + shift * eye(wide, len(wide)))
    return namespace(moments).astype(factor.T, moments.dtype)


def _sample_positions(
    block: Outer, rows: slice, weights: Array
) -> tuple[DeviceArray, DeviceArray]:
    """Return some of each row's flat positions, and weights that stand for them all.

    Positions without a gradient, such as padding, do not count. So the choice is the
    same whatever batch a row is in.
    """
    deltas, xp = block.deltas, namespace(block.deltas)
    if block.positions == 1:
        return slice(None), beside(deltas, weights)
    active = xp.any(deltas != 0, axis=2)
    shares = xp.astype(active, deltas.dtype) * beside(deltas, weights)[:, None]
    if block.positions <= _FACTOR_POSITIONS:
        return slice(None), shares.reshape(-1)
    # Steps of the golden ratio spread evenly, from another start in each row.
    ranks = xp.cumulative_sum(xp.astype(active, xp.int64), axis=1)
    numbers = beside(deltas, np.arange(rows.start, rows.stop))[:, None]
    keys = xp.where(active, (40503 * ranks + 27145 * numbers) % 2**16, 2**16)
    kept = xp.argsort(keys, axis=1)[:, :_FACTOR_POSITIONS]
    kept = (kept + (numbers - rows.start) * block.positions).reshape(-1)
    shares = shares * xp.clip(ranks[:, -1:] / _FACTOR_POSITIONS, 1, None)
    return kept, xp.astype(shares.reshape(-1)[kept], deltas.dtype)


class GaussNewton(Curvature):
    """The Gauss-Newton matrix of the summed loss, plus weight decay and damping.

    It is the sum over rows of J_iᵀ L_i L_iᵀ J_i, with J_i the Jacobian of the row's
    outputs and L_i L_iᵀ the loss's Hessian by them. Unlike the full Hessian it is
    never indefinite, and for the last layer the two are equal.
    """

    def __init__(self, training: TrainingGradients, options: SolverOptions) -> None:
        super().__init__(network := training.network)
        self._training, self._options = training, options
        sizes = [a * d for a, d in network.shapes]
        self._layers = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]))]
        is_exact = options.solver in ("exact", "auto")
        if is_exact:
            check_exact_size(sum(sizes), 'solver="kfac", or fewer layers')
        self._held: list[list[Outer]] | None = None
        model = network.model
        n_roots = model.n_outputs * (len(model.classes) if model.is_classifier else 1)
        n_fitting = rows_that_fit(8 * n_roots * sum(map(sum, network.shapes)))
        if not is_exact and training.is_held and len(training.targets) <= n_fitting:
            self._held = list(self._roots(is_first=True))

        matrix = self._matrix() if is_exact else None
        diagonal = self._mean_diagonal() if matrix is None else matrix.diagonal()
        damping = options.damping
        amount = _GAUSS_NEWTON_DAMPING if isinstance(damping, str) else damping
        decay = np.concatenate(network.penalties(training.weights.sum()))
        shift = max(amount, 1e-10) * (float(diagonal.mean()) or 1)
        self._ridge = beside(diagonal, decay + shift)
        self._diagonal, self._factor = diagonal + self._ridge, None
        if matrix is not None:
            self._factor = inverse_factor(
                matrix + eye(matrix, len(matrix)) * self._ridge
            )

    def _matrix(self) -> DeviceArray:
        matrix: DeviceArray = 0
        for flat in map(_concatenated, self._roots(is_first=True)):
            matrix += flat.T @ flat
        return matrix

    def _mean_diagonal(self) -> DeviceArray:
        """Return the diagonal, averaged within each layer."""
        traces: list[DeviceArray] = [0] * len(self._layers)
        for blocks in self._roots(is_first=True):
            for i, block in enumerate(blocks):
                traces[i] += widened(block.paired_products(block)).sum()[None]
        sizes = (layer.stop - layer.start for layer in self._layers)
        return concat([zeros(t, n) + t / n for t, n in zip(traces, sizes, strict=True)])

    @property
    def query_size(self) -> int:
        return 10 * len(self._ridge)

    def _roots(self, *, is_first: bool = False) -> Iterator[list[Outer]]:
        """Yield the columns of J_iᵀ L_i for each batch of rows."""
        if self._held is not None:
            yield from self._held
            return
        training = self._training
        progress = "curvature" if is_first and training.verbose else None
        for rows, run in with_rows(training.network, training.inputs, progress):
            scale = np.sqrt(training.weights[rows])[:, None]
            for seed in run.loss_roots(training.targets[rows]):
                yield list(run.blocks(seed * scale))

    def _product(self, V: DeviceArray) -> DeviceArray:
        product = self._ridge[:, None] * V
        for blocks in self._roots():
            wide = (block.astype(V.dtype) for block in blocks)
            pairs = list(zip(wide, self._layers, strict=True))
            weights = sum(block.project(V[layer].T) for block, layer in pairs)
            for block, layer in pairs:
                product[layer] += block.combine(weights).T
        return product

    def _solve(self, flat: DeviceArray) -> DeviceArray:
        if self._factor is not None:
            return flat @ self._factor.T @ self._factor
        return solve_iteratively(
            self._product, lambda V: V / self._diagonal[:, None], flat.T, self._options
        ).T

    def precondition(self, blocks: Iterable[Outer]) -> list[Flat]:
        solved = self._solve(_concatenated(blocks))
        return [Flat(solved[:, layer]) for layer in self._layers]

    def paired_products(self, queries: list[Outer], rows: list[Outer]) -> Array:
        products = []
        for run in runs(len(rows[0]), rows_that_fit(64 * len(self._ridge))):
            own, other = (
                _concatenated(b.take(run) for b in x) for x in (queries, rows)
            )
            products.append(to_host(row_dots(self._solve(own), other)))
        return np.concatenate(products)


def _concatenated(blocks: Iterable[Outer]) -> DeviceArray:
    return concat([widened(block.flatten()) for block in blocks], axis=1)
