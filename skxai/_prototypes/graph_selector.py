"""The selector of rows by their influence on a graph."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np

from .._kernels import Cloud
from .._utils.parallel import stages
from .._utils.sklearn_private import Interval, StrOptions, fit_context
from .._utils.typing import Array, Estimator, Matrix, Rows
from .autoencoder import latent_codes
from .base import BaseSelector
from .duplicates import equal_rows, first_of_each
from .graph import (
    check_graph,
    high_pass,
    highest_first,
    leave_out_mmd,
    neighbor_graph,
    reach,
    spread_out,
)
from .labels import check_labels
from .medoids import center_distances, cheapest
from .outliers import distances_from_middle, farthest_first, is_remote


class GraphInfluenceSelector(BaseSelector):
    """Find the rows that differ most from their neighbours on a graph.

    A metric puts a signal on the nodes, and a high-pass filter keeps the part that
    their neighbours do not predict. Its size is the node's influence [1]_.

    Parameters
    ----------
    n_select : int, default=10
        The number of rows to pick.
    metric : str or callable, default="mmd"
        The signal, which decides what influence means.

        - ``"mmd"``: how far the data moves without a node and its neighbours.
        - ``"local_mmd"``: the same within the node's class. It needs `y`.
        - ``"label"``: the label, so that wrong ones stand out. It needs `y`.
        - ``"boundary"``: the probabilities of `estimator`, so that rows on its
          decision surface stand out.
        - ``"autoencoder"``: the code of a graph-convolutional autoencoder, for
          choosing nodes to label. It needs the ``torch`` extra.
        - A function of ``(X, y, graph)`` that gives a number or vector for each row.
    n_neighbors : int, default=10
        The neighbours of each row, unless `fit` is given a graph. They are exact up
        to 50,000 rows. Above that, the ``neighbors`` extra finds them by NN-descent.
    n_hops : int, default=1
        The filter subtracts the signal's mean over walks of 1 to `n_hops` steps.
    kernel : {"rbf", "imq", "linear"}, default="rbf"
        The kernel of the MMD and of `transform`.
    gamma : float or "auto", default="auto"
        Its inverse squared bandwidth. ``"auto"`` is 4 over the median squared distance.
    scale : bool or "auto", default="auto"
        Whether to standardise the columns before `gamma` applies. ``"auto"`` does so
        for a table, and not for pixels, embeddings, word weights or a hidden layer.
    estimator : estimator, optional
        A model at whose `layer` rows are compared, a transformer in whose output
        they are, or a Pipeline that ends in either.
    layer : str, default="last"
        As in `KSDExplainer`.
    top_k : int, default=3
        The number of selected rows that `explain` finds for each query.
    output_index : int, optional
        Which column of `y`, and output of `estimator`, to use where there are several.
    memory : str or joblib.Memory, optional
        Where to cache the model's features, so that a search over `kernel` and `gamma`
        computes them once.
    batch_size : int, optional
        The number of queries handled at once.
    n_jobs : int, optional
        The number of joblib workers for queries.
    random_state : int, RandomState or None, default=0
        Seeds the autoencoder and the approximate neighbours.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    scores_ : ndarray of shape (n_rows,)
        Each row's influence. An isolated node's is 0.
    indices_ : ndarray of shape (n_select,)
        The selection: the most influential rows, passing over neighbours of earlier
        picks. Under the MMD metrics, any gross outliers come first, unless `fit` is
        given a graph. Under ``"autoencoder"``, one node from each cluster of codes: a
        central one with little influence, since its label must speak for others.
    signal_ : ndarray of shape (n_rows,) or (n_rows, n_dimensions)
        The signal before filtering.
    graph_ : sparse array of shape (n_rows, n_rows)
        The adjacency matrix.
    classes_ : ndarray or None
        The labels, if `fit` had any.
    gamma_ : float
        The value of `gamma` in use.
    scale_ : ndarray or None
        What each column is divided by, if any is.
    encoder_ : {"table", "transformer"} or None
        What turns rows into numbers, if no model does: the selector's own encoding of
        categories, dates and missing values, or the transformer given as `estimator`.

    References
    ----------
    .. [1] R. Anirudh, J. J. Thiagarajan, R. Sridhar and P.-T. Bremer, "Influential
       Sample Selection: A Graph Signal Processing Approach", 2017.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skxai import GraphInfluenceSelector
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2
    >>> GraphInfluenceSelector(1, metric="label").fit(X, y).indices_
    array([7])
    """

    _parameter_constraints = BaseSelector._parameter_constraints | {
        "n_select": [Interval(Integral, 1, None, closed="left")],
        "metric": [
            StrOptions({"mmd", "local_mmd", "label", "boundary", "autoencoder"}),
            callable,
        ],
        "n_hops": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        n_select: int = 10,
        *,
        metric: str | Callable[[Rows, Rows, Matrix], Array] = "mmd",
        n_neighbors: int = 10,
        n_hops: int = 1,
        kernel: str = "rbf",
        gamma: float | str = "auto",
        scale: bool | str = "auto",
        estimator: Estimator = None,
        layer: str = "last",
        top_k: int = 3,
        output_index: int | None = None,
        memory: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.n_select = n_select
        self.metric = metric
        self.n_neighbors = n_neighbors
        self.n_hops = n_hops
        self.kernel = kernel
        self.gamma = gamma
        self.scale = scale
        self.estimator = estimator
        self.layer = layer
        self.top_k = top_k
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @fit_context(prefer_skip_nested_validation=False)
    def fit(self, X: Rows, y: Rows = None, graph: Matrix = None) -> Self:
        """Score every row, and select some.

        Parameters
        ----------
        X : array-like or sparse matrix
            A table of numbers, categories and dates, images, or whatever `estimator`
            accepts.
        y : array-like of shape (n_rows,), optional
            Their labels.
        graph : array-like or sparse matrix of shape (n_rows, n_rows), optional
            Non-negative edge weights, from each row to its neighbours. By default,
            the graph of nearest neighbours.

        Returns
        -------
        self
        """
        with stages("fit", 3, self.verbose) as begin:
            begin("features")
            cloud, groups = self._begin(X, y)
            # In the user's graph, equal rows are different nodes.
            sets = equal_rows(cloud) if graph is None else np.arange(cloud.size)
            self._check_enough(self.n_select, sets.max() + 1)
            begin("neighbours")
            if graph is None:
                self.graph_ = neighbor_graph(
                    cloud.X, sets, self.n_neighbors, self._seed
                )
            else:
                self.graph_ = check_graph(graph, cloud.size)
            begin("influence")
            self.signal_ = self._signal(self.X_train_, y, cloud, groups)
            self.scores_ = high_pass(self.graph_, self.signal_, self.n_hops)
        if self.metric == "autoencoder":
            self.indices_ = self._representatives(first_of_each(sets))
        else:
            order = highest_first(self.scores_)
            if graph is None and self.metric in ("mmd", "local_mmd"):
                order = np.append(self._outliers(cloud), order)
            order = order[first_of_each(sets[order])]
            self.indices_ = spread_out(order, self.graph_, self.n_select)
        self._keep(cloud.take(self.indices_), groups)
        self._is_fitted = True
        return self

    @property
    def _indices(self) -> Array:
        return self.indices_

    def _roles(self) -> tuple[dict[str, Array], dict[str, Array]]:
        return {"selected": self.indices_}, {"score": self.scores_[self.indices_]}

    def _outliers(self, cloud: Cloud) -> Array:
        radii = distances_from_middle(cloud)
        far = np.flatnonzero(is_remote(radii))
        return far[farthest_first(cloud.take(far), radii[far], self.n_select)]

    def _representatives(self, eligible: Array) -> Array:
        """Pick from each cluster of codes the node whose label would spread best.

        That node is central, has little influence, and has many neighbours.
        """
        codes = Cloud.of(self.signal_[eligible])
        costs = center_distances(codes, np.ones(codes.size), self.n_select, self._seed)
        costs += np.square(self.scores_[eligible])
        return eligible[cheapest(costs / reach(self.graph_)[eligible])]

    def _signal(self, X: Rows, y: Rows, cloud: Cloud, groups: Array) -> Array:
        if callable(self.metric):
            signal = np.asarray(self.metric(X, y, self.graph_), dtype=np.float64)
            if signal.shape[:1] != (cloud.size,) or not np.isfinite(signal).all():
                raise ValueError(
                    f"metric must give finite values for each of the {cloud.size} "
                    f"rows, but gave an array of shape {signal.shape}."
                )
            return signal
        if self.metric == "mmd":
            return leave_out_mmd(
                self._kernel, cloud, self.graph_, np.zeros_like(groups)
            )
        if self.metric == "autoencoder":
            return latent_codes(cloud.X, self.graph_, self._seed)
        if self.metric == "boundary":
            if self.estimator is None or not self._model.is_classifier:
                raise ValueError('metric="boundary" needs a classifier as estimator.')
            return self._model.proba(self._model.prepare(X))
        if self.metric == "label" and y is not None and self.classes_ is None:
            return check_labels(y, self.output_index).astype(np.float64)
        if self.classes_ is None:
            raise ValueError(f"metric={self.metric!r} needs class labels as y.")
        if self.metric == "label":
            return np.eye(len(self.classes_))[groups]
        return leave_out_mmd(self._kernel, cloud, self.graph_, groups)
