"""
Cleaning a data set
===================

``label_issues`` says which labels to review and what they should be. Here one in six of
the training digits gets a wrong label, and half of those mistakes are between digits
that look alike. We find them, mend them, and train again.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from skxai import InfluenceExplainer

X, y = load_digits(return_X_y=True)
X, X_test, truth, y_test = train_test_split(X / 16, y, test_size=0.4, random_state=0)

rng = np.random.default_rng(0)
alike = np.array([6, 7, 7, 8, 9, 6, 5, 1, 3, 4])[truth]
anything = (truth + rng.integers(1, 10, len(truth))) % 10
given = np.choose(
    rng.choice(3, len(truth), p=[5 / 6, 1 / 12, 1 / 12]), [truth, alike, anything]
)

# %%
# Find the wrong labels
# ---------------------
# Nothing is trained again: a linear model's outputs without each row follow from its
# fit. Nor is the share of wrong labels given. It is estimated.

model = LogisticRegression(C=10, solver="newton-cg").fit(X, given)
issues = InfluenceExplainer(model).fit(X, given).label_issues()
issues.plot(image_shape=(8, 8))

is_wrong = given != truth
print(f"{is_wrong.sum()} labels are wrong. Estimate: {issues.probabilities.sum():.0f}.")
print(
    f"{is_wrong[issues.indices].sum()} of the {len(issues)} rows listed are among them."
)
print(f"{(issues.suggested == truth[issues.indices]).sum()} suggestions are right.")

# %%
# Mend them, and train again
# --------------------------
# The listed rows can be dropped, or take the suggested labels. It is best to have
# someone review them, which we simulate by looking up the truth for those rows alone.

kept = np.delete(np.arange(len(X)), issues.indices)
suggested, reviewed = given.copy(), given.copy()
suggested[issues.indices] = issues.suggested
reviewed[issues.indices] = truth[issues.indices]

errors = {
    name: 100 * (1 - clone(model).fit(rows, labels).score(X_test, y_test))
    for name, rows, labels in [
        ("labels as given", X, given),
        ("listed rows dropped", X[kept], given[kept]),
        ("suggestions taken", X, suggested),
        ("listed rows reviewed", X, reviewed),
        ("no wrong labels", X, truth),
    ]
}
_, ax = plt.subplots(figsize=(6, 2.5), layout="constrained")
bars = ax.barh(list(errors), errors.values(), color=["0.6", "C0", "C0", "C0", "0.6"])
ax.bar_label(bars, fmt="%.1f%%", padding=3)
ax.set(xlabel="test error (%)", xmargin=0.15)
ax.invert_yaxis()
plt.show()
