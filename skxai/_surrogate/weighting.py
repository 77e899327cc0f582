"""How much each sample of an image or a text counts."""

from collections.abc import Callable

import numpy as np

from .._utils.parallel import map_blocks
from .._utils.typing import Array
from .blends import Blends
from .ranges import UnitScale
from .regression import kernel_weights

_WIDTH_IN_MEDIANS = 1.5


def weigh(
    blends: Blends,
    unit: UnitScale,
    weighting: str | Callable[[Array, Array], Array],
    width: float | str,
    batch_size: int,
) -> Array:
    """Return kernel weights, by each sample's distance from the image."""
    if callable(weighting):
        render = blends.renderer()
        found = map_blocks(
            lambda masks: weighting(blends.image.copy(), render(masks)),
            blends.masks,
            size=batch_size,
        )
        distances = np.hstack(list(found))
        if distances.shape != blends.masks.shape[:1] or np.isnan(distances).any():
            raise ValueError("weighting must return one distance for each sample.")
    elif weighting == "cosine":
        distances = cosine_distances(blends.masks, np.ones(blends.masks.shape[1]))
    else:
        distances = 1 - blends.ms_ssim(unit)
    return weights_at(distances, width)


def cosine_distances(masks: Array, sizes: Array) -> Array:
    """Return each mask's distance from the whole, for features of these sizes."""
    return 1 - np.sqrt(masks @ sizes / max(sizes.sum(), 1))


def weights_at(distances: Array, width: float | str) -> Array:
    """Return kernel weights. An automatic width follows the median distance."""
    if not isinstance(width, str):
        return kernel_weights(distances, width)
    return kernel_weights(distances, _WIDTH_IN_MEDIANS * np.median(distances) or 1)


def uncertainty_weights(log_odds: Array) -> Array:
    """Favour the samples whose probability can still move.

    Between two near certainties, the log-odds can move far while nothing else does.
    Near even odds this follows logistic regression's p(1 - p). Further out it falls
    more slowly, or a few samples would carry the fit of a confident model.
    """
    return 1 / (1 + np.square(log_odds / 2))
