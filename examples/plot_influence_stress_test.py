"""
One changed training image flips a prediction
=============================================

Koh and Liang's (2017) stress test. ``perturbation_influence`` gives the direction in
which a training image most affects a prediction. If a small step that way flips the
prediction after refitting, the prediction rests on very little.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from skxai import InfluenceExplainer

X, y = load_digits(return_X_y=True)
X, y = X[np.isin(y, [3, 8])] / 16, y[np.isin(y, [3, 8])]
X_train, y_train, X_test, y_test = X[:100].copy(), y[:100], X[100:], y[100:]

explainer = InfluenceExplainer(LogisticRegression(C=10, solver="newton-cg", tol=1e-8))
model = explainer.fit(X_train, y_train).estimator_

# Take the least sure of the correct predictions above 60%, and the training image
# whose pixels matter most to it.
confidence = model.predict_proba(X_test)[np.arange(len(y_test)), y_test // 8]
chosen = np.where(confidence > 0.6, confidence, 1).argmin()
query, label = X_test[[chosen]], y_test[[chosen]]
row = (
    np.abs(explainer.perturbation_influence(query, slice(None))[0]).sum(axis=1).argmax()
)

history = [confidence[chosen]]
while history[-1] > 0.5 and len(history) < 30:
    slope = explainer.perturbation_influence(query, [row], label)[0, 0]
    X_train[row] = np.clip(X_train[row] - np.sign(slope) / 64, 0, 1)
    model = explainer.fit(X_train, y_train).estimator_
    history.append(model.predict_proba(query)[0, label[0] // 8])
change = np.abs(X_train[row] - X[row]).max()
print(
    f"No pixel moved by more than {change:.0%}. Predicted now: {model.predict(query)}"
)

_, axes = plt.subplots(1, 4, figsize=(10, 2.8), layout="constrained")
pictures = {
    "training image": X[row],
    "changed": X_train[row],
    f"query, a true {label[0]}": query,
}
for ax, (title, pixels) in zip(axes, pictures.items(), strict=False):
    ax.imshow(pixels.reshape(8, 8), cmap="gray", vmin=0, vmax=1)
    ax.set_title(title)
    ax.set_axis_off()
axes[3].plot(history, "o-")
axes[3].axhline(0.5, color="0.4", ls=":")
axes[3].set(xlabel="step", ylabel=f"probability of {label[0]}")
plt.show()
