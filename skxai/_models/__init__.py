"""The only code that looks inside a user's model."""

from pkgutil import resolve_name

from .._utils.typing import Estimator, Rows
from .base import Model
from .compose.pipeline import split_pipeline
from .copying import is_function
from .function import FunctionModel

__all__ = ["Model", "adapt", "adapter_for"]

#: For each library, the adapters to ask whether they handle one of its models, in
#: order. A library's adapters are imported when one of its models is first met.
_ADAPTERS = {
    "skorch": ["torch.net:NetModel"],
    "catboost": ["boosting.catboost:CatBoostModel"],
    "lightgbm": ["boosting.lightgbm:LightGBMModel"],
    "xgboost": ["boosting.xgboost:XGBoostModel"],
    "skxai": ["boosting.lightgbm:LightGBMModel", "boosting.xgboost:XGBoostModel"],
    "sklearn": [
        "sklearn.linear:PlainLinearModel",
        "sklearn.linear:ConvexLinearModel",
        "sklearn.linear:LinearClassifier",
        "sklearn.kernel:KernelModel",
        "sklearn.svm:SupportVectorClassifier",
        "sklearn.naive_bayes:CountingModel",
        "sklearn.naive_bayes:CategoricalModel",
        "sklearn.mlp:MLPModel",
        "sklearn.forest:ForestModel",
        "sklearn.branches:BaggedTrees",
        "sklearn.branches:AdaBoostedTrees",
        "boosting.sklearn:GradientBoostingModel",
        "boosting.sklearn:HistGradientBoostingModel",
        "sklearn.unsupervised:ClusterModel",
        "sklearn.unsupervised:OutlierModel",
        "compose.thresholds:ThresholdModel",
        "compose.calibration:CalibratedModel",
        "compose.ensembles:VotingModel",
        "compose.ensembles:OneVsRestModel",
        "compose.ensembles:StackingModel",
        "compose.ensembles:TransformedTargetModel",
    ],
}


def adapter_for(estimator: Estimator) -> type[Model]:
    """Look up the adapter of a final estimator. A plain `Model` can only be called."""
    if is_function(estimator):
        return FunctionModel
    libraries = {cls.__module__.partition(".")[0] for cls in type(estimator).__mro__}
    adapters = (
        resolve_name(f"{__name__}.{name}")
        for library, names in _ADAPTERS.items()
        if library in libraries
        for name in names
    )
    return next((adapter for adapter in adapters if adapter.handles(estimator)), Model)


def adapt(
    estimator: Estimator,
    X: Rows,
    batch_size: int | None = None,
    output_index: int | None = None,
) -> tuple[Model, Rows]:
    """Return the adapter for a fitted estimator, and `X` as its last step gets it."""
    steps, final = split_pipeline(estimator, output_index)
    model = adapter_for(final)(steps, final, batch_size, output_index)
    inputs = model.prepare(X)
    model.inspect(inputs)
    return model, inputs
