"""Per-row gradients of a skorch net."""

import warnings
from collections.abc import Iterator
from itertools import islice
from math import ceil
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._utils.blocks import rows_that_fit, runs
from ..._utils.rows import n_rows, spaced, take
from ..._utils.typing import Array, Matrix, Rows
from ..base import Model
from ..layers.base import LayerChoice, Pass, is_within, listed, no_such_layer
from ..training import Training
from .discovery import discover
from .input_gradients import NetGradients
from .loss import RowLoss, has_plain_loss
from .modules import named_modules
from .passes import Layer, RowPasses, TorchPass
from .splits import split_doubt
from .taps import Tapping
from .tensors import Batch, as_real, main_tensor, tensors_in, to_numpy
from .training import weight_decay

if TYPE_CHECKING:
    from .net import NetModel

_LOSS_ROWS = 64


class TorchNetwork:
    """The layers are named after the modules that own their weights."""

    def __init__(
        self, model: "NetModel", training: Training, layers: LayerChoice
    ) -> None:
        self.model: Model = model
        names = _chosen_parameters(model, layers)
        if not all(model.parameters[name].requires_grad for name in names):
            model = model.copied()
            for name in names:
                model.parameters[name].requires_grad_()
        model, self.fault = _with_training_outputs(model)
        self._net, self._wanted = model, {n: model.parameters[n] for n in names}
        self.dtype = to_numpy(torch.empty(0, dtype=model.runner.dtype)).dtype

        inputs, targets = training.inputs, training.loss_targets
        by_label = np.argsort(training.targets, kind="stable")
        rows = by_label[spaced(len(targets), _LOSS_ROWS)]
        self._loss = RowLoss(model, take(inputs, rows), targets[rows], training.labels)
        self.fault = self.fault or self._loss.fault or _fused_encoder_fault(model)
        self._layers = discover(model, self._loss, inputs, targets, self._wanted)
        if layers is not None:
            self._layers = [x for x in self._layers if _has_role(x, listed(layers))]
        if not self._layers:
            raise ValueError(
                "The net's output depends on none of "
                f"{'its trainable parameters' if layers is None else layers}."
            )
        self.names = [layer.name for layer in self._layers]
        self.shapes = [
            layer.blank.shape
            if layer.blank
            else (1, sum(as_real(self._wanted[n]).numel() for n in layer.parameters))
            for layer in self._layers
        ]
        self.positions = [x.blank.positions if x.blank else 1 for x in self._layers]
        self._is_row_by_row = (
            model.runner.mixes_rows
            or self._loss.reads_module
            or self._loss.has_pooled_extra
            or any(layer.use is None for layer in self._layers)
        )
        self.doubt = (
            "The Dataset gives other rows each time it is read, from a generator that "
            "cannot be seeded here, so scores will vary. Turn its augmentation off."
        ) * model.runner.is_unrepeatable or split_doubt(model, training)

    def asarray(self, values: Array) -> Tensor:
        # A memory-mapped array is read-only, which torch warns of but need not copy.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return torch.from_numpy(values).to(self._net.runner.device)

    def _pass(self, batch: Batch) -> TorchPass:
        tapping = Tapping(self._wanted, {x.use for x in self._layers if x.use})
        return TorchPass(self._net, self._loss, batch, tapping, self._layers)

    def passes(self, inputs: Rows) -> Iterator[Pass]:
        if self._is_row_by_row:
            yield from self._row_passes(inputs)
            return
        size = self._net.rows_per_batch
        blocks = runs(n_rows(inputs), size)
        for rows, batch in zip(blocks, self._net.batches(inputs), strict=True):
            if (run := self._pass(batch)).keeps_rows_apart:
                yield run
            else:
                yield from self._row_passes(take(inputs, rows))

    def _row_passes(self, inputs: Rows) -> Iterator[Pass]:
        runner = self._net.runner
        copies = 1 if runner.takes_one_row else 2
        if copies > 1:
            inputs = take(inputs, np.arange(n_rows(inputs)).repeat(copies))
        row_bytes = 4 * self.dtype.itemsize * sum(map(sum, self.shapes))
        size = min(self._net.wanted_batch_size, rows_that_fit(row_bytes))
        passes = map(self._pass, runner.batches(inputs, copies))
        # What a module keeps is overwritten by the next row.
        while group := list(islice(passes, 1 if self._loss.reads_module else size)):
            yield RowPasses(group)

    def penalties(self, n_trained: float) -> list[Array]:
        net = self._net.estimator
        size = net.get_params_for("iterator_train").get("batch_size", net.batch_size)
        n_batches = ceil(n_trained / size) if size > 0 else 1
        times = n_trained if self._loss.is_mean else n_batches
        decay, own = weight_decay(net), self._loss.penalty(list(self._wanted.values()))
        penalties = []
        for layer, (a, d) in zip(self._layers, self.shapes, strict=True):
            parameters = [self._wanted[name] for name in layer.parameters]
            sizes = np.array([as_real(p).numel() for p in parameters])
            if sizes.sum() > a * d:  # a third of an attention layer's parameters
                sizes = np.array([(a - 1) * d, d] if len(sizes) > 1 else [a * d])
            rates = [decay.get(id(p), 0) + own.get(id(p), 0) for p in parameters]
            penalties.append(times * np.repeat(rates, sizes).astype(float))
        return penalties

    def last_layer(self, inputs: Rows) -> tuple[Matrix, Array, bool]:
        last = self._net.last_layer
        if last is None or not last.is_dense:
            raise ValueError(
                "Representer points need a net that ends in a linear layer, run once "
                f"for each row, not in {self.names[-1]!r}. Use InfluenceExplainer."
            )
        features, outputs = NetGradients(self._net, inputs, "last").evaluate(inputs)
        return features, outputs, last.has_bias

    def mixed_gradient(self, row: Rows, target: Array, vectors: list[Tensor]) -> Array:
        x = self._net.runner.batch(row).fields
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise ValueError(
                "perturbation_influence needs one input of floats, not tokens or a "
                "dict."
            )
        # The fused attention kernels have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            run = self._pass(Batch(x.requires_grad_().clone(), 1))
            blocks = run.blocks(run.differentiable_seed(target), create_graph=True)
            pairs = zip(blocks, vectors, strict=True)
            total = torch.stack([(b.flatten() * v).sum() for b, v in pairs]).sum()
            return to_numpy(torch.autograd.grad(total, x)[0][0])


