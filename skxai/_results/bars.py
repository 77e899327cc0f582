"""Drawing attributions to the columns of a table, each figure within one Axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array
from .display import cell, named
from .drawing import FONT_SIZE, NEUTRAL, OPPOSES, SUPPORTS, axes, write
from .fonts import with_fallback_fonts

_REMAINDER = "unexplained"


class Bars(NamedTuple):
    """The attributions of one query."""

    heading: str
    names: list[str]
    values: list[float]
    errors: list[float]
    #: The intercept, and the model's own output.
    start: float
    end: float

    @property
    def noise(self) -> float:
        """The size of a difference that is too small to show."""
        return 1e-3 * max(map(abs, [*self.values, 1e-6 * self.end]))

    def with_remainder(self) -> Self:
        """Add a last step, if the attributions do not reach the model's output."""
        if abs(rest := self.end - self.start - sum(self.values)) <= self.noise:
            return self
        return self._replace(
            names=[*self.names, _REMAINDER],
            values=[*self.values, rest],
            errors=[*self.errors, 0],
        )


def _frame(names: Sequence[str], limits: Any, label: str, ax: Any) -> Any:
    """Return Axes with a named line for each of `names`."""
    ax = axes(ax, 7.5, 0.23 * len(names) + 1)
    plain = {"parse_math": False, "usetex": False, "size": FONT_SIZE + 1}
    ax.set_yticks(range(len(names)), names, **plain)
    ax.set_xlabel(label, **plain)
    ax.set(xlim=limits, ylim=(len(names) - 0.4, -0.6))
    ax.tick_params(axis="x", labelsize=FONT_SIZE)
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)
    return ax


def _centred_frame(names: Sequence[str], reach: float, label: str, ax: Any) -> Any:
    ax = _frame(names, np.array([-1.05, 1.05]) * (reach or 1), label, ax)
    ax.axvline(0, color=NEUTRAL, linewidth=0.8)
    return ax


def _finite_errors(group: Bars) -> Array:
    return np.nan_to_num(np.array(group.errors, dtype=np.float64), posinf=0)


def _draw_group(ax: Any, top: int, first: int, group: Bars, lefts: Any) -> None:
    """Draw a heading on line `top`, and bars from line `first`."""
    ax.axhspan(top - 0.5, top + 0.5, color="0.93", linewidth=0, zorder=2.5)
    across = ax.get_yaxis_transform()
    write(ax, 0.005, top, group.heading, 0.99, weight="bold", transform=across)
    colors = [
        "0.7" if name == _REMAINDER else SUPPORTS if value > 0 else OPPOSES
        for name, value in zip(group.names, group.values, strict=True)
    ]
    if colors:
        ax.barh(
            first + np.arange(len(colors)),
            group.values,
            0.7,
            lefts,
            xerr=_finite_errors(group),
            color=colors,
            error_kw={"ecolor": NEUTRAL, "linewidth": 1},
        )


def _wording(labels: Array, units: str) -> tuple[str, tuple[str, str]]:
    """Say what is measured for these `labels`, and what each colour means."""
    if units == "the prediction":
        return units, ("raises the prediction", "lowers it")
    classes = {named("class", cell(label, 30)) for label in labels}
    name = classes.pop() if len(classes) == 1 else "the class explained"
    return f"{units} of {name}", (f"supports {name}", f"opposes {name}")


def _add_legend(ax: Any, meanings: tuple[str, str]) -> None:
    patch = require("matplotlib.patches", extra="plot").Patch
    legend = ax.legend(
        [patch(color=SUPPORTS), patch(color=OPPOSES)],
        meanings,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        borderaxespad=0,
        ncols=2,
        frameon=False,
        fontsize=FONT_SIZE + 1,
    )
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)


def draw_bars(groups: Sequence[Bars], labels: Array, units: str, ax: Any) -> Any:
    """Draw each query's bars under its heading."""
    names = [
        name
        for group in groups
        for name in (f"baseline {number(group.start, 3)}", *group.names)
    ]
    reach = max((np.abs(g.values) + _finite_errors(g)).max(initial=0) for g in groups)
    label, legend = _wording(labels, units)
    ax, top = _centred_frame(names, reach, f"change in {label}", ax), 0
    for group in groups:
        _draw_group(ax, top, top + 1, group, 0)
        top += 1 + len(group.names)
    _add_legend(ax, legend)
    return with_fallback_fonts(ax)


