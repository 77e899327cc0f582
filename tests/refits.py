"""Real refits without one row: the oracle for influence."""

import numpy as np
from scipy.special import logit
from sklearn.base import clone, is_classifier

from skxai import InfluenceExplainer


def table(n_classes=0, n=240, width=6, seed=0, n_outputs=1):
    """Return training rows, their labels, and queries."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + 10, width))
    columns = []
    for _ in range(n_outputs):
        noisy = X[:, :3] @ rng.normal(size=(3, max(n_classes, 1)))
        noisy += rng.normal(size=noisy.shape)
        columns.append(noisy.argmax(axis=1) if n_classes else np.exp(noisy[:, 0] / 3))
    y = np.column_stack(columns) if n_outputs > 1 else columns[0]
    return X[:n], y[:n], X[n:]


def explained(model, X, labels, units, output=None):
    """Ask the model itself for the quantity that `units` names."""
    if not is_classifier(model):
        values = model.predict(X)
        return values if output is None else values[:, output]
    has_proba = "decision value" not in units
    values = model.predict_proba(X) if has_proba else model.decision_function(X)
    classes = model.classes_
    if isinstance(values, list):
        values, classes = values[output], classes[output]
    elif output is not None:
        values, classes = values[:, output], [0, 1]
    if values.ndim == 1:
        values = np.column_stack([has_proba - values, values])
    values = values[np.arange(len(labels)), np.searchsorted(classes, labels)]
    return logit(values) if "log-odds" in units else values


def relative_error(explainer, queries, refit, n_rows=8):
    """Compare the scores of the most influential rows with ``refit(row)``."""
    scores, labels = explainer.transform(queries), explainer.explain(queries).labels
    rows = np.argsort(-np.abs(scores).max(axis=0))[:n_rows]
    asked = queries, labels, explainer.units_, explainer.output_index
    before = explained(explainer.estimator_, *asked)
    real = np.transpose([before - explained(refit(row), *asked) for row in rows])
    return np.linalg.norm(scores[:, rows] - real) / np.linalg.norm(real)


class FoldColumn:
    """Folds that go by a row's values, so that removing one moves no other."""

    def get_n_splits(self, X=None, y=None, groups=None):
        return 3

    def split(self, X, y=None, groups=None):
        fold = (np.abs(np.asarray(X)[:, -1]) * 1e4).astype(int) % 3
        for k in range(3):
            yield np.flatnonzero(fold != k), np.flatnonzero(fold == k)


def refit_error(estimator, X, y, queries, weights=None, **options):
    """Explain a fitted model, and return its `relative_error` against clones."""

    def fit(keep):
        params = {} if weights is None else {"sample_weight": weights[keep]}
        return clone(estimator).fit(X[keep], y[keep], **params)

    positions = np.arange(len(y))
    explainer = InfluenceExplainer(fit(positions), **options).fit(X, y, weights)
    return relative_error(explainer, queries, lambda row: fit(positions != row))
