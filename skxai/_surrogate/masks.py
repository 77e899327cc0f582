"""Which features each sample keeps: balanced designs in place of coin flips."""

from functools import cache, lru_cache
from itertools import count
from math import isqrt

import numpy as np

from .._utils.typing import Array

_MAX_REGIONS = 4096


@cache
def block_size(n_features: int) -> int:
    """Count the masks in which every pair of features takes each state equally often.

    It is one more than a prime of the form 4k + 3, as Paley's construction needs.
    """
    return 1 + next(
        q
        for q in count(n_features | 3, 4)
        if all(q % divisor for divisor in range(3, isqrt(q) + 1, 2))
    )


@lru_cache(64)
def _paley(size: int) -> Array:
    """Return a Hadamard matrix without its constant column (Paley 1933)."""
    steps = np.arange(size - 1)
    is_square = np.isin(steps, steps**2 % (size - 1))
    return np.vstack([is_square[steps[:, None] - steps], np.zeros(size - 1, bool)])


def share_budget(counts: list[int], budget: int | None, least: int) -> Array:
    """Split the samples among designs for these numbers of regions.

    With no budget there are `least`, or enough for a block and its complement each.
    """
    if max(counts) > _MAX_REGIONS:
        raise ValueError(
            f"segmenter gave {max(counts)} regions, and the limit is {_MAX_REGIONS}. "
            "Use larger regions."
        )
    blocks = np.array([block_size(count) for count in counts])
    shares = (budget or max(least, 2 * blocks.sum())) * blocks // blocks.sum()
    if (shares <= counts).any():
        raise ValueError(
            f"n_samples={budget} is too few to tell {sum(counts)} regions apart. Use "
            f'at least {blocks.sum()}, or "auto".'
        )
    return shares


def balanced_masks(varies: Array, budget: int, rng: np.random.Generator) -> Array:
    """Return at most `budget` boolean masks, and all of them if they fit.

    They are shuffled Hadamard blocks, in which no feature's effect leaks into another's
    estimate, and then their complements, which cancel interactions between pairs.
    A feature that is false in `varies` has no effect to estimate, and is always kept.
    """
    n_features = int(varies.sum())
    if 2**n_features <= budget:
        design = (np.arange(2**n_features)[:, None] >> np.arange(n_features)) % 2 == 1
    else:
        size = block_size(n_features)
        n_pairs = max(size, -(-budget // 2))
        blocks = [
            rng.permutation(_paley(size))[:, rng.permutation(size - 1)[:n_features]]
            ^ (rng.random(n_features) < 0.5)
            for _ in range(-(-n_pairs // size))
        ]
        half = np.vstack(blocks)[:n_pairs]
        design = np.vstack([half, ~half])[:budget]
    masks = np.ones((len(design), len(varies)), dtype=bool)
    masks[:, varies] = design
    return masks
