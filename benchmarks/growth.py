"""How the cost of each call grows with ten times the rows, columns or classes."""

import warnings
from functools import cache

import numpy as np
from common import main, timed
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

import skxai

USUAL = {"rows": 2000, "columns": 20, "classes": 3, "trees": 30, "queries": 100}
MODELS = {
    "logistic": lambda trees: LogisticRegression(max_iter=1000),
    "calibrated": lambda trees: CalibratedClassifierCV(LogisticRegression(), cv=3),
    "forest": lambda trees: RandomForestClassifier(trees, random_state=0),
    "LightGBM": lambda trees: LGBMClassifier(n_estimators=trees, n_jobs=1, verbose=-1),
    "MLP": lambda trees: MLPClassifier(max_iter=20, random_state=0),
}


@cache
def table(rows, columns, classes, queries):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows + queries, columns))
    logits = X[:, :10] @ rng.normal(size=(10, classes)) / 2
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return X[:rows], y[:rows], X[rows:], y[rows:]


def calls(model, X, y, queries, labels):
    """Return the calls to time, in an order in which each has what it needs."""
    influence, stein = skxai.InfluenceExplainer(model), skxai.KSDExplainer(model)
    lime = skxai.LimeTabularExplainer(model)
    return {
        "training": lambda: model.fit(X, y),
        "influence: fit": lambda: influence.fit(X, y),
        "influence: explain": lambda: influence.explain(queries),
        "label_issues": influence.label_issues,
        "metric_influence": lambda: influence.metric_influence(queries, labels),
        "KSD: fit, explain": lambda: stein.fit(X, y).explain(queries),
        "goodness_of_fit": lambda: stein.goodness_of_fit(queries, labels),
        "LIME: fit, explain": lambda: lime.fit(X).explain(queries[::20]),
    }


def seconds(name, trees, **sizes):
    jobs = calls(MODELS[name](trees), *table(**sizes))
    return {call: timed(job, 1)[0] for call, job in jobs.items()}


def tenfold(data, names=MODELS):
    """Seconds at the usual size, and how many times as long with ten times as many"""
    for name in names:
        seconds(name, **USUAL)  # for the imports
        usual = seconds(name, **USUAL)
        grown = {
            size: seconds(name, **USUAL | {size: 10 * USUAL[size]})
            for size in USUAL
            if size != "trees" or name in ("forest", "LightGBM")
        }
        for call, time in usual.items():
            ratios = {size: times[call] / time for size, times in grown.items()}
            yield {"model": name, "call": call, "seconds": time} | ratios


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(tenfold)
