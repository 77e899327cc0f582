"""Seeing through Pipelines, searches, frozen estimators and one-model-per-output."""

from dataclasses import dataclass

from sklearn.compose import ColumnTransformer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..._utils.sklearn_private import BaseSearchCV
from ..._utils.typing import Estimator, Rows
from ..copying import thaw
from ..targets import check_output_index


@dataclass(frozen=True)
class ChooseOutput:
    """Stands among the steps for a wrapper that gave each column of `y` to one part."""

    output_index: int
    n_outputs: int

    def transform(self, X: Rows) -> Rows:
        """Return `X`."""
        return X


def flatten(estimator: Estimator) -> list[Estimator]:
    """List the steps of a fitted `estimator`, samplers included."""
    estimator = thaw(estimator)
    if isinstance(estimator, BaseSearchCV):
        check_is_fitted(estimator)
        if not estimator.refit:
            raise ValueError("The search has refit=False, so it holds no fitted model.")
        return flatten(estimator.best_estimator_)
    if not isinstance(estimator, Pipeline):
        return [] if estimator in (None, "passthrough") else [estimator]
    *before, last = (part for _, part in estimator.steps)
    # A frozen transformer stays so, which tells that the Pipeline never fitted it.
    steps = [flatten(part) if thaw(part) is part else [part] for part in before]
    return [step for group in (*steps, flatten(last)) for step in group]


def split_pipeline(
    estimator: Estimator, output_index: int | None
) -> tuple[list[Estimator], Estimator]:
    """Return a fitted estimator's preprocessing, and the model of the chosen output."""
    *steps, final = flatten(estimator)
    is_one_per_output = isinstance(
        final, MultiOutputClassifier | MultiOutputRegressor
    ) or (isinstance(final, OneVsRestClassifier) and final.multilabel_)
    if output_index is None or not is_one_per_output:
        return steps, final
    check_output_index(output_index, len(final.estimators_))
    *inner, last = flatten(final.estimators_[output_index])
    return [*steps, ChooseOutput(output_index, len(final.estimators_)), *inner], last


def unused_columns(steps: list[Estimator]) -> set[int]:
    """Return the positions of the raw columns that the preprocessing drops at once."""
    first = thaw(steps[0]) if steps else None
    if not isinstance(first, ColumnTransformer):
        return set()
    positions = first._transformer_to_input_indices
    used = (positions[name] for name, part, _ in first.transformers_ if part != "drop")
    return set(range(first.n_features_in_)).difference(*used)


def find_explainer(obj: Estimator, X: Rows) -> tuple[Estimator, Rows]:
    """Return the explainer in a Pipeline or search, and `X` as it would get it."""
    for step in flatten(obj):
        if hasattr(step, "explain"):
            return step, X
        if X is not None and hasattr(step, "transform"):
            X = step.transform(X)
    raise TypeError(
        f"This {type(obj).__name__} holds no explainer. Wrap the model in one first, "
        "as in KSDExplainer(model).fit(X_train, y_train)."
    )
