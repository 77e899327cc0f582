"""
Has the data drifted?
=====================

``discrepancy`` measures how far labelled rows are from the training set, and
``goodness_of_fit`` says whether that is more than chance. Both respond to a change of
density, which accuracy does not show.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits, make_moons
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

from skxai import KSDExplainer

X_train, y_train = make_moons(2000, noise=0.15, random_state=0)
X, y = make_moons(1000, noise=0.15, random_state=1)
forest = RandomForestClassifier(30, random_state=0)
explainer = KSDExplainer(forest).fit(X_train, y_train)
chance = np.random.default_rng(0).random(len(y))


def mislabelled(share):
    return X, np.where(chance < share, 1 - y, y)


def rotated(degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (X - X.mean(0)) @ np.array([[cos, sin], [-sin, cos]]) + X.mean(0), y


def thinned(share):
    kept = (X[:, 0] > 0.5) | (chance >= share)
    return X[kept], y[kept]


_, axes = plt.subplots(
    2, 3, figsize=(9, 5), sharex="col", sharey="row", layout="constrained"
)
for (top, bottom), change, amounts, name in [
    (axes[:, 0], mislabelled, np.linspace(0, 0.3, 7), "share of labels flipped"),
    (axes[:, 1], rotated, np.linspace(-30, 30, 7), "rotation (degrees)"),
    (axes[:, 2], thinned, np.linspace(0, 0.6, 7), "share of the left half dropped"),
]:
    data = [change(amount) for amount in amounts]
    top.plot(amounts, [explainer.discrepancy(*rows) for rows in data], "o-")
    top.axhline(0, color="0.8", zorder=0)
    bottom.plot(amounts, [explainer.estimator_.score(*rows) for rows in data], "o-")
    bottom.set(xlabel=name, ylim=(0.5, 1.02))
axes[0, 0].set(ylabel="discrepancy")
axes[1, 0].set(ylabel="accuracy")
plt.show()

# %%
# Which rows are responsible?
# ---------------------------
# The forest has memorised its training digits, yet fresh ones pass both tests.

X_train, X, y_train, y = train_test_split(*load_digits(return_X_y=True), random_state=0)
explainer = KSDExplainer(forest, top_k=8).fit(X_train, y_train)
fit = explainer.goodness_of_fit(X, y)
print(f"inputs: p = {fit.inputs_pvalue:.2f}, labels: p = {fit.labels_pvalue:.2f}")

# %%
# Now a scanner leaves a bright edge on 30 digits, and 30 others get the wrong label.

X[:30, ::8] = 16
y[30:60] = (y[30:60] + 1) % 10
explainer.goodness_of_fit(X, y).plot(image_shape=(8, 8))
plt.show()
