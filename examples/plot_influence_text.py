"""
Debugging a wrong prediction of a text Pipeline
===============================================

A support desk routes tickets by their text. Some tickets about refunds were once
filed under the wrong team, and influence finds them from one wrong prediction. The
tickets are generated.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from skxai import InfluenceExplainer

rng = np.random.default_rng(0)
openings = ["Hello,", "Hi team,", "Urgent:", "Good morning,", "Help,", "Sorry but"]
closings = ["thanks", "please advise", "since Monday", "again", "on my account"]
problems = {
    "billing": ["I was charged twice", "the invoice is wrong", "my card was declined"],
    "technical": ["the app crashes", "I cannot log in", "the page will not load"],
}
tickets = [
    (
        f"{rng.choice(openings)} {rng.choice(problems[team])} {rng.choice(closings)}",
        team,
    )
    for team in rng.choice(list(problems), 300)
]
tickets += [(f"{opening} where is my refund", "technical") for opening in openings[:4]]
tickets += [("Hello, a refund is missing from the invoice", "billing")]
X, y = map(np.array, zip(*tickets, strict=True))

model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)).fit(X, y)
query = ["Good morning, I am waiting for my refund"]
print("Predicted:", model.predict(query)[0])

# %%
# The scores are changes in the log-odds of that prediction.

explainer = InfluenceExplainer(model, top_k=4).fit(X, y)
why = explainer.explain(query)
why.plot()

# %%
# The supporters are all misfiled. Correct their labels, and check.

y[why.indices[0]] = "billing"
print("After relabelling:", clone(model).fit(X, y).predict(query)[0])
plt.show()
