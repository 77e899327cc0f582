"""Exact inverses of a Hessian with more weights than rows, by Woodbury's identity."""

import numpy as np

from .._kernels import inner, paired_inner
from .._models.objective import Objective
from .._utils.blocks import runs
from .._utils.rows import dense
from .._utils.scaling import divide_columns
from .._utils.typing import Array
from .cholesky import inverse_factor
from .hessian import (
    ExactInverse,
    Leverage,
    apply,
    row_blocks,
    times,
    transposed,
    weighted_gram,
)


class Dual(ExactInverse):
    """A factor of G = I + Lᵀ X ridge⁻¹ Xᵀ L, for fewer rows than features.

    Woodbury's identity needs every weight to be penalised. So a free intercept is
    lent a penalty, which a second use of the identity takes away again.
    """

    def __init__(self, objective: Objective, ridge: Array, verbose: int) -> None:
        super().__init__(objective, ridge, verbose)
        design, root, free_intercept = self.design, self.root, objective.free_intercept
        n_outputs = ridge.shape[1]
        self._curved = np.flatnonzero(root.any(axis=(1, 2)))
        self._X, self._L = design[self._curved], root[self._curved]
        self._penalty = ridge[:, :1].copy()
        if free_intercept:
            self._penalty[-1] = np.square(root).sum() / n_outputs / 100
        self._scaled = divide_columns(self._X, self._penalty[:, 0])

        white = divide_columns(self._X, np.sqrt(self._penalty[:, 0]))
        gram = inner(white, white)
        if n_outputs == 1:
            gram *= self._L[:, 0]
            gram *= self._L[:, 0].T
        else:
            stacked = transposed(self._L).reshape(-1, n_outputs)
            overlap = (stacked @ stacked.T).reshape(
                len(gram), n_outputs, len(gram), n_outputs
            )
            overlap *= gram[:, None, :, None]
            gram = overlap.reshape(len(stacked), len(stacked))
        gram.flat[:: len(gram) + 1] += 1
        self._factor = inverse_factor(gram)

        self._border = np.zeros((*ridge.shape, 0))
        if free_intercept:
            unit = np.zeros((*ridge.shape, n_outputs))
            unit[-1] = np.eye(n_outputs)
            columns = self.solve(unit)
            lent = self._penalty[-1, 0]
            values, vectors = np.linalg.eigh(np.eye(n_outputs) / lent - columns[-1])
            # Shifting all of a softmax's intercepts together changes nothing.
            keep = slice(1 if n_outputs > 1 else 0, None)
            self._border = columns @ (vectors[:, keep] / np.sqrt(values[keep]))

    def _whiten(self, values: Array) -> Array:
        """Return T Lᵀ values, for values of shape (curved rows, K, columns)."""
        flat = times(transposed(self._L), values).reshape(-1, values.shape[2])
        return self._factor @ flat

    def solve(self, V: Array) -> Array:
        dual = self._factor.T @ self._whiten(apply(self._scaled, V))
        dual = times(self._L, dual.reshape(-1, *V.shape[1:]))
        U = V / self._penalty[:, :, None]
        U -= apply(self._scaled.T, dual)
        border = self._border.reshape(self.ridge.size, -1)
        U += (border @ (border.T @ V.reshape(self.ridge.size, -1))).reshape(V.shape)
        return U

    def cross(self, rows: Array) -> Array:
        if not np.array_equal(rows, self._curved):
            return super().cross(rows)
        # For those rows Woodbury's two terms join, to X ridge⁻¹ Xᵀ L G⁻¹ L⁻¹.
        roots, border = self._L[:, 0, 0], self.design @ self._border[:, 0]
        core = (self._factor.T @ self._factor) * roots[:, None] / roots
        return inner(self.design, self._scaled) @ core + border @ border[rows].T

    def _leverage(self) -> Leverage:
        n, n_outputs, _ = self.root.shape
        identity = np.eye(n_outputs)
        # The diagonal blocks of G⁻¹ are the remainders, free of cancellation.
        columns = self._factor.T.reshape(
            len(self._curved), n_outputs, len(self._factor)
        )
        remainder = np.tile(identity, (n, 1, 1))
        remainder[self._curved] = columns @ transposed(columns)

        # Removing a row with no residual moves nothing, whatever its M_i.
        response, direct = np.zeros(self.root.shape), np.arange(n)
        if n_outputs == 1:
            known = remainder[:, 0, 0] < 1 - 1e-7
            response[known] = (1 - remainder[known]) / np.square(self.root[known])
            direct = direct[~known & (self.objective.residuals[:, 0] != 0)]
        blocks = row_blocks(len(direct), n_outputs * len(self._factor))
        for block in self.progress(blocks, "leverages"):
            X = self.design[direct[block]]
            own = paired_inner(X, divide_columns(X, self._penalty[:, 0]))
            cross = inner(self._scaled, X)[:, None, :, None] * identity[:, None]
            white = self._whiten(
                cross.reshape(len(cross), n_outputs, len(own) * n_outputs)
            )
            white = white.T.reshape(len(own), n_outputs, len(white))
            response[direct[block]] = own[
                :, None, None
            ] * identity - white @ transposed(white)

        border = apply(self.design, self._border)
        weighted = times(transposed(self.root), border)
        return Leverage(
            response + border @ transposed(border),
            remainder - weighted @ transposed(weighted),
        )


