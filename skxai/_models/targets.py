"""What a model predicts: classes or a number, in one output or in one of several."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from .._utils.rows import as_rows, dense, n_rows
from .._utils.typing import Array, Rows
from .links import are_probabilities


def as_labels(y: Rows) -> Array:
    """Return `y` as an array of shape (n,), or (n, outputs) if it has several."""
    y = dense(y) if sparse.issparse(y) else np.asarray(as_rows(y))
    return y.reshape(-1) if y.size == len(np.atleast_1d(y)) else y.reshape(len(y), -1)


def for_each_row(y: Rows, X: Rows) -> Rows:
    """Repeat a single label for every row of `X`. Any other `y` comes back as it is."""
    is_container = hasattr(y, "__len__") or hasattr(y, "__array__")
    is_single = isinstance(y, str | bytes) or getattr(y, "ndim", is_container) == 0
    return np.full(n_rows(as_rows(X)), y) if is_single and y is not None else y


@dataclass(frozen=True)
class Targets:
    """Turns the user's labels into *targets*: positions in `classes`, or numbers."""

    #: The labels of the chosen output, in the order of its columns. None for numbers.
    classes: Array | None
    n_outputs: int = 1
    output_index: int | None = None
    #: Whether labels may also be given as positions in `classes`.
    accepts_positions: bool = False
    #: Whether they may be given as a probability for each class, as one-hot rows are.
    accepts_probabilities: bool = False
    #: Whether further columns may hold the labels of heads that only the loss reads.
    accepts_other_heads: bool = False

    def check_choice(self) -> None:
        """Refuse to guess which of several outputs is meant."""
        if self.output_index is None and self.n_outputs > 1:
            raise ValueError(
                f"The model has {self.n_outputs} outputs or labels. Choose the one to "
                f"explain with output_index, from 0 to {self.n_outputs - 1}."
            )

    def named(self, names: Sequence[Any] | Mapping[int, Any]) -> Self:
        """Return the targets with names for the classes 0, 1 and so on."""
        if isinstance(names, Mapping):
            names = [names[key] for key in sorted(names, key=int)]
        if self.classes is None:
            raise ValueError(
                "class_names is for a classifier, but the model gives one number for "
                "each row. A function must return one column for each class."
            )
        if self.classes.tolist() != list(range(len(self.classes))):
            raise ValueError(
                "class_names is for classes that are numbered from 0, but the model "
                f"has labels of its own, such as {self.classes.tolist()[-1]!r}."
            )
        if len(names) != len(self.classes):
            raise ValueError(
                f"The model has {len(self.classes)} classes, but class_names has "
                f"{len(names)} names."
            )
        # As strings they cannot be taken for positions. ImageNet has two "crane".
        counts = Counter(texts := [str(name) for name in names])
        unique = [f"{t} ({i})" if counts[t] > 1 else t for i, t in enumerate(texts)]
        return replace(self, classes=np.array(unique), accepts_positions=True)

    def are_probabilities(self, y: Array) -> bool:
        """Tell whether each row of `y` stands for a label by its probabilities."""
        return (
            self.accepts_probabilities
            and self.n_outputs == 1
            and self.classes is not None
            and y.shape[1:] == self.classes.shape
            and y.dtype.kind in "biuf"
            and are_probabilities(y.astype(float))
        )

    def column(self, y: Rows) -> Array:
        """Return the chosen output's labels, given those of all outputs or its own."""
        y = as_labels(y)
        if y.ndim == 1:
            return y
        if self.are_probabilities(y):
            return self.decode(y.argmax(axis=1))
        if self.accepts_other_heads and self.n_outputs == 1:
            return y[:, 0]
        if y.shape[1] != self.n_outputs:
            raise ValueError(
                f"y has shape {y.shape}, but the model has {self.n_outputs} "
                f"output{'s' * (self.n_outputs > 1)}."
            )
        self.check_choice()
        return y[:, self.output_index]

    def encode(self, y: Rows) -> Array:
        """Return the targets for labels `y`."""
        y = self.column(y)
        if self.classes is None:
            return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        targets = _find(y, self.classes)
        if (targets >= 0).all():
            return targets
        if self.accepts_positions and np.isin(y, range(len(self.classes))).all():
            return y.astype(np.intp)
        raise ValueError(
            f"y holds the unknown label {y[targets < 0].tolist()[0]!r}. The model's "
            f"classes are {self.classes.tolist()}."
        )

    def decode(self, targets: Array) -> Array:
        """Return the user's labels for `targets`."""
        return targets if self.classes is None else self.classes[targets]

    def training_labels(self, y: Rows) -> Array:
        """Check and copy the `y` that the model was trained on."""
        y = as_labels(y)
        if y.ndim == 1 and self.n_outputs > 1:
            raise ValueError(
                f"y has one column, but the model was trained on {self.n_outputs}. "
                "Pass fit all of them, or repeat the column if the outputs share it. "
                "output_index chooses the one to explain."
            )
        targets = self.encode(y)
        return np.array(self.decode(targets) if y.ndim == 1 else y)


def check_output_index(output_index: int | None, n_outputs: int) -> None:
    """Refuse an output that the model does not have."""
    if output_index is not None and output_index >= n_outputs:
        raise ValueError(
            f"output_index={output_index}, but the model has {n_outputs} "
            f"output{'s' * (n_outputs > 1)}. To explain one class of a classifier, "
            "pass it to explain as y."
        )


def _find(y: Array, classes: Array) -> Array:
    """Return each label's position in `classes`, or -1."""
    if y.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
        order = np.argsort(classes)
        found = order[np.searchsorted(classes[order[:-1]], y)]
        return np.where(classes[found] == y, found, -1)
    position = {label: i for i, label in enumerate(classes.tolist())}
    return np.array([position.get(label, -1) for label in y.tolist()], np.intp)