def _with_training_outputs(model: "NetModel") -> tuple["NetModel", str]:
    """Return a model with any outputs that only training gets, and any fault."""
    if has_plain_loss(model.estimator):
        return model, ""
    try:
        twin = model.in_training()
    except Exception:  # in training it may need more than the rows
        return model, ""
    found, plain = twin.runner.first, model.runner.first
    if len(tensors_in(found.whole)) <= len(tensors_in(plain.whole)):
        return model, ""
    if found.raw.shape == plain.raw.shape and model.runner.agrees(found.raw):
        return twin, ""
    return model, (
        "In training the module returns more outputs for its loss, and another first "
        "one. Make it return them all in eval mode too, with the prediction first."
    )


@torch.no_grad()
def _fused_encoder_fault(model: "NetModel") -> str:
    """Word the fault of torch's fused encoder, which predicting alone goes through."""
    parts = named_modules(model.estimator).values()
    if not any(getattr(part, "use_nested_tensor", False) for part in parts):
        return ""
    first = model.runner.first  # which was watched, and so not fused
    fused = main_tensor(model.estimator.infer(first.batch.fields))
    if fused.allclose(main_tensor(first.whole), rtol=1e-3, atol=1e-4):
        return ""
    return (
        "The net predicts other values than it was trained on: in eval mode "
        "TransformerEncoder zeroes the padding, which the net then pools. Mask the "
        "padding there, or set use_nested_tensor = False on the encoder."
    )


def _chosen_parameters(model: "NetModel", layers: LayerChoice) -> list[str]:
    """Name the parameters that `layers` selects. Frozen ones count if all are."""
    parameters = model.parameters

    def trainable(names: list[str]) -> list[str]:
        return [name for name in names if parameters[name].requires_grad] or names

    if layers is None:
        return trainable(list(parameters))
    chosen: set[str] = set()
    for wanted in listed(layers):
        module, _, role = wanted.rpartition(".")
        found = [name for name in parameters if is_within(name, wanted)]
        if wanted == "last" and model.last_layer:
            found = model.last_layer.parameters
        elif not found and role in ("query", "key", "value"):
            found = [name for name in parameters if name.rpartition(".")[0] == module]
        if not found:
            modules = named_modules(model.estimator).items()
            known = [name for name, m in modules if name and [*m.parameters(False)]]
            raise no_such_layer(wanted, known, model.name)
        chosen.update(trainable(found))
    return [name for name in parameters if name in chosen]


def _has_role(layer: Layer, wanted: list[str]) -> bool:
    """Tell whether a layer was asked for, if it is one projection of an attention."""
    if layer.use is None or not layer.use.role:
        return True
    names = layer.name, *layer.parameters
    return any(is_within(name, each) for name in names for each in wanted)
