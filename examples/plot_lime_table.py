"""
Which columns of a raw table mattered?
======================================

``LimeTabularExplainer`` takes a whole Pipeline, so attributions are in your own
columns: strings, dates and missing values included. The loans here are generated.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import skxai

rng, n = np.random.default_rng(0), 3000
income = rng.lognormal(10.5, 0.5, n).round(-2)
X = pd.DataFrame(
    {
        "income": np.where(rng.random(n) < 0.1, np.nan, income),
        "amount": (income * rng.lognormal(-1, 0.5, n)).round(-2),
        "home": rng.choice(["owns", "rents", "with family"], n),
        "guarantor": rng.random(n) < 0.2,
        "customer since": pd.Timestamp("2025")
        - pd.to_timedelta(rng.integers(0, 4000, n), "D"),
    }
)
risk = (
    2 * np.log(X["amount"] / income)
    + 1.5 * (X["home"] == "rents")
    - 2 * X["guarantor"]
    + 1.5 * (X["customer since"].dt.year > 2022)
    + 2 * X["income"].isna()
)
y = np.where(risk + rng.logistic(1, 0.5, n) > 0, "default", "repaid")

prepare = make_column_transformer(
    (OneHotEncoder(), ["home"]),
    (FunctionTransformer(lambda day: day.dt.year.to_frame()), "customer since"),
    remainder="passthrough",
)
model = make_pipeline(prepare, HistGradientBoostingClassifier(max_iter=50)).fit(X, y)

# %%
# The score is the deletion gap: how much faster the prediction falls when the top
# columns are replaced first. A kernel that is too narrow sees too few rows.

widths = [0.03, 0.1, 0.3, 1, 3]
search = GridSearchCV(
    skxai.LimeTabularExplainer(model, n_samples=1000),
    {"kernel_width": widths},
    cv=ShuffleSplit(1, test_size=40, random_state=0),
).fit(X)
print(pd.Series(search.cv_results_["mean_test_score"], widths, name="deletion gap"))

# %%
# Each step is a value's effect, relative to drawing that column from the training data.

skxai.explain(search, X[:2]).plot()

# %%
# The summary has a dot for each row. One label explains that class for all.

skxai.explain(search, X[:120], "default").plot(kind="summary")
plt.show()
