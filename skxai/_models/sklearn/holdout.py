"""The validation split that scikit-learn's early stopping makes."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split

from ..._utils.typing import Array


def without_validation_rows(
    labels: Array, fraction: float, seed: Any, *, stratify: bool, n_draws: int = 0
) -> Array | None:
    """Mask the rows that were trained on, or return None if the split was unseeded.

    `n_draws` uniform numbers came from the generator before the split did.
    """
    if not isinstance(seed, Integral):
        return None
    rng = np.random.RandomState(int(seed))
    rng.uniform(size=n_draws)
    _, held_out = train_test_split(
        np.arange(len(labels)),
        test_size=fraction,
        stratify=labels if stratify else None,
        random_state=rng,
    )
    return ~np.isin(np.arange(len(labels)), held_out)
