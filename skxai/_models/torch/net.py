"""The adapter for skorch nets."""

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import joblib
import narwhals as nw
import numpy as np
import torch
from scipy import sparse
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._utils.blocks import runs
from ..._utils.randomness import kept_random_state
from ..._utils.rows import as_rows, is_dataset, is_frame, n_rows, take
from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..capabilities import Checkpoint
from ..copying import is_net, replaced
from ..layers import LayerChoice
from ..links import are_probabilities
from ..targets import Targets
from . import training
from .input_gradients import NetGradients
from .network import TorchNetwork
from .tensors import Batch, first_tensor, map_fields, to_numpy

_LOGIT_LOSSES = (nn.CrossEntropyLoss, nn.BCEWithLogitsLoss)
_BINARY_LOSSES = (nn.BCELoss, nn.BCEWithLogitsLoss)
_PROBABILITY_LOSSES = (nn.NLLLoss, nn.BCELoss)
# Hooks belong to the module, which joblib's threads share.
_FORWARD_LOCK = threading.RLock()


def _channels_last(_: str, tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


class NetModel(Model):
    """A private copy of a skorch net, run in eval mode on its own device."""

    has_own_threads = True

    _floats: frozenset[str] = frozenset()
    _channels_last = False

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return is_net(estimator)

    @property
    def module(self) -> nn.Module:
        """The torch module."""
        return self.estimator.module_

    @property
    def dtype(self) -> torch.dtype:
        """The type of the net's weights."""
        return next(p.dtype for p in self.module.parameters() if p.is_floating_point())

    def prepare(self, X: Rows) -> Rows:
        """Run the preprocessing, and turn a frame into what the module takes."""
        inputs = super().prepare(X)
        return self._from_frame(nw.from_native(inputs)) if is_frame(inputs) else inputs

    @torch.no_grad()
    def inspect(self, inputs: Rows) -> None:
        """Learn the net's inputs and outputs from two rows."""
        self.module.eval()
        self._probe = take(inputs, slice(2))
        batch = next(self.batches(self._probe, 2))
        map_fields(self._note_float, batch)
        self._first_outputs = self.forward(batch)
        # Convolutions and pooling run about twice as fast in this layout, but a
        # module that calls `view` on a feature map cannot take it.
        with suppress(ValueError):
            self.forward(map_fields(_channels_last, batch))
            self._channels_last = True

    def _note_float(self, name: str, tensor: Tensor) -> None:
        # Integer queries are then cast, where otherwise they are taken for tokens.
        if tensor.is_floating_point():
            self._floats |= {name}

    @torch.no_grad()
    def find_fault(self) -> str:
        """Compare the module's outputs, as they are read here, with the net's own."""
        method, net = self.methods[0], self.estimator
        rows = self._probe
        if not self._has_loader(rows):
            rows = map_fields(lambda _, x: x.cpu(), next(self.batches(rows, 2)))
        with _FORWARD_LOCK, torch.random.fork_rng(), kept_random_state():
            try:
                own = getattr(net, method)(rows)
            except Exception:
                return ""  # a net that skorch cannot run has nothing to contradict
            raw = self.forward(next(self.batches(self._probe, 2)))
        if not torch.allclose(raw, self._first_outputs, rtol=1e-3, atol=1e-4):
            return ""  # outputs that change from call to call cannot be compared
        found = np.hstack(
            [
                to_numpy(self.chosen_output(raw, output))
                for output in range(self.n_outputs)
            ]
        )
        if self.is_classifier:
            # skorch puts the positive classes last, after any negative ones.
            is_binary = raw[0].numel() == self.n_outputs
            found = np.exp(found[:, 1::2] if is_binary else found)
        own = np.reshape(own, (len(found), -1))[:, -found.shape[1] :]
        return self.compare(found, own, method)

    @property
    def _predicts_classes(self) -> bool:
        net = self.estimator
        return isinstance(net, NeuralNetClassifier | NeuralNetBinaryClassifier) or (
            isinstance(net.criterion_, _LOGIT_LOSSES + _PROBABILITY_LOSSES)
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
        return replace(super().targets, accepts_positions=True)

    def _classes(self) -> Array | None:
        if not self._predicts_classes:
            return None
        if self.n_outputs > 1:
            return np.arange(2)
        if (names := getattr(self.estimator, "classes", None)) is not None:
            return np.array(names)
        return np.arange(max((2, *self._first_outputs.shape[1:])))

    @property
    def methods(self) -> list[str]:
        """Skorch gives regressors a `predict_proba` too."""
        return ["predict_proba" if self.is_classifier else "predict"]

    def respond(self, inputs: Rows, method: str) -> Array:
        """Return the chosen output's probabilities or prediction."""
        outputs = self.logits(inputs)
        return np.exp(outputs) if self.is_classifier else outputs

    def _from_frame(self, frame: Any) -> Rows:
        """Split a frame into keyword arguments, as skorch does, if they would fit."""
        try:
            inspect.signature(self.module.forward).bind(**dict.fromkeys(frame.columns))
        except TypeError:
            return frame.to_numpy()
        return {name: frame[name].to_numpy()[:, None] for name in frame.columns}

    def labels_in(self, dataset: Rows) -> Array:
        """Return the labels that a torch Dataset carries with it."""
        if getattr(dataset, "y", ...) is None:
            raise ValueError("The Dataset has no labels. Pass them as y.")
        return np.concatenate([as_rows(y) for _, y in self._load(dataset)])

    @property
    def rows_per_batch(self) -> int:
        """The explainer's batch size, or else the net's."""
        net = self.estimator
        own = net.get_params_for("iterator_valid").get("batch_size", net.batch_size)
        return self.batch_size or (own if own > 0 else 1024)

    def rows_per_call(self, row_bytes: int) -> int:
        """Count the rows of this size that make a batch worth a call."""
        on_cpu = next(self.module.parameters()).is_cpu
        return super().rows_per_call(row_bytes) * (1 if on_cpu else 16)

    def _load(self, dataset: Rows, size: int | None = None) -> Iterator[Any]:
        options = self.estimator.get_params_for("iterator_valid") | {
            "batch_size": size or self.rows_per_batch,
            "shuffle": False,
            "drop_last": False,
            "generator": torch.Generator(),  # or the loader advances the global one
        }
        return iter(self.estimator.iterator_valid(dataset, **options))

    def _has_loader(self, inputs: Rows) -> bool:
        """Tell whether batches must come through the net's Dataset and DataLoader."""
        net = self.estimator
        return (
            is_dataset(inputs)
            or "collate_fn" in net.get_params_for("iterator_valid")
            or getattr(net.dataset, "__module__", None) != "skorch.dataset"
        )

    def batches(self, inputs: Rows, size: int | None = None) -> Iterator[Batch]:
        """Yield `inputs` in order, as tensors that the net can take."""
        net = self.estimator
        if self._has_loader(inputs):
            raw = (X for X, _ in self._load(net.get_dataset(inputs), size))
        else:
            blocks = runs(n_rows(inputs), size or self.rows_per_batch)
            raw = (take(inputs, rows) for rows in blocks)
        return (map_fields(self._to_tensor, batch) for batch in raw)

    def _to_tensor(self, name: str, field: Any) -> Tensor:
        # Always a copy, as a module may write to its input.
        if isinstance(field, Tensor):
            tensor = field.detach().clone()
        else:
            array = field.toarray() if sparse.issparse(field) else field
            tensor = torch.from_numpy(np.array(array, order="C"))
        if tensor.is_floating_point() or name in self._floats:
            tensor = tensor.to(self.dtype)
        tensor = tensor.to(self.estimator.device)
        return _channels_last(name, tensor) if self._channels_last else tensor

    def forward(
        self, batch: Batch, hooks: Callable[[], list[RemovableHandle]] = list
    ) -> Tensor:
        """Run the module, with the hooks that `hooks` registers for this pass."""
        with _FORWARD_LOCK, ExitStack() as stack:
            for handle in hooks():
                stack.enter_context(handle)
            try:
                output = first_tensor(self.estimator.infer(batch))
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError as error:
                found = map_fields(lambda _, x: (tuple(x.shape), x.dtype), batch)
                raise ValueError(
                    f"The net failed on a batch of shape and type {found}: {error}"
                ) from error
        if not output.isfinite().all():
            raise ValueError(
                "The net's output is not finite. Either X contains NaN or infinity, "
                "which the net cannot take, or its weights do."
            )
        return output

    def chosen_output(self, raw: Tensor, output: int | None = None) -> Tensor:
        """Turn the module's output into log-probabilities, or (rows, 1) predictions."""
        link = self.estimator.predict_nonlinearity
        if callable(link) and self.is_classifier:
            raw = link(raw)
        if self.n_outputs > 1:
            if output is None:
                self.targets.check_choice()
            raw = raw.flatten(1)[:, self.output_index if output is None else output]
        if not self.is_classifier:
            return raw.reshape(-1, 1)
        single = raw[0].numel() == 1
        if link == "auto" and isinstance(self.estimator.criterion_, _LOGIT_LOSSES):
            logits = nn.functional.pad(raw.reshape(-1, 1), (1, 0)) if single else raw
            return logits.log_softmax(dim=1)
        if single:
            raw = torch.stack([1 - raw.flatten(), raw.flatten()], dim=1)
        self.check_proba(to_numpy(raw))
        return raw.clamp_min(torch.finfo(raw.dtype).tiny).log()

    def choose(self, outputs: Array) -> Array:
        """Return the predicted targets, given log-probabilities or predictions."""
        if isinstance(self.estimator, NeuralNetBinaryClassifier):
            return (np.exp(outputs[:, 1]) > self.estimator.threshold).astype(np.intp)
        return super().choose(outputs)

    @torch.no_grad()
    def logits(self, inputs: Rows) -> Array:
        """Return log-probabilities, or a regressor's (rows, 1) predictions."""
        raw = torch.cat([self.forward(batch) for batch in self.batches(inputs)])
        return to_numpy(self.chosen_output(raw))

    def predict(self, inputs: Rows) -> Array:
        """Return the predicted targets."""
        return self.choose(self.logits(inputs))

    def features(self, inputs: Rows, layer: str) -> Callable[[Rows], Matrix]:
        return NetGradients(self, inputs, layer).features

    def input_gradients(self, inputs: Rows, layer: str) -> NetGradients:
        return NetGradients(self, inputs, layer)

    def network(self, inputs: Rows, layers: LayerChoice) -> TorchNetwork:
        return TorchNetwork(self, inputs, layers)

    def with_parts(self, **parts: Any) -> Self:
        """Return the model with some of the net's attributes replaced."""
        return self._with(replaced(self.estimator, **parts))

    def read_checkpoints(self, checkpoints: Sequence[Any] | None) -> list[Checkpoint]:
        """Return the weights and learning rate of each given or recorded checkpoint."""
        if checkpoints is None:
            checkpoints = training.recorded_checkpoints(self.estimator)
        return list(map(training.read_checkpoint, checkpoints))

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Return the model with another state dict."""
        module = deepcopy(self.module)
        module.load_state_dict(weights)
        return self.with_parts(module_=module)

    def _as_trained(self, labels: Array) -> Array:
        """Return labels with the type and shape that skorch trains on."""
        targets = self.encode(labels) if labels.ndim == 1 else labels
        if self._first_outputs[0].numel() > self.n_outputs:
            return targets.astype(np.int64)
        y = to_numpy(torch.tensor(targets).to(self.dtype))
        return y.reshape(-1, *self._first_outputs.shape[1:])

    def trained_rows(self, labels: Array) -> Array | None:
        """Return a mask without the rows held out for validation, if known."""
        return training.trained_rows(self.estimator, self._as_trained(labels))

    def fingerprint(self) -> str:
        """Hash the net's settings, and its weights, since some may be frozen."""
        weights = [to_numpy(tensor) for tensor in self.module.state_dict().values()]
        settings = {
            k: v
            for k, v in self.estimator.get_params(deep=False).items()
            if not k.endswith("_")
        }
        text = re.sub("0x[0-9a-f]+", "", repr(settings))
        return joblib.hash((weights, text, self.output_index))

    def retrained(self, inputs: Rows, labels: Array, seed: int, **params: Any) -> Self:
        """Return the model with its net trained afresh."""
        if params:
            raise ValueError("A skorch net cannot be trained with sample_weight.")
        dtype = to_numpy(torch.empty(0, dtype=self.dtype)).dtype
        if not is_dataset(inputs):
            inputs = map_fields(
                lambda _, x: x.astype(dtype) if x.dtype.kind == "f" else x, inputs
            )
        net = training.retrain(self.estimator, inputs, self._as_trained(labels), seed)
        net.module_.eval()
        return self._with(net)
