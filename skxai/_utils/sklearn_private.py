"""Every private name that skxai takes from scikit-learn."""

from importlib import import_module

from sklearn.base import _fit_context as fit_context
from sklearn.calibration import _SigmoidCalibration as SigmoidCalibration
from sklearn.linear_model._base import LinearClassifierMixin
from sklearn.model_selection._search import BaseSearchCV
from sklearn.model_selection._split import GroupsConsumerMixin
from sklearn.neural_network._base import ACTIVATIONS, DERIVATIVES
from sklearn.utils import _safe_indexing as safe_indexing
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads as openmp_threads
from sklearn.utils._param_validation import (
    HasMethods,
    Interval,
    Options,
    RealNotInt,
    StrOptions,
    validate_params,
)
from sklearn.utils._set_output import _get_output_config as get_output_config
from sklearn.utils.validation import _check_sample_weight as check_sample_weight
from sklearn.utils.validation import _num_samples as num_samples

# Its type hints would make mypy take the rest of scikit-learn for typed.
array_api_compat = import_module("sklearn.externals.array_api_compat")

__all__ = [
    "ACTIVATIONS",
    "DERIVATIVES",
    "BaseSearchCV",
    "GroupsConsumerMixin",
    "HasMethods",
    "Interval",
    "LinearClassifierMixin",
    "Options",
    "RealNotInt",
    "SigmoidCalibration",
    "StrOptions",
    "array_api_compat",
    "check_sample_weight",
    "fit_context",
    "get_output_config",
    "num_samples",
    "openmp_threads",
    "safe_indexing",
    "validate_params",
]
