"""Per-row gradients of a skorch net."""

from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._utils.rows import n_rows, take
from ..._utils.typing import Array, Matmul, Rows
from ..base import Model
from ..layers.base import LayerChoice, choose
from ..layers.blocks import Lookup, Outer
from .taps import Tap, Tapping
from .tensors import Batch, matmul, to_numpy

if TYPE_CHECKING:
    from .net import NetModel


class TorchNetwork:
    """The layers are named after the modules that own their weights."""

    def __init__(self, model: "NetModel", inputs: Rows, layers: LayerChoice) -> None:
        self.net = model
        self.model: Model = model
        self.matmul: Matmul = matmul
        self.names: list[str] = []
        # Which axis of a layer holds the rows shows when the batch size changes.
        small, large = (
            TorchPass(
                self,
                next(model.batches(take(inputs, np.arange(n) % n_rows(inputs)), n)),
                lambda _: True,
            )
            for n in (2, 3)
        )
        self.axes = large.row_axes(small)
        trainable = [
            name
            for name in self.axes
            if large.taps[name][0].parameters[0].requires_grad
        ]
        self.names = choose(
            trainable if layers is None and trainable else list(self.axes),
            layers,
            model.name,
        )
        if not self.names:
            raise ValueError(
                "The net has no linear, convolutional, embedding or norm layer."
            )

        self._parameters = [large.taps[name][0].parameters for name in self.names]
        used = {id(p) for parameters in self._parameters for p in parameters}
        asked = [layers] if isinstance(layers, str) else layers
        self.skipped = [
            name
            for name, p in model.module.named_parameters()
            if p.requires_grad
            and id(p) not in used
            and (asked is None or name.startswith(tuple(f"{a}." for a in asked)))
        ]
        blocks = list(large.blocks(large.any_seed()))
        self.shapes = [
            (block.inputs.shape[1], block.deltas.shape[2]) for block in blocks
        ]
        self.positions = [block.deltas.shape[1] for block in blocks]
        self.has_bias = [len(parameters) > 1 for parameters in self._parameters]

    def passes(self, inputs: Rows) -> Iterator["TorchPass"]:
        return (
            TorchPass(self, batch, self.names.__contains__)
            for batch in self.net.batches(inputs)
        )

    def penalties(self, n_trained: float) -> list[Array]:
        optimizer = self.net.estimator.optimizer_
        # Decoupled decay, as in AdamW, is the gradient of no penalty.
        decay = {
            id(p): group.get("weight_decay", 0)
            for group in optimizer.param_groups
            for p in group["params"]
            if not (
                isinstance(optimizer, torch.optim.AdamW)
                or group.get("decoupled_weight_decay")
            )
        }
        penalties = []
        for (weight, *bias), (n_inputs, _) in zip(
            self._parameters, self.shapes, strict=True
        ):
            penalties.append(np.full(n_inputs, n_trained * decay.get(id(weight), 0.0)))
            if bias and n_inputs > 1:
                penalties[-1][-1] = n_trained * decay.get(id(bias[0]), 0)
        return penalties

    @cached_property
    def _summing(self) -> "NetModel":
        """The net with its criterion in float64, and summing over rows if it can."""
        twin = self.net.with_parts(criterion_=deepcopy(self.net.estimator.criterion_))
        criterion = twin.estimator.criterion_
        for part in (
            criterion.double().modules()
            if isinstance(criterion, torch.nn.Module)
            else ()
        ):
            if hasattr(part, "reduction"):
                vars(part)["reduction"] = "sum"
        return twin

    def summed_loss(self, raw: Tensor, targets: Array) -> Tensor:
        """Return the sum of the rows' own training losses."""
        raw, n_outputs = raw.double(), self.net.n_outputs
        y = torch.tensor(targets, device=raw.device)
        if raw[0].numel() == n_outputs:
            y = y.double().reshape(raw.shape)
        loss = self._summing.estimator.get_loss
        total = loss(raw, y)
        doubled = loss(torch.cat([raw, raw]).detach(), torch.cat([y, y]))
        if abs(doubled - total) < abs(doubled - 2 * total):
            return total * len(raw)
        # A criterion's mean is over the outputs too.
        was_mean = getattr(self.net.estimator.criterion_, "reduction", None) == "mean"
        return total / n_outputs if was_mean else total

    def mixed_gradient(self, row: Rows, target: Array, vectors: list[Array]) -> Array:
        x = next(self.net.batches(row))
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise ValueError(
                "perturbation_influence needs one input of floats, not tokens or a "
                "dict."
            )
        # The fused attention kernels have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            run = TorchPass(self, x.requires_grad_().clone(), self.names.__contains__)
            (seed,) = torch.autograd.grad(
                self.summed_loss(run.raw, target), run.raw, create_graph=True
            )
            terms = []
            for (tap, a, d), vector in zip(
                run.factors(seed, create_graph=True), vectors, strict=True
            ):
                matrix = torch.tensor(vector).to(d)
                moved = matrix[a[..., 0]] * (a >= 0) if tap.is_lookup else a @ matrix
                terms.append((moved * d).sum())
            return to_numpy(torch.autograd.grad(torch.stack(terms).sum(), x)[0][0])


