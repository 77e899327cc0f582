"""Influence as the high-frequency part of a signal on a graph (Anirudh et al. 2017)."""

from importlib.util import find_spec

import numpy as np
from scipy import sparse
from sklearn import config_context, get_config
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from sklearn.utils import check_array

from .._kernels import Cloud, Kernel
from .._utils.blocks import runs
from .._utils.optional import require
from .._utils.typing import Array, Matrix
from .critic import kernel_means

#: Up to this many rows, neighbours are exact. Below it NN-descent would spend longer
#: compiling than a brute-force search takes.
EXACT_NEIGHBOR_ROWS = 50_000
# Where pynndescent is not installed, brute force goes on up to this many.
_BRUTE_FORCE_ROWS = 150_000
# In this many dimensions a k-d tree is fast at any size.
_TREE_COLUMNS = 8


def neighbor_graph(X: Matrix, sets: Array, n_neighbors: int, seed: int) -> Matrix:
    """Link each row to its nearest others, given the `sets` of equal rows.

    Ties are settled at random. Settled by position, they would give every row of
    sorted data the first class's rows as neighbours.
    """
    n = X.shape[0]
    k = min(n_neighbors, n - 1)
    if not k:
        return sparse.csr_array((n, n))
    order = np.random.default_rng(seed).permutation(n)
    by_set, sizes = order[np.argsort(sets[order], kind="stable")], np.bincount(sets)
    starts, ranks = (sizes.cumsum() - sizes)[sets], np.empty(n, dtype=np.intp)
    ranks[by_set] = np.arange(n) - starts[by_set]

    found = np.empty((n, k), dtype=np.intp)
    searched = order[ranks[order] <= k]
    nearest = _nearest_others(X[searched], k, seed)
    found[searched] = np.where(nearest >= 0, searched[nearest], -1)
    # A row with enough equals takes the next of them, so that each is seen as often.
    crowded = np.flatnonzero(sizes[sets] > k)[:, None]
    following = (ranks[crowded] + np.arange(1, k + 1)) % sizes[sets[crowded]]
    found[crowded[:, 0]] = by_set[starts[crowded] + following]
    rows, columns = np.nonzero(found >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, found[rows, columns])), (n, n))


def _nearest_others(X: Matrix, k: int, seed: int) -> Array:
    """Return each row's `k` nearest other rows, with -1 where too few were found."""
    n, width = X.shape
    if (
        n <= EXACT_NEIGHBOR_ROWS
        or (width <= _TREE_COLUMNS and not sparse.issparse(X))
        or (n <= _BRUTE_FORCE_ROWS and find_spec("pynndescent") is None)
    ):
        # For sparse rows it holds blocks of distances, which are faster when small.
        with config_context(working_memory=min(16, get_config()["working_memory"])):
            return (
                NearestNeighbors(n_neighbors=k).fit(X).kneighbors(return_distance=False)
            )
    try:
        NNDescent = require("pynndescent", extra="neighbors").NNDescent
    except ImportError as error:
        raise ImportError(
            f"{n:,} distinct rows are too many for an exact search for neighbours, "
            f"unless fit is given a graph. {error}"
        ) from error
    X = sparse.csr_matrix(X) if sparse.issparse(X) else X
    found, _ = NNDescent(
        X, n_neighbors=max(k + 1, 20), random_state=seed
    ).neighbor_graph
    found = np.where(found == np.arange(n)[:, None], -1, found)
    return np.take_along_axis(
        found, np.argsort(found < 0, kind="stable")[:, :k], axis=1
    )


def check_graph(graph: Matrix, n: int) -> Matrix:
    """Return the user's adjacency matrix as CSR, without self-loops."""
    graph = check_array(
        graph,
        accept_sparse="csr",
        dtype=np.float64,
        ensure_non_negative=True,
        input_name="graph",
    )
    if graph.shape != (n, n):
        raise ValueError(
            f"graph must be an adjacency matrix of shape {(n, n)}, but has shape "
            f"{graph.shape}."
        )
    graph = sparse.csr_array(graph)
    return graph - sparse.diags_array(graph.diagonal())


def high_pass(graph: Matrix, signal: Array, n_hops: int) -> Array:
    """Return the size of each node's signal minus its mean over walks of 1 to `n_hops`.

    A node with no neighbours differs from none of them, and gets 0.
    """
    shift = normalize(graph, "l1") + sparse.diags_array(
        (graph.sum(axis=1) == 0).astype(float)
    )
    signal = signal.reshape(len(signal), -1)
    walked, detail = signal, signal.astype(np.float64)
    for _ in range(n_hops):
        walked = shift @ walked
        detail -= walked / n_hops
    return np.linalg.norm(detail, axis=1)


def leave_out_mmd(kernel: Kernel, cloud: Cloud, graph: Matrix, groups: Array) -> Array:
    """Return the MMD between each node's group, and the group without S.

    S is the node and its neighbours in the group. The group's embedding is a mix of
    those of S and of the rest, so the answer is |S| / (n - |S|) times MMD(group, S).
    It is 0 where nothing would be left.
    """
    n = np.bincount(groups)[groups]
    means = kernel_means(kernel, cloud, 1 / n, groups)
    links = (graph + sparse.eye_array(cloud.size)).tocoo()
    kept = groups[links.row] == groups[links.col]
    members = sparse.csr_array(
        (np.ones(kept.sum()), (links.row[kept], links.col[kept])), graph.shape
    )
    sizes = members.sum(axis=1)

    within = np.empty(cloud.size)
    for rows in runs(cloud.size, 24):
        block = members[rows]
        involved, columns = np.unique(block.indices, return_inverse=True)
        sets = sparse.csr_array((block.data, columns, block.indptr)).toarray().T
        points = cloud.take(involved)
        within[rows] = (kernel.times(points, points, sets) * sets).sum(axis=0)
    square = (
        np.bincount(groups, means)[groups] / n
        - 2 * (members @ means) / sizes
        + within / sizes**2
    )
    return (
        np.sqrt(np.maximum(square, 0)) * sizes / np.where(sizes < n, n - sizes, np.inf)
    )


def reach(graph: Matrix) -> Array:
    """Return the effective number of nodes on which a walk of two steps can end."""
    walk = normalize(graph.astype(bool) + sparse.eye_array(graph.shape[0]), "l1")
    spread = [
        (walk[rows] @ walk).power(2).sum(axis=1) for rows in runs(graph.shape[0], 1024)
    ]
    return 1 / np.concatenate(spread)


def highest_first(scores: Array) -> Array:
    """Order nodes by score. Those with one neighbourhood tie, and go by position."""
    return np.argsort(-np.round(scores / (scores.max() or 1), 9), kind="stable")


def spread_out(order: Array, graph: Matrix, n: int) -> Array:
    """Pick nodes in `order` that are not neighbours, and others only to make up `n`."""
    links = (graph + graph.T).tocsr()
    blocked, picks, passed = np.zeros(graph.shape[0], dtype=bool), [], []
    for node in order:
        if blocked[node]:
            passed.append(node)
            continue
        picks.append(node)
        if len(picks) == n:
            break
        blocked[links.indices[links.indptr[node] : links.indptr[node + 1]]] = True
    return np.array((picks + passed)[:n])
