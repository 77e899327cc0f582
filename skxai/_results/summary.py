"""Drawing a data set's prototypes and criticisms."""

from typing import Any

from .._utils.rows import take
from .._utils.typing import Array, Rows
from .display import cell, row_names
from .drawing import OPPOSES, SUPPORTS, Group, Line, View, draw


def plot_summary(
    X: Rows, rows: Array, labels: Array | None, weights: Array, view: View, ax: Any
) -> Any:
    """Draw `rows` of `X`: first a prototype for each of `weights`, then criticisms."""
    shown = take(X, rows)
    lines = [
        Line(
            f"row {cell(name, 20)}",
            "" if labels is None else cell(labels[i], 20),
            f"{weights[i]:.1%}" if i < len(weights) else "",
            weights[i] if i < len(weights) else 0,
            SUPPORTS if i < len(weights) else OPPOSES,
            i,
        )
        for i, name in enumerate(row_names(shown) or rows.tolist())
    ]
    groups = [
        Group(lines[: len(weights)], heading="Prototypes"),
        Group(lines[len(weights) :], heading="Criticisms"),
    ]
    return draw(
        [group for group in groups if group.lines], [shown], view, "share", "", ax
    )
