"""Drawing a data set's prototypes and criticisms."""

from typing import Any

from .._utils.rows import take
from .._utils.typing import Array, Rows
from .display import cell, row_names
from .drawing import OPPOSES, SUPPORTS, Group, Line, View, draw


def plot_summary(
    X: Rows, rows: Array, labels: Array | None, shares: Array, view: View, ax: Any
) -> Any:
    """Draw `rows` of `X`: first a prototype for each of `shares`, then criticisms."""
    shown = take(X, rows)
    lines = [
        Line(
            f"row {cell(name, 20)}",
            "" if labels is None else cell(labels[i], 20),
            f"{shares[i]:.1%}" if i < len(shares) else "",
            shares[i] if i < len(shares) else 0,
            SUPPORTS if i < len(shares) else OPPOSES,
            i,
        )
        for i, name in enumerate(row_names(shown) or rows.tolist())
    ]
    groups = [
        Group(lines[: len(shares)], heading="Prototypes"),
        Group(lines[len(shares) :], heading="Criticisms"),
    ]
    title = "Shares of the rows that lie nearest to each prototype"
    return draw(
        [group for group in groups if group.lines], [shown], view, "share", title, ax
    )
