"""A selector's picks, as a table and as a drawing."""

from typing import Any, NamedTuple

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array, Rows
from .display import cell, percent, row_names, with_raw_columns
from .drawing import OPPOSES, SUPPORTS, Group, Line, View, draw

_HEADINGS = {
    "prototype": "Prototypes",
    "criticism": "Criticisms",
    "selected": "Selected rows",
}


class Picks(NamedTuple):
    """Some training rows, and for each its place in a summary of all of them."""

    rows: Rows
    positions: Array
    labels: Array | None
    #: One of the keys of `_HEADINGS`.
    roles: Array
    #: The number of training rows to which it is the nearest. 0 for a criticism.
    counts: Array
    #: More numbers for the table, by name.
    measures: dict[str, Array]

    @property
    def _names(self) -> list[Any]:
        return row_names(self.rows) or self.positions.tolist()

    def to_frame(self) -> Any:
        """Return a pandas table with a line for each pick."""
        table = require("pandas", extra="plot").DataFrame({"role": self.roles})
        table["rank"] = table.groupby("role").cumcount() + 1
        table["row"] = self._names
        if self.labels is not None:
            table["row_label"] = self.labels
        shares = self.counts / self.counts.sum()
        table = table.assign(n_rows=self.counts, share=shares, **self.measures)
        return with_raw_columns(table, self.rows, np.arange(len(table)))

    def plot(self, view: View, ax: Any) -> Any:
        """Draw the picks under a heading for each role."""
        groups: dict[str, list[Line]] = {role: [] for role in self.roles}
        for i, (name, role, count) in enumerate(
            zip(self._names, self.roles, self.counts, strict=True)
        ):
            share = percent(count / self.counts.sum())
            text = f"{count:,} row{'s' * bool(count != 1)} ({share})"
            label = "" if self.labels is None else cell(self.labels[i], 40)
            text, color = ("", OPPOSES) if role == "criticism" else (text, SUPPORTS)
            groups[role].append(
                Line(f"row {cell(name, 20)}", label, text, count, color, i)
            )
        return draw(
            [Group(lines, _HEADINGS[role]) for role, lines in groups.items()],
            [self.rows],
            view,
            "stands for",
            "Each pick stands for the training rows nearest to it"
            + ". The prototypes represent the criticisms badly"
            * ("criticism" in groups),
            ax,
        )
