"""
An SVM and a net explain the same image
=======================================

Two models agree on a digit for different reasons. An RBF SVM's influence lies with
the few support vectors near it in pixels. A net's is spread wider. After Koh and
Liang (2017).
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from skxai import InfluenceExplainer

X, y = load_digits(return_X_y=True)
X, y = X[np.isin(y, [3, 8])] / 16, y[np.isin(y, [3, 8])]
query, X, y = X[-1:], X[:-1], y[:-1]
models = {
    "RBF SVM": SVC(gamma=0.5),
    "MLP": MLPClassifier((64,), learning_rate_init=0.003, random_state=0),
}

_, axes = plt.subplots(2, 2, figsize=(12, 5), width_ratios=[3, 1], layout="constrained")
distances = np.linalg.norm(X - query, axis=1)
for (name, model), (left, right) in zip(models.items(), axes, strict=True):
    explainer = InfluenceExplainer(model, top_k=3).fit(X, y)
    explainer.explain(query).plot(image_shape=(8, 8), ax=left)
    left.set_title(f"{name}: {explainer.units_}")
    right.scatter(distances, explainer.transform(query)[0], s=8, color="0.3")
    right.set(xlabel="distance in pixels", ylabel="influence")
plt.show()
