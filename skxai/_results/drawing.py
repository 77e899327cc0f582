"""Drawing groups of rows as images, lines or a table, each within one Axes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array, Rows
from . import display
from .display import cell, length, wrapped
from .fonts import with_fallback_fonts

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
SUPPORTS, OPPOSES, NEUTRAL = "#0072B2", "#D55E00", "#333333"
FONT_SIZE = 8
# Panels are laid out in their own widths, each with a caption above it.
_PANEL_INCHES, _PANEL_PITCH, _PANELS_ACROSS = 1.1, 1.14, 11
_CAPTION_CHARACTERS, _CAPTION_LINE = 17, 0.135
_SEQUENCE_WIDTH = 1.8
# A table is laid out in characters and lines of its monospaced font.
_CHARACTER_INCHES, _LINE_INCHES, _WRAPPED_LINE = 0.069, 0.19, 0.75
_CONTENT_CHARACTERS, _BAR_CHARACTERS = 96, 24
# The characters and lines of one cell: in the only column, and among several.
_WIDE_CELL, _NARROW_CELL = (80, 12), (36, 6)


class Line(NamedTuple):
    """One row to draw. A query is `NEUTRAL`, and has no score."""

    name: str
    label: str
    score_text: str
    score: float
    color: str
    #: Its position among all the rows given to `draw`.
    position: int


class Group(NamedTuple):
    """Lines that belong together, with any text above and below them."""

    lines: list[Line]
    heading: str = ""
    note: str = ""


class View(NamedTuple):
    """How rows are shown: the user's choices, and a table's columns by importance."""

    columns: Sequence[str] | None
    image_shape: tuple[int, ...] | None
    channel_axis: int | None
    ranking: Iterable[str] = ()


def axes(ax: Any, width: float, height: float) -> Any:
    """Return `ax`, or a new figure's with this size in inches."""
    if ax is not None:
        return ax
    plt = require("matplotlib.pyplot", extra="plot")
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def write(
    ax: Any,
    x: float,
    y: float,
    text: str,
    room: float | None = None,
    inches: tuple[float, float] | None = None,
    **style: Any,
) -> None:
    """Draw text as it is, never as mathematics. With `room`, it is a `ScaledText`."""
    plain = {"parse_math": False, "usetex": False, "clip_on": False}
    style = {"size": FONT_SIZE, "va": "center"} | plain | style
    if room is None:
        ax.text(x, y, text, **style)
    elif text:
        from .scaled_text import ScaledText

        ax.add_artist(ScaledText(x, y, text, inches=inches, room=room, **style))


def _canvas(
    ax: Any, width: float, height: float, inches: tuple[float, float]
) -> tuple[Any, Callable[..., None]]:
    """Return Axes laid out in units of `inches`, and a `write` that scales with it."""
    ax = axes(ax, width * inches[0] + 0.1, height * inches[1] + 0.5)
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    return ax, partial(write, ax, inches=inches)


def draw(
    groups: Sequence[Group],
    parts: Sequence[Rows],
    view: View,
    score_name: str,
    title: str,
    ax: Any,
) -> Any:
    """Draw the rows of `parts`, taken end to end, in the form that suits them."""
    found = [display.panels(X, view.image_shape, view.channel_axis) for X in parts]
    if all(found):
        panels = [panel for part in found for panel in part or ()]
        ax = _draw_panels(groups, panels, ax)
    else:
        ax, hidden = _draw_table(groups, table := _table(parts, view), score_name, ax)
        if hidden:
            is_ranked = view.columns is None and any(True for _ in view.ranking)
            title += f"\n{len(table) - hidden} of {len(table)} columns"
            title += ": those that matter most" * is_ranked
    # Wrapping looks for mathematics even under parse_math=False.
    ax.set_title(title.strip().replace("$", r"\$"), size=FONT_SIZE + 1, wrap=True)
    return with_fallback_fonts(ax)


def _table(parts: Sequence[Rows], view: View) -> dict[str, list[Any]]:
    """Join the columns to show of all `parts`."""
    first = view.ranking if view.columns is None else view.columns
    tables = [display.columns(X, first) for X in parts]
    if tables[0].keys() != tables[-1].keys():
        tables = [{"": display.summaries(X, 240, first)} for X in parts]
    names = list(tables[0]) if view.columns is None else list(map(str, view.columns))
    if unknown := set(names) - tables[0].keys():
        raise ValueError(
            f"There is no column {unknown.pop()!r}. Choose from {list(tables[0])}."
        )
    return {name: [value for part in tables for value in part[name]] for name in names}


def _caption(line: Line, width: int) -> list[str]:
    # Above a score, a bare number would be taken for another.
    return [
        cell(line.name, width),
        *wrapped(display.named("label", line.label), width, 3),
        *wrapped(line.score_text, width, 2),
    ]


