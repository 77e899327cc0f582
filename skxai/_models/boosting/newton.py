"""Leaves that take Newton steps, and the derivatives of those steps.

With g and h a row's gradient and curvature, times its weight, a leaf takes the step
v = -G / D, where G = Σ g and D = Σ h + λ. It changes with the log of the row's
weight at the rate -(g + v h) / D, and with its margin at the rate -(g' + v h') / D.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..._utils.typing import Array
from .losses import Loss, Softmax
from .rounds import LeafRule, Round, Step, TreeStep, reciprocal


@dataclass
class Newton(LeafRule):
    """One step for each output on its own."""

    l1: float = 0.0
    max_step: float = np.inf
    #: Whether every curvature is taken to be 1, which makes it a gradient step.
    unit_curvature: bool = False

    def steps(self, loss: Loss, round_: Round) -> list[Step]:
        g, dg, h, dh = loss.derivatives(round_.margins, round_.y)
        if self.unit_curvature:
            h, dh = np.ones_like(h), None
        weights, trees = round_.weights, []
        for t, (tree, leaves) in enumerate(
            zip(round_.trees, round_.leaves, strict=True)
        ):
            k = tree.output
            gradient, curvature = weights * g[k], weights * h[k]
            G, H = round_.total(t, gradient), round_.total(t, curvature)
            inverse = reciprocal(H + tree.l2)
            values = (np.clip(G, -self.l1, self.l1) - G) * inverse
            is_free = (abs(G) >= self.l1) & (abs(values) <= self.max_step)
            values = np.clip(values, -self.max_step, self.max_step)
            v = values.take(leaves)
            gradient += v * curvature
            slope = weights * (dg[k] if dh is None else dg[k] + v * dh[k])
            trees.append(TreeStep(values, -inverse * is_free, gradient, slope, H))
        if isinstance(loss, Softmax):
            return [Step(trees, [(-dg, [tree.by_margin for tree in trees])])]
        return [Step(trees)]


class FullNewton(LeafRule):
    """One step with a softmax's whole Hessian, for trees that share their leaves."""

    def steps(self, loss: Loss, round_: Round) -> list[Step]:
        p, weights, leaves = loss.predict(round_.margins), round_.weights, round_.leaves
        weighted, n_outputs = weights * p, len(p)
        G = np.column_stack([round_.total(0, g) for g in weights * (p - round_.y)])
        H = np.empty((len(G), n_outputs, n_outputs))
        for j, k in zip(*np.triu_indices(n_outputs), strict=True):
            H[:, j, k] = H[:, k, j] = round_.total(0, weighted[j] * ((j == k) - p[k]))
        # A softmax's Hessian is singular along a shift of all margins alike.
        ridge = round_.trees[0].l2 + 1e-12 * H.trace(axis1=1, axis2=2) + 1e-150
        inverses = np.linalg.inv(H + ridge[:, None, None] * np.eye(n_outputs))
        values = -np.einsum("ljk,lk->jl", inverses, G)
        v = values.take(leaves[0], axis=1)
        moved = p * (1 + v - (p * v).sum(axis=0))  # p after the step, to first order
        trees = [
            TreeStep(value, -np.ones(len(G)), weights * (new - y), weights * new)
            for value, new, y in zip(values, moved, round_.y, strict=True)
        ]
        couplings = [(-moved, list(weighted)), (-p, list(weights * (moved - p)))]
        return [Step(trees, list(couplings), inverses)]


