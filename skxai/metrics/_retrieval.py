"""How specific the training rows are that an explainer retrieves."""

from collections.abc import Callable, Mapping
from copy import copy
from numbers import Integral, Real
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils.sparsefuncs import mean_variance_axis
from sklearn.utils.validation import check_is_fitted

from .._models.wrappers import find_explainer
from .._results.display import materialise
from .._utils.rows import is_frame, n_rows, take
from .._utils.sklearn_private import Interval, validate_params
from .._utils.typing import Array, Estimator, Rows

_COUNT = [Interval(Integral, 1, None, closed="left")]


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
        The default perturbation. Floating-point columns get Gaussian noise of this
        many of their standard deviations, sparse rows on their stored entries only.
        Texts lose this share of their words, and one at least.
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
    sources = rng.permutation(n_rows(explainer.X_train_))[:n_queries]
    rows = materialise(take(explainer.X_train_, sources))
    queries = perturb(rows) if perturb else _jitter(rows, noise, rng)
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


def _jitter(X: Rows, noise: float, rng: np.random.RandomState) -> Rows:
    if isinstance(X, Mapping):
        return {key: _jitter(field, noise, rng) for key, field in X.items()}
    if sparse.issparse(X):
        X = X.astype(np.float64)
        spread = np.sqrt(mean_variance_axis(X, axis=0)[1])
        X.data += noise * spread[X.indices] * rng.normal(size=X.nnz)
        return X
    if is_frame(X):
        frame = nw.from_native(X)
        return frame.with_columns(
            frame.get_column(name)
            + _noise(frame.get_column(name).to_numpy(), noise, rng)
            for name, dtype in frame.schema.items()
            if dtype.is_float()
        ).to_native()
    if isinstance(next(iter(X)), str):
        return [_drop_words(text.split(), noise, rng) for text in X]
    if isinstance(X, np.ndarray) and X.dtype.kind == "f":
        return X + _noise(X, noise, rng)
    return X


def _noise(X: Array, noise: float, rng: np.random.RandomState) -> Array:
    spread = np.ma.masked_invalid(X).std(axis=0)
    return (noise * np.ma.filled(spread, 0) * rng.normal(size=X.shape)).astype(X.dtype)


def _drop_words(words: list[str], share: float, rng: np.random.RandomState) -> str:
    n_kept = max(1, len(words) - max(1, round(share * len(words))))
    return " ".join(words[i] for i in sorted(rng.permutation(len(words))[:n_kept]))
