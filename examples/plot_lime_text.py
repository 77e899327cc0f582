"""
Which words mattered?
=====================

``LimeTextExplainer`` removes words from a text and watches the prediction. Here a small
classifier on words and pairs of words sorts a help desk's messages.
"""

from itertools import product

import matplotlib.pyplot as plt
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import skxai

openings = ["Hello,", "Good morning,", "Sorry to write again, but"]
problems = {
    "billing": ["I was charged twice", "the invoice is wrong", "my refund is late"],
    "delivery": ["my parcel is late", "the box never arrived", "the courier left"],
    "repairs": ["the screen is cracked", "it will not charge", "the lid is broken"],
}
closings = ["Please help.", "Can you call me?", "Thank you."]
messages, teams = [], []
for team, opening, closing in product(problems, openings, closings):
    messages += [f"{opening} {problem}. {closing}" for problem in problems[team]]
    teams += [team] * len(problems[team])

model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(C=10))
explainer = skxai.LimeTextExplainer(model.fit(messages, teams)).fit(messages)

# %%
# Blue words support the predicted team, and orange ones oppose it. In a notebook, the
# result shows itself in the same way.

queries = [
    "Hello, the parcel arrived late, and the screen is cracked. Please help!",
    "You charged me twice for a box that never arrived, so I want my refund.",
]
explainer.explain(queries).plot()

# %%
# Name a class to ask what speaks for it, whether or not it was predicted.

why = explainer.explain(queries[:1], "delivery")
why.plot(kind="bar", top=6)
print(why)
plt.show()
