"""What the boosting libraries' adapters share: rebuilding a training run."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np

from ..._utils.blocks import runs
from ..._utils.rows import n_rows, spaced, take
from ..._utils.typing import Array, Estimator, Rows
from ..base import Model
from ..gradients.branches import Branches
from ..links import normalised
from ..training import Training
from .belief import Belief
from .ensemble import BoostedTrees, Ensemble, History
from .intercepts import Intercept
from .losses import Logistic, Softmax
from .native import WrappedBooster
from .routing import Splits, route

# The libraries number leaves in four bytes or more, where one or two will do.
_CELLS_PER_CALL = 2**23
_ROWS_WORTH_ROUTING = 10_000


class BoosterModel(Model, ABC):
    """A gradient boosting model. A subclass reads one library."""

    is_tree = True
    #: Whether `fit` takes an offset for each row, which the model does not keep.
    takes_offsets = True

    @abstractmethod
    def read(self, targets: Array, weights: Array) -> Ensemble:
        """Describe the model, or refuse it. `weights` are as `fit` was given them."""

    @abstractmethod
    def branches(self) -> Branches | None:
        """Describe the trees for their gradients, if their leaves are constants."""

    @abstractmethod
    def _apply(self, inputs: Rows) -> Array:
        """Return the (rows, trees) leaves that some rows reach."""

    @abstractmethod
    def intercepts(
        self, history: History, targets: Array, weights: Array
    ) -> list[Intercept]:
        """List the ways in which the intercept may have been fitted, if it was."""

    def row_weights(self, targets: Array, weights: Array) -> Array:
        """Return the weights in the loss, given `sample_weight`."""
        return weights

    def counted(self, weights: Array) -> Array:
        """Return what each row adds to the count of its leaf."""
        return np.ones(len(weights))

    def held_out_share(self) -> float:
        """Return the share of the rows that the model may have kept for validation."""
        return 0.0

    def had_weights(self) -> bool | None:
        """Tell whether training had a `sample_weight`, if the model recorded that."""
        return None

    def start(self, ensemble: Ensemble, inputs: Rows) -> Array:
        """Return the (outputs, rows) margins before the first round."""
        return np.repeat(ensemble.start[:, None], n_rows(inputs), axis=1)

    def _splits(self) -> list[Splits] | None:
        """Return the trees as `route` takes them, if it can."""
        return None

    def _compared(self, inputs: Rows) -> Array | None:
        """Return the numbers that `_splits` compare, if they are easily had."""
        return None

    def leaves(self, ensemble: Ensemble, inputs: Rows) -> Array:
        """Return the (trees, rows) leaves, in the smallest type that holds them."""
        trees = [tree for trees in ensemble.rounds for tree in trees]
        values = [tree.values for tree in trees]
        return self._leaves(values, trees[-1].position + 1, inputs)

    def _leaves(self, values: list[Array], n_trees: int, inputs: Rows) -> Array:
        n, dtype = n_rows(inputs), np.min_scalar_type(max(map(len, values)))
        leaves = np.empty((n_trees, n), dtype)
        n_leaves = np.mean([np.count_nonzero(own) for own in values])
        if n >= _ROWS_WORTH_ROUTING and n_leaves <= 150 and self._route(inputs, leaves):
            return leaves
        for rows in runs(n, max(1024, _CELLS_PER_CALL // len(leaves))):
            found = self._apply(take(inputs, rows))
            leaves[:, rows] = found.reshape(len(found), -1).astype(dtype).T
        return leaves

    def _route(self, inputs: Rows, leaves: Array) -> bool:
        """Try to fill `leaves` without the library, which then checks a sample."""
        sample = spaced(n_rows(inputs), 1024)
        expected = self._apply(take(inputs, sample)).reshape(len(sample), -1).T
        if (splits := self._splits()) is None:
            return False
        size = min(2**17, 2**25 // inputs.shape[1] + 1)
        for rows in runs(n_rows(inputs), size):
            if (X := self._compared(take(inputs, rows))) is None:
                return False
            route(splits, X, leaves[:, rows])
        return np.array_equal(leaves[:, sample], expected)

    def _branches(
        self,
        splits: list[Splits],
        values: list[Array],
        n_outputs: int,
        scale: float = 1,
    ) -> Branches:
        """Describe trees that take the outputs in turn, or that each add to all."""
        return Branches(
            splits,
            [own.reshape(len(own), -1) for own in values],
            [position % n_outputs for position in range(len(values))],
            partial(self._leaves, values, len(values)),
            scale,
        )

    def _run(self, ensemble: Ensemble, inputs: Rows) -> tuple[Array, Array]:
        return self.start(ensemble, inputs), self.leaves(ensemble, inputs)

    def refusal(self, what: str, remedy: str) -> ValueError:
        """Return the error for a setting under which the leaves cannot be rebuilt."""
        return ValueError(
            f"Influence cannot rebuild the leaves of {self.name} with {what}. {remedy}"
        )

    def boosted_trees(self, training: Training) -> BoostedTrees:
        """Rebuild the training run, and check it against what the model stored."""
        rows = training.inputs, training.targets, training.weights
        # Wrong labels may lie outside the range of the loss.
        with np.errstate(all="ignore"):
            belief = Belief(self, *rows, self.trained_rows(training.labels))
            mismatch = belief.mismatch()
        ensemble = belief.history.ensemble
        if self.is_classifier and not isinstance(ensemble.loss, Logistic | Softmax):
            raise self.refusal("a regression objective", "Train it as a regressor.")
        if not np.isfinite(belief.history.end).all():
            raise self.refusal(
                "infinite predictions", "Train it at a lower learning rate."
            )
        return BoostedTrees(
            belief.history,
            belief.intercept,
            mismatch.message(self.name) if mismatch else "",
            partial(self._run, ensemble),
        )

    def respond(self, inputs: Rows, method: str) -> Array:
        values = super().respond(inputs, method)
        # A model for each class gives probabilities that do not sum to 1.
        is_separate = method == "predict_proba" and self._is_one_vs_rest
        return normalised(values) if is_separate else values

    @property
    def _is_one_vs_rest(self) -> bool:
        return False

    def _train(
        self, inputs: Rows, labels: Array, seed: int, **params: Any
    ) -> Estimator:
        if not isinstance(wrapped := self.estimator, WrappedBooster):
            return self._train_estimator(inputs, labels, seed, **params)
        targets = labels if labels.ndim > 1 else self.encode(labels)
        weights = params.get("sample_weight")
        native = wrapped.native.retrained(inputs, targets, weights)
        return type(wrapped)(native, wrapped.classes)

    def _train_estimator(
        self, inputs: Rows, labels: Array, seed: int, **params: Any
    ) -> Estimator:
        """Train a copy for as many rounds, as it has no rows to stop early by."""
        return super()._train(inputs, labels, seed, **params)
