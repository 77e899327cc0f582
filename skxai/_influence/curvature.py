"""Inverse curvatures of a network, applied to gradients layer by layer."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from .._kernels import inner, paired_inner
from .._models.layers import Lookup, Network, Outer, Pass, prefers_factors
from .._models.losses import Softmax
from .._utils.blocks import rows_that_fit, runs
from .._utils.rows import dense, spaced, take
from .._utils.typing import Array, Matmul, Matrix
from .cholesky import check_exact_size, inverse_factor
from .gradients import Flat, Probe, TrainingGradients, row_forces, with_rows
from .iterative import SolverOptions, solve_iteratively

# A Kronecker factor wider than this keeps only its diagonal.
_MAX_FACTOR = 5000
# Rows, and positions of each, that are enough to estimate a factor.
_FACTOR_ROWS, _FACTOR_POSITIONS = 1024, 64
# What ``damping="auto"`` stands for, chosen by LDS on five nets. A layer that is
# shared over positions has many more samples for its factors, and needs less.
_DENSE_DAMPING, _SHARED_DAMPING, _GAUSS_NEWTON_DAMPING = 0.2, 0.03, 2.0
# Whitening the deltas magnifies directions in which a retrained net would not agree,
# so their factor is damped this many times more than the inputs'.
_DELTA_DAMPING = 100
# A norm layer can do little that the layer before it cannot, which is counted already.
_NORM_STIFFNESS = 10


class Curvature:
    """The identity, as TracIn has it. Subclasses stand for the Hessian."""

    def precondition(self, blocks: Iterable[Outer]) -> Iterable[Probe]:
        """Multiply gradients by the inverse."""
        return blocks

    def query_bytes(self, network: Network) -> float:
        """Return the memory that one query's preconditioned gradient takes."""
        sizes = zip(network.shapes, network.positions, strict=True)
        return 8 * sum(
            t * (a + d) if prefers_factors(a, d, t) else a * d for (a, d), t in sizes
        )

    def forces(self, forces: Array) -> Array:
        """Return the weights of the training rows' gradients, given their forces."""
        return forces

    def own_products(self, blocks: Iterable[Outer]) -> Array:
        """Return each gradient times the inverse times itself."""
        return np.sum([block.paired_products(block) for block in blocks], axis=0)


class _Factor:
    """The second moments of a layer's inputs or deltas, and then their inverse."""

    def __init__(self, matmul: Matmul) -> None:
        self._matmul = matmul
        self._is_diagonal = False
        self._sum: Array | float = 0.0

    def add(self, values: Matrix, weights: Array, *, one_hot: bool = False) -> None:
        self._is_diagonal = one_hot or values.shape[1] > _MAX_FACTOR
        roots = np.sqrt(weights).astype(values.dtype)[:, None]
        values = (
            values.multiply(roots).tocsr()
            if sparse.issparse(values)
            else values * roots
        )
        moments = (
            paired_inner(values.T, values.T)
            if self._is_diagonal
            else inner(values.T, values.T, self._matmul)
        )
        self._sum = self._sum + moments

    def invert(self, damping: float) -> None:
        moments = np.asarray(self._sum)
        diagonal = moments if self._is_diagonal else moments.diagonal()
        shift = damping * float(diagonal.mean()) or 1.0
        if self._is_diagonal:
            self._inverse = 1 / (moments + shift)
        else:
            factor = inverse_factor(
                moments + shift * np.eye(len(moments)), self._matmul
            )
            self._inverse = self._matmul(factor.T, factor).astype(moments.dtype)
        del self._sum

    def apply(self, values: Matrix) -> Matrix:
        if not self._is_diagonal:
            return inner(values, self._inverse.T, self._matmul)
        return (
            values.multiply(self._inverse).tocsr()
            if sparse.issparse(values)
            else values * self._inverse
        )


def _sample_positions(rows: slice, positions: int) -> tuple[slice | Array, int]:
    """Index some positions of each row, the same ones whatever batch it is in."""
    if positions <= _FACTOR_POSITIONS:
        return slice(None), positions
    shuffled = np.random.default_rng(0).permutation(positions)
    turns = np.arange(rows.start * _FACTOR_POSITIONS, rows.stop * _FACTOR_POSITIONS)
    own_row = turns // _FACTOR_POSITIONS - rows.start
    return own_row * positions + shuffled[turns % positions], _FACTOR_POSITIONS


