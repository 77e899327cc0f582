"""Groups of training rows, such as sources, and how their effects can be afforded."""

import numpy as np

from .._models.targets import as_labels
from .._utils.typing import Array, Rows
from .retraining import NewtonSteps, Refit, Retrained, cheapest_exact


def encode_groups(groups: Rows, n: int) -> tuple[Array, Array]:
    """Return the sorted labels, and each training row's position among them."""
    if isinstance(groups, str):
        raise ValueError(f"groups takes the labels themselves, as in X[{groups!r}].")
    # NumPy would spread a tuple, such as (site, year), over columns.
    is_list = isinstance(groups, list) and any(isinstance(g, tuple) for g in groups[:1])
    labels = np.fromiter(groups, object) if is_list else as_labels(groups)
    if labels.shape != (n,):
        raise ValueError(
            f"groups needs one label for each of the {n} rows given to fit, but has "
            f"shape {labels.shape}."
        )
    try:
        names, members = np.unique(labels, return_inverse=True)
        if (names != names).any():
            raise TypeError
    except TypeError:
        raise ValueError(
            "groups has missing values, or labels of mixed types. Fill or convert them."
        ) from None
    if len(names) < 2:
        raise ValueError("groups has one label, and without it no row would be left.")
    return names, members


def for_groups(
    refit: Refit, newton: NewtonSteps | None, n_groups: int, max_refits: int
) -> Retrained:
    """Return the most exact way of retraining that `max_refits` allows."""
    if n_groups <= max_refits:
        return cheapest_exact(refit, newton)
    if newton is None:
        raise ValueError(
            f"{n_groups} groups would take as many refits of {refit.model.name}. Merge "
            "some of them, or raise max_refits."
        )
    return newton