def _draw_panels(groups: Sequence[Group], panels: Sequence[Array], ax: Any) -> Any:
    """Draw each row as an image, or as a sequence's lines, under its caption."""
    lines = [line for group in groups for line in group.lines]
    if panels[0].ndim == 2:
        width, height = _SEQUENCE_WIDTH, np.clip(0.2 * panels[0].shape[1], 0.8, 2)
        panels = display.in_lanes(panels)
    else:
        tallest = max(panel.shape[0] / panel.shape[1] for panel in panels)
        width, height = 1, np.clip(tallest, 0.3, 1.5)
    characters, text = int(_CAPTION_CHARACTERS * width), 0.2
    n_texts = max((len(_caption(line, characters)) for line in lines), default=1)
    above = 0.1 + _CAPTION_LINE * n_texts
    pitch_x, pitch_y = width + _PANEL_PITCH - 1, above + height + 0.04
    longest = max(len(group.lines) for group in groups)
    across = int(np.clip(longest, 4 / width, _PANELS_ACROSS / width))
    sizes = [
        pitch_y * -(-len(group.lines) // across)
        + text * (bool(group.heading) + bool(group.note))
        for group in groups
    ]
    total, margin = across * pitch_x, (pitch_x - width) / 2
    ax, write = _canvas(ax, total, sum(sizes), (_PANEL_INCHES, _PANEL_INCHES))
    ax.set_aspect("equal")
    for group, end, size in zip(groups, np.cumsum(sizes), sizes, strict=True):
        room = total - margin
        write(margin, end - size + text / 2, group.heading, room, weight="bold")
        write(margin, end - text / 2, group.note, room, style="italic")
        for i, line in enumerate(group.lines):
            left = margin + i % across * pitch_x
            top = (
                end - size + text * bool(group.heading) + i // across * pitch_y + above
            )
            _draw_panel(
                ax, panels[line.position], (left, top, width, height), line.color
            )
            write(
                left + width / 2,
                top - 0.04,
                "\n".join(_caption(line, characters)),
                width + margin,
                ha="center",
                va="bottom",
                color=line.color,
            )
    return ax


def _draw_panel(ax: Any, panel: Array, box: tuple[float, ...], color: str) -> None:
    left, top, width, height = box
    if panel.ndim == 2:
        steps = left + width * np.linspace(0.02, 0.98, len(panel))
        for channel in panel.T:
            ax.plot(steps, top + height * channel, color=color, linewidth=0.8)
    else:
        # A very long image is stretched, as it would otherwise be a hairline.
        shape = np.clip(panel.shape[0] / panel.shape[1], 0.3, 3)
        fitted = min(width, height / shape)
        left, width, height = left + (width - fitted) / 2, fitted, fitted * shape
        ax.imshow(display.to_rgb(panel), extent=(left, left + width, top + height, top))
    corners = (
        left + width * np.array([0, 1, 1, 0]),
        top + height * np.array([0, 0, 1, 1]),
    )
    ax.fill(*corners, fill=False, edgecolor=color, linewidth=panel.ndim - 1)


def _draw_table(
    groups: Sequence[Group], table: dict[str, list[Any]], score_name: str, ax: Any
) -> tuple[Any, int]:
    """Return the Axes, and the number of columns that did not fit."""
    lines = [line for group in groups for line in group.lines]
    limits = _WIDE_CELL if len(table) == 1 else _NARROW_CELL
    # Each column, from its header down, as the wrapped lines of its cells.
    columns = [
        [[], *([line.name] for line in lines)],
        [
            ["label" * any(line.label for line in lines)],
            *(wrapped(line.label, *_NARROW_CELL) for line in lines),
        ],
    ]
    room = _CONTENT_CHARACTERS
    for name, values in table.items():
        cells = [name, *(values[line.position] for line in lines)]
        column = [wrapped(value, *limits) for value in cells]
        if (room := room - _width(column)) < 0:
            break
        columns.append(column)
    hidden = len(table) + 2 - len(columns)
    # The text of a line without a bar may run on, into the place of one.
    scores = [[score_name], *([line.score_text] for line in lines)]
    scored = [[line.score_text] for line in lines if line.score]
    starts = np.cumsum([1, *map(_width, columns)])
    bars = _width([[score_name], *scored]) + _BAR_CHARACTERS * bool(scored)
    total = max(starts[-1] + max(bars, _width(scores)), 64)
    rows = list(zip(*columns, scores, strict=True))
    heights = [1 + _WRAPPED_LINE * (max(map(len, row)) - 1) for row in rows]
    n_texts = sum(bool(group.heading) + bool(group.note) for group in groups)
    inches = _CHARACTER_INCHES, _LINE_INCHES
    ax, write = _canvas(ax, total, sum(heights) + n_texts, inches)
    remaining, top = iter(zip(rows, heights, strict=True)), 0.0

    def advance(height: float, is_shaded: bool) -> float:
        """Take the next `height` lines, and return their middle."""
        nonlocal top
        if is_shaded:
            ax.axhspan(top, top + height, color="0.9", linewidth=0)
        elif max(heights) > 1:
            ax.axhline(top + height, color="0.9", linewidth=0.6)
        top += height
        return top - height / 2

    def write_row(is_shaded: bool, **style: Any) -> float:
        row, height = next(remaining)
        y = advance(height, is_shaded)
        for x, end, texts in zip(starts, [*starts[1:], total], row, strict=True):
            write(x, y, "\n".join(texts), end - x - 0.5, family="monospace", **style)
        return y

    write_row(False, weight="bold")
    reach = _BAR_CHARACTERS / (1 + any(line.score < 0 for line in lines))
    for group in groups:
        if group.heading:
            write(1, advance(1, True), group.heading, total - 1, weight="bold")
        strongest = max((abs(line.score) for line in group.lines), default=0) or 1
        for line in group.lines:
            y = write_row(line.color == NEUTRAL)
            ax.barh(
                y, reach * line.score / strongest, 0.7, total - reach, color=line.color
            )
        if group.note:
            write(1, advance(1, False), group.note, total - 1, style="italic")
    return ax, hidden


def _width(column: Sequence[Sequence[str]]) -> int:
    return 2 + max((length(text) for texts in column for text in texts), default=0)
