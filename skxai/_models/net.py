"""The adapter for skorch nets. Importing it loads torch."""

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any, Self

import joblib
import narwhals as nw
import numpy as np
import torch
from scipy import sparse
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._utils.blocks import runs
from .._utils.rows import as_rows, is_dataset, is_frame, n_rows, take
from .._utils.typing import Array, Estimator, Rows
from . import net_training
from .base import Checkpoint, Model, log_odds
from .wrappers import replaced

#: A tensor, or a dict or list of them: what a module's `forward` takes.
Batch = Any

_LOGIT_LOSSES = (nn.CrossEntropyLoss, nn.BCEWithLogitsLoss)
_PROBABILITY_LOSSES = (nn.NLLLoss, nn.BCELoss)
# Hooks belong to the module, which joblib's threads share.
_FORWARD_LOCK = threading.RLock()


def map_fields(
    function: Callable[[str, Any], Any], batch: Batch, key: str = "X"
) -> Any:
    """Apply ``function(name, tensor)`` to each tensor of a batch."""
    if isinstance(batch, Mapping):
        return {name: map_fields(function, batch[name], name) for name in sorted(batch)}
    if isinstance(batch, list | tuple):
        return [map_fields(function, x, f"{key}[{i}]") for i, x in enumerate(batch)]
    return function(key, batch)


