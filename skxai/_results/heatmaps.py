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
    aspects = [picture.shape[0] / picture.shape[1] for picture in pictures]
    height = float(np.clip(max(aspects), 0.3, 2))
    inches = max(1.9, 4 / across**0.5)  # of one picture's width
    gap = 0.3 / inches
    pitch_x, pitch_y = 1.05, height + gap
    ax = axes(ax, inches * pitch_x * across + margin, inches * pitch_y * down + 0.1)
    extents = []
    for i, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        left, top = i % across * pitch_x, i // across * pitch_y + gap
        aspect = float(np.clip(aspects[i], 0.1, 6))
        half = min(1, height / aspect) / 2
        centre, bottom = left + 0.5, top + 2 * half * aspect
        extents.append((centre - half, centre + half, bottom, top))
        ax.imshow(picture, extent=extents[-1])
        write(
            ax,
            centre,
            top - 0.02,
            caption,
            1,
            (inches, inches),
            ha="center",
            va="bottom",
        )
    ax.set(xlim=(0, across * pitch_x - 0.05), ylim=(down * pitch_y, 0))
    ax.set_axis_off()
    return ax, extents


def _faded(picture: Array) -> Array:
    return (0.45 + 0.55 * picture.mean(axis=-1, keepdims=True)).repeat(3, axis=-1)


def _colours(values: Array) -> Array:
    """Map -1 to 1 from the colour of opposition through white to that of support."""
    opposes, supports = (
        np.frombuffer(bytes.fromhex(code[1:]), np.uint8) / 255
        for code in (OPPOSES, SUPPORTS)
    )
    values = values[..., None]
    return 1 - abs(values) * (1 - np.where(values > 0, supports, opposes))


def tinted(picture: Array, values: Array) -> Array:
    """Return a grey picture, tinted by attributions from -1 to 1."""
    return _faded(picture) * _colours(values)


def overlay(
    pictures: Sequence[Array],
    values: Sequence[Array],
    captions: Sequence[str],
    units: str,
    ax: Any,
) -> Any:
    """Tint grey pictures by their attributions, on one scale centred on zero."""
    limit = max(abs(each).max() for each in values) or 1
    colors = require("matplotlib.colors", extra="plot")
    scale = require("matplotlib.cm", extra="plot").ScalarMappable(
        colors.Normalize(-limit, limit),
        colors.ListedColormap(_colours(np.linspace(-1, 1, 255))),
    )
    shown = [tinted(x, each / limit) for x, each in zip(pictures, values, strict=True)]
    ax = _grid(shown, captions, ax, margin=0.9)[0]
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
            centre = (left + right) / 2, (top + bottom) / 2
            write(ax, *centre, "no region supports", ha="center")
    ax.set(**limits)
    return ax


def neighbours(strips: Sequence[Array], weights: Array, ax: Any) -> Any:
    """Draw a row of samples for each image, with their weights."""
    captions = [f"weight {weight:.2f}" for weight in weights.ravel()]
    samples = [sample for strip in strips for sample in strip]
    return _grid(samples, captions, ax, weights.shape[1])[0]
