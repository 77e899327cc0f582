"""Finding a net's layers, and proving their factored gradients against autograd."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..._utils.rows import n_rows, spaced, take
from ..._utils.typing import Array, Rows
from .factors import Use
from .loss import RowLoss
from .passes import Layer, TorchPass
from .taps import Tapping, Touching
from .tensors import leaves_behind, to_numpy

if TYPE_CHECKING:
    from .net import NetModel


def discover(
    model: "NetModel",
    loss: RowLoss,
    inputs: Rows,
    targets: Array,
    wanted: Mapping[str, Tensor],
) -> list[Layer]:
    """Put every `wanted` parameter that has a gradient in a layer.

    It is tapped if that reproduces plain autograd on three rows, and else is not.
    """
    touching, runner = Touching(wanted), model.runner
    rows = np.resize(spaced(n_rows(inputs), 3), 3)
    with torch.no_grad():
        runner.run(runner.batch(take(inputs, rows)), lambda: touching)
    # Which axis of a layer holds the rows shows when the batch size changes.
    large, small = (
        TorchPass(model, loss, runner.batch(take(inputs, own)), Tapping(wanted))
        for own in (np.resize(rows, 5), rows)
    )
    if loss.reads_module:
        small.loss_seed(targets[rows])  # which makes the loss a root
    behind = leaves_behind(small.roots)
    names = [name for name, p in wanted.items() if id(p) in behind]
    idle = {n: p for n, p in wanted.items() if n not in {*names, *touching.touched}}
    names += _touched_by_any(model, inputs, idle)

    rng, width = np.random.default_rng(0), sum(small.widths)
    seeds = np.eye(3)[:, :, None] * rng.normal(size=width)
    seeds[..., width - loss.reads_module :] = 0  # the loss would mix the rows
    tappable = {n for n in names if not wanted[n].is_complex()} - loss.rerun
    layers = [x for x in _separable(small, large, seeds) if {*x.parameters} <= tappable]
    layers = _proved(small, layers, seeds, wanted)
    tapped = {name for layer in layers for name in layer.parameters}
    rest = groupby((name for name in names if name not in tapped), _owner)
    return layers + [Layer(owner, list(group)) for owner, group in rest]


def _touched_by_any(
    model: "NetModel", inputs: Rows, idle: Mapping[str, Tensor]
) -> list[str]:
    """Find the parameters of branches that only some rows take."""
    touching = Touching(idle)
    with torch.no_grad():
        for batch in model.batches(inputs) if idle else ():
            model.runner.run(batch, lambda: touching)
    return [name for name in idle if name in touching.touched]


def _owner(parameter: str) -> str:
    """Return the name of a parameter's module, or its own if that has none."""
    module = parameter.partition(".parametrizations.")[0]
    return module if module != parameter else parameter.rpartition(".")[0] or parameter


def _name(use: Use) -> str:
    first = use.parameters[0]
    if use.role:
        return f"{_owner(first)}.{use.role}"
    return _owner(first) if first.endswith((".weight", ".bias")) else first


def _separable(small: TorchPass, large: TorchPass, seeds: Array) -> list[Layer]:
    """Return the tapped layers that have an axis which keeps the rows apart."""
    # A parameter that is used in two ways has cross terms, which no tap sees.
    counts = Counter((name, use.role) for use in small.taps for name in use.parameters)
    uses = [
        use
        for use, taps in small.taps.items()
        if len(large.taps.get(use, ())) == len(taps)
        and all(counts[name, use.role] == 1 for name in use.parameters)
    ]
    edges: list[object] = [tap.edge for use in uses for tap in small.taps[use]]
    deltas, layers = iter(small.backward(seeds[1], edges)), []
    for use in uses:
        axes = set(range(8))
        for tap, other in zip(small.taps[use], large.taps[use], strict=True):
            delta, sizes = next(deltas), zip(tap.shape, other.shape, strict=False)
            axes &= {
                axis
                for axis, (size, larger) in enumerate(sizes)
                if size
                and 5 * size == 3 * larger
                and (
                    delta is None
                    or not delta.movedim(axis, 0).reshape(3, -1)[::2].any()
                )
            }
        if axes:
            layers.append(Layer(_name(use), use.parameters, use, min(axes)))
    return layers


def _proved(
    run: TorchPass, layers: list[Layer], seeds: Array, wanted: Mapping[str, Tensor]
) -> list[Layer]:
    """Keep the layers whose rows' dot products are those of plain autograd."""
    if not layers:
        return []
    names = list(dict.fromkeys(name for layer in layers for name in layer.parameters))
    by_row = [run.backward(seed, [wanted[name] for name in names]) for seed in seeds]
    expected = dict(zip(names, map(_gram, zip(*by_row, strict=True)), strict=True))
    blocks = list(run.blocks(seeds.sum(axis=0), layers))
    found = [to_numpy(block.products(block)) for block in blocks]
    tolerance = max(1e-4, 16 * torch.finfo(run.run.raw.dtype).eps)
    # A gradient that is zero in theory, as a key's bias has, is all rounding error.
    floor = 1e-4 * max(gram.max() for gram in expected.values())

    def is_right(layer: Layer) -> bool:
        # The projections of an attention layer share their parameters.
        group = [
            i for i, x in enumerate(layers) if {*x.parameters} & {*layer.parameters}
        ]
        own = {name for i in group for name in layers[i].parameters}
        gram = np.sum([expected[name] for name in own], axis=0)
        error = np.abs(np.sum([found[i] for i in group], axis=0) - gram).max()
        return bool(error <= tolerance * max(gram.max(), floor))

    return [
        layer._replace(blank=block.take(slice(1)).zeroed())
        for layer, block in zip(layers, blocks, strict=True)
        if is_right(layer)
    ]


def _gram(gradients: tuple[Tensor | None, ...]) -> Array:
    if any(gradient is None for gradient in gradients):
        return np.zeros((len(gradients),) * 2)
    flat = torch.stack([g.to_dense().flatten() for g in gradients if g is not None])
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    return to_numpy(flat @ flat.T)
