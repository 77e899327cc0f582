"""The selector of prototypes and criticisms."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._kernels import Cloud
from .._results.drawing import View
from .._results.summary import plot_summary
from .._utils.rows import take
from .._utils.sklearn_private import Interval, StrOptions, fit_context
from .._utils.typing import Array, Estimator, Rows
from .base import BaseSelector
from .critic import (
    EXACT_ROWS,
    best_weights,
    greedy_criticisms,
    greedy_prototypes,
    kernel_means,
)
from .graph import high_pass, highest_first, leave_out_mmd, neighbor_graph
from .medoids import summarise

#: The prototypes, their weights and the criticisms.
_Selection = tuple[Array, Array, Array]


class PrototypeSelector(BaseSelector):
    """Sum up a data set by a few of its rows, and find those that the summary misses.

    Above 20,000 rows it works on a random 20,000, in which every class is kept.

    Parameters
    ----------
    n_prototypes : int, default=10
        The number of typical rows to pick.
    n_criticisms : int, optional
        The number of rows to pick where the prototypes misrepresent the data. By
        default 5, or as many as are left.
    method : {"auto", "mmd", "graph"}, default="auto"
        ``"auto"`` starts from the medoids of k-means, class by class, and swaps them
        for neighbours that make a better nearest-prototype classifier or, without
        labels, lie nearer to more rows. ``"mmd"`` is MMD-critic [1]_. ``"graph"``
        runs it on the half of the rows with the least influence on a neighbour graph,
        and takes those with the most as criticisms [2]_.
    kernel : {"rbf", "imq", "linear"}, default="rbf"
        The kernel of the MMD, the criticisms and `transform`. The swaps of ``"auto"``
        always weigh distance by a Gaussian.
    gamma : float or "auto", default="auto"
        Its inverse squared bandwidth. ``"auto"`` is 4 over the median squared distance.
    n_neighbors : int, default=10
        The neighbours of each row under ``method="graph"``.
    estimator : estimator, optional
        A model, or a Pipeline that ends in one, at whose `layer` rows are compared.
        By default they are compared as they are, so scale the columns first.
    layer : str, default="last"
        As in `KSDExplainer`.
    top_k : int, default=3
        The number of prototypes that `explain` finds for each query.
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
        Seeds k-means, and the sample of a large data set.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    prototype_indices_, criticism_indices_ : ndarray of int
        Positions in the data given to `fit`, in the order picked. Under ``"auto"``
        the heaviest prototype is first.
    weights_ : ndarray of shape (n_prototypes,)
        The prototypes' weights, summing to 1, that bring their MMD lowest.
    classes_ : ndarray or None
        The labels, if `fit` had any.
    gamma_ : float
        The value of `gamma` in use.

    References
    ----------
    .. [1] B. Kim, R. Khanna and O. Koyejo, "Examples are not Enough, Learn to
       Criticize! Criticism for Interpretability", NeurIPS 2016.
    .. [2] R. Anirudh, J. J. Thiagarajan, R. Sridhar and P.-T. Bremer, "Influential
       Sample Selection: A Graph Signal Processing Approach", 2017.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skxai import PrototypeSelector
    >>> X, y = load_iris(return_X_y=True)
    >>> selector = PrototypeSelector(3).fit(X, y)
    >>> sorted(y[selector.prototype_indices_].tolist())
    [0, 1, 2]
    >>> selector.score(X, y) > 0.9
    True
    """

    _parameter_constraints = BaseSelector._parameter_constraints | {
        "n_prototypes": [Interval(Integral, 1, None, closed="left")],
        "n_criticisms": [Interval(Integral, 0, None, closed="left"), None],
        "method": [StrOptions({"auto", "mmd", "graph"})],
    }

    def __init__(
        self,
        n_prototypes: int = 10,
        n_criticisms: int | None = None,
        *,
        method: str = "auto",
        kernel: str = "rbf",
        gamma: float | str = "auto",
        n_neighbors: int = 10,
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
        self.n_prototypes = n_prototypes
        self.n_criticisms = n_criticisms
        self.method = method
        self.kernel = kernel
        self.gamma = gamma
        self.n_neighbors = n_neighbors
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
    def fit(self, X: Rows, y: Rows = None) -> Self:
        """Pick the prototypes and the criticisms.

        Parameters
        ----------
        X : array-like or sparse matrix
            Numeric rows or images, or whatever `estimator` accepts.
        y : array-like of shape (n_rows,), optional
            Classes, each of which is then summed up on its own. A regression target
            is ignored.

        Returns
        -------
        self
        """
        _, all_groups = self._begin(X, y)
        rows, weights = self._sample(all_groups)
        cloud = self._fit_space(self._space_rows(all_groups))
        firsts, sets = self._distinct(
            cloud, self.n_prototypes + (self.n_criticisms or 0)
        )
        rows, cloud = rows[firsts], cloud.take(firsts)
        weights, groups = np.bincount(sets, weights), all_groups[rows]
        n_criticisms = (
            min(5, len(rows) - self.n_prototypes)
            if self.n_criticisms is None
            else self.n_criticisms
        )

        select = {
            "auto": self._by_medoids,
            "mmd": self._by_mmd,
            "graph": self._by_graph,
        }[self.method]
        prototypes, self.weights_, criticisms = select(
            cloud, weights, groups, n_criticisms
        )
        self.prototype_indices_ = rows[prototypes]
        self.criticism_indices_ = rows[criticisms]
        self._keep(cloud.take(prototypes), all_groups)
        return self

    @property
    def _indices(self) -> Array:
        return self.prototype_indices_

    def _space_rows(self, groups: Array) -> Rows:
        rows = self._sample(groups)[0]
        return self.X_train_ if len(rows) == len(groups) else take(self.X_train_, rows)

    def _sample(self, groups: Array) -> tuple[Array, Array]:
        """Return the rows to work on, and the share of the data each stands for."""
        n = len(groups)
        limit = max(EXACT_ROWS, 4 * (self.n_prototypes + (self.n_criticisms or 0)))
        if n <= limit:
            return np.arange(n), np.ones(n) / max(n, 1)
        order = np.random.default_rng(self._seed).permutation(n)
        rows = np.union1d(
            order[:limit], order[np.unique(groups[order], return_index=True)[1]]
        )
        own = groups[rows]
        return rows, np.bincount(groups)[own] / np.bincount(own)[own] / n

    def _by_medoids(
        self, cloud: Cloud, weights: Array, groups: Array, n_criticisms: int
    ) -> _Selection:
        picks = summarise(
            cloud, weights, groups, self.n_prototypes, self.gamma_, self._seed
        )
        shares, criticisms = (
            best_weights(self._kernel, cloud, weights, picks),
            picks[:0],
        )
        if n_criticisms:
            means = kernel_means(self._kernel, cloud, weights, groups)
            criticisms = self._criticise(
                cloud, means, groups, picks, shares, n_criticisms
            )
        order = np.argsort(-shares, kind="stable")
        return picks[order], shares[order], criticisms

    def _by_mmd(
        self, cloud: Cloud, weights: Array, groups: Array, n_criticisms: int
    ) -> _Selection:
        means = kernel_means(self._kernel, cloud, weights, groups)
        picks = greedy_prototypes(self._kernel, cloud, means, groups, self.n_prototypes)
        equal = np.full(len(picks), 1 / len(picks))
        criticisms = self._criticise(cloud, means, groups, picks, equal, n_criticisms)
        return picks, best_weights(self._kernel, cloud, weights, picks), criticisms

    def _by_graph(
        self, cloud: Cloud, weights: Array, groups: Array, n_criticisms: int
    ) -> _Selection:
        graph = neighbor_graph(cloud.X, self.n_neighbors, self._seed)
        influence = high_pass(
            graph, leave_out_mmd(self._kernel, cloud, graph, groups), 1
        )
        order = highest_first(influence)
        n_calm = np.clip(cloud.size // 2, self.n_prototypes, cloud.size - n_criticisms)
        calm = order[-n_calm:]
        means = kernel_means(self._kernel, cloud, weights, groups)[calm]
        picks = greedy_prototypes(
            self._kernel, cloud.take(calm), means, groups[calm], self.n_prototypes
        )
        shares = best_weights(self._kernel, cloud, weights, calm[picks])
        return calm[picks], shares, order[:n_criticisms]

    def _criticise(
        self,
        cloud: Cloud,
        means: Array,
        groups: Array,
        picks: Array,
        shares: Array,
        n: int,
    ) -> Array:
        if not n:
            return picks[:0]
        by_group = shares[:, None] * (
            groups[picks, None] == np.arange(groups.max() + 1)
        )
        summary = self._kernel.times(cloud, cloud.take(picks), by_group)[
            np.arange(cloud.size), groups
        ]
        return greedy_criticisms(self._kernel, cloud, means - summary, picks, n)

    def plot(
        self,
        *,
        columns: Sequence[str] | None = None,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the prototypes with their weights, and the criticisms after them.

        Parameters
        ----------
        columns, image_shape, channel_axis, ax : optional
            As in `ExampleExplanation.plot`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        check_is_fitted(self)
        rows = np.append(self.prototype_indices_, self.criticism_indices_)
        labels = None if self.y_train_ is None else self.y_train_[rows]
        return plot_summary(
            self.X_train_,
            rows,
            labels,
            self.weights_,
            View(columns, image_shape, channel_axis),
            ax,
        )