class Kronecker(Curvature):
    """Each layer's curvature as inputs' moments ⊗ deltas' moments (K-FAC).

    Both moments are summed over a row's positions, which takes its pixels or tokens
    to move together. Taking them as independent would let early layers dominate.

    A classifier's rows count by √(1 - p) where the loss has 1 - p. Removing a row
    from a net does more than the nearly zero gradient at its end of training says,
    and this ranks rows better, at the price of real units.
    """

    def __init__(self, training: TrainingGradients, damping: float | str) -> None:
        self._is_classifier = training.network.model.is_classifier
        self._total = training.weights.sum()
        matmul = training.network.matmul
        self._factors = [
            (_Factor(matmul), _Factor(matmul)) for _ in training.network.shapes
        ]
        sample = training
        if not training.is_held:
            trained = np.flatnonzero(training.weights)
            rows = trained[spaced(len(trained), _FACTOR_ROWS)]
            sample = TrainingGradients(
                training.network,
                take(training.inputs, rows),
                training.targets[rows],
                training.weights[rows],
            )
        for batch in sample:
            # Only the rows that a classifier is still unsure of curve its loss.
            weights = sample.weights[batch.rows] * (
                np.sqrt(batch.forces) if self._is_classifier else 1
            )
            weights = weights / sample.weights.sum()
            for block, (by_inputs, by_deltas) in zip(
                batch.blocks, self._factors, strict=True
            ):
                n, positions, width = block.deltas.shape
                kept, n_kept = _sample_positions(batch.rows, positions)
                each = np.repeat(weights, n_kept) * (positions / n_kept)
                stiffness = _NORM_STIFFNESS if block.inputs.shape[1] == 1 else 1
                by_inputs.add(
                    block.inputs[kept],
                    each * stiffness,
                    one_hot=isinstance(block, Lookup),
                )
                by_deltas.add(block.deltas.reshape(n * positions, width)[kept], each)
        for (by_inputs, by_deltas), positions in zip(
            self._factors, training.network.positions, strict=True
        ):
            auto = _DENSE_DAMPING if positions == 1 else _SHARED_DAMPING
            amount = auto if isinstance(damping, str) else max(damping, 1e-5)
            by_inputs.invert(amount)
            by_deltas.invert(amount * _DELTA_DAMPING)

    def _apply(self, block: Outer, factors: tuple[_Factor, _Factor]) -> Outer:
        return replace(
            block,
            inputs=factors[0].apply(block.inputs),
            deltas=factors[1]
            .apply(block.deltas.reshape(-1, block.deltas.shape[2]))
            .reshape(block.deltas.shape),
        )

    def precondition(self, blocks: Iterable[Outer]) -> Iterable[Probe]:
        return map(self._apply, blocks, self._factors)

    def forces(self, forces: Array) -> Array:
        return (np.sqrt(forces) if self._is_classifier else forces) / self._total

    def own_products(self, blocks: Iterable[Outer]) -> Array:
        pairs = zip(blocks, self._factors, strict=True)
        return np.sum(
            [
                self._apply(block, factors).paired_products(block)
                for block, factors in pairs
            ],
            axis=0,
        )


