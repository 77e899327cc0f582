"""
Tuning the Stein kernel
=======================

An explainer is an estimator, so ``GridSearchCV`` can tune it. The fitted model is
never retrained. The score asks whether the rows that explain a prediction would
reproduce it.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skxai

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
y = y.map({0: "malignant", 1: "benign"})
X_train, X_test, y_train, _ = train_test_split(X, y, random_state=0)
model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X_train, y_train)

gammas = np.logspace(-4, 2, 13)
search = GridSearchCV(
    skxai.KSDExplainer(model, top_k=3),
    [{"kernel": [kernel], "gamma": gammas} for kernel in ("rbf", "imq")],
    cv=KFold(3, shuffle=True, random_state=0),
).fit(X_train, y_train)
print(search.best_params_)

# %%
# A wide kernel explains everything by the few rows with the largest gradients. A
# narrow RBF kernel reaches no row at all, while the IMQ kernel's heavy tail levels off.

_, ax = plt.subplots(layout="constrained")
ax.semilogx(gammas, search.cv_results_["mean_test_score"].reshape(2, -1).T, "o-")
ax.axvline(skxai.KSDExplainer(model).fit(X_train, y_train).gamma_, color="0.4", ls=":")
ax.legend(["rbf", "imq", 'gamma="auto"'])
ax.set(xlabel="gamma", ylabel="score (R²)")

# %%
# ``skxai.explain`` uses the best explainer of the search.

skxai.explain(search, X_test[:2]).plot()
plt.show()
