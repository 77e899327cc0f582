"""
The discrepancy as data drifts
==============================

``discrepancy`` measures how far a labelled data set is from what the model expects.
It responds when the classes move, and also when only their density shifts, which
accuracy does not show.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons
from sklearn.neural_network import MLPClassifier

from skxai import KSDExplainer

X_train, y_train = make_moons(1000, noise=0.15, random_state=0)
X, y = make_moons(1500, noise=0.15, random_state=1)
model = MLPClassifier((32, 32), alpha=0.5, learning_rate_init=0.01, random_state=0)
explainer = KSDExplainer(model, layer="input", gamma=1).fit(X_train, y_train)


def rotated(degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (X - X.mean(0)) @ np.array([[cos, sin], [-sin, cos]]) + X.mean(0), y


def tilted(strength):
    """Resample, favouring the rows on one side."""
    weights = np.exp(strength * X[:, 0])
    rows = np.random.default_rng(0).choice(len(X), len(X), p=weights / weights.sum())
    return X[rows], y[rows]


_, axes = plt.subplots(2, 2, figsize=(8, 5), sharex="col", layout="constrained")
for (top, bottom), change, amounts, name in [
    (axes[:, 0], rotated, np.linspace(-40, 40, 9), "rotation (degrees)"),
    (axes[:, 1], tilted, np.linspace(-2, 2, 9), "tilt of the density"),
]:
    data = [change(amount) for amount in amounts]
    top.plot(amounts, [explainer.discrepancy(*rows) for rows in data], "o-")
    bottom.plot(amounts, [explainer.estimator_.score(*rows) for rows in data], "o-")
    top.set(ylabel="discrepancy")
    bottom.set(xlabel=name, ylabel="accuracy", ylim=(0.5, 1.02))
plt.show()