class GaussNewton(Curvature):
    """The Gauss-Newton matrix of the summed loss, plus weight decay and damping.

    It is the sum over rows of J_iᵀ L_i L_iᵀ J_i, with J_i the Jacobian of the row's
    outputs and L_i L_iᵀ the loss's Hessian by them. Unlike the full Hessian it is
    never indefinite, and for the last layer the two are equal.
    """

    def __init__(self, training: TrainingGradients, options: SolverOptions) -> None:
        network = training.network
        self._training, self._options = training, options
        sizes = [a * d for a, d in network.shapes]
        self._layers = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]))]
        size, is_exact = sum(sizes), options.solver in ("exact", "auto")
        if is_exact:
            check_exact_size(size, 'solver="kfac", or fewer layers')
        self._held: list[list[Outer]] | None = None
        model = network.model
        n_roots = model.n_outputs * (len(model.classes) if model.is_classifier else 1)
        if (
            not is_exact
            and training.is_held
            and len(training.targets)
            <= rows_that_fit(8 * n_roots * sum(map(sum, network.shapes)))
        ):
            self._held = list(self._roots())

        matrix, diagonal = np.zeros((size, size) if is_exact else 0), np.zeros(size)
        for blocks in self._roots():
            if is_exact:
                flat = _concatenated(blocks)
                matrix += network.matmul(flat.T, flat)
            else:
                for layer, block in zip(self._layers, blocks, strict=True):
                    diagonal[layer] += block.paired_products(block).sum() / block.size
        mean = (matrix.diagonal() if is_exact else diagonal).mean() or 1
        decay = network.penalties(training.weights.sum())
        self._ridge = np.concatenate(
            [np.repeat(p, d) for p, (_, d) in zip(decay, network.shapes, strict=True)]
        )
        self._ridge += mean * (
            _GAUSS_NEWTON_DAMPING
            if isinstance(options.damping, str)
            else max(options.damping, 1e-10)
        )
        self._diagonal = diagonal + self._ridge
        self._factor = (
            inverse_factor(matrix + np.diag(self._ridge)) if is_exact else None
        )

    def query_bytes(self, network: Network) -> float:
        return 80 * len(self._ridge)

    def _roots(self) -> Iterator[list[Outer]]:
        """Yield the columns of J_iᵀ L_i for each batch of rows."""
        if self._held is not None:
            yield from self._held
            return
        training = self._training
        for rows, run in with_rows(training.network, training.inputs):
            targets, weights = training.targets[rows], training.weights[rows]
            if targets.ndim == 1:
                yield from _root_columns(run, targets, weights)
            else:  # the loss is a sum over the outputs
                for output, own in enumerate(targets.T):
                    yield from _root_columns(run.at_output(output), own, weights)

    def _product(self, V: Array) -> Array:
        vectors = [np.ascontiguousarray(V[layer].T) for layer in self._layers]
        product = self._ridge[:, None] * V
        for blocks in self._roots():
            weights = np.sum(
                [block.project(v) for block, v in zip(blocks, vectors, strict=True)],
                axis=0,
            )
            for layer, block in zip(self._layers, blocks, strict=True):
                product[layer] += block.combine(weights).T
        return product

    def _solve(self, flat: Array) -> Array:
        if self._factor is not None:
            return flat @ self._factor.T @ self._factor
        return solve_iteratively(self._product, self._diagonal, flat.T, self._options).T

    def precondition(self, blocks: Iterable[Outer]) -> Iterable[Probe]:
        solved = self._solve(_concatenated(blocks))
        return [Flat(np.ascontiguousarray(solved[:, layer])) for layer in self._layers]

    def own_products(self, blocks: Iterable[Outer]) -> Array:
        blocks = list(blocks)
        pieces = runs(len(blocks[0]), rows_that_fit(64 * len(self._ridge)))
        flats = (_concatenated(block.take(rows) for block in blocks) for rows in pieces)
        return np.concatenate([paired_inner(flat, self._solve(flat)) for flat in flats])


def _root_columns(run: Pass, targets: Array, weights: Array) -> Iterator[list[Outer]]:
    outputs, is_classifier = run.outputs, run.outputs.shape[1] > 1
    # The loss's slope over the error gives a regressor's curvature, and any weight
    # that the criterion puts on a class.
    if is_classifier:
        targets = targets.astype(np.intp)
        error = -np.expm1(outputs[np.arange(len(targets)), targets])
        root = Softmax().root(outputs, outputs)
    else:
        error, root = np.abs(outputs[:, 0] - targets), np.ones((len(outputs), 1, 1))
    ratio = row_forces(run, targets)[1] / np.maximum(error, 1e-300)
    scale = np.sqrt(weights * np.where(error > 1e-9, ratio, 1))
    for column in np.moveaxis(root, 2, 0):
        yield list(run.blocks(run.seed(column * scale[:, None])))


def _concatenated(blocks: Iterable[Outer]) -> Array:
    return np.hstack([dense(block.flatten()) for block in blocks], dtype=np.float64)
