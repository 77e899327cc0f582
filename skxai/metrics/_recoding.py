"""Whether queries can be mixed with training rows without changing what they mean."""

import numpy as np

from .._models import Model
from .._utils.rows import is_frame, n_rows, take
from .._utils.tables import concatenate, recoded_columns
from .._utils.typing import Array, Rows


def check_recoding(model: Model, X: Rows, known: Rows, targets: Array) -> None:
    """Refuse queries whose outputs change once they have the `known` rows' levels."""
    if not is_frame(X):
        return
    mixed = take(concatenate(known, X), slice(n_rows(known), None))
    if not (names := recoded_columns(X, mixed)):
        return
    own, found = (
        model.outputs(model.prepare(rows), targets[:, None]) for rows in (X, mixed)
    )
    if not np.allclose(own, found, rtol=1e-4, atol=1e-6 * np.abs(own).max()):
        raise ValueError(
            f"The queries' categories in {names} lack some of the training rows' "
            "levels, so their codes mean other levels, and the model reads those "
            "codes. Give the queries the training rows' dtypes, as in "
            "X.astype(X_train.dtypes)."
        )
