"""How much two explanations of the same queries differ."""

from typing import Any

import numpy as np
from sklearn.metrics.pairwise import paired_cosine_distances

from .._utils.rows import as_rows, dense, is_frame
from .._utils.tables import column_names
from .._utils.typing import Array


def _values(explanation: Any) -> Any:
    if is_frame(explanation):  # whose columns are attributes too
        return explanation
    return getattr(explanation, "attribution", explanation)


def attribution_of(explanation: Any) -> Array:
    """Return the attributions in a result, or the array that was given for one."""
    attribution = np.asarray(dense(as_rows(_values(explanation))), np.float64)
    if not np.isfinite(attribution).all():
        raise ValueError("The attributions hold NaN or infinity.")
    return attribution


def attributions_of(explanation: Any) -> list[Array]:
    """Return each query's attributions, where their shapes may differ."""
    if isinstance(values := _values(explanation), list | tuple):
        return list(map(attribution_of, values))
    return list(attribution_of(values))


def _names(explanation: Any) -> list[Any] | None:
    if is_frame(explanation):
        return column_names(explanation)
    return getattr(explanation, "feature_names", None)


def in_order(attribution: Array, explanation: Any, names: list[Any] | None) -> Array:
    """Put an explanation's columns in the order of `names`, if it has those."""
    own = _names(explanation)
    if not own or not names or own == names or set(own) != set(names):
        return attribution
    return attribution[:, [own.index(name) for name in names]]


def explanation_distance(a: Any, b: Any, *, scale_free: bool = False) -> Array:
    """Return the distance between two explanations of each query.

    By default it is the mean squared difference of the attributions: the squared
    Frobenius distance of Kleinlein et al. (2022) for each pixel, averaged over classes.
    Any method that shrinks its attributions lowers that, so compare methods with
    ``scale_free=True``.

    Parameters
    ----------
    a, b : result of a LIME explainer, or array-like
        Attributions of one shape, with the queries along the first axis. Named columns
        are matched by name.
    scale_free : bool, default=False
        Whether to return one minus their correlation, from 0 to 2. Two constant
        attributions are then at distance 0, and a constant one is at 1 from any other.

    Returns
    -------
    ndarray of shape (n_queries,)

    Examples
    --------
    >>> from skxai.metrics import explanation_distance
    >>> explanation_distance([[1, 2, 3]], [[2, 4, 6]])
    array([4.66666667])
    >>> explanation_distance([[1, 2, 3]], [[2, 4, 6]], scale_free=True)
    array([0.])
    """
    if isinstance(getattr(a, "attribution", None), list):
        pairs = zip(attributions_of(a), attributions_of(b), strict=True)
        return np.array(
            [
                explanation_distance(u[None], v[None], scale_free=scale_free)[0]
                if u.size or v.size
                else 0.0
                for u, v in pairs
            ]
        )
    a, b = attribution_of(a), in_order(attribution_of(b), b, _names(a))
    if a.shape != b.shape or a.ndim < 2:
        raise ValueError(
            "a and b must have one shape, with a first axis for the queries, but have "
            f"shapes {a.shape} and {b.shape}."
        )
    if not scale_free:
        return np.square(a - b).reshape(len(a), -1).mean(axis=1)
    # Maps of several classes have shape (images, classes, height, width).
    n_maps = len(a) * (a.shape[1] if a.ndim == 4 else 1)
    maps = [x.reshape(n_maps, -1) for x in (a, b)]
    spans = [np.ptp(x, axis=1, keepdims=True) for x in maps]
    centred = [
        (x - x.mean(axis=1, keepdims=True)) / np.where(span > 0, span, np.inf)
        for x, span in zip(maps, spans, strict=True)
    ]
    one_is_constant = ((spans[0] > 0) != (spans[1] > 0)).ravel()
    distances = np.where(one_is_constant, 1, paired_cosine_distances(*centred))
    return distances.reshape(len(a), -1).mean(axis=1)
