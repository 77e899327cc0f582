"""Drawing queries beside training rows, each picture within one Axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array
from .display import cell, to_rgb

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
SUPPORTS, OPPOSES, NEUTRAL = "#0072B2", "#D55E00", "#333333"
_FONT_SIZE = 8
# A table is laid out in characters and lines of its monospaced font.
_CHARACTER_INCHES, _LINE_INCHES = 0.068, 0.19
_CONTENT_CHARACTERS, _BAR_CHARACTERS = 90, 24


class Line(NamedTuple):
    """A query, which has no score, or one of its training rows."""

    name: str
    label: str
    score: float | None
    position: int

    @property
    def color(self) -> str:
        """The colour for the sign of the score."""
        if self.score is None:
            return NEUTRAL
        return SUPPORTS if self.score > 0 else OPPOSES


def axes(ax: Any, width: float, height: float) -> Any:
    """Return `ax`, or a new figure's with this size in inches."""
    if ax is not None:
        return ax
    plt = require("matplotlib.pyplot", extra="plot")
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def write(ax: Any, x: float, y: float, text: str, **style: Any) -> None:
    """Draw text as it is, never as mathematics."""
    style = {"size": _FONT_SIZE, "va": "center"} | style
    ax.text(x, y, text, parse_math=False, usetex=False, **style)


def draw_images(
    groups: Sequence[list[Line]],
    notes: Sequence[str],
    queries: Array,
    rows: Array,
    units: str,
    ax: Any,
) -> Any:
    """Draw one strip of images for each query."""
    n_columns = max(4, *map(len, groups))
    height = float(np.clip(queries.shape[1] / queries.shape[2], 0.3, 2))
    pitch_x, pitch_y = 1.12, height + 0.42 + 0.15 * any(notes)
    ax = axes(ax, 1.1 * pitch_x * n_columns + 0.2, 1.1 * pitch_y * len(groups) + 0.4)
    for i, (lines, note) in enumerate(zip(groups, notes, strict=True)):
        top = i * pitch_y
        for j, line in enumerate(lines):
            image = rows[line.position] if j else queries[i]
            left = j * pitch_x + 0.1 * bool(j)
            right, bottom = left + 1, top + height
            ax.imshow(to_rgb(image), extent=(left, right, bottom, top))
            frame = [left, right, right, left], [top, top, bottom, bottom]
            ax.fill(*frame, fill=False, edgecolor=line.color, linewidth=2)
            caption = cell(line.label, 9 if j else 16) + (
                f" ({line.score:+.2g})" if j else ""
            )
            caption = f"{cell(line.name, 16)}\n{caption}"
            write(ax, left + 0.5, top - 0.17, caption, ha="center", color=line.color)
        write(ax, 0, top + height + 0.12, note, style="italic")
    ax.set(
        xlim=(-0.05, n_columns * pitch_x + 0.05),
        ylim=(len(groups) * pitch_y - 0.35, -0.35),
    )
    ax.set_title(f"Scores: {units}", size=_FONT_SIZE + 1, wrap=True)
    ax.set_axis_off()
    return ax


def draw_table(
    groups: Sequence[list[Line]],
    notes: Sequence[str],
    queries: dict[str, list[Any]],
    rows: dict[str, list[Any]],
    units: str,
    ax: Any,
) -> Any:
    """Draw each query above its training rows, with a bar for each score."""
    limit = _CONTENT_CHARACTERS if len(queries) == 1 else 18
    body: list[tuple[Line, list[str]]] = []
    for i, lines in enumerate(groups):
        for j, line in enumerate(lines):
            table, row = (rows, line.position) if j else (queries, i)
            content = [cell(column[row], limit) for column in table.values()]
            body.append((line, [line.name, line.label, *content]))
    header = ["", "label", *(cell(name, limit) for name in queries)]
    widths = [
        max(map(len, c)) + 2
        for c in zip(header, *(cells for _, cells in body), strict=True)
    ]
    n_shown = 2 + int((np.cumsum(widths[2:]) <= _CONTENT_CHARACTERS + 2).sum())
    starts = np.cumsum([0, *widths[:n_shown]])
    total = max(starts[-1] + _BAR_CHARACTERS + 10, 60)
    n_lines = 1 + len(body) + sum(map(bool, notes))
    ax = axes(ax, total * _CHARACTER_INCHES + 0.2, n_lines * _LINE_INCHES + 0.4)

    def write_cells(y: int, cells: list[str], **style: Any) -> None:
        for x, text in zip(starts[:-1], cells, strict=False):
            write(ax, x, y, text, family="monospace", **style)

    write_cells(0, header, weight="bold")
    write(ax, starts[-1], 0, "score", family="monospace", weight="bold")
    two_sided = any((line.score or 0) < 0 for line, _ in body)
    reach = _BAR_CHARACTERS / (1 + two_sided)
    zero = total - reach
    y, remaining = 1, iter(body)
    for lines, note in zip(groups, notes, strict=True):
        strongest = max(abs(line.score or 0) for line in lines)
        for _, (line, cells) in zip(lines, remaining, strict=False):
            write_cells(y, cells)
            if line.score is None:
                ax.axhspan(y - 0.5, y + 0.5, color="0.9", linewidth=0)
            else:
                write(ax, starts[-1], y, f"{line.score:+.3g}", family="monospace")
                ax.barh(y, reach * line.score / strongest, 0.7, zero, color=line.color)
            y += 1
        if note:
            write(ax, 0, y, note, style="italic")
            y += 1
    ax.set(xlim=(0, total), ylim=(y - 0.5, -0.5))
    hidden = len(header) - n_shown
    title = f"Scores: {units}" + f" ({hidden} more columns not shown)" * bool(hidden)
    ax.set_title(title, size=_FONT_SIZE + 1, wrap=True)
    ax.set_axis_off()
    return ax
