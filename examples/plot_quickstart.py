"""
Quickstart
==========

Train a classifier on handwritten digits, and ask which training rows and which pixels
lie behind its predictions.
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
model = make_pipeline(MinMaxScaler(), LogisticRegression(solver="newton-cg"))
model.fit(X_train, y_train)

# One prediction that the model gets right, and one that it gets wrong.
is_right = model.predict(X_test) == y_test
chosen = [is_right.argmax(), is_right.argmin()]
queries = X_test[chosen]
print(f"True digits: {y_test[chosen]}, predicted: {model.predict(queries)}")

# %%
# Which training rows does the model treat like these? And without which would it
# decide otherwise?

similar = skxai.KSDExplainer(model, top_k=3).fit(X_train, y_train).explain(queries)
causes = skxai.InfluenceExplainer(model, top_k=3).fit(X_train, y_train).explain(queries)
print(causes.to_frame().iloc[:, :7].to_string(index=False))

for Explainer in skxai.TracInExplainer, skxai.RepresenterExplainer:
    why = Explainer(model, top_k=3).fit(X_train, y_train).explain(queries)
    print(f"{Explainer.__name__} blames rows {why.indices[1]} for the mistake")

# %%
# Which rows sum up the data, and which labels are most worth a second look?

summary = skxai.PrototypeSelector(10, 0).fit(X_train, y_train)
print(f"Ten prototypes alone classify {summary.score(X_test, y_test):.0%} correctly.")
odd = skxai.GraphInfluenceSelector(3, metric="label").fit(X_train, y_train)
print(f"The neighbours of rows {odd.indices_} disagree with their labels.")

# %%
# Which regions mattered, and which single columns?

lime = skxai.LimeImageExplainer(model, image_shape=(8, 8), output="log_odds")
regions = lime.fit(X_train).explain(queries)
lime = skxai.LimeTabularExplainer(model, max_features=3)
columns = lime.fit(X_train).explain(queries)
print(columns)

# %%
# Every result can draw itself. Blue supports the prediction, and orange opposes it.

figure = plt.figure(figsize=(14, 5.6), layout="constrained")
upper, lower = figure.subfigures(2, height_ratios=[5, 3])
a, b = upper.subplots(1, 2, width_ratios=[4, 7])
c, d = lower.subplots(1, 2, width_ratios=[2, 5])
similar.plot(image_shape=(8, 8), ax=a).set_title("Similar training rows")
causes.plot(image_shape=(8, 8), ax=b).set_title("Rows for and against")
regions.plot(ax=c).set_title("Regions that mattered")
summary.plot(image_shape=(8, 8), ax=d).set_title("Rows that sum up the data")
plt.savefig("quickstart.png", dpi=100)
print("Saved quickstart.png")
