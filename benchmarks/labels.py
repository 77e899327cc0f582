"""Finding wrong labels, against cleanlab on five-fold predictions."""

import warnings
from copy import deepcopy
from itertools import product

import common
import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale
from xgboost import XGBClassifier

from skxai import InfluenceExplainer

N_ROWS, SMALL = 4000, 2000
SHARES = 0.03, 0.1, 0.2
MODELS = {
    "linear": LogisticRegression(max_iter=1000),
    "forest": RandomForestClassifier(random_state=0),
    "boosted": LGBMClassifier(verbose=-1, n_jobs=1, random_state=0),
    "net": MLPClassifier(64, max_iter=50, learning_rate_init=3e-3, random_state=0),
}


def data_sets(data, n):
    """Return five data sets of `n` rows, as numbers, by name."""
    spam, is_spam = common.spambase(data)
    people, income = common.adult(data)
    texts, kinds = common.sms_spam(data)
    digits, digit = common.mnist(data)
    with np.load(data / "usps.npz") as file:
        post, post_digit = file["X_train"], file["y_train"].astype(int)
    people = pd.get_dummies(people[:n]).to_numpy(float)
    words = TfidfVectorizer(max_features=500).fit_transform(texts[:n])

    def reduced(images):
        return scale(PCA(24, random_state=0).fit_transform(images[:n].astype(float)))

    return {
        "Spambase": (scale(spam[:n]), is_spam[:n]),
        "Adult": (scale(people), (income[:n] == ">50K").astype(int)),
        "SMS": (words, (kinds[:n] == "spam").astype(int)),
        "MNIST": (reduced(digits), digit[:n]),
        "USPS": (reduced(post), post_digit[:n]),
    }


def one_sided(y, share):
    """Move a share of each class to the one before. Of two, only the second moves."""
    moves = (np.random.default_rng(0).random(len(y)) < share) & (
        (y > 0) | (y.max() > 1)
    )
    return moves, (y - moves) % (y.max() + 1)


def trained(model, X, y):
    return clone(model).fit(X, y)


def cleanlab_issues(model, X, y):
    proba = cross_val_predict(model, X, y, method="predict_proba")
    return find_label_issues(y, proba, n_jobs=1)  # its workers would only slow it


def skxai_issues(fitted, X, y):
    return InfluenceExplainer(fitted).fit(X, y).label_issues()


def flagged(model, X, truth, flip, share):
    """Compare both libraries on one draw of wrong labels."""
    is_wrong, y = flip(truth, share)
    found = skxai_issues(common.memory.cache(trained)(model, X, y), X, y)
    ours = np.isin(np.arange(len(y)), found.indices)
    theirs = common.memory.cache(cleanlab_issues)(model, X, y)
    if not share:
        return {"clean rows": ours.sum(), "cleanlab clean rows": theirs.sum()}
    kind = "one-sided" if flip is one_sided else "even"
    return {
        f"{kind} F1": f1_score(is_wrong, ours),
        f"cleanlab {kind} F1": f1_score(is_wrong, theirs),
        "estimated / planted": found.probabilities.sum() / is_wrong.sum(),
    }


def draws(model, X, truth):
    """Average over clean labels, and each share of each kind of noise."""
    noises = [
        (common.flip_labels, 0),
        *product([common.flip_labels, one_sided], SHARES),
    ]
    return pd.DataFrame(flagged(model, X, truth, *noise) for noise in noises).mean()


def summarised(rows):
    """Yield `rows`, and then their means for each model and in all."""
    table = pd.DataFrame(rows)
    yield from table.to_dict("records")
    for name, own in [*table.groupby("model", sort=False), ("all", table)]:
        yield {"data": "mean", "model": name, **own.mean(numeric_only=True)}


def issues(data):
    """label_issues on 2,000 rows, with none, 3%, 10% and 20% of the labels flipped"""
    yield from summarised(
        {"data": name, "model": kind, **draws(model, X, y)}
        for name, (X, y) in data_sets(data, SMALL).items()
        for kind, model in MODELS.items()
    )


def speed(data):
    """From a fitted model to the rows to review, best of three runs each"""
    for name, (X, truth) in data_sets(data, SMALL).items():
        y = common.flip_labels(truth)[1]
        for kind, model in MODELS.items():
            if kind in ("boosted", "net") and name not in ("Spambase", "Adult"):
                continue  # both sides train these again, which takes minutes
            fitted = common.memory.cache(trained)(model, X, y)
            ours, found = common.timed(lambda: skxai_issues(fitted, X, y))
            theirs, _ = common.timed(lambda: cleanlab_issues(model, X, y))
            yield {
                "data": name,
                "model": kind,
                "refits": "cross-validation" in found.source,
                "skxai s": ours,
                "cleanlab s": theirs,
                "ratio": theirs / ours,
            }


def ranking_cases(data):
    """Yield a data set's name, an unfitted model, and the rows and their labels."""
    spam, is_spam = common.spambase(data)
    texts, kinds = common.sms_spam(data)
    digits, digit = common.mnist(data)
    linear = LogisticRegression(max_iter=1000)
    for name, words in [
        ("SMS, TF-IDF", TfidfVectorizer()),
        ("SMS, 1,000 words", CountVectorizer(max_features=1000, dtype=np.float64)),
    ]:
        yield name, linear, words.fit_transform(texts), (kinds == "spam").astype(int)
    yield (
        "MNIST",
        LogisticRegression(C=0.1, max_iter=1000),
        digits[:N_ROWS],
        digit[:N_ROWS],
    )
    yield "Adult", linear, *data_sets(data, N_ROWS)["Adult"]
    for model in (
        linear,
        RandomForestClassifier(random_state=0),
        HistGradientBoostingClassifier(random_state=0),
        XGBClassifier(),
        LGBMClassifier(verbose=-1),
        CatBoostClassifier(100, logging_level="Silent", allow_writing_files=False),
    ):
        yield "Spambase", model, scale(spam)[:N_ROWS], is_spam[:N_ROWS]


def ranking(data):
    """Ranking 10% of flipped labels from a fitted model, best of three runs each"""
    for name, model, X, y in ranking_cases(data):
        flipped, y = common.flip_labels(y)
        fitted = deepcopy(model).fit(X, y)
        ours = common.timed(
            lambda: InfluenceExplainer(fitted).fit(X, y).mislabel_scores()
        )
        theirs = common.timed(
            lambda: (
                -get_label_quality_scores(
                    y, cross_val_predict(model, X, y, method="predict_proba")
                )
            )
        )
        yield {
            "data": name,
            "model": type(model).__name__,
            "skxai AUC": roc_auc_score(flipped, ours[1]),
            "cleanlab AUC": roc_auc_score(flipped, theirs[1]),
            "skxai s": ours[0],
            "cleanlab s": theirs[0],
            "ratio": theirs[0] / ours[0],
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    common.main(issues, speed, ranking)
