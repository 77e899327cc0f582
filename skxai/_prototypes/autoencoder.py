"""A graph-convolutional autoencoder, after Kipf and Welling (2016). It needs torch."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA

from .._utils.optional import require
from .._utils.rows import dense
from .._utils.typing import Array, Matrix

_INPUTS, _HIDDEN, _CODE, _EPOCHS = 128, 64, 12, 60
_EDGE_WEIGHT = 0.3


def _principal_components(X: Matrix, seed: int) -> Array:
    if min(X.shape) > _INPUTS:
        return PCA(_INPUTS, svd_solver="arpack", random_state=seed).fit_transform(X)
    X = dense(X)
    return X - X.mean(axis=0)


def latent_codes(X: Matrix, graph: Matrix, seed: int) -> Array:
    """Train the autoencoder, and return each node's code, of length 1.

    The encoder is two graph convolutions. One decoder tells edges from random pairs
    by the codes' dot product. The other rebuilds the neighbourhood's features, without
    which small components would get arbitrary codes.
    """
    torch = require("torch", extra="torch")
    links = (
        (graph + graph.T + sparse.eye_array(graph.shape[0])).astype(bool).astype(float)
    )
    scale = sparse.diags_array(links.sum(axis=1) ** -0.5)
    shift = (scale @ links @ scale).tocoo()
    smoothed = shift @ _principal_components(X, seed)
    target = shift @ (shift @ smoothed)
    inputs, target = (
        torch.tensor(
            a / (np.sqrt(np.square(a).sum(axis=1).mean()) or 1), dtype=torch.float32
        )
        for a in (smoothed, target)
    )
    edges = torch.tensor(np.array([shift.row, shift.col]), dtype=torch.int64)
    convolve = torch.sparse_coo_tensor(
        edges, shift.data, shift.shape, dtype=torch.float32, check_invariants=False
    ).coalesce()

    generator = torch.Generator().manual_seed(seed)
    shapes = (inputs.shape[1], _HIDDEN), (_HIDDEN, _CODE), (_CODE, inputs.shape[1])
    weights = [
        torch.nn.init.xavier_uniform_(
            torch.empty(shape), generator=generator
        ).requires_grad_()
        for shape in shapes
    ]

    def encode() -> Any:
        return convolve @ ((inputs @ weights[0]).relu() @ weights[1])

    optimizer = torch.optim.Adam(weights, lr=0.01)
    with torch.enable_grad():
        for _ in range(_EPOCHS):
            codes = encode()
            strangers = torch.randint(len(codes), edges[0].shape, generator=generator)
            own, linked, unlinked = (
                codes.index_select(0, nodes) for nodes in (*edges, strangers)
            )
            edge_loss = torch.nn.functional.softplus(
                (own * (unlinked - linked)).sum(dim=1)
            ).mean()
            feature_loss = (codes @ weights[2] - target).square().sum(dim=1).mean()
            optimizer.zero_grad()
            (_EDGE_WEIGHT * edge_loss + feature_loss).backward()
            optimizer.step()
    return torch.nn.functional.normalize(encode().detach()).numpy().astype(np.float64)
