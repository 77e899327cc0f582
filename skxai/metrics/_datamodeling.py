"""How well an explainer's scores predict real retraining."""

from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._models import Model, adapt
from .._models.compose.pipeline import find_explainer
from .._models.compose.replay import recover
from .._models.compose.weights import weight_params
from .._models.training import Training
from .._utils.cache import cached
from .._utils.parallel import map_blocks
from .._utils.rows import as_rows, take
from .._utils.sklearn_private import Interval, validate_params
from .._utils.typing import Array, Estimator, Rows


@validate_params(
    {
        "n_subsets": [Interval(Integral, 3, None, closed="left")],
        "fraction": [Interval(Real, 0, 1, closed="neither")],
        "random_state": ["random_state"],
    },
    prefer_skip_nested_validation=True,
)
def linear_datamodeling_score(
    explainer: Estimator,
    X: Rows,
    y: Rows = None,
    *,
    n_subsets: int = 30,
    fraction: float = 0.5,
    memory: Any = None,
    n_jobs: int | None = None,
    random_state: Any = 0,
) -> float:
    """Return the rank correlation between summed scores and real retraining (LDS).

    The final estimator is trained afresh on random subsets of the explainer's rows,
    with the preprocessing and any resampling held fixed. For each query, the sum of a
    subset's scores is compared with the output of that subset's model. The result is
    the mean Spearman correlation, as defined by Park et al. (TRAK, ICML 2023).

    Parameters
    ----------
    explainer : example explainer, Pipeline or search
        Fitted.
    X : array-like
        The queries.
    y : array-like of shape (n_queries,), optional
        Used only for a regressor's loss. The predicted class is explained.
    n_subsets : int, default=30
        The number of models to train.
    fraction : float, default=0.5
        The share of each class's rows in a subset.
    memory : str or joblib.Memory, optional
        Caches the models' outputs, for other explainers of the same model and rows.
    n_jobs : int, optional
        The number of models to train at once.
    random_state : int, RandomState or None, default=0
        Seeds the subsets, and models that have no seed of their own.

    Returns
    -------
    float
        Between -1 and 1. Scores that mean nothing give 0.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from skxai import InfluenceExplainer
    >>> from skxai.metrics import linear_datamodeling_score
    >>> X, y = load_diabetes(return_X_y=True)
    >>> explainer = InfluenceExplainer(Ridge(alpha=0.01)).fit(X[:400], y[:400])
    >>> linear_datamodeling_score(explainer, X[400:]) > 0.9
    True
    """
    explainer, X = find_explainer(explainer, X)
    check_is_fitted(explainer)
    rows, labels = explainer.X_train_, explainer.y_train_
    model, inputs = adapt(
        explainer.estimator_, rows, explainer.batch_size, explainer.output_index
    )
    on_loss = getattr(explainer, "target", None) == "loss" and not model.is_classifier
    scores = np.asarray(explainer.transform(X, y if on_loss else None))

    is_weighted = explainer.sample_weight_ is not None
    weights = explainer.sample_weight_ if is_weighted else np.ones(len(labels))
    training = recover(model, rows, inputs, labels, weights)
    rng = check_random_state(random_state)
    groups = model.encode(labels) * model.is_classifier
    subsets = np.array([_subset(groups, fraction, rng) for _ in range(n_subsets)])
    seeds, queries = rng.randint(2**31 - 1, size=n_subsets), model.prepare(as_rows(X))
    job = training, is_weighted, queries, model.predict(queries)

    def retrain() -> Array:
        run = partial(_retrained_outputs, model, *job)
        found = map_blocks(
            run, subsets, seeds, size=1, n_jobs=n_jobs, prefer="processes"
        )
        return np.array(list(found))

    outputs = cached(memory, retrain, model.fingerprint(), subsets, seeds, job)
    if on_loss:
        outputs = -np.abs(outputs - model.encode(y))
    return mean_spearman(subsets @ scores.T, outputs)


def mean_spearman(A: Array, B: Array) -> float:
    """Return the mean rank correlation of paired columns. A constant one gives 0."""
    A, B = (rankdata(values, axis=0) - (len(values) + 1) / 2 for values in (A, B))
    norms = np.linalg.norm(A, axis=0) * np.linalg.norm(B, axis=0)
    return float(np.mean((A * B).sum(axis=0) / np.where(norms > 0, norms, 1)))


def _subset(groups: Array, fraction: float, rng: np.random.RandomState) -> Array:
    """Draw a mask with the same share of each group, so that no class is lost."""
    mask = np.zeros(len(groups), dtype=bool)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        mask[rng.permutation(rows)[: max(1, round(fraction * len(rows)))]] = True
    return mask


def _retrained_outputs(
    model: Model,
    training: Training,
    is_weighted: bool,
    queries: Rows,
    explained: Array,
    subset: Array,
    seed: Array,
) -> Array:
    """Return the queries' outputs from a model trained on one subset alone."""
    kept = subset[0] if training.sources is None else training.sources @ subset[0] > 0.5
    rows = np.flatnonzero(kept)
    inputs, labels = take(training.inputs, rows), training.labels[rows]
    weights = training.weights[rows] if is_weighted else None
    with weight_params(model.estimator, weights) as params:
        twin = model.retrained(inputs, labels, int(seed[0]), **params)
    return twin.outputs(queries, explained[:, None], "margin")[:, 0]