class TorchPass:
    """The raw outputs are the module's."""

    @torch.enable_grad()
    def __init__(
        self, network: TorchNetwork, batch: Batch, wants: Callable[[str], bool]
    ) -> None:
        self.network, net = network, network.net
        owners = {
            id(p): name.rpartition(".")[0] or name
            for name, p in net.module.named_parameters()
        }
        with Tapping(owners, wants) as tapping:
            self.raw = net.forward(batch)
        self.taps: dict[str, list[Tap]] = {}
        for tap in tapping.taps:
            self.taps.setdefault(tap.name, []).append(tap)
        self._leaf = self.raw.detach().double().requires_grad_()
        self._look_at(net.output_index or 0)

    @torch.enable_grad()
    def _look_at(self, output: int) -> None:
        self._output = output
        self._outputs = self.network.net.chosen_output(self._leaf, output)
        self.outputs = to_numpy(self._outputs)

    def at_output(self, output: int) -> "TorchPass":
        twin = copy(self)
        twin._look_at(output)
        return twin

    def seed(self, gradient: Array) -> Array:
        by_outputs = torch.tensor(gradient).to(self._outputs)
        (seed,) = torch.autograd.grad(
            self._outputs, self._leaf, by_outputs, retain_graph=True
        )
        return to_numpy(seed).reshape(len(seed), -1)

    @torch.enable_grad()
    def loss_seed(self, targets: Array) -> Array:
        counted: Array | int = 1
        if (n_outputs := self.network.net.n_outputs) > targets[0].size:
            counted = np.arange(n_outputs) == self._output
            targets = np.outer(targets, counted)
        (seed,) = torch.autograd.grad(
            self.network.summed_loss(self._leaf, targets), self._leaf
        )
        return to_numpy(seed).reshape(len(seed), -1) * counted

    def any_seed(self) -> Array:
        """Return a seed that reaches every layer, from the second row alone."""
        seed = np.zeros((len(self.raw), self.raw[0].numel()))
        seed[1] = np.arange(seed.shape[1]) + 1
        return seed

    def _deltas(
        self, seed: Tensor, taps: list[Tap], *, create_graph: bool = False
    ) -> Iterator[Tensor]:
        edges = [tap.edge for tap in taps]
        deltas = (
            torch.autograd.grad(
                self.raw,
                edges,
                seed,
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
            if taps
            else ()
        )
        for tap, delta in zip(taps, deltas, strict=True):
            yield self.raw.new_zeros(tap.shape) if delta is None else delta

    def _tensor(self, seed: Array) -> Tensor:
        return torch.tensor(seed).to(self.raw).reshape(self.raw.shape)

    def row_axes(self, smaller: "TorchPass") -> dict[str, int]:
        """Find the axis of each layer's output that keeps the rows apart, if any."""
        taps = [runs[0] for runs in self.taps.values()]
        axes = {}
        for tap, delta in zip(
            taps, self._deltas(self._tensor(self.any_seed()), taps), strict=True
        ):
            others = smaller.taps.get(tap.name, [])
            if len(others) != len(self.taps[tap.name]):
                continue
            for axis, (size, other) in enumerate(
                zip(tap.shape, others[0].shape, strict=True)
            ):
                if (
                    2 * size == 3 * other
                    and not delta.movedim(axis, 0).reshape(3, -1)[[0, 2]].any()
                ):
                    axes[tap.name] = axis
                    break
        return axes

    def factors(
        self, seed: Tensor, *, create_graph: bool = False
    ) -> Iterator[tuple[Tap, Tensor, Tensor]]:
        """Yield each layer's inputs and deltas. Its runs count as more positions."""
        names, n = self.network.names, len(self.raw)
        if missing := set(names) - self.taps.keys():
            raise ValueError(
                f"The layer {missing.pop()!r} runs for only some rows. Leave it out "
                "of `layers`."
            )
        deltas = self._deltas(
            seed,
            [tap for name in names for tap in self.taps[name]],
            create_graph=create_graph,
        )
        for name in names:
            found = [next(deltas) for _ in self.taps[name]]
            with torch.set_grad_enabled(create_graph):
                runs = [
                    tap.factors(delta, self.network.axes[name], n)
                    for tap, delta in zip(self.taps[name], found, strict=True)
                ]
                a, d = (
                    runs[0]
                    if len(runs) == 1
                    else (torch.cat(parts, dim=1) for parts in zip(*runs, strict=True))
                )
            yield self.taps[name][0], a, d

    def blocks(self, seed: Array) -> Iterator[Outer]:
        for tap, a, d in self.factors(self._tensor(seed)):
            deltas = to_numpy(d)
            if not tap.is_lookup:
                yield Outer(to_numpy(a).reshape(-1, a.shape[2]), deltas, matmul)
                continue
            tokens = a.flatten().cpu().numpy()
            kept = np.flatnonzero(tokens >= 0)
            shape = len(tokens), len(tap.arguments["weight"])
            yield Lookup(
                sparse.csr_array(
                    (np.ones(len(kept), deltas.dtype), (kept, tokens[kept])), shape
                ),
                deltas,
                matmul,
            )
