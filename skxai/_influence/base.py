"""What the explainers that are judged by retraining have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from numbers import Integral

from sklearn.utils.validation import check_is_fitted

from .._base import ExampleExplainer
from .._models import Model
from .._models.capabilities import HasLayers, alternative
from .._models.copying import check_splits
from .._models.layers import LayerChoice, Network
from .._models.training import Training
from .._utils.sklearn_private import Interval
from .._utils.topk import check_finite
from .._utils.typing import Array, Rows
from ..metrics import linear_datamodeling_score
from .build import EngineBuilder
from .engine import Engine


class RetrainingExplainer(ExampleExplainer):
    """An example explainer whose scores come from an `Engine`."""

    _parameter_constraints = ExampleExplainer._parameter_constraints | {
        "n_subsets": [Interval(Integral, 3, None, closed="left")],
    }
    n_subsets: int
    target: str = "output"
    _engine: Engine

    @abstractmethod
    def _leaf_engine(self, model: Model, training: Training, target: str) -> Engine:
        """Return the engine of a model that holds no other."""

    def _describe(self, leaves: list[Engine]) -> None:
        """Set the fitted attributes that come from those engines."""
        if layers := [name for leaf in leaves for name in leaf.layers]:
            self.layers_ = list(dict.fromkeys(layers))

    def _make_engine(self, inputs: Rows, *, is_lenient: bool = False) -> Engine:
        if not is_lenient:
            check_splits(list(self.get_params(deep=False).values()))
        builder = EngineBuilder(self._leaf_engine, is_lenient=is_lenient)
        engine = builder.build(
            self._model,
            self.X_train_,
            inputs,
            self.y_train_,
            self._training_weights,
            self.target,
        )
        self.units_ = engine.units
        self._leaves = builder.leaves
        self._describe(builder.leaves)
        return engine

    def _rebuild(self) -> None:
        self._engine = self._make_engine(self._reopen(), is_lenient=True)

    def _check_network(self) -> None:
        """Refuse a model that is not one network."""
        if not isinstance(self._model, HasLayers):
            raise ValueError(
                f"{type(self).__name__} does not support {self._model.name}, which is "
                f"no neural network. {alternative(self._model)}"
            )

    def _network(
        self, model: Model, training: Training, layers: LayerChoice
    ) -> Network:
        assert isinstance(model, HasLayers)
        return model.network(training, layers)

    @property
    def _block_size(self) -> int:
        for leaf in self._leaves:
            leaf.prepare()
        return self._engine.block_size

    def _check_targets(self, targets: Array | None) -> None:
        if targets is None and self.target == "loss" and not self._model.is_classifier:
            raise ValueError('For a regressor, target="loss" needs the queries\' y.')

    def _score_tiles(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        self._check_targets(targets)
        return self._engine.scores(inputs, targets)

    def self_influence(self) -> Array:
        """Return each training row's score for itself, at its own label.

        This is the diagonal of ``transform(X_train, y_train)``. It is large for rows
        that the model had to memorise. For a booster that takes a pass for each row, so
        beyond about 20,000 rows and 100 trees it is estimated, to about 20%.

        Returns
        -------
        ndarray of shape (n_training_rows,)
        """
        check_is_fitted(self)
        return check_finite(self._engine.self_influence())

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
        return check_finite(self._engine.mislabel_scores())

    def _left_out_views(self) -> list[Array]:
        # In doubt, these may not be the rows that it would have to forget.
        is_sound = self._engine.forgets_labels and not self._engine.doubt
        return self._engine.left_out_views() if is_sound else []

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
