"""Gradients estimated from calls to a classifier, such as nearest neighbours."""

import numpy as np
from scipy import sparse

from ..._utils.blocks import rows_that_fit, runs
from ..._utils.rows import dense, n_rows, stack
from ..._utils.typing import Array, Estimator, Matrix, Rows
from .. import adapter_for
from ..base import Model
from ..copying import thaw
from .base import Gradients
from .source import TableSource
from .table import TableEmbedding

_MIN_STEPS, _MAX_STEPS = 16, 64
# Step lengths, in typical differences between rows. A tree's must cross its splits.
_SMOOTH_STEP, _JUMP_STEP, _CATEGORY_STEP = 1 / 8, 1 / 3, 0.6
_LONGEST_STEP = 10
# Trees and nearest neighbours give probabilities of exactly zero.
_PROBA_FLOOR = 1e-3
_ROWS_PER_CALL = 2**15


def is_tree_model(estimator: Estimator) -> bool:
    """Tell whether a model sees its inputs only through thresholds."""
    estimator = thaw(estimator)
    if adapter_for(estimator).is_tree:
        return True
    for name in "estimators_", "calibrated_classifiers_", "estimator_", "estimator":
        if (parts := getattr(estimator, name, None)) is not None:
            return all(map(is_tree_model, parts if name.endswith("s_") else [parts]))
    return False


def embed_table(model: Model, inputs: Rows) -> TableEmbedding:
    """Return the space in which to compare the rows that `model` receives."""
    if len(getattr(inputs, "shape", ())) < 2:
        raise ValueError(
            f"{model.name} must receive a table. Put the step that turns text into "
            "numbers before it in a Pipeline."
        )
    categorical = model.categorical_columns(inputs.shape[1])
    return TableEmbedding(inputs, categorical, rescale=is_tree_model(model.estimator))


class SmoothedGradients(TableSource):
    """The least-squares slope of log p over steps that all rows share.

    Each row moves both ways along each step. The steps are long, because a short
    one would seldom leave a tree's leaf.
    """

    def __init__(
        self, model: Model, inputs: Rows, table: TableEmbedding, seed: int
    ) -> None:
        super().__init__(model, table)
        self._set_steps(inputs, seed)
        if not sparse.issparse(inputs) and not self._accepts_steps(inputs):
            self.table.keep_to_observed_values()
            self._set_steps(inputs, seed)

    def _accepts_steps(self, inputs: Rows) -> bool:
        """Try values that no row has, which an inner encoder may refuse."""
        points = self.table.encode(inputs)
        reach = np.abs(self._steps).max(axis=0)
        ends = points.min(axis=0) - reach, points.max(axis=0) + reach
        try:
            with np.errstate(all="ignore"):
                self.model.proba(
                    self.table.decode(np.array([*ends, points[0] + reach / 2]))
                )
        except (ValueError, TypeError, IndexError):
            return False
        return True

    def _set_steps(self, inputs: Rows, seed: int) -> None:
        steps = self._draw_steps(inputs, np.random.default_rng(seed))
        if is_tree_model(self.model.estimator):
            steps *= _JUMP_STEP
        else:
            # A step changes a category when another level overtakes the row's own. The
            # fewer the others, the longer it must be for about one in eight to do so.
            others = self.table.n_levels - 1
            to_overtake = _CATEGORY_STEP / np.sqrt(1 + np.log(np.maximum(others, 1)))
            lengths = np.where(self.table.is_discrete, _JUMP_STEP, _SMOOTH_STEP)
            steps *= np.where(others > 0, to_overtake, lengths)
        self._steps = np.vstack([steps, -steps])
        if sparse.issparse(inputs):
            self._steps = sparse.csr_array(self._steps)

        # Fit in units of each column's spread. The ridge keeps a direction that the
        # steps barely explore from magnifying a tree's jumps.
        unit = np.where(self.table.spread > 0, self.table.spread, 1)
        left, lengths, right = np.linalg.svd(steps / unit, full_matrices=False)
        ridge = 1e-2 * np.square(lengths).mean() + np.finfo(float).tiny
        self.basis, coordinates = np.linalg.qr((right / unit).T)
        self._solve = (left * (lengths / (lengths**2 + ridge))) @ coordinates.T

    def _draw_steps(self, inputs: Rows, rng: np.random.Generator) -> Array:
        spread = self.table.spread
        if len(spread) <= _MAX_STEPS:
            n_steps = max(len(spread), _MIN_STEPS)
            orthogonal = np.linalg.qr(rng.normal(size=(n_steps, len(spread))))[0]
            return orthogonal * np.sqrt(n_steps) * spread
        # Too many axes to cover, so go where the data varies. That also keeps
        # sparse rows sparse. Doubled, a tree's step flips a 0/1 column.
        points = self.table.encode(inputs)
        start, end = rng.integers(n_rows(inputs), size=(2, _MAX_STEPS))
        steps = dense(points[end] - points[start])
        # One step to a gross outlier would set the ridge, and flatten every slope.
        return 2 * np.where(np.abs(steps) > _LONGEST_STEP * spread, 0, steps)

    def __call__(self, inputs: Rows, targets: Array | None) -> Gradients:
        proba = self.model.proba(inputs)
        if targets is None:
            targets = self.model.predict(inputs)
        points = self.table.encode(inputs)
        n_calls = min(
            _ROWS_PER_CALL, rows_that_fit(64 * points.size / len(proba) + 4096)
        )
        blocks = runs(len(proba), max(1, n_calls // self._steps.shape[0]))
        slopes = stack([self._slopes(points[rows], targets[rows]) for rows in blocks])
        return Gradients(points, slopes, proba, targets)

    def _slopes(self, points: Matrix, targets: Array) -> Array:
        step, row = np.indices((self._steps.shape[0], len(targets))).reshape(2, -1)
        proba = self.model.proba(self.table.decode(points[row] + self._steps[step]))
        log_proba = np.log(proba[np.arange(len(row)), targets[row]] + _PROBA_FLOOR)
        ahead, behind = log_proba.reshape(2, -1, len(targets))
        return (ahead - behind).T / 2 @ self._solve
