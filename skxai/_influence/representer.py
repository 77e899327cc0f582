"""Representer points: each logit as a sum over the training rows."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from .._kernels import inner, paired_inner
from .._models import Model
from .._models.layers import Network
from .._models.links import log_odds
from .._models.losses import Loss, Softmax, Squared
from .._models.training import Training
from .._utils.blocks import Buffers, runs, tiles
from .._utils.parallel import with_progress
from .._utils.rows import n_rows, stack, take
from .._utils.sklearn_private import Interval, fit_context
from .._utils.typing import Array, Estimator, Matrix, Rows
from .base import RetrainingExplainer
from .engine import Engine

_BLOCK_ROWS = 1024


def _last_layer(
    net: Network, inputs: Rows, verbose: int = 0
) -> tuple[Matrix, Array, bool]:
    """Return what `Network.last_layer` does, with a last input of 1 for any bias."""
    blocks = with_progress(runs(n_rows(inputs), _BLOCK_ROWS), "features", verbose)
    *parts, biases = zip(
        *(net.last_layer(take(inputs, b)) for b in blocks), strict=True
    )
    (features, outputs), has_bias = map(stack, parts), biases[0]
    ones = np.ones((len(outputs), int(has_bias)))
    return stack([features, ones], axis=1).astype(np.float64), outputs, has_bias


def _refit(
    X: Matrix,
    labels: Array,
    shares: Array,
    loss: Loss,
    alpha: float,
    start: Array | None,
) -> Array:
    """Minimise the weighted loss plus `alpha` times the squared weights."""
    shape = X.shape[1], labels.shape[1]

    def objective(flat: Array) -> tuple[float, Array]:
        logits = X @ flat.reshape(shape)
        value = (shares * loss.value(logits, labels)).sum() + alpha * flat @ flat
        return value, np.ravel(
            X.T @ (shares * loss.gradient(logits, labels))
        ) + 2 * alpha * flat

    def curve(flat: Array, direction: Array) -> Array:
        change = X @ direction.reshape(shape)
        if isinstance(loss, Softmax):
            p = softmax(X @ flat.reshape(shape), axis=1)
            change = p * (change - (p * change).sum(axis=1, keepdims=True)) / 2
        return 2 * np.ravel(X.T @ (shares * change)) + 2 * alpha * direction

    # Newton steps, since the scores sum to the logits only at a precise optimum.
    start = (np.zeros(shape) if start is None else start).ravel()
    options = {"gtol": 1e-10, "maxiter": 200}
    return minimize(
        objective, start, jac=True, hessp=curve, method="trust-ncg", options=options
    ).x.reshape(shape)


class RepresenterEngine(Engine):
    """Refits the last layer to the net's own outputs, under an L2 penalty."""

    verifies_rows = False
    is_additive = True

    def __init__(
        self,
        net: Network,
        training: Training,
        alpha: float,
        start: Array | None,
        verbose: int,
    ) -> None:
        targets, weights = training.targets, training.weights
        self._net, self._is_classifier = net, net.model.is_classifier
        self._columns = (
            targets if self._is_classifier else np.zeros(len(targets), dtype=np.intp)
        )
        self._targets, self.layers = targets, net.names
        self.units = (
            f"share of the refitted {'logit' if self._is_classifier else 'prediction'}"
        )
        X, outputs, self.has_bias = _last_layer(net, training.inputs, verbose)
        loss, labels = (
            (Softmax(), np.exp(outputs))
            if self._is_classifier
            else (Squared(), outputs)
        )
        shares = (weights / weights.sum())[:, None]
        start = None if start is None else start[: X.shape[1]]
        self.coef = _refit(X, labels, shares, loss, alpha, start)
        self._features, self._fitted = X, X @ self.coef
        #: Where the gradient is zero, the weights are the features times these.
        self.values = shares * loss.gradient(self._fitted, labels) / (-2 * alpha)
        error = np.linalg.norm(X.T @ self.values - self.coef)
        if error > 1e-2 * np.linalg.norm(self.coef):
            self.doubt = (
                "The refit of the last layer did not converge, so scores do not sum "
                "to its logits. Raise alpha."
            )

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        queries = _last_layer(self._net, inputs)[0]
        if targets is None:
            targets = self._net.model.predict(inputs)
        columns = (
            targets if self._is_classifier else np.zeros(len(targets), dtype=np.intp)
        )
        return targets, self._tiles(queries, columns)

    def _tiles(self, queries: Matrix, columns: Array) -> Iterator[Array]:
        buffers = Buffers()
        for rows in tiles(len(self.values), len(columns)):
            tile = inner(queries, self._features[rows], buffers.matmul("products"))
            values = buffers("values", tile.shape, tile.dtype)
            tile *= self.values[rows].T.take(columns, axis=0, out=values, mode="wrap")
            yield tile

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        products = paired_inner(_last_layer(self._net, inputs)[0], self._features[rows])
        return products * self.values[rows, targets if self._is_classifier else 0]

    def outputs(self, inputs: Rows) -> Array:
        return _last_layer(self._net, inputs)[0] @ self.coef

    def respond(self, outputs: Array, method: str) -> Array:
        return softmax(outputs, axis=1) if self._is_classifier else outputs

    def left_out(self) -> Array:
        return self._fitted

    def find_fault(self, model: Model) -> str:
        return ""  # the outputs are the refit's

    def _own_values(self) -> Array:
        return self.values[np.arange(len(self.values)), self._columns]

    def self_influence(self) -> Array:
        return paired_inner(self._features, self._features) * self._own_values()

    def mislabel_scores(self) -> Array:
        # The penalised refit cannot memorise a row as the net may have.
        if self._is_classifier:
            return -log_odds(self._fitted, self._targets)
        return np.square(self._fitted[:, 0] - self._targets)


