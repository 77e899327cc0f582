"""
Which regions of an image mattered?
===================================

``LimeImageExplainer`` distorts regions of an image and watches the prediction. Here a
classifier has learned to tell whether a patch of a photograph shows a face.
"""

import matplotlib.pyplot as plt
import pandas as pd
from skimage.data import lfw_subset
from sklearn.model_selection import GridSearchCV, KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import skxai

X, y = lfw_subset().reshape(200, -1), ["face"] * 100 + ["no face"] * 100
X_train, X_test, y_train, _ = train_test_split(X, y, test_size=24, random_state=0)
model = make_pipeline(StandardScaler(), SVC()).fit(X_train, y_train)
faces = X_test[model.predict(X_test) == "face"]

# %%
# The score is the deletion gap: how much faster the prediction falls when the top
# pixels are deleted first. It does not depend on the settings, so it can tune them.

search = GridSearchCV(
    skxai.LimeImageExplainer(model, image_shape=(25, 25), n_samples=128),
    {
        "distortion": ["fade", "blur", "noise"],
        "intensity": [0.1, 1],
        "kernel_width": [0.01, "auto"],
    },
    cv=KFold(2),
).fit(faces)
results = pd.DataFrame(search.cv_results_["params"])
results["deletion gap"] = search.cv_results_["mean_test_score"]
print(results.sort_values("deletion gap", ascending=False).to_string(index=False))

# %%
# Blue regions support the prediction and orange ones oppose it.

why = skxai.explain(search, faces[:4])
why.plot()
why.plot(kind="regions", top=4)

# %%
# Some of the samples that the model was asked about. Those that look most like the
# image count for most.

why.plot(0, kind="neighbours")
plt.show()
