"""The adapter for skorch nets."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import joblib
import numpy as np
import torch
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import Tensor, nn

from ..._utils.rows import as_rows, is_dataset, is_frame, n_rows, spaced, take
from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..capabilities import Checkpoint
from ..copying import is_net, replaced, snapshot
from ..layers import LayerChoice
from ..links import are_probabilities
from ..targets import Targets
from ..training import Training
from . import loading, modules, splits, training
from .input_gradients import NetGradients
from .last import LastLayer, find_layers
from .link import Link, overrides
from .loss import has_plain_loss
from .network import TorchNetwork
from .running import Runner
from .tensors import Batch, main_tensor, map_fields, tensors_in, to_numpy

_BINARY_LOSSES = nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss
_CLASS_LOSSES = nn.CrossEntropyLoss, nn.NLLLoss, *_BINARY_LOSSES
# The methods through which skorch turns a module's output into a prediction.
_PREDICTING = "evaluation_step", "forward_iter", "predict_proba"
_PROBE_ROWS = 6


class NetModel(Model):
    """A private copy of a skorch net, run in eval mode on its own device."""

    has_own_threads = True
    runner: Runner
    link: Link
    #: Whether a method of the user's predicts from more than the module's output.
    _is_opaque = False

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return is_net(estimator)

    def prepare(self, X: Rows) -> Rows:
        """Run the preprocessing, and turn a frame into what the module takes."""
        inputs = super().prepare(X)
        module = self.estimator.module_
        return loading.from_frame(module, inputs) if is_frame(inputs) else inputs

    def inspect(self, inputs: Rows) -> None:
        """Learn the net's inputs and outputs from a few rows."""
        self._probe = take(inputs, spaced(n_rows(inputs), _PROBE_ROWS))
        self._as_given = net = self.estimator
        plain = {
            name: modules.uncompiled(module).eval()
            for name, module in modules.modules_of(net).items()
        }
        modules.make_leaves(modules.named_parameters(net).values())
        training.freeze_unoptimised(net)
        try:
            self._start(replaced(net, **plain))
        except Exception:
            if (twin := loading.with_training_collation(net)) is None:
                raise
            self._start(replaced(twin, **plain))
        if self.runner.dtype.itemsize < 4:  # where results depend on the batch size
            self._restart(torch.float32)
        if self.link.reads_probabilities and not self.link.squash:
            # No known function made them, so only more precision stops an underflow.
            takes_log = are_probabilities(to_numpy(self._first_outputs))
            self._restart(self.link.dtype, takes_log=takes_log and self.n_outputs == 1)
        self._follow_overrides()

    def _start(self, net: Estimator, *, takes_log: bool = False) -> None:
        self.runner, self.estimator = Runner(net, self._probe, takes_log=takes_log), net
        first = self.runner.first
        self._first_outputs = main_tensor(first.whole).reshape(first.raw.shape)
        if first.raw.ndim > 2 and self._predicts_classes and self.n_outputs == 1:
            shape = tuple(first.raw.shape[1:])
            raise ValueError(
                f"The module gives each row scores of shape {shape}, "
                "as a language model or a tagger does. Explain a module that picks or "
                "pools one position's, and so gives one score for each class."
            )
        self.link = Link(
            net, first.squash, first.raw, self.n_outputs, self.is_classifier
        )

    def _restart(self, dtype: torch.dtype, *, takes_log: bool = False) -> None:
        net = snapshot(self.estimator)
        for module in modules.modules_of(net).values():
            module.to(dtype)
        with suppress(ValueError):  # the module may insist on its own precision
            self._start(net, takes_log=takes_log)

    def _follow_overrides(self) -> None:
        method, net = self.methods[0], self.estimator
        if not overrides(net, *_PREDICTING, method):
            return
        try:
            own = self._call(self._probe, method)
        except Exception:
            return  # a net that skorch cannot run has nothing to contradict
        raw, output = self.runner.first.raw, self.output_index or 0
        self._is_opaque = not self.link.follow(method, raw, own, output)

    def _call(self, inputs: Rows, method: str) -> Tensor:
        """Call one of the net's own methods."""
        if not loading.has_loader(self.estimator, inputs):
            fields = self.runner.batch(inputs).fields
            inputs = map_fields(lambda _, x: x.cpu().contiguous().numpy(), fields)
        with loading.fixed_randomness():
            return torch.from_numpy(
                np.array(getattr(self.estimator, method)(inputs), float)
            )

    def _check_differentiable(self) -> None:
        if torch.is_inference_mode_enabled():
            raise ValueError("Gradients cannot be taken under torch.inference_mode().")
        if self.runner.mixes_rows and not self.runner.takes_one_row:
            raise ValueError(
                "The net's output for a row depends on the rest of its batch even in "
                "eval mode, so the row has no gradient of its own. Give its batch norm "
                "running statistics, or use a LIME explainer."
            )
        if self._is_opaque:
            method = self.methods[0]
            raise ValueError(
                f"{self.name}.{method} is overridden, and is no function of the "
                "module's output alone, so it has no gradient. Move what it does into "
                "the module's forward, or use a LIME explainer."
            )

    def find_fault(self) -> str:
        """Refuse a classifier whose outputs should be probabilities, and are not."""
        if self.link.reads_probabilities and not self.link.override:
            self.check_proba(self.link.probabilities(self.runner.first.raw))
        return ""

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The parameters of all the net's modules."""
        return modules.named_parameters(self.estimator)

    @cached_property
    def _ends(self) -> tuple[Tensor | None, LastLayer | None]:
        first, last = find_layers(self.runner, self._probe)
        return None if first is None else first.weight.detach(), last

    @property
    def first_weight(self) -> Tensor | None:
        """The weight of the first linear layer behind the output."""
        return self._ends[0]

    @property
    def last_layer(self) -> LastLayer | None:
        """The last linear layer behind the output."""
        return self._ends[1]

    @property
    def _predicts_classes(self) -> bool:
        net = self.estimator
        return isinstance(net, NeuralNetClassifier | NeuralNetBinaryClassifier) or (
            isinstance(net.criterion_, _CLASS_LOSSES)
        )

    @cached_property
    def n_outputs(self) -> int:
        """The width of a regressor's output, or of a multi-label classifier's."""
        first, criterion = self._first_outputs, self.estimator.criterion_
        if self._predicts_classes and not isinstance(criterion, _BINARY_LOSSES):
            return 1
        # A binary loss on a softmax is one classifier, unless the user says otherwise.
        is_one = (
            isinstance(criterion, nn.BCELoss)
            and self.output_index is None
            and are_probabilities(to_numpy(first))
        )
        return 1 if is_one else first[0].numel()

    @cached_property
    def targets(self) -> Targets:
        """The net is trained on positions even where `classes` gives them names."""
        return replace(
            super().targets,
            accepts_positions=True,
            accepts_probabilities=True,
            accepts_other_heads=not has_plain_loss(self.estimator)
            and len(tensors_in(self.runner.first.whole)) > 1,
        )

    def _classes(self) -> Array | None:
        if not self._predicts_classes:
            return None
        if self.n_outputs > 1:
            return np.arange(2)
        n_classes = max((2, *self._first_outputs.shape[1:]))
        if (names := getattr(self.estimator, "classes", None)) is None:
            return np.arange(n_classes)
        if len(names) != n_classes:
            raise ValueError(
                f"The net scores {n_classes} classes, but has {len(names)} names."
            )
        return np.array(names)

    @property
    def methods(self) -> list[str]:
        """Skorch gives regressors a `predict_proba` too."""
        return ["predict_proba" if self.is_classifier else "predict"]

    def respond(self, inputs: Rows, method: str) -> Array:
        """Return the chosen output's probabilities or prediction."""
        if method == "predict" and self.is_classifier:
            return self.decode(self.predict(inputs))[:, None]
        outputs = self.logits(inputs)
        return np.exp(outputs) if self.is_classifier else outputs

    def labels_in(self, dataset: Rows) -> Array:
        """Return the labels that a torch Dataset carries with it."""
        batches = loading.load(self.estimator, dataset, self.wanted_batch_size)
        labels = np.concatenate(
            [as_rows([np.nan] if y is None else y) for _, y, _ in batches]
        )
        is_missing = labels.dtype.kind == "f" and np.isnan(labels).all()
        if is_missing or getattr(dataset, "y", ...) is None:
            raise ValueError("The Dataset has no labels. Pass them as y.")
        return labels

    @property
    def wanted_batch_size(self) -> int:
        """The explainer's batch size, or else the net's."""
        net = self.estimator
        own = net.get_params_for("iterator_valid").get("batch_size", net.batch_size)
        return self.batch_size or (own if own > 0 else 1024)

    @property
    def rows_per_batch(self) -> int:
        """The same, unless a row's output would depend on the rest of its batch."""
        is_alone = self.runner.mixes_rows and self.runner.takes_one_row
        return 1 if is_alone else self.wanted_batch_size

    def rows_per_call(self, row_bytes: int) -> int:
        """Count the rows of this size that make a batch worth a call."""
        on_cpu = self.runner.device.type == "cpu"
        return super().rows_per_call(row_bytes) * (1 if on_cpu else 16)

    def batches(self, inputs: Rows) -> Iterator[Batch]:
        """Yield `inputs` in order, as tensors that the net can take."""
        return self.runner.batches(inputs, self.rows_per_batch)

    def chosen_output(self, raw: Tensor) -> Tensor:
        """Turn raw outputs into log-probabilities, or (rows, 1) predictions."""
        self.targets.check_choice()
        return self.link(raw, self.output_index or 0)

    def decide(self, raw: Tensor, outputs: Array) -> Array:
        """Return the predicted targets, given raw outputs and their `chosen_output`."""
        if self.is_classifier and overrides(self.estimator, "predict"):
            with suppress(Exception):  # the method may need more than the output
                return self.encode(self.link.call("predict", raw))
        return self.choose(outputs)

    def choose(self, outputs: Array) -> Array:
        """Return the predicted targets, given log-probabilities or predictions."""
        if isinstance(self.estimator, NeuralNetBinaryClassifier):
            return (np.exp(outputs[:, 1]) > self.estimator.threshold).astype(np.intp)
        return super().choose(outputs)

    @torch.no_grad()
    def _raw(self, inputs: Rows) -> Tensor:
        return torch.cat([self.runner.run(batch).raw for batch in self.batches(inputs)])

    def logits(self, inputs: Rows) -> Array:
        """Return log-probabilities, or a regressor's (rows, 1) predictions."""
        if self._is_opaque:
            own = self._call(inputs, self.methods[0])
            return to_numpy(self.link.read(own, self.output_index or 0))
        return to_numpy(self.chosen_output(self._raw(inputs)))

    def predict(self, inputs: Rows) -> Array:
        """Return the predicted targets."""
        if self._is_opaque:
            return self.choose(self.logits(inputs))
        raw = self._raw(inputs)
        return self.decide(raw, to_numpy(self.chosen_output(raw)))

    def features(self, inputs: Rows, layer: str) -> Callable[[Rows], Matrix]:
        return NetGradients(self, inputs, layer).features

    def input_gradients(self, inputs: Rows, layer: str) -> NetGradients:
        self._check_differentiable()
        return NetGradients(self, inputs, layer)

    def network(self, training: Training, layers: LayerChoice) -> TorchNetwork:
        self._check_differentiable()
        return TorchNetwork(self, training, layers)

    def copied(self) -> Self:
        """Return the model with a net of its own, which may be changed."""
        return self._with(snapshot(self.estimator))

    def in_training(self) -> Self:
        """Return a copy whose outermost module, and no layer, is in training mode."""
        twin = self.copied()
        twin.estimator.module_.training = True
        twin.runner = Runner(
            twin.estimator, self._probe, takes_log=self.runner.takes_log
        )
        return twin

    def read_checkpoints(self, checkpoints: Sequence[Any] | None) -> list[Checkpoint]:
        """Return the weights and learning rate of each given or recorded checkpoint."""
        if checkpoints is None:
            checkpoints = training.recorded_checkpoints(self.estimator)
        return list(map(training.read_checkpoint, checkpoints))

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Return the model with another state dict."""
        # The rest of the net, with its optimizer and every checkpoint, is shared.
        own = snapshot(modules.modules_of(self.estimator))
        modules.load_state_dict(net := replaced(self.estimator, **own), weights)
        return self._with(net)

    def as_trained(self, labels: Array) -> Array:
        """Return labels with the type and shape that skorch trains on."""
        targets = self.encode(labels) if labels.ndim == 1 else labels
        if labels.ndim > self.n_outputs == 1 and labels.dtype.kind != "f":
            return labels
        if labels.ndim == 1 and self._first_outputs[0].numel() > self.n_outputs:
            return targets.astype(np.int64)
        y = to_numpy(torch.tensor(targets).to(self.runner.dtype))
        is_alike = y[0].size == self._first_outputs[0].numel()
        return y.reshape(-1, *self._first_outputs.shape[1:]) if is_alike else y

    def trained_rows(self, labels: Array) -> Array | None:
        """Return how often training drew each row, which is 0 if it was held out."""
        return splits.trained_rows(self._as_given, self.as_trained(labels))

    def fingerprint(self) -> str:
        """Hash the net's settings, and its weights, since some may be frozen."""
        weights = list(map(to_numpy, modules.state_dict(self.estimator).values()))
        settings = {
            k: v
            for k, v in self._as_given.get_params(deep=False).items()
            if not k.endswith("_")
        }
        text = re.sub("0x[0-9a-f]+", "", repr(settings))
        return joblib.hash((weights, text, self.output_index))

    def retrained(self, inputs: Rows, labels: Array, seed: int, **params: Any) -> Self:
        """Return the model with its net trained afresh."""
        if params:
            raise ValueError("A skorch net cannot be trained with sample_weight.")
        net = self._as_given
        dtype = next(iter(modules.named_parameters(net).values())).dtype.to_real()

        def cast(_: str, x: Any) -> Any:
            if x.dtype.kind != "f":
                return x
            if dtype == torch.bfloat16:  # which NumPy lacks
                return torch.tensor(x, dtype=dtype)
            return x.astype(str(dtype).removeprefix("torch."))

        y = cast("y", self.as_trained(labels))
        if is_dataset(inputs) or isinstance(inputs, list):
            inputs = loading.as_dataset(net, inputs, y)
        else:
            inputs = map_fields(cast, inputs)
        return self._with(training.retrain(net, inputs, y, seed))
