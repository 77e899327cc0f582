"""
Prototypes and criticisms of handwritten digits
===============================================

MMD-critic picks rows whose distribution matches the data's, then rows where the
match is worst. It sees no labels here, so ``gamma`` is tuned by how near held-out
digits lie to a prototype.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, KFold

from skxai import PrototypeSelector

images = load_digits().images
gammas = np.logspace(-5, -1, 9)
search = GridSearchCV(
    PrototypeSelector(22, 11, method="mmd"),
    {"gamma": gammas},
    cv=KFold(3, shuffle=True, random_state=0),
).fit(images)

_, ax = plt.subplots(figsize=(5, 3), layout="constrained")
ax.semilogx(gammas, -search.cv_results_["mean_test_score"], "o-")
ax.set(xlabel="gamma", ylabel="distance to the nearest prototype")

# %%
# Each prototype is shown with the share of the data that it stands for.

search.best_estimator_.plot()
plt.show()
