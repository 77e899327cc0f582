"""Retrieval measures on images, and the nearest-neighbour controls."""

from types import SimpleNamespace

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.metrics import euclidean_distances

from skxai.metrics import coverage, hit_rate


def pixels(net, X):
    return X.reshape(len(X), -1)


@torch.no_grad()
def last_layer(net, X):
    blocks = net.module_.eval().blocks
    return torch.cat(
        [blocks(x).mean((2, 3)) for x in torch.tensor(X).split(64)]
    ).numpy()


class NeighbourControl(BaseEstimator):
    """Nearest neighbours, with as much of an explainer as the metrics call."""

    def __init__(self, net, embed=pixels, top_k=3):
        self.net = net
        self.embed = embed
        self.top_k = top_k

    def fit(self, X, y):
        self.X_train_, self.y_train_, self.points_ = X, y, self.embed(self.net, X)
        return self

    def transform(self, X):
        """Return each row's nearness, negated where it has another class."""
        distances = euclidean_distances(
            self.embed(self.net, X), self.points_, squared=True
        )
        nearness = np.exp(-4 * distances / np.median(distances))
        return nearness * np.where(self.y_train_ == self.net.predict(X)[:, None], 1, -1)

    def mislabel_scores(self):
        """Return the share of each row's ten neighbours that have another label."""
        nearest = np.argsort(euclidean_distances(self.points_))[:, 1:11]
        return (self.y_train_[nearest] != self.y_train_[:, None]).mean(axis=1)

    def explain(self, X):
        distances = euclidean_distances(self.embed(self.net, X), self.points_)
        indices = np.argsort(distances)[:, : self.top_k]
        scores = np.ones(indices.shape)
        return SimpleNamespace(
            indices=indices, scores=scores, labels=self.net.predict(X)
        )


def retrieval_figures(explainer, queries):
    why = explainer.explain(queries)
    return {
        "hit, noise": hit_rate(explainer),
        "hit, flip": hit_rate(explainer, perturb=lambda X: X[..., ::-1].copy()),
        "coverage": coverage(explainer, queries),
        "same class": (
            explainer.y_train_[why.indices[:, :3]] == why.labels[:, None]
        ).mean(),
    }
