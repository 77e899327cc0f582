"""What to do about the scores: which data to drop, and what would flip a prediction."""

from functools import partial
from numbers import Integral

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._models import Model
from .._models.copying import replaced
from .._models.refitting import held_in_refits, learns_its_objective
from .._results import FlippingRows, MetricInfluence
from .._utils.parallel import map_blocks
from .._utils.rows import as_rows, is_dataset, n_rows, take
from .._utils.sklearn_private import (
    Interval,
    RealNotInt,
    StrOptions,
    check_sample_weight,
    validate_params,
)
from .._utils.topk import check_finite
from .._utils.typing import Array, Rows
from .build import EngineBuilder
from .convex import ConvexEngine
from .engine import Engine
from .flipping import FlipSearch
from .groups import encode_groups, for_groups
from .harmful import Drops, halves
from .metric import Metric, choose_measure
from .network_explainer import NetworkExplainer
from .newton import is_penalised, is_smooth
from .retraining import NewtonSteps, Refit, TrainingSet, cheapest_exact

_REFITS = Interval(Integral, 1, None, closed="left")


class DecidingExplainer(NetworkExplainer):
    """An explainer that follows its scores up by retraining."""

    @validate_params(
        {"metric": [StrOptions({"loss", "prediction"})], "max_refits": [_REFITS]},
        prefer_skip_nested_validation=True,
    )
    def metric_influence(
        self,
        X: Rows,
        y: Rows = None,
        *,
        metric: str = "loss",
        sample_weight: Rows = None,
        groups: Rows = None,
        max_refits: int = 200,
    ) -> MetricInfluence:
        """Find each training row's, or group's, effect on a validation metric.

        All rows are scored by one solve, or one backward pass. Rows cover for one
        another, so a group's effect is not the sum of theirs. It comes from further
        Newton steps where those reach the refit, and otherwise from a real refit of
        the whole model, with its preprocessing.

        Parameters
        ----------
        X : array-like
            Validation rows, which the model was not trained on.
        y : label or array-like of shape (n_rows,), optional
            Their labels, or for ``"prediction"`` the class whose probability counts.
            By default a Dataset's own labels, or the predicted class. A regressor's
            loss needs it.
        metric : {"loss", "prediction"}, default="loss"
            ``"loss"`` scores the mean loss without the row minus that with it, so
            positive helps. ``"prediction"`` scores the mean prediction or probability
            with the row minus that without it. The result's `units` name the loss.
        sample_weight : array-like of shape (n_rows,), optional
            Makes the metric a weighted sum. ±1 / size on two subgroups gives their gap.
        groups : array-like of shape (n_training_rows,), optional
            A label, such as a source or a batch, for each row given to `fit`.
        max_refits : int, default=200
            The most groups to refit the model for. With more, a smooth convex model
            takes Newton steps with its preprocessing held fixed, and others refuse.

        Returns
        -------
        MetricInfluence

        Examples
        --------
        A quarter of the training rows came in other units.

        >>> import numpy as np
        >>> from sklearn.datasets import load_diabetes
        >>> from sklearn.linear_model import Ridge
        >>> from skxai import InfluenceExplainer
        >>> X, y = load_diabetes(return_X_y=True)
        >>> source = np.resize(["north", "south", "east", "west"], 300)
        >>> X[:300][source == "east"] *= 10
        >>> explainer = InfluenceExplainer(Ridge(alpha=0.1)).fit(X[:300], y[:300])
        >>> found = explainer.metric_influence(X[300:], y[300:], groups=source)
        >>> set(source[found.harmful].tolist())
        {'east'}
        """
        X = as_rows(X)
        X = take(X, np.arange(n_rows(X)))  # a copy, as `harmful` may be read later
        if y is None and metric == "loss" and is_dataset(X):
            check_is_fitted(self)
            y = self._model.labels_in(self._model.prepare(X))
        inputs, targets = self._prepare(X, y)
        measured = self._metric(inputs, targets, metric, sample_weight)
        refit, newton = self._for_refits(X, inputs), self._for_newton_steps(inputs)
        folds, members = (
            halves(measured.weights, self._seed),
            np.arange(len(refit.kept)),
        )
        names, retrained = None, cheapest_exact(refit, newton)
        if groups is not None:
            names, members = encode_groups(groups, len(members))
            retrained = for_groups(refit, newton, len(names), max_refits)
        drops = Drops(refit.training, retrained, measured, members, folds)
        if names is None:
            scores = measured.effects(self._engine, inputs, folds)
            caveats = self._engine.caveats
        else:
            scores = drops.group_effects(self.n_jobs, self.verbose)
            caveats = retrained.caveats

        # Only a loss on real labels says what is better.
        can_judge = y is not None and metric == "loss" and measured.weights.min() >= 0
        change = "rise" if measured.is_loss else "fall"
        change = f"its {change} without the {'row' if names is None else 'group'}"
        name = f"{'mean' if sample_weight is None else 'weighted'} {measured.name}"
        if y is None and self._model.is_classifier:
            name += " of the predicted classes"
        return MetricInfluence._from_training(
            self.X_train_,
            scores=check_finite(scores).sum(axis=0),
            groups=names,
            metric=name,
            value=measured.value(refit.respond(measured.method)),
            units=", ".join([change, *caveats]),
            _is_loss=measured.is_loss,
            _harmful=partial(drops.harmful, scores) if can_judge else None,
            _members=members,
            _ranking=self._ranked_columns() if names is None else (),
            _labels=self._model.targets.column(self.y_train_),
        )

    def _metric(
        self, inputs: Rows, targets: Array | None, metric: str, sample_weight: Rows
    ) -> Metric:
        model, n = self._model, n_rows(inputs)
        if targets is None and metric == "loss" and not model.is_classifier:
            raise ValueError('For a regressor, metric="loss" needs the rows\' y.')
        weights = np.full(n, 1 / n)
        if sample_weight is not None:
            weights = check_sample_weight(
                sample_weight, weights, dtype=np.float64, copy=True
            )
        return Metric(
            choose_measure(model, self._engine, metric),
            model.methods[-1],
            model.predict(inputs) if targets is None else targets,
            weights,
            is_loss=metric == "loss",
        )

    def _for_refits(self, X: Rows, inputs: Rows) -> Refit:
        """Return the model as it is, ready for real refits."""
        # The copy outlasts another `fit`, and a refit has no copies or index.
        plain = replaced(self, copies_=[], copies=None, index=False, verbose=0)
        training = TrainingSet(
            self._model,
            self.X_train_,
            self.y_train_,
            self.sample_weight_,
            held_in_refits(self.estimator_, self._model),
            plain._refitted_engine,
        )
        rows = np.arange(len(self.y_train_))
        engine = self._engine if self.target == "output" else None
        return Refit(training, X, self._seed, self._model, inputs, rows, engine)

    def _for_newton_steps(self, inputs: Rows) -> NewtonSteps | None:
        """Return the model as it is, ready for Newton steps if it can take them."""
        engine = self._engine
        if not (isinstance(engine, ConvexEngine) and is_smooth(engine.convex)):
            return None
        X = self._model.numeric(inputs)
        features = [own.features(X) for own in engine.convex.objectives]
        # A solver that stops short of the optimum would do so again.
        is_exact = is_penalised(engine.convex) and not (
            engine.doubt or engine.convex.stopped or learns_its_objective(self._model)
        )
        return NewtonSteps(engine.convex, engine.optima(), features, is_exact)

    def _refitted_engine(
        self, model: Model, X: Rows, y: Array, weights: Array | None
    ) -> Engine:
        weights = np.ones(len(y)) if weights is None else weights
        builder = EngineBuilder(self._leaf_engine)
        return builder.build(model, X, model.prepare(X), y, weights, "output")

    @validate_params(
        {
            "max_rows": [_REFITS, Interval(RealNotInt, 0, 1, closed="right")],
            "max_refits": [_REFITS],
        },
        prefer_skip_nested_validation=True,
    )
    def flipping_rows(
        self, X: Rows, *, max_rows: float = 0.8, max_refits: int = 40
    ) -> FlippingRows:
        """Find a few training rows without which each prediction changes.

        The rows that favour a prediction most are removed a few at a time, and the
        rest are scored again. A set counts only once a real refit of the whole model
        predicts another class. A model that is random and has no seed must do so
        under four seeds. The sets are small, but need not be the smallest.

        Parameters
        ----------
        X : array-like
            The queries, for a classifier.
        max_rows : int or float, default=0.8
            The most rows to remove, or their share of the training rows.
        max_refits : int, default=40
            The most real refits for each query. A smooth convex model is searched by
            Newton steps, and seldom needs more than a few.

        Returns
        -------
        FlippingRows

        Examples
        --------
        >>> import numpy as np
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.linear_model import LogisticRegression
        >>> from skxai import InfluenceExplainer
        >>> X, y = load_iris(return_X_y=True)
        >>> model = LogisticRegression(max_iter=1000).fit(X, y)
        >>> rows = InfluenceExplainer(model).fit(X, y).flipping_rows(X[[83]]).indices[0]
        >>> model.predict(X[[83]])
        array([2])
        >>> model.fit(np.delete(X, rows, 0), np.delete(y, rows)).predict(X[[83]])
        array([1])
        """
        inputs = self._prepare(X := as_rows(X), None)[0]
        if not self._model.is_classifier:
            raise ValueError(
                f"{self._model.name} is a regressor, so it has no class to flip. "
                "explain finds the rows that move its prediction most."
            )
        n = len(self.y_train_)
        limit = max_rows if isinstance(max_rows, Integral) else max(1, max_rows * n)
        refit = self._for_refits(X, inputs)
        twin, is_random = refit.prove()
        is_unstable = twin.model.predict(twin.inputs) != self._model.predict(inputs)
        search = partial(self._flip, int(limit), max_refits, is_random)
        found = map_blocks(
            search,
            X,
            is_unstable,
            size=1,
            n_jobs=self.n_jobs,
            prefer="processes",
            progress="flipping_rows" if self.verbose else None,
        )
        indices, old, new, n_refits = zip(*found, strict=True)
        return FlippingRows._from_training(
            self.X_train_,
            self._model.targets.column(self.y_train_),
            indices=list(indices),
            flipped=np.not_equal(old, new),
            labels=self._model.decode(np.array(old)),
            new_labels=self._model.decode(np.array(new)),
            n_refits=np.array(n_refits),
            max_rows=int(limit),
            max_refits=max_refits,
            caveats=refit.training.held,
            queries=X,
            _ranking=self._ranked_columns(),
        )

    def _flip(
        self,
        max_rows: int,
        max_refits: int,
        is_random: bool,
        query: Rows,
        is_unstable: Array,
    ) -> tuple[Array, int, int, int]:
        inputs = self._model.prepare(query)
        refit, newton = self._for_refits(query, inputs), self._for_newton_steps(inputs)
        search = FlipSearch(refit, max_rows, max_refits, is_random=is_random)
        rows = search.run(newton, is_unstable=is_unstable[0])
        return rows, search.target, search.new_target, search.n_refits
