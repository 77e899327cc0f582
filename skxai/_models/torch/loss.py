"""Each row's own part in the loss that a net was trained on."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._utils.rows import take
from ..._utils.typing import Array, Estimator, Rows
from ..copying import replaced
from .link import nll_of_logits, overrides
from .loading import fixed_randomness
from .running import Output
from .steps import METHODS, Step, UnreadableStepError
from .taps import Tapping
from .tensors import (
    as_real,
    leaves_behind,
    main_tensor,
    map_tensors,
    nodes_behind,
    swapped,
    tensors_in,
)

if TYPE_CHECKING:
    from .net import NetModel


class _Arguments(NamedTuple):
    """What skorch's `get_loss` takes."""

    output: Any
    y: Tensor
    X: Any


def has_plain_loss(net: Estimator) -> bool:
    """Tell whether a net's loss is one of torch's, of the output and the labels."""
    is_torchs = type(net.criterion_).__module__.startswith("torch.nn.")
    return is_torchs and not overrides(net, "get_loss", *METHODS)


class RowLoss:
    """The net's training loss, made a sum over the rows whatever it does to a batch.

    Its *variables* are the raw output and any other outputs that the loss reads. A
    penalty on the weights depends on none of them, so it belongs to no row.
    """

    #: The positions of those other outputs, among the module's tensors.
    extras: tuple[int, ...] = ()
    #: Whether it reads activations that the module keeps, or runs layers itself.
    reads_module = False
    #: Whether one of the extras has no axis for the rows, as a KL term may not.
    has_pooled_extra = False
    #: The parameters of the layers that it runs itself, where no tap sees them.
    rerun: frozenset[str] = frozenset()
    #: Rows to take each row's loss with, where the loss of a batch is no plain sum.
    _company: _Arguments | None = None
    #: Why `get_loss` had to stand for a training step that may do more.
    fault = ""
    #: The net's training step, where that is the user's.
    _step: Step | None = None
    _reads_output = True

    def __init__(
        self, model: "NetModel", rows: Rows, targets: Array, labels: Array
    ) -> None:
        """Learn the loss's form from a few rows. `labels` is all of the net's `y`."""
        self._model, self._link = model, model.link
        net = model.estimator
        self._is_plain = has_plain_loss(net)
        is_wide = labels.ndim > model.n_outputs == 1
        self._is_soft = is_wide and model.targets.are_probabilities(labels)
        #: Whether `y` has further columns, for the module's other heads.
        self.has_other_labels = is_wide and not self._is_soft
        self._has_integers = labels.dtype.kind != "f"
        self.is_mean = getattr(net.criterion_, "reduction", "mean") != "sum"
        self._probe = rows, targets
        self._use(model.link.dtype)
        if self._is_plain:
            return
        if overrides(net, *METHODS):
            try:
                self._follow_step()
                return
            except UnreadableStepError as error:
                self.fault, self._step = str(error), None
                self._use(model.link.dtype)
        self._inspect_in_any_precision()

    @torch.enable_grad()
    def _follow_step(self) -> None:
        (rows, targets), runner = self._probe, self._model.runner
        run = runner.run(runner.batch(rows))
        y = self._labels(targets, run.raw)
        self._step = Step(self._model.estimator, run.batch.fields, y)
        with self._step.refusing():
            self._inspect_in_any_precision()

    def _inspect_in_any_precision(self) -> None:
        try:
            self._inspect()
        except RuntimeError:  # the loss keeps tensors in the net's own precision
            self._use(self._model.runner.dtype)
            self._inspect()

    def _use(self, dtype: torch.dtype) -> None:
        net = self._model.estimator
        criterion = deepcopy(net.criterion_)
        if isinstance(criterion, nn.Module):
            for part in criterion.to(dtype).modules():
                _divide_by_rows(part)
        self.dtype, self._net = dtype, replaced(net, criterion_=criterion)

    @torch.enable_grad()
    def _inspect(self) -> None:
        rows, targets = self._probe
        runner, tapping = self._model.runner, Tapping(self._model.parameters)
        run = runner.run(runner.batch(rows), lambda: tapping)
        tensors, main = tensors_in(run.whole), main_tensor(run.whole)
        self.extras = tuple(
            i for i, t in enumerate(tensors) if t.requires_grad and t is not main
        )
        leaves = self.leaves(run)
        loss = self._call(self._arguments(run, leaves, targets))
        behind = nodes_behind([loss])
        self.reads_module = any(tap.edge.node in behind for tap in tapping.taps)
        self.rerun = self._rerun(loss)
        self.reads_module |= bool(self.rerun)
        used = {id(getattr(node, "variable", None)) for node in behind}
        pairs = zip(self.extras, leaves[1:], strict=True)
        self.extras = tuple(i for i, leaf in pairs if id(leaf) in used)
        self._reads_output = id(leaves[0]) in used
        n = run.batch.size
        self.has_pooled_extra = any(tensors[i].shape[:1] != (n,) for i in self.extras)
        if not self.reads_module:
            self._inspect_reduction(run, targets)

    def _rerun(self, loss: Tensor) -> frozenset[str]:
        """Name the parameters that the loss applies to the rows, unlike a penalty."""
        behind, (rows, targets) = leaves_behind([loss]), self._probe
        used = {n: p for n, p in self._model.parameters.items() if id(p) in behind}
        if not used:
            return frozenset()
        slopes, runner, n = [], self._model.runner, len(targets)
        # The halves are of one size, by which a penalty may be scaled.
        for half in slice((n + 1) // 2), slice(n // 2, n):
            with torch.no_grad():  # so that what the module keeps has no graph
                run = runner.run(runner.batch(take(rows, half)))
            own = self._call(self._arguments(run, self.leaves(run), targets[half]))
            slopes.append(_gradients(own, list(used.values())))
        pairs = zip(used, *slopes, strict=True)
        return frozenset(name for name, a, b in pairs if not a.equal(b))

    def _inspect_reduction(self, run: Output, targets: Array) -> None:
        leaves, n = self.leaves(run), run.batch.size
        arguments = self._arguments(run, leaves, targets)

        def slope(loss: Tensor) -> Tensor:
            return torch.autograd.grad(loss, leaves[0], retain_graph=True)[0]

        together = slope(self._call(arguments))
        # Both copies pass their gradient on, which doubles it unless they are averaged.
        doubled = slope(self._call(_joined(arguments, arguments, n)))
        self.is_mean = bool(doubled.norm() <= 1.2 * together.norm())
        together = together * (n if self.is_mean else 1)
        try:
            apart = slope(torch.stack(list(map(self._call, _rows(arguments, n)))).sum())
            is_separable = bool((apart - together).norm() <= 1e-4 * together.norm())
        except (RuntimeError, ValueError, IndexError):
            is_separable = False
        if not is_separable:
            self._company = map_tensors(Tensor.detach, arguments)

    @cached_property
    def curving(self) -> "RowLoss":
        """The loss whose Hessian by the output stands for this one's.

        A step that alters its inputs has no use for the output on the rows as given.
        """
        return self if self._reads_output else replaced(self, _step=None)

    def variables(self, run: Output) -> list[Tensor]:
        """Return the outputs that the loss reads."""
        tensors = tensors_in(run.whole) if self.extras else []
        return [run.raw, *(tensors[i] for i in self.extras)]

    def leaves(self, run: Output) -> list[Tensor]:
        """Return copies of the variables, at which a new graph starts."""
        return [v.detach().to(self.dtype).requires_grad_() for v in self.variables(run)]

    def _labels(self, targets: Array, raw: Tensor) -> Tensor:
        """Return targets, which may be a query's, in the form that training gave."""
        y = torch.tensor(targets)
        if self._is_soft:
            y = (y if y.ndim > 1 else nn.functional.one_hot(y, raw.shape[1])).to(raw)
        elif self.has_other_labels:
            if y.ndim == 1:  # the other heads' part is dropped, so any labels will do
                others = torch.tensor(self._probe[1][:1, 1:]).expand(len(y), -1)
                y = torch.column_stack([y, others])
            y = y.to(torch.int64 if self._has_integers else raw.dtype)
        elif raw[0].numel() == self._model.n_outputs:
            y = y.to(raw.dtype).reshape(raw.shape)
        return y.to(raw.device)

    def _arguments(self, run: Output, values: list[Tensor], targets: Array) -> Any:
        raw, *extras = (value.to(self.dtype) for value in values)
        y = self._labels(targets, raw)
        if self._is_plain:
            return _Arguments(raw, y, None)
        old = main_tensor(run.whole), *self.variables(run)[1:]
        new = self._link.module_output(raw), *extras
        kept = set(map(id, new))

        def fixed(tensor: Tensor) -> Tensor:
            return tensor if id(tensor) in kept else self._cast(tensor.detach())

        output = map_tensors(fixed, swapped(run.whole, old, new))
        return _Arguments(output, y, map_tensors(self._cast, run.batch.fields))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _call(self, arguments: _Arguments) -> Tensor:
        output, y, X = arguments
        if self._is_plain:
            if stable := nll_of_logits(self._link, self._net.criterion_):
                return stable(output, y).sum()
            output = self._link.module_output(output)
            return self._net.get_loss(output, y, X=X, training=True).sum()
        with fixed_randomness():
            if self._step:
                return self._step(self._net, output, y, X)
            return self._net.get_loss(output, y, X=X, training=True).sum()

    def total(self, run: Output, values: list[Tensor], targets: Array) -> Tensor:
        """Return the sum of the rows' losses, with `values` for the variables."""
        arguments, n = self._arguments(run, values, targets), run.batch.size
        if self._company is None:
            return self._call(arguments) * (n if self.is_mean else 1)
        size = 1 + len(self._company.y)
        batches = (_joined(row, self._company, 1) for row in _rows(arguments, n))
        total = torch.stack(list(map(self._call, batches))).sum()
        return total * (size if self.is_mean else 1)

    @torch.enable_grad()
    def _on_probe(self) -> tuple[Tensor, list[Tensor]]:
        """Return the mean loss of a few rows, and the leaves that it is taken at."""
        rows, targets = self._probe
        run = self._model.runner.run(self._model.runner.batch(rows))
        leaves = self.leaves(run)
        loss = self._call(self._arguments(run, leaves, targets))
        return loss / (1 if self.is_mean else len(targets)), leaves

    @cached_property
    def linear_scale(self) -> float | None:
        """For a loss without curvature, such as L1, what turns its slope into a root.

        Its kink curves it on average, by about one over the mean loss.
        """
        with torch.enable_grad():
            loss, leaves = self._on_probe()
            (slope,) = _gradients(loss, leaves[:1], create_graph=True)
            noise = torch.rand(slope.shape, generator=torch.Generator().manual_seed(0))
            total = (slope * noise.to(slope)).sum()
            if total.requires_grad and _gradients(total, leaves[:1])[0].any():
                return None
        return (abs(loss.item()) or 1) ** -0.5

    @torch.enable_grad()
    def penalty(self, parameters: list[Tensor]) -> dict[int, float]:
        """Return by id the curvature that `get_loss` adds to each batch's loss.

        It is taken along the weights, where it is exact for L2, and 0 for L1.
        """
        if self._is_plain or self.reads_module:
            return {}
        loss = self._on_probe()[0] * (1 if self.is_mean else len(self._probe[1]))
        found = {}
        slopes = _gradients(loss, parameters, create_graph=True)
        for p, slope in zip(parameters, slopes, strict=True):
            fixed = as_real(p.detach())
            if slope.requires_grad and (size := float(fixed.square().sum())):
                (bend,) = _gradients((as_real(slope) * fixed).sum(), [p])
                found[id(p)] = max(float((as_real(bend) * fixed).sum()) / size, 0)
        return found


def _gradients(
    value: Tensor, inputs: list[Tensor], *, create_graph: bool = False
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(
        value,
        inputs,
        retain_graph=True,
        create_graph=create_graph,
        materialize_grads=True,
    )


def _divide_by_rows(criterion: nn.Module) -> None:
    """Stop a weighted mean from dividing by the weights of the rest of the batch."""
    is_weighted = isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and (
        criterion.weight is not None or criterion.ignore_index >= 0
    )
    if is_weighted and criterion.reduction == "mean":
        vars(criterion)["reduction"] = "sum"
        criterion.register_forward_hook(lambda _, args, loss: loss / len(args[0]))


def _rows(arguments: _Arguments, n: int) -> Iterator[_Arguments]:
    def row(i: int) -> Callable[[Tensor], Tensor]:
        return lambda t: t[i : i + 1] if t.shape[:1] == (n,) else t

    return (map_tensors(row(i), arguments) for i in range(n))


def _joined(first: _Arguments, second: _Arguments, n_first: int) -> _Arguments:
    """Concatenate two batches, padding their other axes to one size."""
    others = iter(tensors_in(second))

    def join(a: Tensor) -> Tensor:
        b = next(others)
        if a.shape[:1] != (n_first,) or b.shape[:1] != second.y.shape[:1]:
            return a
        shape = list(map(max, a.shape[1:], b.shape[1:]))
        both = a.new_zeros(len(a) + len(b), *shape)
        for start, part in (0, a), (len(a), b):
            both[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        return both

    return map_tensors(join, first)
