"""What every explainer needs from a model: its inputs, labels and outputs."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any, Self

import joblib
import numpy as np
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone, is_regressor
from sklearn.utils.validation import validate_data

from .._utils.blocks import rows_that_fit, runs
from .._utils.digest import digest
from .._utils.rows import as_rows, dense, n_rows, spaced, take
from .._utils.typing import Array, Estimator, Matrix, Rows
from .compose.pipeline import ChooseOutput
from .compose.recording import for_other_rows, is_sampler
from .links import are_probabilities, log_odds, normalised, per_class
from .targets import Targets, check_output_index

# A convolution slows down once its feature maps leave the processor's cache.
_CALL_BYTES = 2**22
_PROBE_ROWS = 16


class Model:
    """A fitted estimator behind its fixed preprocessing, as a box that is only called.

    `prepare` turns raw rows into *inputs*, what the final estimator receives, and
    `encode` turns labels into *targets*. The other methods work on those. A subclass
    adapts one kind of estimator, and adds the methods of its `capabilities`.
    """

    gives_probabilities = True
    #: Whether a call already keeps every core busy, so that more threads gain nothing.
    has_own_threads = False
    #: Whether it sees its inputs only through thresholds.
    is_tree = False

    def __init__(
        self,
        steps: list[Estimator],
        estimator: Estimator,
        batch_size: int | None = None,
        output_index: int | None = None,
    ) -> None:
        self.steps, self.estimator, self.batch_size = steps, estimator, batch_size
        self.name = type(estimator).__name__
        self._choice = next((s for s in steps if isinstance(s, ChooseOutput)), None)
        #: Which of the final estimator's own outputs is explained.
        self.output_index = None if self._choice else output_index

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        """Tell whether this is the adapter for `estimator`."""
        return True

    def prepare(self, X: Rows) -> Rows:
        """Run the preprocessing, as it runs when the model predicts."""
        for step in self.steps:
            if not is_sampler(step):  # which acts in `fit` alone
                X = step.transform(X)
        return as_rows(X)

    def inspect(self, inputs: Rows) -> None:
        """Keep a few of the training inputs, from which to learn about the model."""
        self._probe = take(inputs, spaced(n_rows(inputs), _PROBE_ROWS))

    @property
    def probe(self) -> Rows:
        """A few inputs, which the estimator may write to."""
        return deepcopy(self._probe)

    def find_fault(self) -> str:
        """Say how the adapter's outputs differ from the estimator's, if they do."""
        return ""

    def compare(self, found: Array, own: Array, method: str) -> str:
        """Word the fault, if `found` is not what the estimator's `method` gave."""
        if found.shape == own.shape and not np.isfinite(own).all():
            found, own = (np.where(np.isfinite(own), a, 0) for a in (found, own))
        # Room for single precision, and for libsvm's rough probabilities.
        scale = (
            1 if method == "predict_proba" else np.ptp(own) + 1e-2 * np.abs(own).max()
        )
        if (
            found.shape == own.shape
            and np.abs(found - own).max() <= 1e-2 * scale + 1e-9
        ):
            return ""
        return (
            f"{self.name}.{method} does not give what its fitted parameters imply, as "
            "when a subclass or a setting changes it. Explain the model without that "
            f"change, or give a LIME explainer the function model.{method}."
        )

    @cached_property
    def n_outputs(self) -> int:
        """The number of outputs or labels of the final estimator."""
        if not hasattr(self.estimator, "predict"):
            return 1
        return int(np.prod(np.shape(self.estimator.predict(self.probe))[1:]))

    @cached_property
    def targets(self) -> Targets:
        """What is predicted, and which output of it is explained."""
        check_output_index(self.output_index, self.n_outputs)
        choice = self._choice or self
        return Targets(self._classes(), choice.n_outputs, choice.output_index)

    def _classes(self) -> Array | None:
        # A classifier written without scikit-learn's mixin still has classes.
        classes = getattr(self.estimator, "classes_", None)
        if classes is None or not len(classes) or is_regressor(self.estimator):
            return None
        if np.ndim(classes[0]):
            return np.asarray(classes[self.output_index or 0])
        # Of a multi-label model they would be the labels' positions.
        return np.asarray(classes) if self.n_outputs == 1 else np.arange(2)

    @property
    def is_classifier(self) -> bool:
        """Whether the model predicts classes."""
        return self.targets.classes is not None

    @property
    def classes(self) -> Array:
        """A classifier's labels, in the order of its output columns."""
        assert self.targets.classes is not None
        return self.targets.classes

    def name_classes(self, names: Any) -> None:
        """Give names to classes that are only numbered."""
        self.targets = self.targets.named(names)

    def encode(self, y: Rows) -> Array:
        """Return the targets for labels `y`."""
        return self.targets.encode(y)

    def encode_columns(self, y: Rows, n: int) -> Array:
        """Return the targets for labels of shape (n,) or (n, k), in that shape."""
        y = np.asarray(as_rows(y))
        if y.ndim not in {1, 2} or len(y) != n or not y.size:
            raise ValueError(f"X has {n} rows, but y has shape {y.shape}.")
        if y.shape[1:] == (self.targets.n_outputs,) != (1,):
            return self.encode(y)  # the labels of all outputs, and not k classes
        return self.encode(y.ravel()).reshape(y.shape)

    def decode(self, targets: Array) -> Array:
        """Return the user's labels for `targets`."""
        return self.targets.decode(targets)

    def labels_in(self, dataset: Rows) -> Array:
        """Return the labels that a torch Dataset carries with it."""
        raise ValueError(f"{self.name} cannot read a Dataset. Pass X and y.")

    def numeric(self, inputs: Rows, **options: Any) -> Matrix:
        """Check `inputs` as the estimator would, and return a float array or CSR."""
        if not options and _is_clean_array(inputs, self.estimator):
            return inputs
        options.setdefault("dtype", (np.float64, np.float32))
        return validate_data(
            self.estimator, inputs, reset=False, accept_sparse="csr", **options
        )

    def categorical_columns(self, n_columns: int) -> Array | None:
        """Mask the columns whose numbers the estimator reads as categories."""
        return None

    @property
    def methods(self) -> list[str]:
        """The estimator's methods that give numbers, as `respond` names them."""
        if not self.is_classifier:
            return ["predict"]
        names = "decision_function", "predict_proba"
        return [name for name in names if hasattr(self.estimator, name)]

    @property
    def has_only_decisions(self) -> bool:
        """Whether `proba` is a softmax that the model itself does not vouch for."""
        return self.methods == ["decision_function"]

    def respond(self, inputs: Rows, method: str) -> Array:
        """Call a method of the estimator, and return the chosen output's columns."""
        values = getattr(self.estimator, method)(inputs)
        if self.n_outputs > 1:
            self.targets.check_choice()
            index = self.output_index or 0
            if isinstance(values, list):
                return values[index]
            column = dense(values).reshape(np.shape(values)[0], -1)[:, [index]]
            return normalised(column) if method == "predict_proba" else column
        values = dense(values) if sparse.issparse(values) else np.asarray(values)
        return values.reshape(len(values), -1)

    def predict(self, inputs: Rows) -> Array:
        """Return the predicted targets."""
        predictions = self.respond(inputs, "predict")
        try:
            return self.encode(predictions)
        except ValueError as error:
            raise ValueError(
                f"{self.name}.predict gives NaN, infinity or values that are not its "
                "classes. For raw scores, give LIME the function model.predict."
            ) from error

    def choose(self, outputs: Array) -> Array:
        """Return the predicted targets, given log-probabilities or predictions."""
        return outputs.argmax(axis=1) if self.is_classifier else outputs[:, 0]

    def proba(self, inputs: Rows) -> Array:
        """Return class probabilities, or else the softmax of the decision values."""
        if "predict_proba" in self.methods:
            return self.check_proba(self.respond(inputs, "predict_proba"))
        return softmax(self._decisions(inputs), axis=1)

    def raw_response(self, X: Rows) -> Array:
        """Return `proba`, or a regressor's prediction as a column, for raw rows."""
        inputs = self.prepare(X)
        return (
            self.proba(inputs) if self.is_classifier else self.predict(inputs)[:, None]
        )

    def own_probabilities(self, inputs: Rows, targets: Array) -> Array | None:
        """Return each target's probability, if the model itself gives any."""
        if not self.is_classifier or not self.gives_probabilities:
            return None
        blocks = runs(len(targets), rows_that_fit(32 * len(self.classes)))
        with suppress(ValueError):  # as from a booster whose objective gives margins
            if not self.has_only_decisions:
                return np.vstack(
                    [
                        self.outputs(take(inputs, run), targets[run, None])
                        for run in blocks
                    ]
                )[:, 0]
        return None

    def _decisions(self, inputs: Rows) -> Array:
        if "decision_function" not in self.methods:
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
        return per_class(self.respond(inputs, "decision_function"))

    def logits(self, inputs: Rows) -> Array:
        """Return values whose softmax is `proba`, unrounded where they can be had."""
        if self.has_only_decisions:
            return self._decisions(inputs)
        with np.errstate(divide="ignore"):
            return np.log(self.check_proba(self.proba(inputs)), dtype=np.float64)

    def outputs(
        self, inputs: Rows, targets: Array, scale: str = "probability"
    ) -> Array:
        """Return each row's output for k targets, or a regressor's prediction.

        `targets` has shape (rows, k) or (1, k). `scale` is ``"probability"``,
        ``"log_odds"``, which are infinite for a certainty, or ``"margin"``: what
        influence explains, the decision value where there are no probabilities.
        """
        if not self.is_classifier:
            return self._finite(self.predict(inputs)[:, None])
        if scale == "probability":
            return self._finite(np.take_along_axis(self.proba(inputs), targets, axis=1))
        is_binary, is_margin = len(self.classes) == 2, scale == "margin"
        if is_margin and is_binary and "decision_function" in self.methods:
            logits = self._decisions(inputs)
        else:
            logits = self.logits(inputs).astype(np.float64, copy=False)
        self._finite(np.maximum(logits, 0))  # a probability of 0 has a logit of -inf
        if is_margin and self.has_only_decisions and not is_binary:
            return np.take_along_axis(logits, targets, axis=1)
        columns = np.broadcast_to(targets, (len(logits), targets.shape[1])).T
        return np.column_stack([log_odds(logits, column) for column in columns])

    def units(self, scale: str) -> str:
        """Name what `outputs` gives on this scale."""
        if not self.is_classifier:
            return "the prediction"
        if not self.gives_probabilities:
            return "the output"
        name = scale.replace("_", "-")
        return f"softmax {name}" if self.has_only_decisions else name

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
            "Each row must be non-negative and sum to 1. Train a booster with a "
            "logistic or softmax objective, and give a skorch module that returns "
            "logits criterion=torch.nn.CrossEntropyLoss."
        )

    def identity(self) -> str:
        """Hash the fitted model, with its code."""
        return digest((self.steps, self.estimator, self.output_index))

    def fingerprint(self) -> str:
        """Hash the estimator's settings, but not what it has learned."""
        return joblib.hash((clone(self.estimator), self.output_index))

    def retrained(self, inputs: Rows, labels: Array, seed: int, **params: Any) -> Self:
        """Return the model with its final estimator trained afresh."""
        if self.is_classifier and len(set(self.encode(labels))) < len(self.classes):
            raise ValueError(
                "The rows given to fit lack one of the model's classes, so it cannot "
                "be retrained on them. In a search, use StratifiedKFold."
            )
        return self._with(self._train(inputs, labels, seed, **params), inputs)

    def _train(
        self, inputs: Rows, labels: Array, seed: int, **params: Any
    ) -> Estimator:
        return for_other_rows(self.estimator, seed).fit(inputs, labels, **params)

    @property
    def caveats(self) -> tuple[str, ...]:
        """What a refit of this wrapper would change, and influence holds fixed."""
        return ()

    @property
    def stopped_early(self) -> bool:
        """Whether rows that it does not keep set its rounds, which refits then copy."""
        return False

    def trained_rows(self, labels: Array) -> Array | None:
        """Return a mask without the rows held out for validation, or None if unknown.

        The split goes by position, so it is right only for the training set, in order.
        """
        return np.ones(len(labels), dtype=bool)

    def _with(self, estimator: Estimator, inputs: Rows = None) -> Self:
        """Adapt another estimator of this kind, which takes `inputs` or the same."""
        index = (self._choice or self).output_index
        twin = type(self)(self.steps, estimator, self.batch_size, index)
        twin.inspect(self._probe if inputs is None else inputs)
        return twin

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


def check_layer(layer: str, names: Iterable[str], model_name: str) -> None:
    """Refuse a layer that the model does not have."""
    known = ["input", "last", *names]
    if layer not in known:
        raise ValueError(f"{model_name} has no layer {layer!r}. Choose from {known}.")


def _is_clean_array(X: Rows, estimator: Estimator) -> bool:
    """Tell, in a tenth of the time, that `validate_data` would pass `X` as it is."""
    return (
        type(X) is np.ndarray
        and X.dtype.char in "fd"
        and X.shape[1:] == (getattr(estimator, "n_features_in_", None),)
        and not hasattr(estimator, "feature_names_in_")
        and 0 < X.size < 2**16
        and bool(np.isfinite(X).all())
    )
