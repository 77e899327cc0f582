"""Drawing attributions on images, each figure within one Axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array
from .drawing import FONT_SIZE, OPPOSES, SUPPORTS, axes, write

_ACROSS = 5


def _grid(
    pictures: Sequence[Array],
    captions: Sequence[str],
    ax: Any,
    across: int = _ACROSS,
    margin: float = 0,
) -> tuple[Any, list[tuple[float, float, float, float]]]:
    """Draw captioned pictures in rows. Return the Axes and each one's extent."""
    across = min(across, len(pictures))
    down = -(-len(pictures) // across)
    height = float(np.clip(pictures[0].shape[0] / pictures[0].shape[1], 0.3, 2))
    inches = max(1.9, 4 / across**0.5)  # of one picture's width
    gap = 0.3 / inches
    pitch_x, pitch_y = 1.05, height + gap
    ax = axes(ax, inches * pitch_x * across + margin, inches * pitch_y * down + 0.1)
    extents = []
    for i, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        left, top = i % across * pitch_x, i // across * pitch_y + gap
        extents.append((left, left + 1, top + height, top))
        ax.imshow(picture, extent=extents[-1])
        write(ax, left + 0.5, top - 0.02, caption, ha="center", va="bottom")
    ax.set(xlim=(0, across * pitch_x - 0.05), ylim=(down * pitch_y, 0))
    ax.set_axis_off()
    return ax, extents


def _faded(picture: Array) -> Array:
    return (0.45 + 0.55 * picture.mean(axis=-1, keepdims=True)).repeat(3, axis=-1)


def _signed_colours() -> Any:
    """Return the colour map from opposition through white to support."""
    colors = require("matplotlib.colors", extra="plot")
    return colors.LinearSegmentedColormap.from_list(
        "", [OPPOSES, "white", SUPPORTS], 255
    )


def overlay(
    pictures: Sequence[Array],
    values: Sequence[Array],
    captions: Sequence[str],
    units: str,
    ax: Any,
) -> Any:
    """Tint grey pictures by their attributions, on one scale centred on zero."""
    limit = np.abs(values).max() or 1
    scale = require("matplotlib.cm", extra="plot").ScalarMappable(
        cmap=_signed_colours()
    )
    scale.set_clim(-limit, limit)
    tinted = [
        _faded(picture) * scale.to_rgba(value)[..., :3]
        for picture, value in zip(pictures, values, strict=True)
    ]
    ax = _grid(tinted, captions, ax, margin=0.9)[0]
    bar = ax.figure.colorbar(scale, ax=ax, shrink=0.85, aspect=15, pad=0.02)
    bar.set_label(f"change in {units}", size=FONT_SIZE)
    bar.ax.tick_params(labelsize=FONT_SIZE)
    return ax


def regions(
    pictures: Sequence[Array], masks: Sequence[Array], captions: Sequence[str], ax: Any
) -> Any:
    """Show the masked regions in colour and outlined, and the rest washed out."""
    shown = [
        np.where(mask[..., None], picture, 0.55 + 0.45 * _faded(picture))
        for picture, mask in zip(pictures, masks, strict=True)
    ]
    ax, extents = _grid(shown, captions, ax)
    limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
    for mask, (left, right, bottom, top) in zip(masks, extents, strict=True):
        if mask.any():
            # Enlarged, so that a small image's outline follows its pixels' edges.
            zoom = max(1, 256 // max(mask.shape))
            edges = np.pad(np.kron(mask, np.ones((zoom, zoom))), 1)
            extent = left, right, top, bottom
            ax.contour(edges, [0.5], colors=SUPPORTS, linewidths=1.2, extent=extent)
        else:
            write(ax, left + 0.5, (top + bottom) / 2, "no region supports", ha="center")
    ax.set(**limits)
    return ax


def neighbours(strips: Sequence[Array], weights: Array, ax: Any) -> Any:
    """Draw a row of samples for each image, with their weights."""
    captions = [f"weight {weight:.2f}" for weight in weights.ravel()]
    return _grid(list(np.concatenate(strips)), captions, ax, weights.shape[1])[0]
