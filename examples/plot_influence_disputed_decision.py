"""
A disputed decision
===================

A LightGBM Pipeline with a tuned threshold refuses a loan that looks sound. Influence
traces the refusal to a batch of training rows that one branch entered wrongly.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from skxai import InfluenceExplainer

rng, n = np.random.default_rng(0), 3000
loans = pd.DataFrame(
    {
        "income": rng.lognormal(3.7, 0.4, n).round(),
        "debt": rng.gamma(2, 8, n).round(),
        "years employed": np.where(rng.random(n) < 0.1, np.nan, rng.poisson(6, n)),
        "purpose": rng.choice(["car", "home", "study", "business"], n),
        "branch": rng.choice(["north", "south", "east", "west"], n),
    },
    index=[f"loan {i}" for i in range(n)],
)
risk = 6 * loans["debt"] / loans["income"] - 0.2 * loans["years employed"].fillna(3)
outcome = pd.Series(
    np.where(risk + rng.logistic(size=n) > 3.5, "default", "repaid"), loans.index
)

# The east branch recorded the study loans of its high earners as defaults.
is_wrong = loans.eval("branch == 'east' and purpose == 'study' and income > 55")
outcome[is_wrong] = "default"

encode = make_column_transformer(
    (OneHotEncoder(sparse_output=False), ["purpose", "branch"]), remainder="passthrough"
).set_output(transform="pandas")
model = TunedThresholdClassifierCV(
    make_pipeline(encode, LGBMClassifier(num_leaves=15, n_jobs=1, verbose=-1)), cv=3
).fit(loans, outcome)

applicant = pd.DataFrame(
    [[70.0, 8.0, 7.0, "study", "east"]], ["applicant"], loans.columns
)
print(f"Predicted: {model.predict(applicant)[0]}")
print(f"Chance of repaying: {model.predict_proba(applicant)[0, 1]:.2f}")
print(f"Needed: {model.best_threshold_:.2f}")

# %%
# The explainer takes the whole model and the raw frame, and explains the decision that
# the threshold makes.

explainer = InfluenceExplainer(model, top_k=8).fit(loans, outcome)
why = explainer.explain(applicant)
print(explainer.units_)
why.plot()
plt.show()

# %%
# These borrowers earn well and owe little, yet nearly all "defaulted" on a study loan
# at one branch. `flipping_rows` finds how few of them it takes to change the decision,
# and confirms that by training the whole model again.

flips = explainer.flipping_rows(applicant)
rows = flips.indices[0]
print(f"Without {len(rows)} rows, the prediction is: {flips.new_labels[0]}")
print(f"Wrongly entered, of those: {is_wrong.iloc[rows].sum()}")