class RepresenterExplainer(RetrainingExplainer):
    """Explain a network's predictions by splitting its last layer among the rows.

    The last layer is refitted to the net's own outputs with an L2 penalty. By the
    representer theorem, each of its logits is then a sum over the training rows, of
    the row's value times the dot product of its features with the query's [1]_.

    Parameters
    ----------
    estimator : classifier or regressor
        A skorch net that ends in a linear layer, an MLP, `LogisticRegression`,
        `LinearRegression` or `Ridge`, or a Pipeline or search that ends in one. A
        fitted one is explained as it is. An unfitted one is cloned and trained.
    alpha : float, default=0.003
        The refit minimises the mean loss plus `alpha` times its squared weights.
    top_k : int, default=5
        The number of rows that `explain` finds for, and against, each query.
    n_subsets : int, default=30
        The number of models that `score` trains.
    output_index : int, optional
        Which output or label to explain, of a model with several. `fit` still takes
        the whole `y`.
    memory : str or joblib.Memory, optional
        Caches those models' outputs.
    batch_size : int, optional
        The number of rows handled at once. By default it follows scikit-learn's
        `working_memory`, and a net's own batch size.
    n_jobs : int, optional
        The number of joblib workers.
    random_state : int, RandomState or None, default=0
        Seeds the subsets of `score`.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    estimator_ : estimator
        A copy of the model, as it was at `fit`.
    coef_ : ndarray of shape (n_outputs, n_last_features)
        The refitted weights, with one row for each class.
    intercept_ : ndarray of shape (n_outputs,)
        The refitted biases. They are penalised like the weights.
    dual_coef_ : ndarray of shape (n_training_rows, n_outputs)
        The representer values.
    units_ : str
        What a score measures.
    X_train_, y_train_ : array-like
        The rows given to `fit`, not copied, and their labels.

    References
    ----------
    .. [1] C.-K. Yeh, J. S. Kim, I. E. H. Yen and P. Ravikumar, "Representer Point
       Selection for Explaining Deep Neural Networks", NeurIPS 2018.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skxai import RepresenterExplainer
    >>> X, y = load_iris(return_X_y=True)
    >>> explainer = RepresenterExplainer(LogisticRegression(max_iter=500)).fit(X, y)
    >>> logit = X[0] @ explainer.coef_[0] + explainer.intercept_[0]
    >>> np.allclose(explainer.transform(X[:1]).sum(), logit, atol=1e-4)
    True
    """

    coef_: Array
    intercept_: Array
    _parameter_constraints = RetrainingExplainer._parameter_constraints | {
        "alpha": [Interval(Real, 0, None, closed="neither")]
    }

    def __init__(
        self,
        estimator: Estimator,
        *,
        alpha: float = 0.003,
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
        self.alpha = alpha
        self.top_k = top_k
        self.n_subsets = n_subsets
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @fit_context(prefer_skip_nested_validation=False)
    def fit(self, X: Rows, y: Rows = None) -> Self:
        inputs = self._read_training(X, y)
        self._check_network()
        self.__dict__.pop("coef_", None)  # which only loading starts from
        self._engine = self._make_engine(inputs)
        return self._end_fit(inputs, self._engine.doubt, self._engine.verifies_rows)

    def _leaf_engine(self, model: Model, training: Training, target: str) -> Engine:
        net = self._network(model, training, "last")
        start = None
        if hasattr(self, "coef_"):  # on loading, they are already the optimum
            start = np.vstack([self.coef_.T, self.intercept_])
        engine = RepresenterEngine(net, training, self.alpha, start, self.verbose)
        width = len(engine.coef) - engine.has_bias
        self.coef_ = engine.coef[:width].T
        self.intercept_ = engine.coef[width:].sum(axis=0)
        self.dual_coef_ = engine.values
        if training.sources is not None:
            self.dual_coef_ = training.sources.T @ engine.values
        return engine