def draw_waterfalls(groups: Sequence[Bars], labels: Array, units: str, ax: Any) -> Any:
    """Draw each query's steps from its intercept to its prediction."""
    groups = [group.with_remainder() for group in groups]
    edges = [group.start + np.cumsum([0, *group.values]) for group in groups]
    errors = [np.append(0, _finite_errors(group)) for group in groups]
    reached = np.concatenate(edges) + [[-1], [1]] * np.concatenate(errors)
    span = np.ptp(reached) or max(abs(reached).max(), 1)
    names = [
        name
        for group in groups
        for name in ("", "baseline", *group.names, "prediction")
    ]
    limits = reached.min() - 0.16 * span, reached.max() + 0.16 * span
    label, legend = _wording(labels, units)
    ax, top, gap = _frame(names, limits, label, ax), 0, 0.015 * span
    if limits[0] < 0 < limits[1]:
        ax.axvline(0, color="0.75", linewidth=0.8, linestyle=":", zorder=0)
    # Enough digits to tell the ends apart, however far they are from zero.
    digits = 3 + int(np.log10(max(abs(reached).max() / span, 1)))
    for group, edge, error in zip(groups, edges, errors, strict=True):
        lines = top + 1 + np.arange(len(edge) + 1)
        _draw_group(ax, top, top + 2, group, edge[:-1])
        ax.vlines(edge, lines[:-1], lines[1:], color=NEUTRAL, linewidth=0.6, zorder=0)
        ax.plot(edge[[0, -1]], lines[[0, -1]], "D", color=NEUTRAL, markersize=5)
        for i, value in enumerate(group.values):
            right = max(edge[i], edge[i + 1] + error[i + 1])
            write(ax, right + gap, lines[i + 1], number(value, 3, "+"))
        for end, value in (0, group.start), (-1, group.end):
            text = number(value, digits)
            write(ax, edge[end] + 1.5 * gap, lines[end], text, weight="bold")
            ax.get_yticklabels()[lines[end]].set_weight("bold")
        top = lines[-1] + 1
    _add_legend(ax, legend)
    return with_fallback_fonts(ax)


def number(value: float, digits: int, sign: str = "") -> str:
    """Format a value to some digits, or in full if it has more before the point."""
    is_whole = 10**digits <= abs(value) < 1e9
    return format(value, f"{sign},.0f" if is_whole else f"{sign}.{digits}g")


def draw_summary(
    names: Sequence[str], values: Array, cells: Sequence[Array], label: str, ax: Any
) -> Any:
    """Draw a dot for each query in each column, coloured by the rank of its number."""
    is_ranked = np.array([column.dtype.kind in "biufmM" for column in cells])
    # A category needs room for the names of its levels.
    reach = np.abs(values).max(axis=1) * np.where(is_ranked, 1, 1.6)
    ax = _centred_frame(names, reach.max(), label, ax)
    colours = require("matplotlib", extra="plot").colormaps["viridis"]
    colours = colours.with_extremes(bad="0.6")
    # Steps of the golden ratio spread the dots evenly over a line's height.
    spread = 0.6 * (np.arange(values.shape[1]) * 0.618034 % 1 - 0.5)
    for line, (value, column) in enumerate(zip(values, cells, strict=True)):
        ranks = np.full(len(column), np.nan)
        if is_ranked[line]:
            present = column == column
            order = np.unique(column[present], return_inverse=True)[1]
            ranks[present] = order / order.max(initial=1)
        else:
            _name_levels(ax, line, value, column)
        if line % 2:
            ax.axhspan(line - 0.5, line + 0.5, color="0.96", linewidth=0, zorder=0)
        style = {"cmap": colours, "vmin": 0, "vmax": 1, "plotnonfinite": True}
        dots = ax.scatter(value, line + spread, 9, ranks, linewidths=0, **style)
    bar = ax.figure.colorbar(dots, ax=ax, aspect=25, pad=0.02)
    bar.set_ticks([0, 1], labels=["low", "high"], size=FONT_SIZE)
    bar.set_label("value (grey: other)", size=FONT_SIZE)
    return with_fallback_fonts(ax)


def _name_levels(ax: Any, line: int, values: Array, column: Array) -> None:
    """Write the levels of the lowest and highest mean beside a category's dots."""
    levels, codes = np.unique([cell(each, 24) for each in column], return_inverse=True)
    means = np.bincount(codes, values) / np.bincount(codes)
    left, right = ax.get_xlim()
    gap = 0.01 * (right - left)
    for level, x, room, side in [
        (means.argmin(), values.min() - gap, values.min() - left, "right"),
        (means.argmax(), values.max() + gap, right - values.max(), "left"),
    ]:
        if np.ptp(means) > 0:
            write(ax, x, line, levels[level], room - gap, ha=side, color=NEUTRAL)
