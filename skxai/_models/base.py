"""What every explainer needs from a model: its inputs, labels and outputs."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import joblib
import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from .._utils.blocks import rows_that_fit
from .._utils.pickling import digest
from .._utils.rows import as_rows, n_rows
from .._utils.typing import Array, Estimator, Matrix, Rows
from .holdout import trained_rows
from .wrappers import replaced

#: A net's state dict, and the learning rate there.
Checkpoint = tuple[dict[str, Any], float]

# A convolution slows down once its feature maps leave the processor's cache.
_CALL_BYTES = 2**22


class Model:
    """A fitted scikit-learn estimator behind its fixed preprocessing.

    `prepare` turns raw rows into *inputs*, what the final estimator receives.
    `encode` turns labels into *targets*: positions in `classes`, or a regressor's
    numbers. The other methods work on inputs and targets.
    """

    gives_probabilities = True
    #: Whether a call already keeps every core busy, so that more threads gain nothing.
    has_own_threads = False

    def __init__(self, steps: list[Estimator], estimator: Estimator) -> None:
        self.steps = steps
        self.estimator = estimator
        self.name = type(estimator).__name__

    @property
    def is_classifier(self) -> bool:
        """Whether the model predicts classes."""
        return is_classifier(self.estimator)

    @property
    def classes(self) -> Array:
        """A classifier's labels, in the order of its output columns."""
        return self.estimator.classes_

    @property
    def has_only_decisions(self) -> bool:
        """Whether `proba` is a softmax that the model itself does not vouch for."""
        has_decisions = hasattr(self.estimator, "decision_function")
        return has_decisions and not hasattr(self.estimator, "predict_proba")

    def prepare(self, X: Rows, *, reset: bool = False) -> Rows:
        """Run the preprocessing. `reset` says that `X` is the training data."""
        for step in self.steps:
            X = step.transform(X)
        return as_rows(X)

    def numeric(self, inputs: Rows, **options: Any) -> Matrix:
        """Check `inputs` as the estimator would, and return a float array or CSR."""
        options.setdefault("dtype", (np.float64, np.float32))
        return validate_data(
            self.estimator, inputs, reset=False, accept_sparse="csr", **options
        )

    def labels_in(self, dataset: Rows) -> Array:
        """Return the labels that a torch Dataset carries with it."""
        raise ValueError(f"{self.name} cannot read a Dataset. Pass X and y.")

    def encode(self, y: Rows) -> Array:
        """Return the targets for labels `y`."""
        y = np.asarray(as_rows(y))
        if y.ndim > 1 and y.shape[1:] != (1,):
            raise ValueError(
                f"y has shape {y.shape}, but only models with one label or number "
                "per row can be explained."
            )
        y = y.ravel()
        if not self.is_classifier:
            return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        targets = self._find(y)
        if (targets < 0).any():
            raise ValueError(
                f"y holds the unknown label {y[targets < 0].tolist()[0]!r}. The "
                f"model's classes are {self.classes.tolist()}."
            )
        return targets

    def encode_columns(self, y: Rows, n: int) -> Array:
        """Return the targets for labels of shape (n,) or (n, k), in that shape."""
        y = np.asarray(as_rows(y))
        if y.ndim not in {1, 2} or len(y) != n or not y.size:
            raise ValueError(f"X has {n} rows, but y has shape {y.shape}.")
        return self.encode(y.ravel()).reshape(y.shape)

    def _find(self, y: Array) -> Array:
        """Return each label's position in `classes`, or -1."""
        if y.dtype.kind in "biuf" and self.classes.dtype.kind in "biuf":
            order = np.argsort(self.classes)
            found = order[np.searchsorted(self.classes[order[:-1]], y)]
            return np.where(self.classes[found] == y, found, -1)
        position = {label: i for i, label in enumerate(self.classes.tolist())}
        return np.array([position.get(label, -1) for label in y.tolist()], np.intp)

    def decode(self, targets: Array) -> Array:
        """Return the user's labels for `targets`."""
        return self.classes[targets] if self.is_classifier else targets

    def predict(self, inputs: Rows) -> Array:
        """Return the predicted targets."""
        return self.encode(self.estimator.predict(inputs))

    def choose(self, outputs: Array) -> Array:
        """Return the predicted targets, given log-probabilities or predictions."""
        return outputs.argmax(axis=1) if self.is_classifier else outputs[:, 0]

    def proba(self, inputs: Rows) -> Array:
        """Return class probabilities, or else the softmax of the decision values."""
        if hasattr(self.estimator, "predict_proba"):
            return self.check_proba(self.estimator.predict_proba(inputs))
        if not hasattr(self.estimator, "decision_function"):
            raise ValueError(
                f"{self.name} has neither predict_proba nor decision_function."
            )
        if getattr(self.estimator, "decision_function_shape", None) == "ovo" and (
            len(self.classes) > 2
        ):
            raise ValueError(
                f"{self.name} gives one decision value per pair of classes. Set "
                'decision_function_shape="ovr".'
            )
        return softmax(per_class(self.estimator.decision_function(inputs)), axis=1)

    def margin(self, inputs: Rows, targets: Array) -> Array:
        """Return the targets' log-odds or decision values, or a regressor's output."""
        if not self.is_classifier:
            return self.predict(inputs)
        rows = np.arange(len(targets))
        if hasattr(self.estimator, "decision_function"):
            decision = self.estimator.decision_function(inputs)
            if decision.ndim == 1:
                return decision * (2 * targets - 1)
            if self.has_only_decisions:
                return decision[rows, targets]
        return log_odds(np.log(self.proba(inputs).astype(float) + 1e-30), targets)

    def outputs(self, inputs: Rows, targets: Array, as_log_odds: bool = False) -> Array:
        """Return each row's probabilities of k targets, or a regressor's prediction.

        `targets` has shape (rows, k) or (1, k). A certainty has infinite log-odds.
        """
        if not self.is_classifier:
            return self._finite(self.predict(inputs)[:, None])
        if as_log_odds and isinstance(self.estimator, LogisticRegression):
            # Its binary probabilities round to 1 from log-odds of about 37.
            decision = self.estimator.decision_function(inputs)
            if decision.ndim == 1:
                return self._finite(decision[:, None] * (2 * targets - 1))
        scores = self.proba(inputs)
        chosen = self._finite(np.take_along_axis(scores, targets, axis=1))
        if not as_log_odds:
            return chosen
        is_other = np.arange(scores.shape[1])[:, None, None] != targets
        others = (self.check_proba(scores).T[..., None] * is_other).sum(0, dtype=float)
        with np.errstate(divide="ignore"):
            return np.log(chosen) - np.log(others)

    def _finite(self, outputs: Array) -> Array:
        if not np.isfinite(outputs).all():
            raise ValueError(f"The output of {self.name} holds NaN or infinity.")
        return outputs.astype(np.float64, copy=False)

    def rows_per_call(self, row_bytes: int) -> int:
        """Count the rows of this size that make a batch worth a call."""
        return min(max(1, _CALL_BYTES // row_bytes), rows_that_fit(row_bytes))

    def check_proba(self, proba: Array) -> Array:
        """Return `proba` if each of its rows is a distribution over the classes."""
        proba = np.asarray(proba)
        if are_probabilities(proba):
            return proba
        raise ValueError(
            f"The outputs of {self.name} are not probabilities: they have shape "
            f"{proba.shape} and range from {proba.min():.3g} to {proba.max():.3g}. "
            "Each row must be non-negative and sum to 1. For a skorch module that "
            "returns logits, set criterion=torch.nn.CrossEntropyLoss."
        )

    def identity(self, inputs: Rows) -> str:
        """Hash the fitted model, and what it gives, in case its code was edited."""
        outputs = self.outputs(deepcopy(inputs), np.zeros((1, 1), np.intp))
        return digest(self) + joblib.hash(outputs)

    def fingerprint(self) -> str:
        """Hash the estimator's settings, but not what it has learned."""
        return joblib.hash(clone(self.estimator))

    def retrained(self, inputs: Rows, targets: Array, seed: int, **params: Any) -> Self:
        """Return the model with its final estimator trained afresh."""
        if self.is_classifier and len(np.unique(targets)) < len(self.classes):
            raise ValueError(
                "The rows given to fit lack one of the model's classes, so it cannot "
                "be retrained on them. In a search, use StratifiedKFold."
            )
        twin = self._with(clone(self.estimator))
        if twin.estimator.get_params().get("random_state", 0) is None:
            twin.estimator.set_params(random_state=seed)
        twin.estimator.fit(inputs, self.decode(targets), **params)
        return twin

    def read_checkpoints(self, checkpoints: Sequence[Any] | None) -> list[Checkpoint]:
        """Return the weights and learning rate of each given or recorded checkpoint."""
        if checkpoints:
            raise ValueError(f"checkpoints are for skorch nets, not for {self.name}.")
        return []

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Return the model at one of its `read_checkpoints`."""
        raise NotImplementedError

    def trained_rows(self, targets: Array) -> Array | None:
        """Return a mask without the rows held out for validation, or None if unknown.

        The split goes by position, so it is right only for the training set, in order.
        """
        return trained_rows(self.estimator, targets)

    def _with(self, estimator: Estimator) -> Self:
        return replaced(self, estimator=estimator)

    def is_at_chance(self, inputs: Rows, targets: Array) -> bool:
        """Tell whether the outputs fit `targets` no better than shuffled ones."""
        if self.is_classifier:
            outputs = self.proba(inputs)
            truth = targets[:, None] == np.arange(outputs.shape[1])
        else:
            outputs, truth = self.predict(inputs)[:, None], targets[:, None]
        if n_rows(inputs) < 30 or np.ptp(targets) == 0:
            return False
        outputs, truth = outputs - outputs.mean(0), truth - truth.mean(0)
        shuffled_variance = ((outputs.T @ outputs) * (truth.T @ truth)).sum() / (
            len(targets) - 1
        )
        return bool((outputs * truth).sum() <= 2 * np.sqrt(shuffled_variance))


def are_probabilities(outputs: Array) -> bool:
    """Tell whether each row is a distribution over the columns."""
    if outputs.ndim != 2:
        return False
    sums = np.einsum("rc->r", outputs)  # several times as fast as `sum` on short rows
    return bool(outputs.min() >= 0 and abs(sums - 1).max() < 1e-2)


def log_odds(logits: Array, targets: Array) -> Array:
    """Return log(p / (1 - p)) of each row's target under a softmax."""
    others = np.where(np.arange(logits.shape[1]) == targets[:, None], -np.inf, logits)
    return logits[np.arange(len(targets)), targets] - logsumexp(others, axis=1)


def log_odds_gradient(logits: Array, targets: Array) -> Array:
    """Return the gradient of `log_odds` by the logits."""
    chosen = np.arange(logits.shape[1]) == targets[:, None]
    return chosen - softmax(np.where(chosen, -np.inf, logits), axis=1)


def per_class(decision: Array) -> Array:
    """Give a binary model's one decision value a column of zeros for class 0."""
    decision = decision.reshape(len(decision), -1)
    if decision.shape[1] > 1:
        return decision
    return np.hstack([np.zeros_like(decision), decision])


def check_layer(layer: str, names: Iterable[str], model_name: str) -> None:
    """Refuse a layer that the model does not have."""
    known = ["input", "last", *names]
    if layer not in known:
        raise ValueError(f"{model_name} has no layer {layer!r}. Choose from {known}.")
