"""Where sample weights go inside a nested estimator.

Requests made for metadata routing stay with an estimator, but the switch that turns
routing on is the process's. So what happened in training is read from the requests.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn import config_context, get_config
from sklearn.compose import TransformedTargetRegressor
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline

from ..._utils.sklearn_private import BaseSearchCV
from ..._utils.typing import Array, Estimator
from ..copying import nested


def _request(estimator: Estimator) -> Any:
    """Return what `set_fit_request` was told of sample_weight, or None."""
    requests = getattr(estimator, "__dict__", {}).get("_metadata_request")
    return getattr(getattr(requests, "fit", None), "requests", {}).get("sample_weight")


def requests_weights(estimator: Estimator) -> bool:
    """Tell whether any part asked routing for weights."""
    return any(map(_request, nested(estimator)))


def declines_weights(estimator: Estimator) -> bool:
    """Tell whether it asked routing for none."""
    return _request(estimator) is False


@contextmanager
def weight_params(
    estimator: Estimator, weights: Array | None
) -> Iterator[dict[str, Any]]:
    """Give the arguments of `fit` that take weights to the last step, while they do."""
    if weights is None:
        yield {}
    elif get_config()["enable_metadata_routing"] or requests_weights(estimator):
        with config_context(enable_metadata_routing=True):
            yield {"sample_weight": weights}
    else:
        yield {f"{_prefix(estimator)}sample_weight": weights}


def _prefix(estimator: Estimator) -> str:
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{_prefix(last)}"
    if isinstance(estimator, TransformedTargetRegressor):
        return _prefix(estimator.regressor)
    if isinstance(
        estimator, BaseSearchCV | MultiOutputClassifier | MultiOutputRegressor
    ):
        return _prefix(estimator.estimator)
    return ""
