"""
Quickstart
==========

Train a classifier on handwritten digits, and ask which training rows lie behind
its predictions.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import skxai

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = make_pipeline(MinMaxScaler(), LogisticRegression(solver="newton-cg")).fit(
    X_train, y_train
)

# Two predictions that the model gets right, and one that it gets wrong.
is_right = model.predict(X_test) == y_test
chosen = [*is_right.nonzero()[0][:2], is_right.argmin()]
print(f"True digits: {y_test[chosen]}, predicted: {model.predict(X_test[chosen])}\n")

# %%
# Which training rows does the model treat like these? And without which would it
# decide otherwise?

_, axes = plt.subplot_mosaic(
    [["stein", "influence"], ["summary", "summary"]],
    figsize=(14, 9),
    width_ratios=[4, 7],
    height_ratios=[5, 4],
    layout="constrained",
)
for name, Explainer in {
    "stein": skxai.KSDExplainer,
    "influence": skxai.InfluenceExplainer,
}.items():
    why = Explainer(model, top_k=3).fit(X_train, y_train).explain(X_test[chosen])
    print(f"{Explainer.__name__}, scored by {why.units}")
    print(why.to_frame().iloc[:, :7].to_string(index=False), end="\n\n")
    why.plot(image_shape=(8, 8), ax=axes[name])

# %%
# Two more views of the wrong prediction, and the labels most worth a second look.

for Explainer in skxai.TracInExplainer, skxai.RepresenterExplainer:
    why = Explainer(model, top_k=3).fit(X_train, y_train).explain(X_test[chosen[2:]])
    print(f"{Explainer.__name__} blames rows {why.indices[0]}")
odd = skxai.GraphInfluenceSelector(3, metric="label").fit(X_train, y_train)
print(f"The neighbours of rows {odd.indices_} disagree with their labels")

# %%
# Which rows sum up the data, and which does that summary miss?

summary = skxai.PrototypeSelector(10, 10).fit(X_train, y_train)
print(f"Ten prototypes alone classify {summary.score(X_test, y_test):.0%} correctly.")
summary.plot(image_shape=(8, 8), ax=axes["summary"])

plt.savefig("quickstart.png", dpi=100)
print("Saved quickstart.png")
