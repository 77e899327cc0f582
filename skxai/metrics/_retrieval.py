"""How specific the training rows are that an explainer retrieves."""

from collections.abc import Callable
from copy import copy
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._models.compose.pipeline import find_explainer
from .._results.display import materialise
from .._utils.rows import as_rows, n_rows, take
from .._utils.sklearn_private import Interval, validate_params
from .._utils.typing import Array, Estimator, Rows
from ._perturbation import Perturbation

_COUNT = [Interval(Integral, 1, None, closed="left")]
_ROWS_FOR_SPREAD = 300


@validate_params(
    {
        "k": _COUNT,
        "n_queries": _COUNT,
        "noise": [Interval(Real, 0, None, closed="left")],
        "perturb": [callable, None],
        "random_state": ["random_state"],
    },
    prefer_skip_nested_validation=True,
)
def hit_rate(
    explainer: Estimator,
    X: Rows = None,
    y: Rows = None,
    *,
    k: int = 3,
    n_queries: int = 300,
    noise: float = 0.01,
    perturb: Callable[[Rows], Rows] | None = None,
    random_state: Any = 0,
) -> float:
    """Return the share of perturbed training rows that are traced to their source.

    Plain nearest neighbours pass this test under noise, so it is a check and no
    proof of quality. It can be the `scoring` of a search.

    Parameters
    ----------
    explainer : example explainer, Pipeline or search
        Fitted. The queries are made from its own training rows.
    X, y : ignored
        Present so that this is a scorer.
    k : int, default=3
        The source must be among this many supporting rows.
    n_queries : int, default=300
        The most training rows to draw.
    noise : float, default=0.01
        The default perturbation. Numbers get Gaussian noise of this many of their
        column's or pixel's standard deviations, sparse rows on their stored entries
        only. Integers, booleans and dates are then rounded at random to values that
        the data holds. This share of a category's cells is drawn again. Texts lose
        this share of their words, and one at least.
    perturb : callable, optional
        Maps the drawn rows to their perturbed copies, in place of `noise`.
    random_state : int, RandomState or None, default=0
        Seeds the draw and the noise.

    Returns
    -------
    float

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from skxai import KSDExplainer
    >>> from skxai.metrics import hit_rate
    >>> explainer = KSDExplainer(GaussianNB()).fit(*load_wine(return_X_y=True))
    >>> 0 < hit_rate(explainer, noise=1) < hit_rate(explainer)
    True
    """
    explainer, _ = find_explainer(explainer, None)
    check_is_fitted(explainer)
    rng = check_random_state(random_state)
    order = rng.permutation(n_rows(explainer.X_train_))
    sources = order[:n_queries]
    if perturb is None and noise:
        drawn = order[: max(n_queries, _ROWS_FOR_SPREAD)]
        add_noise = Perturbation(noise, rng)
        rows = add_noise(materialise(take(explainer.X_train_, drawn)))
        queries = take(rows, slice(n_queries))
        if not add_noise.is_possible:
            raise ValueError(
                "noise cannot change these training rows, which are all alike or are "
                "single words. Pass a function that changes them as perturb."
            )
    else:
        queries = materialise(take(explainer.X_train_, sources))
        queries = as_rows(perturb(queries)) if perturb else queries
        if n_rows(queries) != len(sources):
            raise ValueError(
                f"perturb turned {len(sources)} rows into {n_rows(queries)}."
            )
    return float((_supporters(explainer, queries, k) == sources[:, None]).any(1).mean())


@validate_params({"k": _COUNT}, prefer_skip_nested_validation=True)
def coverage(explainer: Estimator, X: Rows, y: Rows = None, *, k: int = 3) -> float:
    """Return the distinct training rows retrieved, over the `k` asked for each query.

    It is low for a method that explains everything by the same few rows. It falls
    as queries are added, so compare it only at one number of them. It can be the
    `scoring` of a search.

    Parameters
    ----------
    explainer : example explainer, Pipeline or search
        Fitted.
    X : array-like
        The queries.
    y : ignored
        The predicted class is explained.
    k : int, default=3
        The number of rows to retrieve for each query. Only supporting ones count.

    Returns
    -------
    float

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from skxai import KSDExplainer
    >>> from skxai.metrics import coverage
    >>> X, y = load_wine(return_X_y=True)
    >>> coverage(KSDExplainer(GaussianNB()).fit(X, y), X[[0, 0]])
    0.5
    """
    found = _supporters(*find_explainer(explainer, X), k)
    return len(np.unique(found[found >= 0])) / found.size


def _supporters(explainer: Estimator, X: Rows, k: int) -> Array:
    """Return each query's top `k` rows, with -1 for those that do not support it."""
    why = copy(explainer).set_params(top_k=k).explain(X)
    return np.where(why.scores > 0, why.indices, -1)