@dataclass
class Repeated(LeafRule):
    """CatBoost's several steps for a leaf, which the learning rate shrinks at the end.

    With `backtracks`, a step that does not lower the loss is halved, and each halving
    uses up one of the steps.
    """

    rule: LeafRule
    n_steps: int
    backtracks: bool
    # It stops when its approximate logarithm can show no more improvement.
    tolerance = 1e-2

    def steps(self, loss: Loss, round_: Round) -> list[Step]:
        if len(round_.trees) == 1:
            steps = [self._walk_where_needed(loss, round_)]
        else:
            *_, steps = self._walk(loss, round_, backtracks=False)
        if self.backtracks and _error(steps, round_) > 1e-3:
            # Only the stored values tell after which step it stopped.
            walks = self._walk(loss, round_, backtracks=True)
            steps = min(walks, key=lambda walk: _error(walk, round_))
        return steps

    def _walk_where_needed(self, loss: Loss, round_: Round) -> Step:
        """Take the steps only in leaves that they did not bring to the optimum.

        At the optimum, the derivatives are those of one unpenalised step from there.
        That spares the large leaves, which hold nearly all the rows.
        """
        (tree,), (leaves,) = round_.trees, round_.leaves
        stored = tree.values / tree.rate
        at_end = round_._replace(margins=round_.margins + stored.take(leaves))
        (last,) = self.rule.steps(loss, at_end)[0].trees
        slopes = round_.total(0, last.by_margin)
        # The penalty makes each step leave this share of the way.
        remainder = abs(1 + last.scale * slopes).clip(max=1)
        is_settled = (abs(last.values) < 1e-4) & (
            remainder ** (self.n_steps / 2) < 1e-4
        )

        rows = np.flatnonzero(~is_settled.take(leaves))
        margins, y, weights = (part[..., rows] for part in round_[2:])
        rest = Round([tree], [leaves[rows]], margins, y, weights)
        *_, (whole,) = self._walk(loss, rest, backtracks=False)
        (walked,) = whole.trees
        last.by_weight[rows], last.by_margin[rows] = walked.by_weight, walked.by_margin
        optimum = stored + last.values * reciprocal(1 - remainder)
        values = np.where(is_settled, optimum, walked.values)
        scale = np.where(is_settled, -reciprocal(slopes), walked.scale)
        return Step([TreeStep(values, scale, last.by_weight, last.by_margin)])

    def _walk(
        self, loss: Loss, round_: Round, *, backtracks: bool
    ) -> Iterator[list[Step]]:
        """Yield the steps so far, after each step."""
        steps: list[Step] = []
        remaining, leaves = self.n_steps, round_.leaves[0]
        while remaining > 0:
            (step,) = self.rule.steps(loss, round_)
            move = np.array([tree.values for tree in step.trees]).take(leaves, axis=1)
            length, remaining = 1.0, remaining - 1
            while backtracks and length and not _improves(loss, round_, length * move):
                length, remaining = length / 2 * (remaining > 0), remaining - 1
            trees = [
                tree._replace(values=length * tree.values, scale=length * tree.scale)
                for tree in step.trees
            ]
            steps = [*steps, replace(step, trees=trees)]
            if len(steps) == 2 and not step.couplings:
                steps = [_composed(steps[0], steps[1], round_)]
            round_ = round_._replace(margins=round_.margins + length * move)
            yield steps


def _improves(loss: Loss, round_: Round, move: Array) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        change = loss(round_.margins + move, round_.y) - loss(round_.margins, round_.y)
        return bool((change @ round_.weights).sum() < 0)


def _error(steps: list[Step], round_: Round) -> float:
    """Return how far the steps end from the stored values, relative to those."""
    values = np.sum([[tree.values for tree in step.trees] for step in steps], axis=0)
    stored = np.array([tree.values / tree.rate for tree in round_.trees])
    return abs(values - stored).max() / max(abs(stored).max(), 1e-100)


def _composed(first: Step, second: Step, round_: Round) -> Step:
    """Join two steps by the chain rule, so that a pass pays for only one."""
    trees = []
    for t, (a, b) in enumerate(zip(first.trees, second.trees, strict=True)):
        carried = a.scale * (1 + b.scale * round_.total(t, b.by_margin))
        old, new = carried.take(round_.leaves[t]), b.scale.take(round_.leaves[t])
        trees.append(
            TreeStep(
                a.values + b.values,
                np.ones(len(carried)),
                old * a.by_weight + new * b.by_weight,
                old * a.by_margin + new * b.by_margin,
            )
        )
    return Step(trees)
