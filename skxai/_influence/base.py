"""What the explainers that are judged by retraining have in common."""

from collections.abc import Iterator
from numbers import Integral

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._base import ExampleExplainer
from .._models import Model
from .._models.layers import LayerChoice, is_network, network
from .._utils.sklearn_private import Interval
from .._utils.typing import Array, Rows
from ..metrics import linear_datamodeling_score
from .engine import Engine
from .gradients import TrainingGradients


class RetrainingExplainer(ExampleExplainer):
    """An example explainer whose scores come from an `Engine`."""

    _parameter_constraints = ExampleExplainer._parameter_constraints | {
        "n_subsets": [Interval(Integral, 3, None, closed="left")],
    }
    n_subsets: int
    _engine: Engine

    def _set_engine(self, engine: Engine) -> None:
        self._engine, self.units_ = engine, engine.units
        self._doubts.append(engine.doubt)
        self._rows_are_verified = engine.verifies_rows and not engine.doubt

    def _weights(self, model: Model, targets: Array) -> Array:
        """Return each row's weight in training, which is 0 if it was held out."""
        weights = (
            np.ones(len(targets))
            if self._sample_weight is None
            else self._sample_weight
        )
        mask = model.trained_rows(targets)
        if mask is not None:
            return weights * mask
        self._doubts.append(
            f"{model.name} held out rows for validation that cannot be told from the "
            "rest, so every row is scored as if it was trained on. Give the split an "
            "integer random_state, and pass fit the whole training set."
        )
        return weights

    @property
    def _query_bytes(self) -> float:
        return self._engine.query_bytes

    def _gradients(
        self,
        model: Model,
        inputs: Rows,
        targets: Array,
        weights: Array,
        layers: LayerChoice,
    ) -> TrainingGradients:
        net = network(model, inputs, layers)
        self.layers_ = net.names
        return TrainingGradients(net, inputs, targets, weights)

    def _check_model(self, model: Model) -> None:
        if not is_network(model):
            raise ValueError(
                f"{type(self).__name__} does not support {model.name}. It supports "
                "skorch nets, MLPClassifier, MLPRegressor, LogisticRegression, "
                "LinearRegression and Ridge."
            )

    def _check_targets(self, targets: Array | None) -> None:
        on_loss = getattr(self, "target", None) == "loss"
        if targets is None and on_loss and not self._model.is_classifier:
            raise ValueError('For a regressor, target="loss" needs the queries\' y.')

    def _score_tiles(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        self._check_targets(targets)
        return self._engine.scores(inputs, targets)

    def self_influence(self) -> Array:
        """Return each training row's score for itself, at its own label.

        This is the diagonal of ``transform(X_train, y_train)``. It is large for rows
        that the model had to memorise.

        Returns
        -------
        ndarray of shape (n_training_rows,)
        """
        check_is_fitted(self)
        return self._engine.self_influence()

    def mislabel_scores(self) -> Array:
        """Rank the training rows by how badly they would be fitted if left out.

        A network cannot be cheaply refitted, so for influence and TracIn this is minus
        the label's log-odds, or the squared error, averaged over copies or checkpoints.

        Returns
        -------
        ndarray of shape (n_training_rows,)
            Higher is more suspect.
        """
        check_is_fitted(self)
        return self._engine.mislabel_scores()

    def score(self, X: Rows, y: Rows = None) -> float:
        """Measure how well the scores predict real retraining.

        This is `skxai.metrics.linear_datamodeling_score`, with the explainer's
        `n_subsets`, `memory`, `n_jobs` and `random_state`.

        Parameters
        ----------
        X : array-like
            Queries, best held out from `fit`.
        y : array-like of shape (n_queries,), optional
            Used only for a regressor's loss. The predicted class is explained.

        Returns
        -------
        float
            A rank correlation. Higher is better.
        """
        check_is_fitted(self)
        return linear_datamodeling_score(
            self,
            X,
            y,
            n_subsets=self.n_subsets,
            memory=self.memory,
            n_jobs=self.n_jobs,
            random_state=self._seed,
        )
