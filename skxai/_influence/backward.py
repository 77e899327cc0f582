"""Every training row's effect on a booster's margins, in one pass from the last tree.

With the splits fixed, a leaf's value depends on its rows' weights and on their margins
before that round, and those margins on the earlier leaves. Let J be a weighted sum of
some queries' margins, a the derivative of J by the training rows' margins and s its
derivative by their log weights. From a = s = 0, each tree in turn gives

    b_leaf = rate (Σ dJ/dF over the queries in the leaf + Σ a over its training rows)
    s_i += b dv/dlog w_i          a_i += b dv/dF_i

for v the value of row i's leaf. This is the derivative that LeafInfluence (Sharchilev
et al., ICML 2018) takes forwards, one row at a time.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from .._models.boosting.ensemble import BoostedTrees
from .._models.boosting.rounds import Round, Step, reciprocal
from .._utils.groups import add_by_group, sum_by_group
from .._utils.sklearn_private import openmp_threads
from .._utils.typing import Array

T = TypeVar("T")

_CELLS_WORTH_A_THREAD = 30_000


def backward_pass(
    booster: BoostedTrees, leaves: Array, seeds: Array, damping: float = 0
) -> Array:
    """Return the (rows, m) derivatives of m sums of margins by the rows' log weights.

    `leaves` are the queries' (trees, queries) leaves, and `seeds` the (outputs,
    queries, m) weights of their margins in each sum. `damping` adds that multiple of a
    tree's mean curvature to each of its leaves'.
    """
    history = booster.history
    ensemble, shape = history.ensemble, (len(history.weights), seeds.shape[2])
    effects, adjoints = np.zeros(shape), np.zeros((len(seeds), *shape))
    rounds = (
        (round_, ensemble.rule.steps(ensemble.loss, round_))
        for round_ in history.backwards()
    )
    # Linearising a round takes about as long as passing a few queries through it.
    is_worth_a_thread = history.y.size >= _CELLS_WORTH_A_THREAD and openmp_threads() > 1
    for round_, steps in _one_ahead(rounds) if is_worth_a_thread else rounds:
        asked = [
            sum_by_group(leaves[tree.position], seeds[tree.output], len(tree.values))
            for tree in round_.trees
        ]
        after = _leaf_sums(round_, adjoints)
        totals = [
            tree.rate * (queries + rows)
            for tree, queries, rows in zip(round_.trees, asked, after, strict=True)
        ]
        last, *earlier = reversed(steps)
        if damping:
            totals = [
                total * _kept(round_, t, last, damping)
                for t, total in enumerate(totals)
            ]
        _pull_back(last, round_, totals, effects, adjoints)
        for step in earlier:
            # An earlier step also moved, in full, the margins that later ones saw.
            sums = zip(totals, _leaf_sums(round_, adjoints), after, strict=True)
            own = [total + now - before for total, now, before in sums]
            _pull_back(step, round_, own, effects, adjoints)
    if booster.intercept is not None:
        effects += booster.intercept.T @ (seeds.sum(axis=1) + adjoints.sum(axis=1))
    return effects


def own_effects(booster: BoostedTrees) -> Iterator[Array]:
    """Yield each round's (outputs, rows) direct effects of the rows on themselves."""
    history, ensemble = booster.history, booster.history.ensemble
    for number, (trees, margins) in enumerate(history.forwards()):
        round_, effects = history.round(trees, margins), np.zeros_like(margins)
        for step in ensemble.rule.steps(ensemble.loss, round_):
            pairs = zip(step.trees, round_.leaves, strict=True)
            moves = np.array(
                [tree.scale.take(own) * tree.by_weight for tree, own in pairs]
            )
            if step.inverses is not None:
                moves = np.einsum("njk,kn->jn", step.inverses[round_.leaves[0]], moves)
            for tree, move in zip(trees, moves, strict=True):
                effects[tree.output] += tree.rate * move
        if number == 0 and booster.intercept is not None:
            effects += booster.intercept
        yield effects


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, while another thread works out the next."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _kept(round_: Round, tree: int, step: Step, damping: float) -> Array:
    """Return the share of each leaf's move that damping leaves, as a column."""
    sizes = step.trees[tree].curvatures
    sizes = round_.total(tree, round_.weights) if sizes is None else sizes
    added = damping * sizes.sum() / max(np.count_nonzero(sizes), 1)
    return (sizes * reciprocal(sizes + added))[:, None]


def _leaf_sums(round_: Round, adjoints: Array) -> list[Array]:
    return [
        sum_by_group(leaves, adjoints[tree.output], len(tree.values))
        for tree, leaves in zip(round_.trees, round_.leaves, strict=True)
    ]


def _pull_back(
    step: Step, round_: Round, totals: list[Array], effects: Array, adjoints: Array
) -> None:
    """Pass the derivatives by a step's leaf values on to the rows, in place."""
    if step.inverses is not None:
        totals = list((step.inverses @ np.stack(totals, axis=1)).transpose(1, 0, 2))
    scaled = [
        moved.scale[:, None] * total
        for moved, total in zip(step.trees, totals, strict=True)
    ]
    for tree, leaves, moved, b in zip(
        round_.trees, round_.leaves, step.trees, scaled, strict=True
    ):
        add_by_group(effects, moved.by_weight, b, leaves)
        add_by_group(adjoints[tree.output], moved.by_margin, b, leaves)
    for left, right in step.couplings:
        shared, rows = np.zeros_like(effects), np.arange(len(effects))
        for leaves, factors, b in zip(round_.leaves, right, scaled, strict=True):
            add_by_group(shared, factors, b, leaves)
        for adjoint, factors in zip(adjoints, left, strict=True):
            add_by_group(adjoint, factors, shared, rows)
