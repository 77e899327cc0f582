"""One map from the regressions on several segmentations of an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._utils.images import resample
from .._utils.typing import Array
from .regression import LinearFit
from .segmentation import overlay

#: The fields of a result that have a value for each pixel.
_MAPS = "attribution", "std_error", "segments"


def average(
    label_maps: Sequence[Array], fits: Sequence[LinearFit], *, by_count: bool
) -> dict[str, Any]:
    """Return the fields of one image's result, at the resolution of `label_maps`.

    A larger region has a larger effect. Weighing each segmentation `by_count` of its
    regions undoes that, so that the coarse ones do not drown the fine ones.
    """
    shares = np.array([len(fit.coef) if by_count else 1 for fit in fits], float)
    shares /= shares.sum()
    shape = fits[0].coef.shape[1], *label_maps[0].shape
    attribution, variance = np.zeros((2, *shape))
    for regions, fit, share in zip(label_maps, fits, shares, strict=True):
        attribution += (share * fit.coef.T)[:, regions]
        variance += np.square(share * fit.std_error.T)[:, regions]
    return {
        "attribution": attribution,
        "std_error": np.sqrt(variance, out=variance),
        "segments": _reported(label_maps),
        "intercept": shares @ [fit.intercept for fit in fits],
        "r2": shares @ [fit.r2 for fit in fits],
    }


def _reported(label_maps: Sequence[Array]) -> Array:
    """Return the pieces that the maps cut, if of like size, or else the finest map."""
    sizes = np.bincount((pieces := overlay(label_maps)).ravel())
    return pieces if 2 * sizes.min() > sizes.mean() else max(label_maps, key=np.max)


def joined(
    found: Sequence[dict[str, Any]], sizes: Sequence[tuple[int, ...]], *, is_one: bool
) -> dict[str, Any]:
    """Join the fields of several images, and enlarge their maps to these `sizes`.

    With `is_one` there is one class for each image, which needs no axis.
    """
    fields: dict[str, Any] = {}
    for name in found[0]:
        has_classes = name in {"attribution", "std_error", "intercept", "r2"}
        parts = [one[name][0] if is_one and has_classes else one[name] for one in found]
        if name in _MAPS and len(set(sizes)) > 1:
            pairs = zip(parts, sizes, strict=True)
            fields[name] = [resample(part, size, axis=-2) for part, size in pairs]
        elif name in _MAPS:
            fields[name] = resample(np.stack(parts), sizes[0], axis=-2)
        else:
            fields[name] = parts if name == "_neighbours" else np.stack(parts)
    return fields
