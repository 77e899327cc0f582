"""What a Pipeline's last step was trained on, by running the steps as `fit` did.

A sampler acts in training alone, and a cross-fitted encoder gives other values there
than its `transform` does. The last step's own proof then checks the replay.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from ..._utils.cache import key_of
from ..._utils.randomness import kept_random_state
from ..._utils.rows import as_rows, dense, n_rows, spaced, take
from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..copying import nested, replaced
from ..targets import as_labels
from ..training import NotReplayableError, Training
from .pipeline import ChooseOutput
from .provenance import selection, trace_sources
from .recording import is_cross_fitted, is_sampler, is_seeded, recorded


def as_given(model: Model, inputs: Rows, labels: Array, weights: Array) -> Training:
    """Return the training that took place if every step did as it does later."""
    if any(isinstance(step, ChooseOutput) for step in model.steps):
        labels = model.targets.column(labels)
    return Training(inputs, labels, model.encode(labels), weights)


def recover(model: Model, X: Rows, inputs: Rows, y: Array, weights: Array) -> Training:
    """Return the last step's training, replaying the steps known to need it."""
    if any(is_sampler(s) or is_cross_fitted(s) for s in nested(model.steps)):
        return replay(model, X, y, weights)
    return as_given(model, inputs, y, weights)


def replay(
    model: Model, X: Rows, y: Array, weights: Array, *, every_step: bool = False
) -> Training:
    """Recover the last step's training from the user's rows.

    With `every_step`, each transformer is fitted again to see if it is cross-fitted.
    """
    sources, names = sparse.eye_array(len(y), format="csr"), []
    # The user has seen the steps' warnings, when they were first fitted.
    with kept_random_state(), warnings.catch_warnings(action="ignore"):
        for step in model.steps:
            if isinstance(step, ChooseOutput):
                y = y[:, step.output_index]
            elif is_sampler(step):
                X, y, shares = _resample(step, as_rows(X), y)
                sources = shares @ sources
                names.append(type(step).__name__)
            else:
                swap = partial(_as_in_training, y, names, every_step)
                X = _with_transformers(step, swap).transform(X)
    inputs = replaced(model, steps=[]).prepare(X)
    return Training(
        inputs, y, model.encode(y), sources @ weights, sources, replayed=tuple(names)
    )


def _with_transformers(step: Estimator, swap: Callable[[Any], Any]) -> Estimator:
    """Copy a fitted step, with `swap` of each transformer inside in its place."""
    for kind, field in (
        (Pipeline, "steps"),
        (FeatureUnion, "transformer_list"),
        (ColumnTransformer, "transformers_"),
    ):
        if isinstance(step, kind):
            parts = [
                (name, _with_transformers(part, swap), *columns)
                for name, part, *columns in getattr(step, field)
            ]
            return replaced(step, n_jobs=1, **{field: parts})
    return swap(step)


def _as_in_training(
    y: Array, names: list[str], every_step: bool, step: Estimator
) -> Estimator:
    """Return a transformer that gives what `step` gave, and notes it in `names`."""
    is_suspect = every_step and hasattr(step, "fit_transform")
    if isinstance(step, FrozenEstimator) or not (is_cross_fitted(step) or is_suspect):
        return step

    def transform(X: Rows) -> Rows:
        if (output := recorded(step, y)) is None:
            twin = clone(step)
            output = twin.fit_transform(X, y)
            if _are_close(output, twin.transform(X)):
                return step.transform(X)
            if not is_seeded(step) and key_of(output) != key_of(
                twin.fit_transform(X, y)
            ):
                raise _unseeded(step)
        names.append(type(step).__name__)
        return output

    return replaced(step, transform=transform)


def _are_close(A: Rows, B: Rows) -> bool:
    rows = spaced(n_rows(A), 256)
    a, b = (dense(take(as_rows(X), rows)) for X in (A, B))
    if a.dtype.kind != "f":
        return np.array_equal(a.astype(str), b.astype(str))
    return np.allclose(a, b, rtol=1e-5, atol=1e-6 * np.nanmax(abs(a)), equal_nan=True)


def _resample(sampler: Estimator, X: Rows, y: Array) -> tuple[Rows, Array, Matrix]:
    """Return what a sampler passed on, and each row's shares in the rows it got."""
    kept = getattr(sampler, "sample_indices_", None)
    if kept is not None and kept.max() >= len(y):
        raise NotReplayableError(
            f"{type(sampler).__name__} was fitted on more than the {len(y)} rows given "
            "to fit. Pass the whole training set or, in a search, an unfitted model."
        )
    if kept is not None and getattr(sampler, "shrinkage", None) is None:
        return take(X, kept), y[kept], selection(kept, len(y))
    if (output := recorded(sampler, y)) is None:
        twin = clone(sampler)
        output = twin.fit_resample(X, y)
        if not is_seeded(sampler) and key_of(output) != key_of(twin.fit_resample(X, y)):
            raise _unseeded(sampler)
    rows, labels = as_rows(output[0]), as_labels(output[1])
    if kept is not None:
        return rows, labels, selection(kept, len(y))
    return rows, labels, trace_sources(sampler, X, y, rows, labels)


def _unseeded(step: Estimator) -> NotReplayableError:
    # From scikit-learn 1.9, TargetEncoder takes its seed through its splitter.
    by_splitter = getattr(step, "random_state", None) == "deprecated"
    seed = (
        "cv=KFold(5, shuffle=True, random_state=0)" if by_splitter else "a random_state"
    )
    return NotReplayableError(
        f"{type(step).__name__} acted at random in training and has no integer seed, "
        f"so it cannot be replayed. Give it {seed} and train again, or pass the "
        "unfitted model, clone(model), which fit trains on record."
    )
