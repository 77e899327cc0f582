"""Forward passes of a skorch net, from which rows' gradients are taken."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._utils.arrays import beside
from ..._utils.typing import Array
from ..layers import Outer, joined
from .factors import Tap, Use
from .taps import Tapping
from .tensors import Batch, as_real, to_numpy

if TYPE_CHECKING:
    from .loss import RowLoss
    from .net import NetModel


class Layer(NamedTuple):
    """Parameters whose gradients make one block."""

    name: str
    parameters: list[str]
    #: How they are tapped. None where autograd is asked for them, a row at a time.
    use: Use | None = None
    #: The axis of the tapped output that runs over the rows.
    axis: int = 0
    #: One row's block, of zeros.
    blank: Outer | None = None


class TorchPass:
    """A seed has a column for each number among a row's variables of the loss.

    Where the loss reads the module, a last column stands for the loss itself.
    """

    @torch.enable_grad()
    def __init__(
        self,
        model: "NetModel",
        loss: "RowLoss",
        batch: Batch,
        tapping: Tapping,
        layers: Sequence[Layer] = (),
    ) -> None:
        self._model, self._loss, self._layers = model, loss, layers
        self.run = model.runner.run(batch, lambda: tapping)
        self.taps: dict[Use, list[Tap]] = {}
        for tap in tapping.taps:
            self.taps.setdefault(tap.use, []).append(tap)
        self.roots, self._leaves = loss.variables(self.run), loss.leaves(self.run)
        self.widths = [root.numel() // batch.size or 1 for root in self.roots]
        self.widths += [1] * loss.reads_module
        self._outputs = model.chosen_output(self._leaves[0])
        self.outputs = to_numpy(self._outputs)

    def __len__(self) -> int:
        return self.run.batch.size

    def predicted(self) -> Array:
        return self._model.decide(self.run.raw, self.outputs)

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether every layer ran on all the rows, as it did when it was examined."""
        return all(
            len(tap.shape) > layer.axis and tap.shape[layer.axis] % len(self) == 0
            for layer in self._layers
            if layer.use
            for tap in self.taps.get(layer.use, ())
        )

    def _gradient(self, value: Tensor, *, create_graph: bool = False) -> Tensor:
        """Return the gradient of a number by the variables, in the form of a seed."""
        parts = torch.autograd.grad(
            value,
            self._leaves,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )
        return torch.cat([part.reshape(len(self), -1) for part in parts], dim=1)

    def _as_seed(self, gradient: Tensor, last: float = 0) -> Array:
        extra = [(0, 0)] * (gradient.ndim - 1) + [(0, int(self._loss.reads_module))]
        return np.pad(to_numpy(gradient).astype(float), extra, constant_values=last)

    @torch.enable_grad()
    def seed(self, gradient: Array) -> Array:
        total = (self._outputs * beside(self._outputs, gradient)).sum()
        return self._as_seed(self._gradient(total))

    @torch.enable_grad()
    def loss_seed(self, targets: Array) -> Array:
        n_outputs, index = self._model.n_outputs, self._model.output_index
        is_part = n_outputs > targets[0].size
        if is_part:
            targets = np.outer(targets, np.arange(n_outputs) == index)
        total = self._loss.total(self.run, self._leaves, targets)
        if self._loss.reads_module:
            self.roots[len(self._leaves) :] = [total]
        seed = self._as_seed(self._gradient(total), 1)
        columns = np.arange(seed.shape[1])
        if self._loss.has_other_labels and targets.ndim == 1:
            return seed * (columns < self.widths[0])
        return seed * (columns == index) if is_part else seed

    @torch.enable_grad()
    def loss_roots(self, targets: Array) -> Array:
        loss = self._loss.curving
        total = loss.total(self.run, self._leaves, targets)
        slopes = self._gradient(total, create_graph=True)
        if (scale := loss.linear_scale) is not None:
            return self._as_seed(slopes.detach()[None] * scale)
        columns = (slopes[:, j].sum() for j in range(slopes.shape[1]))
        hessians = np.stack([to_numpy(self._gradient(c)) for c in columns], axis=1)
        values, vectors = np.linalg.eigh(hessians)
        roots = vectors * np.sqrt(values.clip(0))[:, None]  # some losses are not convex
        return self._as_seed(torch.from_numpy(np.moveaxis(roots, 2, 0)))

    def differentiable_seed(self, targets: Array) -> Tensor:
        """Return the seed of the loss, with its graph back to the inputs."""
        variables = self._loss.variables(self.run)
        # Copies, as one variable may lie behind another.
        self._leaves = [variable.clone() for variable in variables]
        total = self._loss.total(self.run, self._leaves, targets)
        self.roots = [*variables, total][: len(self.widths)]
        seed = self._gradient(total, create_graph=True)
        return torch.nn.functional.pad(seed, (0, int(self._loss.reads_module)), value=1)

    def backward(
        self, seed: Array | Tensor, inputs: list[object], *, create_graph: bool = False
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients by some edges or parameters."""
        parts = beside(self.run.raw, seed) if isinstance(seed, np.ndarray) else seed
        ends = list(accumulate(self.widths))[:-1]
        columns = list(parts.tensor_split(ends, 1))
        if self._loss.reads_module:  # whose loss is that of copies of one row
            columns[-1] = columns[-1].mean()
        pairs = [
            (root, part.to(root.dtype).reshape(root.shape))
            for root, part in zip(self.roots, columns, strict=False)
            if root.requires_grad and part.numel() == root.numel()
        ]
        if not (inputs and pairs):
            return (None,) * len(inputs)
        roots, seeds = zip(*pairs, strict=True)
        return torch.autograd.grad(
            roots,
            inputs,  # type: ignore[arg-type]
            seeds,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )

    def blocks(
        self,
        seed: Array | Tensor,
        layers: Sequence[Layer] | None = None,
        *,
        create_graph: bool = False,
    ) -> Iterator[Outer]:
        """Yield each layer's gradients. An untapped one has only their sum."""
        layers, parameters = layers or self._layers, self._model.parameters
        inputs: list[list[object]] = [
            [tap.edge for tap in self.taps.get(layer.use, ())]
            if layer.use
            else [parameters[name] for name in layer.parameters]
            for layer in layers
        ]
        every = [each for own in inputs for each in own]
        found = iter(self.backward(seed, every, create_graph=create_graph))
        for layer, own in zip(layers, inputs, strict=True):
            with torch.set_grad_enabled(create_graph):
                block = self._block(layer, list(islice(found, len(own))))
            yield block

    def _block(self, layer: Layer, gradients: list[Tensor | None]) -> Outer:
        raw, n = self.run.raw, len(self)
        if layer.use is None:
            parts = [
                raw.new_zeros(as_real(self._model.parameters[name]).numel())
                if gradient is None
                else as_real(gradient.to_dense()).flatten()
                for name, gradient in zip(layer.parameters, gradients, strict=True)
            ]
            return Outer.of_vectors(_promoted(torch.cat(parts))[None])
        blocks = [
            tap.block(
                raw.new_zeros(tap.shape) if d is None else d, layer.axis * (n > 1), n
            )
            for tap, d in zip(self.taps.get(layer.use, ()), gradients, strict=True)
            if tap.shape.numel()
        ]
        if not blocks:
            assert layer.blank is not None
            return layer.blank.take(np.zeros(n, dtype=np.intp))
        block = reduce(Outer.plus, blocks)  # a layer's runs count as more positions
        if len(blocks) > 1 and all(b.shape[0] == b.positions == 1 for b in blocks):
            block = Outer.of_vectors(block.flatten())
        return block.astype(_promoted(block.deltas).dtype)


def _promoted(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class RowPasses:
    """Passes of one row each, taken as one. A module that needs two gets a copy."""

    def __init__(self, passes: Sequence[TorchPass]) -> None:
        self._passes = passes
        self.outputs = np.array([run.outputs[0] for run in passes])

    def predicted(self) -> Array:
        return np.array([run.predicted()[0] for run in self._passes])

    def _each(self, method: str, argument: Array) -> Array:
        seeds = [
            getattr(run, method)(own[None].repeat(len(run), axis=0))[..., 0, :]
            for run, own in zip(self._passes, argument, strict=True)
        ]
        # Outputs that have one number for each token differ in width.
        shape = np.max([seed.shape for seed in seeds], axis=0)
        padded = [np.pad(s, [(0, extra) for extra in shape - s.shape]) for s in seeds]
        return np.stack(padded, axis=-2)

    def seed(self, gradient: Array) -> Array:
        return self._each("seed", gradient)

    def loss_seed(self, targets: Array) -> Array:
        return self._each("loss_seed", targets)

    def loss_roots(self, targets: Array) -> Array:
        return self._each("loss_roots", targets)

    def blocks(self, seed: Array) -> Iterator[Outer]:
        rows = [
            run.blocks(np.outer(np.arange(len(run)) == 0, own[: sum(run.widths)]))
            for run, own in zip(self._passes, seed, strict=True)
        ]
        for blocks in zip(*rows, strict=True):
            yield joined([block.take(slice(1)) for block in blocks])
