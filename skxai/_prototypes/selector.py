"""The selector of prototypes and criticisms."""

from numbers import Integral
from typing import Any, Self

import numpy as np

from .._kernels import Cloud
from .._utils.parallel import stages
from .._utils.rows import n_rows
from .._utils.sklearn_private import Interval, StrOptions, fit_context
from .._utils.typing import Array, Estimator, Rows
from .base import BaseSelector
from .critic import (
    EXACT_ROWS,
    best_weights,
    greedy_criticisms,
    greedy_prototypes,
    kernel_means,
    mmd_prototypes,
)
from .duplicates import Candidates, equal_rows, first_of_each
from .graph import high_pass, highest_first, leave_out_mmd, neighbor_graph
from .medoids import summarise
from .outliers import distances_from_middle, farthest_first, is_remote, is_unrepresented

#: The prototypes, their weights and the criticisms.
_Selection = tuple[Array, Array, Array]
# A sample keeps this many rows of a rare class, if there is room.
_ROWS_PER_CLASS = 50


class PrototypeSelector(BaseSelector):
    """Sum up a data set by a few of its rows, and find those that the summary misses.

    Above 20,000 rows it works on a random 20,000, in which every class is kept. Every
    row is then measured against the prototypes, so no gross outlier is missed.

    Parameters
    ----------
    n_prototypes : int, default=10
        The number of typical rows to pick.
    n_criticisms : int, optional
        The number of rows to pick where the prototypes misrepresent the data. By
        default 5, or as many as are left. Gross outliers come first.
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
    scale : bool or "auto", default="auto"
        Whether to standardise the columns before `gamma` applies. ``"auto"`` does so
        for a table, and not for pixels, embeddings, word weights or a hidden layer.
    estimator : estimator, optional
        A model at whose `layer` rows are compared, a transformer in whose output
        they are, or a Pipeline that ends in either.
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
    scale_ : ndarray or None
        What each column is divided by, if any is.
    encoder_ : {"table", "transformer"} or None
        What turns rows into numbers, if no model does: the selector's own encoding of
        categories, dates and missing values, or the transformer given as `estimator`.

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
        self.n_prototypes = n_prototypes
        self.n_criticisms = n_criticisms
        self.method = method
        self.kernel = kernel
        self.gamma = gamma
        self.n_neighbors = n_neighbors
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
    def fit(self, X: Rows, y: Rows = None) -> Self:
        """Pick the prototypes and the criticisms.

        Parameters
        ----------
        X : array-like or sparse matrix
            A table of numbers, categories and dates, images, or whatever `estimator`
            accepts.
        y : array-like of shape (n_rows,), optional
            Classes, each of which is then summed up on its own. A regression target
            is ignored.

        Returns
        -------
        self
        """
        select = {
            "auto": self._by_medoids,
            "mmd": self._by_mmd,
            "graph": self._by_graph,
        }[self.method]
        with stages("fit", 3, self.verbose) as begin:
            begin("features")
            cloud, groups = self._begin(X, y)
            pool = self._candidates(cloud, groups)
            n_criticisms = self.n_criticisms
            if n_criticisms is None:
                n_criticisms = min(5, len(pool.rows) - self.n_prototypes)

            begin("picks")
            prototypes, self.weights_, criticisms = select(pool, n_criticisms)
            self.prototype_indices_ = pool.rows[prototypes]
            self._keep(pool.cloud.take(prototypes), groups)
            begin("outliers")
            self.criticism_indices_ = self._outliers_first(pool.rows[criticisms], cloud)
        self._is_fitted = True
        return self

    @property
    def _indices(self) -> Array:
        return self.prototype_indices_

    @property
    def _n_wanted(self) -> int:
        return self.n_prototypes + (self.n_criticisms or 0)

    def _shuffled_rows(self) -> Array:
        return np.random.default_rng(self._seed).permutation(n_rows(self.X_train_))

    def _space_rows(self) -> Array:
        return np.sort(self._shuffled_rows()[: max(EXACT_ROWS, 4 * self._n_wanted)])

    def _candidates(self, cloud: Cloud, groups: Array) -> Candidates:
        """Return the distinct rows to pick from, given the points of `_space_rows`."""
        rows, sizes = self._space_rows(), np.bincount(groups)
        if len(rows) < len(groups):
            order = self._shuffled_rows()
            order = order[np.argsort(groups[order], kind="stable")]
            ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
            least = np.clip(len(rows) // len(sizes), 1, _ROWS_PER_CLASS)
            rows = np.union1d(rows, order[ranks < least])
            cloud = self._points_at(rows) if len(rows) > cloud.size else cloud
        sets = equal_rows(cloud)
        if sets.max() < self._n_wanted and len(rows) < len(groups):
            cloud = self._points_at(rows := np.arange(len(groups)))
            sets = equal_rows(cloud)
        self._check_enough(self._n_wanted, sets.max() + 1)
        own = groups[rows]
        weights = sizes[own] / np.bincount(own)[own] / len(groups)
        every = Candidates(rows, cloud, weights, own, np.zeros(len(rows), dtype=bool))
        return every.merged(sets, self._kernel)

    def _outliers_first(self, criticisms: Array, cloud: Cloud) -> Array:
        """Put any gross outliers among all training rows at the head of the list."""
        if not len(criticisms):
            return criticisms
        if cloud.size < n_rows(self.X_train_):
            distances = self._nearest(self.X_train_)[1]
        else:
            distances = np.sqrt(cloud.distances(self._points).min(axis=1))
        far = np.flatnonzero(is_unrepresented(distances, cloud))
        if not len(far):
            return criticisms
        picks = farthest_first(self._points_at(far), distances[far], len(criticisms))
        rows = np.append(far[picks], criticisms)
        rows = rows[first_of_each(rows)]
        return rows[first_of_each(equal_rows(self._points_at(rows)))][: len(criticisms)]

    def _by_medoids(self, pool: Candidates, n_criticisms: int) -> _Selection:
        # k-means would give each gross outlier a cluster. Only a class may earn one.
        is_typical = ~is_remote(distances_from_middle(pool.cloud))
        is_typical |= np.bincount(pool.groups, is_typical)[pool.groups] == 0
        is_typical |= pool.weights > max(0.005, 3 * np.median(pool.weights))
        typical = np.flatnonzero(is_typical | (is_typical.sum() < self.n_prototypes))
        picks = typical[
            summarise(
                pool.take(typical),
                self.n_prototypes,
                self.gamma_,
                self._seed,
                self.verbose,
            )
        ]
        means = self._means(pool) if n_criticisms else None
        shares, criticisms = self._weights(pool, picks, means), picks[:0]
        if means is not None:
            criticisms = self._criticise(pool, means, picks, shares, n_criticisms)
        order = np.argsort(-shares, kind="stable")
        return picks[order], shares[order], criticisms

    def _by_mmd(self, pool: Candidates, n_criticisms: int) -> _Selection:
        picks, means = mmd_prototypes(
            self._kernel, pool.cloud, pool.weights, pool.groups, self.n_prototypes
        )
        equal = np.full(len(picks), 1 / len(picks))
        criticisms = self._criticise(pool, means, picks, equal, n_criticisms)
        return picks, self._weights(pool, picks, means), criticisms

    def _by_graph(self, pool: Candidates, n_criticisms: int) -> _Selection:
        cloud, groups = pool.cloud, pool.groups
        graph = neighbor_graph(
            cloud.X, np.arange(cloud.size), self.n_neighbors, self._seed
        )
        influence = high_pass(
            graph, leave_out_mmd(self._kernel, cloud, graph, groups), 1
        )
        order = highest_first(influence)
        n_calm = np.clip(cloud.size // 2, self.n_prototypes, cloud.size - n_criticisms)
        calm = order[-n_calm:]
        means = self._means(pool)[calm]
        picks = greedy_prototypes(
            self._kernel, cloud.take(calm), means, groups[calm], self.n_prototypes
        )
        shares = self._weights(pool, calm[picks], None)
        return calm[picks], shares, order[:n_criticisms]

    def _means(self, pool: Candidates) -> Array:
        return kernel_means(self._kernel, pool.cloud, pool.weights, pool.groups)

    def _weights(self, pool: Candidates, picks: Array, means: Array | None) -> Array:
        """Weigh the picks, reusing any `_means` that are over all rows."""
        chosen = pool.cloud.take(picks)
        if means is None or pool.groups.any():
            own = self._kernel.times(chosen, pool.cloud, pool.weights)
        else:
            own = means[picks]
        return best_weights(self._kernel, chosen, own)

    def _criticise(
        self, pool: Candidates, means: Array, picks: Array, shares: Array, n: int
    ) -> Array:
        if not n:
            return picks[:0]
        cloud, groups = pool.cloud, pool.groups
        by_group = shares[:, None] * (
            groups[picks, None] == np.arange(groups.max() + 1)
        )
        summary = self._kernel.times(cloud, cloud.take(picks), by_group)[
            np.arange(cloud.size), groups
        ]
        return greedy_criticisms(self._kernel, cloud, means - summary, picks, n)

    def _roles(self) -> tuple[dict[str, Array], dict[str, Array]]:
        criticisms = self.criticism_indices_
        weights = np.append(self.weights_, np.zeros(len(criticisms)))
        roles = {"prototype": self.prototype_indices_, "criticism": criticisms}
        return roles, {"weight": weights}
