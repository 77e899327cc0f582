"""What to tell a user whose rows, labels or weights did not train a tree model."""

from enum import Enum

_PASS_ROWS = (
    "Pass fit the rows that it was trained on, prepared in the same way. A search "
    "passes folds, so give it an unfitted model."
)
_PASS_WEIGHTS = "Pass fit the sample_weight that it was trained with."
_OFFSETS = "A custom objective, or an offset such as base_margin, has this effect too."


class Mismatch(Enum):
    """A way in which the leaves contradict what `fit` was given, and its remedy."""

    ROWS = "do not hold these rows", _PASS_ROWS
    ROWS_OR_WEIGHTS = (
        "do not hold these rows with this sample_weight",
        f"{_PASS_ROWS} If it was trained with a sample_weight, pass that too.",
    )
    ROWS_OR_LABELS = (
        "do not hold these rows with these labels",
        f"{_PASS_ROWS} Check that y is in the order of X.",
    )
    ORDER = (
        "do not hold these rows in this order",
        "It chose rows by position, so pass fit X and y in the order of training.",
    )
    LABELS = (
        "were fitted to other labels",
        "Pass fit the y that it was trained on, in the order of X.",
    )
    LABELS_OR_OFFSETS = (
        "were fitted to other labels",
        f"Pass fit the y that it was trained on. {_OFFSETS}",
    )
    LABELS_OR_WEIGHTS = (
        "were fitted to other labels, or with another sample_weight",
        "Pass fit the y and the sample_weight that it was trained with.",
    )
    WEIGHTS = "were fitted with another sample_weight", _PASS_WEIGHTS
    MISSING_WEIGHTS = "were fitted with a sample_weight that is missing", _PASS_WEIGHTS
    SPURIOUS_WEIGHTS = (
        "were fitted without a sample_weight",
        "Call fit without one, or train the model with it.",
    )
    LATER_ROUNDS = (
        "fit these rows in its first round, but not in later ones",
        "If it was trained further on other data or with other settings, train it "
        "in one run.",
    )

    def message(self, name: str) -> str:
        """Word the doubt about the model called `name`."""
        finding, remedy = self.value
        return f"The leaves of {name} {finding}, so influences will be wrong. {remedy}"
