"""Influence as the high-frequency part of a signal on a graph (Anirudh et al. 2017)."""

import numpy as np
from scipy import sparse
from sklearn import config_context, get_config
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize
from sklearn.utils import check_array

from .._kernels import Cloud, Kernel
from .._utils.blocks import runs
from .._utils.typing import Array, Matrix
from .critic import kernel_means

#: Up to this many rows, neighbours are exact. Below it NN-descent would spend longer
#: compiling than a brute-force search takes.
EXACT_NEIGHBOR_ROWS = 50_000


def neighbor_graph(X: Matrix, n_neighbors: int, seed: int) -> Matrix:
    """Link each row to its nearest others."""
    n = X.shape[0]
    k = min(n_neighbors, n - 1)
    if not k:
        return sparse.csr_array((n, n))
    if n <= EXACT_NEIGHBOR_ROWS:
        # For sparse rows it holds blocks of distances, which are faster when small.
        with config_context(working_memory=min(16, get_config()["working_memory"])):
            return sparse.csr_array(kneighbors_graph(X, k))
    from pynndescent import NNDescent

    X = sparse.csr_matrix(X) if sparse.issparse(X) else X
    index = NNDescent(X, n_neighbors=max(k + 1, 20), random_state=seed)
    found, _ = index.neighbor_graph
    usable = (found >= 0) & (found != np.arange(n)[:, None])
    rows, columns = np.nonzero(usable & (usable.cumsum(axis=1) <= k))
    return sparse.csr_array((np.ones(len(rows)), (rows, found[rows, columns])), (n, n))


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


def spread_out(scores: Array, graph: Matrix, eligible: Array, n: int) -> Array:
    """Pick high scores that are not neighbours, and neighbours only to make up `n`."""
    links = (graph + graph.T).tocsr()
    blocked, picks, passed = np.zeros(len(scores), dtype=bool), [], []
    for node in eligible[highest_first(scores[eligible])]:
        if blocked[node]:
            passed.append(node)
            continue
        picks.append(node)
        if len(picks) == n:
            break
        blocked[links.indices[links.indptr[node] : links.indptr[node + 1]]] = True
    return np.array((picks + passed)[:n])
