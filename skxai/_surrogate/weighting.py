"""How much each sample of an image counts."""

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
        distances = 1 - np.sqrt(blends.masks.mean(axis=1))
    else:
        distances = 1 - blends.ms_ssim(unit)
    if not isinstance(width, str):
        return kernel_weights(distances, width)
    return kernel_weights(distances, _WIDTH_IN_MEDIANS * np.median(distances) or 1)