def first_tensor(output: Any) -> Tensor:
    """Return the main tensor of a module's output, which may come with others."""
    while not isinstance(output, Tensor):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def to_numpy(tensor: Tensor) -> Array:
    """Return a tensor's values on the CPU, in single precision at least."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", dtype).numpy()


def matmul(A: Array, B: Array) -> Array:
    """Multiply arrays on torch's threads.

    NumPy's threads spin for a while after each product, as torch's do. Where the two
    take turns they starve each other, and run at half the speed of a single thread.
    """
    dtype = np.result_type(A, B)
    a, b = (torch.from_numpy(np.require(x, dtype, "W")) for x in (A, B))
    return (a @ b).numpy()


def _channels_last(_: str, tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


class NetModel(Model):
    """A private copy of a skorch net, run in eval mode on its own device."""

    has_own_threads = True

    def __init__(
        self, steps: list[Estimator], estimator: Estimator, batch_size: int | None
    ) -> None:
        super().__init__(steps, estimator)
        self.batch_size = batch_size
        self._floats: set[str] = set()
        self._output_shape: tuple[int, ...] = ()
        self._channels_last = False

    @property
    def module(self) -> nn.Module:
        """The torch module."""
        return self.estimator.module_

    @property
    def dtype(self) -> torch.dtype:
        """The type of the net's weights."""
        return next(p.dtype for p in self.module.parameters() if p.is_floating_point())

    @property
    def is_classifier(self) -> bool:
        """Whether the net predicts classes."""
        net = self.estimator
        return isinstance(net, NeuralNetClassifier | NeuralNetBinaryClassifier) or (
            isinstance(net.criterion_, _LOGIT_LOSSES + _PROBABILITY_LOSSES)
        )

    @property
    def classes(self) -> Array:
        """The net's `classes`, or else the positions of its outputs."""
        names = getattr(self.estimator, "classes", None)
        return (
            np.arange(max((2, *self._output_shape)))
            if names is None
            else np.array(names)
        )

    def prepare(self, X: Rows, *, reset: bool = False) -> Rows:
        """Run the preprocessing. With `reset`, learn the net's inputs and outputs."""
        inputs = super().prepare(X)
        if is_frame(inputs):
            inputs = self._from_frame(nw.from_native(inputs))
        if reset:
            self.module.eval()
            batch = next(self.batches(take(inputs, slice(2))))
            map_fields(self._note_float, batch)
            with torch.no_grad():
                self._output_shape = tuple(self.forward(batch).shape[1:])
                # Convolutions and pooling run about twice as fast in this layout,
                # but a module that calls `view` on a feature map cannot take it.
                with suppress(ValueError):
                    self.forward(map_fields(_channels_last, batch))
                    self._channels_last = True
        return inputs

    def _note_float(self, name: str, tensor: Tensor) -> None:
        # Integer queries are then cast, where otherwise they are taken for tokens.
        if tensor.is_floating_point():
            self._floats.add(name)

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

    def _find(self, y: Array) -> Array:
        # A net is trained on positions even where `classes` gives them names.
        found = super()._find(y)
        if (found < 0).any() and np.isin(y, range(len(self.classes))).all():
            return y.astype(np.intp)
        return found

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

    def batches(self, inputs: Rows, size: int | None = None) -> Iterator[Batch]:
        """Yield `inputs` in order, as tensors that the net can take."""
        net = self.estimator
        custom = "collate_fn" in net.get_params_for("iterator_valid") or (
            getattr(net.dataset, "__module__", None) != "skorch.dataset"
        )
        if custom or is_dataset(inputs):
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

    def log_proba(self, output: Tensor) -> Tensor:
        """Turn a classifier module's output into log-probabilities."""
        link = self.estimator.predict_nonlinearity
        if callable(link):
            output = link(output)
        single = output[0].numel() == 1
        if link == "auto" and isinstance(self.estimator.criterion_, _LOGIT_LOSSES):
            if single:
                output = nn.functional.pad(output.reshape(-1, 1), (1, 0))
            elif isinstance(self.estimator.criterion_, nn.BCEWithLogitsLoss):
                self.check_proba(to_numpy(output.sigmoid()))
            return output.log_softmax(dim=1)
        if single:
            output = torch.stack([1 - output.flatten(), output.flatten()], dim=1)
        self.check_proba(to_numpy(output))
        return output.clamp_min(torch.finfo(output.dtype).tiny).log()

    def choose(self, outputs: Array) -> Array:
        """Return the predicted targets, given log-probabilities or predictions."""
        if isinstance(self.estimator, NeuralNetBinaryClassifier):
            return (np.exp(outputs[:, 1]) > self.estimator.threshold).astype(np.intp)
        return super().choose(outputs)

    @torch.no_grad()
    def _outputs(self, inputs: Rows) -> Array:
        raw = torch.cat([self.forward(batch) for batch in self.batches(inputs)])
        return to_numpy(
            self.log_proba(raw) if self.is_classifier else raw.reshape(len(raw), -1)
        )

    def proba(self, inputs: Rows) -> Array:
        """Return class probabilities."""
        return self.check_proba(np.exp(self._outputs(inputs)))

    def predict(self, inputs: Rows) -> Array:
        """Return the predicted targets."""
        return self.choose(self._outputs(inputs))

    def margin(self, inputs: Rows, targets: Array) -> Array:
        """Return the targets' log-odds, or a regressor's output."""
        outputs = self._outputs(inputs)
        return log_odds(outputs, targets) if self.is_classifier else outputs[:, 0]

    def with_parts(self, **parts: Any) -> Self:
        """Return the model with some of the net's attributes replaced."""
        return self._with(replaced(self.estimator, **parts))

    def read_checkpoints(self, checkpoints: Sequence[Any] | None) -> list[Checkpoint]:
        """Return the weights and learning rate of each given or recorded checkpoint."""
        if checkpoints is None:
            checkpoints = net_training.recorded_checkpoints(self.estimator)
        return list(map(net_training.read_checkpoint, checkpoints))

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Return the model with another state dict."""
        module = deepcopy(self.module)
        module.load_state_dict(weights)
        return self.with_parts(module_=module)

    def _as_trained(self, targets: Array) -> Array:
        """Return targets with the type and shape that skorch trains on."""
        if self._output_shape not in ((), (1,)):
            return targets.astype(np.int64)
        y = to_numpy(torch.tensor(targets).to(self.dtype))
        return y.reshape(-1, *self._output_shape)

    def trained_rows(self, targets: Array) -> Array | None:
        """Return a mask without the rows held out for validation, if known."""
        return net_training.trained_rows(self.estimator, self._as_trained(targets))

    def fingerprint(self) -> str:
        """Hash the net's settings, and its weights, since some may be frozen."""
        weights = [to_numpy(tensor) for tensor in self.module.state_dict().values()]
        settings = {
            k: v
            for k, v in self.estimator.get_params(deep=False).items()
            if not k.endswith("_")
        }
        return joblib.hash((weights, re.sub("0x[0-9a-f]+", "", repr(settings))))

    def retrained(self, inputs: Rows, targets: Array, seed: int, **params: Any) -> Self:
        """Return the model with its net trained afresh."""
        if params:
            raise ValueError("A skorch net cannot be trained with sample_weight.")
        dtype = to_numpy(torch.empty(0, dtype=self.dtype)).dtype
        if not is_dataset(inputs):
            inputs = map_fields(
                lambda _, x: x.astype(dtype) if x.dtype.kind == "f" else x, inputs
            )
        net = net_training.retrain(
            self.estimator, inputs, self._as_trained(targets), seed
        )
        net.module_.eval()
        return self._with(net)
