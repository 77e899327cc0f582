"""
Choosing which nodes to label
=============================

Labels are expensive, and a random handful misses small communities. The selector
sees the graph and noisy features, but no label. The graph is generated. Needs the
``torch`` extra.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.manifold import TSNE
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from skxai import GraphInfluenceSelector

rng = np.random.default_rng(0)
y = np.repeat(range(6), [150, 100, 60, 40, 30, 20])
chance = np.where(y[:, None] == y, 6 / np.bincount(y)[y], 0.002)
graph = np.triu(rng.random(chance.shape) < chance, 1)
graph = graph | graph.T
X = rng.normal(size=(len(y), 30)) + 1.5 * np.eye(30)[y]

selector = GraphInfluenceSelector(8, metric="autoencoder").fit(X, graph=graph)

# %%
# Label those eight, and classify the rest on features averaged over two hops.

walk = normalize(graph + np.eye(len(y)), "l1")
smoothed = walk @ walk @ X


def accuracy(nodes):
    return KNeighborsClassifier(1).fit(smoothed[nodes], y[nodes]).score(smoothed, y)


random = np.mean([accuracy(rng.choice(len(y), 8, replace=False)) for _ in range(50)])
layout = TSNE(random_state=0).fit_transform(selector.signal_)
_, ax = plt.subplots(layout="constrained")
ax.scatter(*layout.T, c=y, s=12, cmap="cividis")
ax.scatter(
    *layout[selector.indices_].T, s=220, marker="*", c="white", edgecolor="black"
)
ax.set_title(
    f"Accuracy {accuracy(selector.indices_):.0%}, against {random:.0%} at random"
)
ax.set_axis_off()
plt.show()
