"""
Finding mislabelled rows
========================

``mislabel_scores`` says how badly each row would be fitted had it been left out. That
is what cross-validation would show, from the one model that you already have.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from skxai import InfluenceExplainer

X, y = load_digits(return_X_y=True)
rng = np.random.default_rng(0)
flipped = rng.random(len(y)) < 0.05
y = (y + flipped * rng.integers(1, 10, len(y))) % 10

explainer = InfluenceExplainer(LogisticRegression(solver="newton-cg")).fit(X / 16, y)
suspects = np.argsort(-explainer.mislabel_scores())

_, axes = plt.subplot_mosaic(
    [[*range(8)], ["curve"] * 8],
    figsize=(8, 5),
    height_ratios=[1, 3],
    layout="constrained",
)
for i, row in enumerate(suspects[:8]):
    axes[i].imshow(X[row].reshape(8, 8), cmap="gray")
    axes[i].set_title(f"labelled {y[row]}", size=9)
    axes[i].set_axis_off()
checked = np.arange(1, 301)
axes["curve"].plot(
    checked, flipped[suspects].cumsum()[:300], label="most suspect first"
)
axes["curve"].plot(checked, checked * flipped.mean(), "--", label="in random order")
axes["curve"].axhline(flipped.sum(), color="0.4", ls=":", label="all wrong labels")
axes["curve"].set(xlabel="rows checked", ylabel="wrong labels found")
axes["curve"].legend()
plt.show()
