"""The result of explaining a validation metric by training rows, or groups of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.rows import take
from .._utils.typing import Array, Rows
from . import display
from .base import Result
from .drawing import OPPOSES, SUPPORTS, Group, Line, View, draw

_SHOWN_AT_EACH_END, _PRINTED_AT_EACH_END = 10, 5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MetricInfluence(Result):
    """The effect of each training row, or of each group, on a validation metric.

    Attributes
    ----------
    scores : ndarray of shape (n_training_rows,) or (n_groups,)
        The loss without the row or group minus the loss with it, so positive helps.
        Or the prediction with it minus the prediction without it.
    groups : ndarray of shape (n_groups,) or None
        The sorted labels of the groups.
    metric : str
        What was measured, such as ``"mean log loss"``.
    value : float
        The metric, for the model as it is.
    units : str
        What a score measures.
    """

    scores: Array
    groups: Array | None
    metric: str
    value: float
    units: str
    _is_loss: bool
    #: Finds the harmful rows, until it has. None for a metric that cannot judge them.
    _harmful: Callable[[], Array] | Array | None
    #: Each training row's group, name and label.
    _members: Array
    _names: Sequence[Any] | None
    _labels: Array
    #: The rows at the two ends of the ranking. No others are kept.
    _rows: Rows
    #: A table's columns, from the one that matters most.
    _ranking: Iterable[str]

    @classmethod
    def _from_training(cls, X: Rows, **fields: Any) -> "MetricInfluence":
        rows = None
        if fields["groups"] is None:
            ends = _ends(fields["scores"], _SHOWN_AT_EACH_END)
            rows = display.materialise(take(X, ends))
        return cls(_names=display.row_names(X), _rows=rows, **fields)

    @property
    def harmful(self) -> Array:
        """The positions of the training rows that are worth dropping, worst first.

        They are only as many as lowered the loss, beyond chance, on validation rows
        that did not choose them. That takes up to 30 retrainings, which happen when
        this is first read, or the result is saved. It is empty unless the metric is a
        loss on given labels, with no negative weight.
        """
        if callable(self._harmful):
            object.__setattr__(self, "_harmful", self._harmful())
        is_found = isinstance(self._harmful, np.ndarray)
        return np.asarray(self._harmful if is_found else [], dtype=np.intp)

    def _dump(self) -> dict[str, Any]:
        found = None if self._harmful is None else self.harmful
        return super()._dump() | {"_harmful": found}

    def _name(self, position: int) -> Any:
        return position if self._names is None else self._names[position]

    def to_frame(self) -> Any:
        """Return a pandas table with a line for each row or group, lowest score first.

        Its columns are ``row`` (a pandas index label, or else a position) and
        ``row_label``, or ``group`` and ``n_rows``. Then come ``score`` and ``harmful``.
        Its index is the position in `scores`.
        """
        n = len(self.scores)
        if self.groups is None:
            table = {"row": list(map(self._name, range(n))), "row_label": self._labels}
        else:
            table = {"group": self.groups, "n_rows": np.bincount(self._members)}
        is_harmful = np.isin(np.arange(n), self._members[self.harmful])
        frame = require("pandas", extra="plot").DataFrame(
            table | {"score": self.scores, "harmful": is_harmful}
        )
        return frame.sort_values("score", kind="stable")

    def _lines(self, at_each_end: int) -> list[Line]:
        """Return the lowest and the highest, each placed among those that are kept."""
        kept = _ends(self.scores, _SHOWN_AT_EACH_END)
        lines = []
        for slot in _ends(self.scores[kept], at_each_end):
            score = self.scores[i := kept[slot]]
            if self.groups is None:
                name = f"row {display.cell(self._name(int(i)), 20)}"
                label = display.cell(self._labels[i], 40)
            else:
                name, label = display.cell(self.groups[i], 30), ""
            color = SUPPORTS if score > 0 else OPPOSES
            lines.append(Line(name, label, f"{score:+.3g}", score, color, slot))
        return lines

    def _content(self) -> Rows:
        """Return what to show of the rows or groups that are kept."""
        if self.groups is None:
            return self._rows
        kept = _ends(self.scores, _SHOWN_AT_EACH_END)
        return {"rows": np.bincount(self._members)[kept]}

    def plot(
        self,
        *,
        columns: Sequence[str] | None = None,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the ten rows or groups at each end of the ranking.

        Parameters
        ----------
        columns : sequence of str, optional
            A table's columns to show. By default, those that matter most to the model.
        image_shape : tuple of int, optional
            The shape of one image, where images are held as flat rows.
        channel_axis : {0, -1}, optional
            The axis of one image that holds its channels, if that is ambiguous.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure of a fitting size.

        Returns
        -------
        matplotlib.axes.Axes
        """
        lines = self._lines(_SHOWN_AT_EACH_END)
        view = View(columns, image_shape, channel_axis, self._ranking)
        if self.groups is not None:
            view = View(None, None, None)
        sides = (
            "hurt, and blue help" if self._is_loss else "lower it, and blue raise it"
        )
        title = f"{self._about()}.\nOrange {sides}"
        return draw([Group(lines)], [self._content()], view, "score", title, ax)

    def _about(self) -> str:
        return f"The {self.metric} is {self.value:.4g}. Scores: {self.units}"

    def _title(self) -> str:
        kind = "training rows" if self.groups is None else "groups"
        title = f"MetricInfluence of {len(self.scores)} {kind}. {self._about()}."
        if isinstance(self._harmful, np.ndarray):
            title += f" Rows worth dropping: {len(self._harmful) or 'none'}."
        return title

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        content = display.summaries(self._content(), width, self._ranking)
        header = ["", "label", "score", ""]
        if self.groups is not None:
            header = ["group", "", "score", "rows"]
        yield [header] + [
            [line.name, line.label, line.score_text, content[line.position]]
            for line in self._lines(_PRINTED_AT_EACH_END)
        ]


def _ends(scores: Array, at_each_end: int) -> Array:
    """Return the positions of the lowest and the highest scores, in rising order."""
    order = np.argsort(scores, kind="stable")
    return np.delete(order, slice(at_each_end, -at_each_end))
