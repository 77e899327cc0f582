"""The influence-function explainer."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._models import Model, adapt
from .._models.capabilities import (
    HasBoostedTrees,
    HasClosedForm,
    HasForest,
    HasLayers,
    HasObjective,
    alternative,
)
from .._models.compose.replay import recover
from .._models.copying import snapshot
from .._models.training import Training
from .._utils.blocks import check_fits
from .._utils.cache import key_of
from .._utils.rows import n_rows, take
from .._utils.sklearn_private import (
    Interval,
    StrOptions,
    fit_context,
)
from .._utils.typing import Array, Estimator, Rows
from .boosting import BoostingEngine
from .convex import ConvexEngine
from .decisions import DecidingExplainer
from .engine import Engine
from .forests import ForestEngine
from .iterative import SolverOptions
from .outputs import ClosedFormEngine


class InfluenceExplainer(DecidingExplainer):
    """Explain predictions by what would change without each training row.

    For linear and kernel models a score is one Newton step of the refit [1]_, in the
    model's own units. For boosters it is the derivative by the row's weight with the
    splits held fixed [2]_. Real refits move the splits too, and move about 3 times as
    far. For forests it is the row's share of the prediction. For neural networks it is
    the query's gradient, times an inverse curvature, times the row's. `units_` says
    what a score measures: by default a large net gives up real units for a better
    ranking.

    Parameters
    ----------
    estimator : classifier or regressor
        A linear, kernel or tree model, an MLP or a skorch net, or a Pipeline or search
        that ends in one. A fitted one is explained as it is, and `fit` must get the
        rows it was trained on. An unfitted one is cloned and trained by `fit`.
    target : {"output", "loss"}, default="output"
        ``"output"`` scores the output with the row minus the output without it. That
        is the explained class's log-odds, its decision value where the loss is not
        logistic, or a regressor's prediction. ``"loss"`` scores the query's loss
        without the row minus its loss with it.
    leverage : bool, default=True
        Whether a row's curvature leaves with it. False gives the classic formula,
        which underrates the most influential rows. Trees and nets ignore it.
    solver : {"auto", "exact", "cg", "lissa", "kfac"}, default="auto"
        How to invert the Hessian, or a net's Gauss-Newton matrix. ``"exact"``
        factorises it, or its dual if that is smaller. Conjugate gradients and LiSSA
        need only products with it, and estimate leverages from random probes.
        ``"kfac"`` gives each layer of a net two Kronecker factors. ``"auto"`` is
        ``"cg"`` above a matrix of size 10,000. Below that, a slow factorisation waits
        for the first query, or is left out if probes give the scores to 0.4%. For a
        net it is exact up to 2,000 parameters and then ``"kfac"``.
    damping : float or "auto", default="auto"
        Added to the curvature's diagonal, as a multiple of its mean. Under
        ``"kfac"`` it applies to the inputs' factor, and 100 times over to the other.
        ``"auto"`` is 0 for a convex model or a booster and 2 for a net, or under
        ``"kfac"`` 0.2 for dense layers and 0.03 for layers shared over pixels or
        tokens. About 1 ranks a booster's rows better. Forests ignore it.
    layers : str or sequence of str, optional
        A net's layers, or modules above them, whose parameters are used. ``"last"``
        is the linear layer behind the output. By default, all that are trainable.
    copies : sequence of estimators, optional
        More fitted copies of a net, trained on the same rows from other seeds. Their
        scores are averaged with the estimator's, which removes some of its luck.
    index : bool or "auto", default="auto"
        Whether `fit` sketches a net's gradients, so that `explain` scores a shortlist
        and not every row. ``"auto"`` does so from 512 rows on, unless the gradients'
        factors fit in memory. `transform` never uses it.
    tol : float, default=1e-6
        The relative residual at which an iterative solver stops.
    max_iter : int, default=5000
        The iterations after which it raises a `RuntimeError`.
    top_k : int, default=5
        The number of rows that `explain` finds for, and against, each query.
    n_subsets : int, default=30
        The number of models that `score` trains.
    output_index : int, optional
        Which output or label to explain, of a model with several. `fit` still takes
        the whole `y`.
    memory : str or joblib.Memory, optional
        Caches those models' outputs, so that a search trains them once for each fold.
    batch_size : int, optional
        The number of rows handled at once. By default it follows scikit-learn's
        `working_memory`, and a net's own batch size.
    n_jobs : int, optional
        The number of joblib workers.
    random_state : int, RandomState or None, default=0
        Seeds the probes and the subsets.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    estimator_ : estimator
        A copy of the model, as it was at `fit`.
    copies_ : list of estimators
        The `copies`, as they were at `fit`.
    layers_ : list of str
        The layers used, for a net.
    units_ : str
        What a score measures.
    X_train_, y_train_ : array-like
        The rows given to `fit`, not copied, and their labels.

    References
    ----------
    .. [1] P. W. Koh and P. Liang, "Understanding Black-box Predictions via Influence
       Functions", ICML 2017.
    .. [2] B. Sharchilev, Y. Ustinovskiy, P. Serdyukov and M. de Rijke, "Finding
       Influential Training Samples for Gradient Boosted Decision Trees", ICML 2018.

    Examples
    --------
    For ridge regression, a score is exactly what refitting would show.

    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from skxai import InfluenceExplainer
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = Ridge().fit(X, y)
    >>> why = InfluenceExplainer(model).fit(X, y).explain(X[:1])
    >>> keep = np.arange(len(X)) != why.indices[0, 0]
    >>> change = model.predict(X[:1]) - Ridge().fit(X[keep], y[keep]).predict(X[:1])
    >>> np.allclose(why.scores[0, 0], change)
    True
    """

    _parameter_constraints = DecidingExplainer._parameter_constraints | {
        "leverage": ["boolean"],
        "solver": [StrOptions({"auto", "exact", "cg", "lissa", "kfac"})],
        "copies": [list, tuple, None],
        "damping": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
        "tol": [Interval(Real, 0, 1, closed="neither")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        estimator: Estimator,
        *,
        target: str = "output",
        leverage: bool = True,
        solver: str = "auto",
        damping: float | str = "auto",
        layers: str | Sequence[str] | None = None,
        copies: Sequence[Estimator] | None = None,
        index: bool | str = "auto",
        tol: float = 1e-6,
        max_iter: int = 5000,
        top_k: int = 5,
        n_subsets: int = 30,
        output_index: int | None = None,
        memory: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.target = target
        self.leverage = leverage
        self.solver = solver
        self.damping = damping
        self.layers = layers
        self.copies = copies
        self.index = index
        self.tol = tol
        self.max_iter = max_iter
        self.top_k = top_k
        self.n_subsets = n_subsets
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @fit_context(prefer_skip_nested_validation=False)
    def fit(self, X: Rows, y: Rows = None, sample_weight: Rows = None) -> Self:
        """Take in the training rows, and train the estimator if it is not fitted.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame, list of texts, dict or Dataset
            The rows that the estimator was trained on, in the same order.
        y : array-like of shape (n_rows,)
            Their labels. A Dataset may supply its own.
        sample_weight : array-like of shape (n_rows,), optional
            Their weights in training.

        Returns
        -------
        self
        """
        inputs = self._read_training(X, y, sample_weight)
        self.copies_ = [snapshot(copy) for copy in self.copies or ()]
        self._engine = self._make_engine(inputs)
        return self._end_fit(inputs, self._engine.doubt, self._engine.verifies_rows)

    def _leaf_engine(self, model: Model, training: Training, target: str) -> Engine:
        options = SolverOptions(
            self.solver, self.damping, self.tol, self.max_iter, self.verbose
        )
        if isinstance(model, HasLayers) and not isinstance(model, HasObjective):
            copies = [self._copy(model, training, copy) for copy in self.copies_]
            share = 1 / (1 + len(copies))
            nets = [(*net, share) for net in [(model, training), *copies]]
            return self._network_engine(model, training, target, nets, options)
        if self.solver == "kfac" or self.layers is not None or self.copies is not None:
            raise ValueError(
                'solver="kfac", layers and copies are for neural networks, not for '
                f"{model.name}."
            )
        if isinstance(model, HasObjective):
            return ConvexEngine(
                model,
                model.objective(training),
                training.targets,
                target=target,
                leverage=self.leverage,
                options=options,
                seed=self._seed,
            )
        if isinstance(model, HasClosedForm):
            return ClosedFormEngine(
                model, training, target, model.closed_form(training)
            )
        if isinstance(model, HasForest):
            return ForestEngine(model, training, target, model.forest(training))
        if isinstance(model, HasBoostedTrees):
            damping = 0 if isinstance(self.damping, str) else self.damping
            booster = model.boosted_trees(training)
            return BoostingEngine(model, training, target, booster, damping)
        raise ValueError(
            f"InfluenceExplainer does not support {model.name}. {alternative(model)}"
        )

    def _copy(
        self, model: Model, training: Training, copy: Estimator
    ) -> tuple[Model, Training]:
        """Return one of the `copies` of a net, and what it was trained on."""
        size = getattr(model, "wanted_batch_size", None)
        twin, inputs = adapt(copy, self.X_train_, size, self.output_index)
        own = recover(
            twin, self.X_train_, inputs, self.y_train_, self._training_weights
        )
        is_alike = key_of(own.sources) == key_of(training.sources)
        if model is not self._model or not (is_alike and isinstance(twin, HasLayers)):
            raise ValueError(
                "copies must be nets outside any wrapper, trained on the same rows as "
                "the estimator, after any resampling. Or average their transforms."
            )
        trained = twin.trained_rows(own.labels)
        return twin, own if trained is None else replace(
            own, weights=own.weights * trained
        )

    def _positions(self, rows: Any) -> Array:
        check_is_fitted(self)
        return np.atleast_1d(
            np.arange(n_rows(self.X_train_))[slice(None) if rows is None else rows]
        )

    def parameter_influence(self, rows: Any = None) -> Array:
        """Return a linear model's weights with a training row, minus those without it.

        Parameters
        ----------
        rows : int, slice or array of int, optional
            Positions in the training data. All rows by default.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs, n_features + 1)
            For each row of the model's `coef_`, its change and then the intercept's.
        """
        rows = self._positions(rows)
        return self._engine.parameter_influence(rows)

    def perturbation_influence(self, X: Rows, rows: Any, y: Rows = None) -> Array:
        """Find which features of some training rows matter to each query.

        This is the derivative of the query's output (or of minus its loss) by the
        row's features, when the model is refitted. Features are those that the final
        estimator receives.

        Parameters
        ----------
        X : array-like
            The queries.
        rows : int, slice or array of int
            Positions in the training data, such as an explanation's `indices[0]`.
        y : label or array-like of shape (n_queries,), optional
            The class to explain for each query. By default, the predicted one.

        Returns
        -------
        ndarray of shape (n_queries, n_rows, ...)
        """
        inputs, targets = self._prepare(X, y)
        rows = self._positions(rows)
        shape = n_rows(inputs), len(rows), *getattr(inputs, "shape", ())[1:]
        check_fits("The result", shape, "Ask about fewer queries or rows.")
        self._check_targets(targets)
        if targets is None:
            targets = self._model.predict(inputs)
        training = self._model.prepare(take(self.X_train_, rows))
        return self._engine.perturbation_influence(inputs, targets, rows, training)
