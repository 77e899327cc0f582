"""Drawing attributions to the columns of a table, each figure within one Axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array
from .drawing import FONT_SIZE, NEUTRAL, OPPOSES, SUPPORTS, axes


class Bars(NamedTuple):
    """The attributions of one query."""

    heading: str
    names: list[str]
    values: list[float]
    errors: list[float]


def _frame(names: Sequence[str], reach: float, label: str, ax: Any) -> Any:
    """Return Axes with a named line for each of `names`, and zero at the centre."""
    ax = axes(ax, 7, 0.23 * len(names) + 0.9)
    plain = {"parse_math": False, "usetex": False, "size": FONT_SIZE + 1}
    ax.set_yticks(range(len(names)), names, **plain)
    ax.set_xlabel(label, **plain)
    ax.set(xlim=np.array([-1.05, 1.05]) * (reach or 1), ylim=(len(names) - 0.4, -0.6))
    ax.tick_params(axis="x", labelsize=FONT_SIZE)
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)
    ax.axvline(0, color=NEUTRAL, linewidth=0.8)
    return ax


def draw_bars(groups: Sequence[Bars], label: str, ax: Any) -> Any:
    """Draw each query's bars under its heading."""
    names = [name for group in groups for name in (group.heading, *group.names)]
    values = np.concatenate([[np.nan, *group.values] for group in groups])
    errors = np.concatenate([[0, *group.errors] for group in groups])
    errors[np.isinf(errors)] = 0
    ax = _frame(names, np.nanmax(np.abs(values) + errors, initial=0), label, ax)
    lines = np.flatnonzero(~np.isnan(values))
    ax.barh(
        lines,
        values[lines],
        0.7,
        xerr=errors[lines],
        color=[SUPPORTS if value > 0 else OPPOSES for value in values[lines]],
        error_kw={"ecolor": NEUTRAL, "linewidth": 1},
    )
    for line in np.flatnonzero(np.isnan(values)):
        ax.get_yticklabels()[line].set_weight("bold")
        ax.axhspan(line - 0.5, line + 0.5, color="0.93", linewidth=0, zorder=0)
    return ax


def draw_summary(
    names: Sequence[str], values: Array, cells: Sequence[Array], label: str, ax: Any
) -> Any:
    """Draw a dot for each query in each column, coloured by the rank of its number."""
    ax = _frame(names, np.abs(values).max(), label, ax)
    colours = require("matplotlib", extra="plot").colormaps["viridis"]
    colours = colours.with_extremes(bad="0.6")
    # Steps of the golden ratio spread the dots evenly over a line's height.
    spread = 0.6 * (np.arange(values.shape[1]) * 0.618034 % 1 - 0.5)
    for line, (value, column) in enumerate(zip(values, cells, strict=True)):
        ranks = np.full(len(column), np.nan)
        if column.dtype.kind in "biufmM":
            present = column == column
            order = np.unique(column[present], return_inverse=True)[1]
            ranks[present] = order / order.max(initial=1)
        style = {"cmap": colours, "vmin": 0, "vmax": 1, "plotnonfinite": True}
        dots = ax.scatter(value, line + spread, 9, ranks, linewidths=0, **style)
    bar = ax.figure.colorbar(dots, ax=ax, aspect=25, pad=0.02)
    bar.set_ticks([0, 1], labels=["low", "high"], size=FONT_SIZE)
    bar.set_label("value (grey: other)", size=FONT_SIZE)
    return ax
