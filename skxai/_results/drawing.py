"""Drawing groups of rows as images or as a table, each picture within one Axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array, Rows
from . import display
from .display import cell

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
SUPPORTS, OPPOSES, NEUTRAL = "#0072B2", "#D55E00", "#333333"
FONT_SIZE = 8
_IMAGES_ACROSS = 11
# A table is laid out in characters and lines of its monospaced font.
_CHARACTER_INCHES, _LINE_INCHES = 0.068, 0.19
_CONTENT_CHARACTERS, _BAR_CHARACTERS = 90, 24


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
    """The user's choices of how rows are shown."""

    columns: Sequence[str] | None
    image_shape: tuple[int, ...] | None
    channel_axis: int | None


def axes(ax: Any, width: float, height: float) -> Any:
    """Return `ax`, or a new figure's with this size in inches."""
    if ax is not None:
        return ax
    plt = require("matplotlib.pyplot", extra="plot")
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def write(ax: Any, x: float, y: float, text: str, **style: Any) -> None:
    """Draw text as it is, never as mathematics."""
    style = {"size": FONT_SIZE, "va": "center"} | style
    ax.text(x, y, text, parse_math=False, usetex=False, **style)


def draw(
    groups: Sequence[Group],
    parts: Sequence[Rows],
    view: View,
    score_name: str,
    title: str,
    ax: Any,
) -> Any:
    """Draw the rows of `parts`, taken end to end, in the form that suits them."""
    pictures = [display.pictures(X, view.image_shape, view.channel_axis) for X in parts]
    if all(images is not None for images in pictures):
        ax = _draw_images(
            groups,
            [image for images in pictures if images is not None for image in images],
            ax,
        )
    else:
        tables = [display.columns(X) for X in parts]
        if tables[0].keys() != tables[-1].keys():
            tables = [{"": display.summaries(X, 200)} for X in parts]
        names = list(tables[0]) if view.columns is None else view.columns
        if unknown := set(names) - tables[0].keys():
            raise ValueError(
                f"There is no column {unknown.pop()!r}. Choose from {list(tables[0])}."
            )
        table = {
            name: [value for part in tables for value in part[name]] for name in names
        }
        ax, hidden = _draw_table(groups, table, score_name, ax)
        title += f" ({hidden} more columns not shown)" * bool(hidden)
    ax.set_title(title.strip(), size=FONT_SIZE + 1, wrap=True)
    ax.set_axis_off()
    return ax


def _draw_images(groups: Sequence[Group], images: Sequence[Array], ax: Any) -> Any:
    across = int(np.clip(max(len(group.lines) for group in groups), 4, _IMAGES_ACROSS))
    height = float(np.clip(images[0].shape[0] / images[0].shape[1], 0.3, 2))
    pitch_x, pitch_y, text = 1.14, height + 0.42, 0.2
    sizes = [
        pitch_y * -(-len(group.lines) // across)
        + text * (bool(group.heading) + bool(group.note))
        for group in groups
    ]
    ax = axes(ax, 1.1 * pitch_x * across + 0.2, 1.1 * sum(sizes) + 0.4)
    for group, end, size in zip(groups, np.cumsum(sizes), sizes, strict=True):
        write(ax, 0, end - size + text / 2, group.heading, weight="bold")
        write(ax, 0, end - text / 2, group.note, style="italic")
        for i, line in enumerate(group.lines):
            left = i % across * pitch_x
            top = end - size + text * bool(group.heading) + i // across * pitch_y + 0.36
            right, bottom = left + 1, top + height
            ax.imshow(
                display.to_rgb(images[line.position]), extent=(left, right, bottom, top)
            )
            frame = [left, right, right, left], [top, top, bottom, bottom]
            ax.fill(*frame, fill=False, edgecolor=line.color, linewidth=2)
            score = f" ({line.score_text})" * bool(line.score_text)
            caption = (
                f"{cell(line.name, 18)}\n{cell(line.label, 19 - len(score))}{score}"
            )
            write(ax, left + 0.5, top - 0.17, caption, ha="center", color=line.color)
    ax.set(xlim=(-0.05, across * pitch_x - 0.05), ylim=(sum(sizes), 0))
    return ax


def _draw_table(
    groups: Sequence[Group], table: dict[str, list[Any]], score_name: str, ax: Any
) -> tuple[Any, int]:
    """Return the Axes, and the number of columns that did not fit."""
    limit = _CONTENT_CHARACTERS if len(table) == 1 else 18

    def cells(line: Line) -> list[str]:
        return [
            line.name,
            line.label,
            *(cell(column[line.position], limit) for column in table.values()),
        ]

    lines = [line for group in groups for line in group.lines]
    header = [
        "",
        "label" * any(line.label for line in lines),
        *(cell(name, limit) for name in table),
    ]
    widths = [
        max(map(len, column)) + 2
        for column in zip(header, *map(cells, lines), strict=True)
    ]
    n_shown = 2 + int((np.cumsum(widths[2:]) <= _CONTENT_CHARACTERS + 2).sum())
    starts = np.cumsum([0, *widths[:n_shown]])
    total = max(starts[-1] + _BAR_CHARACTERS + 10, 60)
    n_lines = (
        1 + len(lines) + sum(bool(group.heading) + bool(group.note) for group in groups)
    )
    ax = axes(ax, total * _CHARACTER_INCHES + 0.2, n_lines * _LINE_INCHES + 0.4)

    def write_line(y: int, texts: list[str], score: str, **style: Any) -> None:
        for x, text in zip(starts, [*texts[:n_shown], score], strict=True):
            write(ax, x, y, text, family="monospace", **style)

    write_line(0, header, score_name, weight="bold")
    reach = _BAR_CHARACTERS / (1 + any(line.score < 0 for line in lines))
    y = 0
    for group in groups:
        if group.heading:
            write(ax, 0, y := y + 1, group.heading, weight="bold")
            ax.axhspan(y - 0.5, y + 0.5, color="0.9", linewidth=0)
        strongest = max(abs(line.score) for line in group.lines) or 1
        for line in group.lines:
            write_line(y := y + 1, cells(line), line.score_text)
            if line.color == NEUTRAL:
                ax.axhspan(y - 0.5, y + 0.5, color="0.9", linewidth=0)
            ax.barh(
                y, reach * line.score / strongest, 0.7, total - reach, color=line.color
            )
        if group.note:
            write(ax, 0, y := y + 1, group.note, style="italic")
    ax.set(xlim=(0, total), ylim=(y + 0.5, -0.5))
    return ax, len(header) - n_shown