class Blockwise(ExactInverse):
    """For a softmax with many classes: one block for each class, minus rank n.

    A row's curvature is s (diag p - p pᵀ). So H = B - U Uᵀ, where B has the blocks
    Xᵀ diag(s p_k) X + ridge, and Woodbury's identity needs only C = I - Uᵀ B⁻¹ U.
    """

    def __init__(self, objective: Objective, ridge: Array, verbose: int) -> None:
        super().__init__(objective, ridge, verbose)
        assert objective.proba is not None
        self._X, roots = dense(self.design), np.sqrt(objective.weights)
        self._shares = (roots[:, None] * objective.proba).T
        self._blocks = np.array(
            [
                inverse_factor(weighted_gram(self._X, roots * shares) + np.diag(own))
                for shares, own in zip(self._shares, ridge.T, strict=True)
            ]
        )
        core = np.eye(len(roots))
        for shares, block in zip(self._shares, self._blocks, strict=True):
            white = (shares[:, None] * self._X) @ block.T
            core -= white @ white.T
        if objective.free_intercept:  # shifting all the intercepts changes nothing
            core += np.outer(roots, roots) / (roots @ roots)
        self._factor = inverse_factor(core)

    def _by_blocks(self, V: Array) -> Array:
        """Return B⁻¹ V, with the classes on the first axis."""
        return transposed(self._blocks) @ (self._blocks @ V)

    def solve(self, V: Array) -> Array:
        U = self._by_blocks(V.swapaxes(0, 1))
        pairs = zip(self._shares, U, strict=True)
        dual = sum(shares[:, None] * (self._X @ own) for shares, own in pairs)
        dual = self._factor.T @ (self._factor @ dual)
        back = [self._X.T @ (shares[:, None] * dual) for shares in self._shares]
        return (U + self._by_blocks(np.array(back))).swapaxes(0, 1)

    def _leverage(self) -> Leverage:
        (n_outputs, n), response = self._shares.shape, np.empty(self.root.shape)
        for rows in self.progress(runs(n, 2**24 // self._shares.size), "leverages"):
            solved = self._by_blocks(self._X[rows].T)
            white = np.empty((rows.stop - rows.start, n_outputs, n))
            for k, (shares, own) in enumerate(zip(self._shares, solved, strict=True)):
                white[:, k] = (own.T @ self._X.T * shares) @ self._factor.T
            own = np.einsum("rd,kdr->rk", self._X[rows], solved)
            response[rows] = white @ transposed(white) + own[:, None] * np.eye(
                n_outputs
            )
        return self._with_remainder(response)
