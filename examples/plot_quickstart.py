"""
Quickstart
==========

Ask which training rows and which pixels lie behind a mistake on handwritten digits, and
which columns lie behind a prediction on a table.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import skxai

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = make_pipeline(MinMaxScaler(), LogisticRegression(solver="newton-cg"))
model.fit(X_train, y_train)

# A prediction that the model gets wrong.
wrong = (model.predict(X_test) != y_test).argmax()
query = X_test[[wrong]]
print(f"True digit: {y_test[wrong]}, predicted: {model.predict(query)[0]}")

# %%
# Which training rows does the model treat like this one? And without which would it
# decide otherwise?

similar = skxai.KSDExplainer(model, top_k=3).fit(X_train, y_train).explain(query)
causes = skxai.InfluenceExplainer(model, top_k=3).fit(X_train, y_train).explain(query)
print(causes.to_frame().iloc[:, :7].to_string(index=False))

for Explainer in skxai.TracInExplainer, skxai.RepresenterExplainer:
    why = Explainer(model, top_k=3).fit(X_train, y_train).explain(query)
    print(f"{Explainer.__name__} blames rows {why.indices[0]} for the mistake")

# %%
# Which rows sum up the data, and which labels are most worth a second look?

summary = skxai.PrototypeSelector(10, 0).fit(X_train, y_train)
print(f"Ten prototypes alone classify {summary.score(X_test, y_test):.0%} correctly.")
fives = X_train[y_train == 5]
styles = skxai.PrototypeSelector(7, 0).fit(fives)
odd = skxai.GraphInfluenceSelector(3, metric="label").fit(X_train, y_train)
print(f"The neighbours of rows {odd.indices_} disagree with their labels.")

# %%
# Which regions of the image mattered? And which columns of a table?

squares = np.arange(16).reshape(4, 4).repeat(2, axis=0).repeat(2, axis=1)
lime = skxai.LimeImageExplainer(
    model, image_shape=(8, 8), segmenter=squares, output="log_odds"
)
regions = lime.fit(X_train).explain(query)

wines, grape = load_wine(return_X_y=True, as_frame=True)
taster = make_pipeline(MinMaxScaler(), LogisticRegression()).fit(wines, grape)
columns = skxai.LimeTabularExplainer(taster).fit(wines).explain(wines.iloc[[25]])
print(columns)

# %%
# Every result can draw itself. Blue supports the prediction, and orange opposes it.

figure = plt.figure(figsize=(8.6, 8.6), layout="constrained")
rows = figure.subfigures(4, height_ratios=[2, 2.1, 2, 2.5])
a, (b, c) = rows[0].subplots(), rows[1].subplots(1, 2, width_ratios=[4, 3])
d, e = rows[2].subplots(), rows[3].subplots()
digits = {"image_shape": (8, 8)}
causes.plot(ax=a, **digits).set_title("A 5 read as a 9: training rows for and against")
similar.plot(ax=b, **digits).set_title("Rows that the model treats alike")
regions.plot(ax=c, kind="regions", top=4).set_title("Regions that say 9")
styles.plot(ax=d, **digits).set_title("Seven rows that sum up the fives")
columns.plot(ax=e, top=4).set_title("Columns that identify a wine's grape", pad=20)
plt.savefig("quickstart.png", dpi=130)
print("Saved quickstart.png")
