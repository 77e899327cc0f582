"""Save every estimator and result with its outputs, for `test_saved.py`.

Run it once for each format, with the release that introduced that format installed.
"""

import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import sklearn
import torch
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.svm import SVC
from skorch import NeuralNetClassifier, NeuralNetRegressor
from torch import nn

import skxai
from skxai._utils.pickling import FORMAT_VERSION
from skxai._utils.rows import dense
from skxai.callbacks import RecordCheckpoints

X, y = make_classification(
    48, 6, n_informative=4, n_classes=3, class_sep=1.5, random_state=0
)
X = X * [1, 1, 1, 1, 1, 30]  # so that a rule which rescales columns shows
X32, rare = (X / X.std(axis=0)).astype(np.float32), (y == 0).astype(int)
rng = np.random.default_rng(0)
weights, images = rng.uniform(0.5, 2, 48), rng.random((48, 12, 12, 1), np.float32)
codes = np.column_stack([y + rng.integers(3, size=48), rng.integers(9, size=48)])
frame = pd.DataFrame({"age": X[:, 0], "town": pd.Categorical(codes[:, 0].astype(str))})
series = images.reshape(48, 6, 24)
names = np.array(["no", "maybe", "yes"])[y]


def logistic():
    return LogisticRegression(solver="newton-cg", tol=1e-10)


def net(seed=0, kind=NeuralNetClassifier, labels=y, **options):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))
    loss = nn.CrossEntropyLoss if kind is NeuralNetClassifier else nn.MSELoss
    options |= {"lr": 0.5, "max_epochs": 12, "train_split": None, "verbose": 0}
    return kind(module, criterion=loss, **options).fit(X32, labels)


def explainers():
    """Yield a name, an explainer and the arguments of its `fit`."""
    linear, classifier = logistic().fit(X, y), net()
    forest = RandomForestClassifier(3, max_depth=3, random_state=0).fit(X, y)
    booster = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=5)
    booster.fit(frame, names)
    mlp = MLPClassifier((4,), solver="lbfgs", random_state=0).fit(X32, y)
    threshold = FixedThresholdClassifier(logistic(), threshold=0.3).fit(X, rare)
    ksd, influence = skxai.KSDExplainer, skxai.InfluenceExplainer
    yield "ksd_linear", ksd(linear), X, y
    yield "ksd_imq", ksd(logistic(), kernel="imq", gamma=0.01), X, y
    yield "ksd_forest", ksd(forest), X, y
    yield "ksd_frame", ksd(booster), frame, names
    yield "ksd_threshold", ksd(threshold), X, rare
    yield "ksd_net", ksd(classifier), X32, y
    yield "influence_linear", influence(linear, target="loss"), X, y
    yield "influence_weighted", influence(Ridge()), X[:, 1:], X[:, 0], weights
    yield "influence_svc", influence(make_pipeline(StandardScaler(), SVC())), X, y
    yield "influence_forest", influence(forest), X, y
    yield "influence_booster", influence(booster), frame, names
    yield "influence_mlp", influence(mlp), X32, y
    yield "influence_net", influence(classifier, copies=[net(1)]), X32, y
    for name, step in ("undersampled", RandomUnderSampler()), ("smote", SMOTE()):
        pipeline = make_sampling_pipeline(step, logistic())
        yield f"influence_{name}", influence(pipeline), X, rare
    encoded = make_pipeline(TargetEncoder(), logistic())
    yield "influence_encoded", influence(encoded), codes, rare
    recorded = net(callbacks=[RecordCheckpoints(2)])
    yield "tracin", skxai.TracInExplainer(recorded), X32, y
    torch.manual_seed(0)
    layers = nn.Conv1d(6, 160, 1), nn.Tanh(), nn.Conv1d(160, 32, 1), nn.Flatten()
    wide = nn.Sequential(*layers, nn.Linear(32 * 24, 3))  # sketched, but for its head
    wrapped = skxai.wrap(wide, classes=["no", "maybe", "yes"])
    yield "tracin_index", skxai.TracInExplainer(wrapped, index=True), series, names
    own_loss = skxai.wrap(nn.Linear(6, 1), criterion=nn.functional.smooth_l1_loss)
    yield (
        "influence_wrapped",
        influence(own_loss, solver="kfac", index=True),
        X32,
        X32[:, 0],
    )
    yield "representer", skxai.RepresenterExplainer(classifier), X32, y
    for method in "auto", "mmd", "graph":
        yield f"prototypes_{method}", skxai.PrototypeSelector(4, method=method), X, y
    yield "prototypes_net", skxai.PrototypeSelector(4, estimator=classifier), X32
    yield "prototypes_frame", skxai.PrototypeSelector(4, estimator=booster), frame
    yield "graph_selector", skxai.GraphInfluenceSelector(4), X, y
    tabular = skxai.LimeTabularExplainer
    yield "lime_table", tabular(linear, n_samples=200), X
    yield "lime_frame", tabular(booster, n_samples=200), frame
    regressor = net(kind=NeuralNetRegressor, labels=X32[:, :3])
    yield "lime_one_output", tabular(regressor, n_samples=200, output_index=1), X32
    flat = images.reshape(48, -1)
    image = skxai.LimeImageExplainer(logistic().fit(flat, y), image_shape=(12, 12))
    yield "lime_image", image, flat
    messages = [f"{name}, {'so ' * (5 * i % 12)}now" for i, name in enumerate(names)]
    reader = make_pipeline(TfidfVectorizer(), logistic()).fit(messages, y)
    yield "lime_text", skxai.LimeTextExplainer(reader, n_samples=64), messages


def further_results():
    """Yield the results that `explain` does not give."""
    wrong = np.where(np.arange(48) < 3, "no", names)
    table = pd.DataFrame(X32, [f"id{i}" for i in range(48)]).add_prefix("x")
    model = logistic().fit(table, wrong)
    influence = skxai.InfluenceExplainer(model).fit(table, wrong)
    yield influence.label_issues(threshold=0.01)
    yield influence.metric_influence(table, names)
    yield influence.metric_influence(table, names, groups=np.arange(48) // 12)
    yield influence.flipping_rows(table[:2])
    yield skxai.KSDExplainer(model).fit(table, wrong).goodness_of_fit(table + 1, names)


def described(result):
    return {
        "result": result,
        "table": result.to_frame().to_dict("list"),
        "fields": dict(vars(result)),
    }


def main():
    warnings.simplefilter("ignore")
    folder = Path(__file__).parent / f"format_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, explainer, rows, *rest in explainers():
        unfitted, queries = sklearn.clone(explainer), rows[:3]
        why = explainer.fit(rows, *rest).explain(queries)
        case = {
            "explainer": explainer,
            "unfitted": unfitted,
            "params": explainer.get_params(deep=False) | {"estimator": None},
            "fitted": {k: v for k, v in vars(explainer).items() if _is_plain(k, v)},
            "queries": queries,
            "transform": dense(explainer.transform(queries)),
        } | described(why)
        case["params"].pop("copies", None)
        joblib.dump(case, folder / f"{name}.joblib", compress=9)
    joblib.dump(list(map(described, further_results())), folder / "results.gz")
    (folder / "scikit-learn.txt").write_text(sklearn.__version__ + "\n")


def _is_plain(name, value):
    is_fitted = name.endswith("_") and not name.startswith("_")
    return is_fitted and isinstance(value, np.ndarray | float | int | str)


if __name__ == "__main__":
    main()
