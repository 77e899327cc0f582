"""
Neighbours from the data's own density
======================================

Classic LIME draws each column on its own, so it asks the model about points that the
data never holds. The default sampler stays close to the data.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons
from sklearn.svm import SVC

import skxai

X, y = make_moons(1000, noise=0.08, random_state=0)
model = SVC().fit(X, y)
query = np.array([[0.9, 0.4]])

across, up = np.meshgrid(np.linspace(-1.3, 2.3, 120), np.linspace(-0.8, 1.3, 70))
grid = np.column_stack([across.ravel(), up.ravel()])

# %%
# A few samples of either kind lie on a cross through the query. They differ from it in
# one column, and so measure that column's effect alone.

_, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
for ax, sampler in zip(axes, ["density", "independent"], strict=True):
    explainer = skxai.LimeTabularExplainer(
        model, sampler=sampler, n_samples=600, kernel_width=0.5
    ).fit(X)
    ax.scatter(*X.T, s=6, color="0.8", label="data")
    ax.scatter(*explainer.sample(query).T, s=6, color="#0072B2", label="samples")
    ax.scatter(*query.T, s=150, marker="*", color="black", label="query")
    for outputs, color, label in [
        (model.decision_function(grid), "black", "model"),
        (explainer.surrogate_outputs(query, grid), "#D55E00", "surrogate"),
    ]:
        ax.contour(across, up, outputs.reshape(up.shape), [0], colors=color)
        ax.plot([], color=color, label=f"{label}'s boundary")
    ax.set_title(f'sampler="{sampler}" (R² {explainer.explain(query).r2[0]:.2f})')
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()
