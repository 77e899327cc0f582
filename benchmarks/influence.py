"""InfluenceExplainer on scikit-learn models, against refits and against its peers."""

import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import common
import numpy as np
from cleanlab.rank import get_label_quality_scores
from joblib import Parallel, delayed
from pyinfluence import InfluenceFunctions
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import OrdinalEncoder, scale
from sklearn.svm import SVC, LinearSVC

from skxai import InfluenceExplainer
from skxai._models import adapt


def logistic(C=1.0):
    return LogisticRegression(C=C, solver="newton-cg", tol=1e-8, max_iter=1000)


def spambase(data):
    X, y = common.spambase(data)
    return scale(X), y


def sms(data, vectorizer):
    X, y = common.sms_spam(data)
    return vectorizer.fit_transform(X).astype(float), (y == "spam").astype(int)


def adult(data):
    X, y = common.adult(data)
    words = X.select_dtypes(exclude="number").columns
    X[words] = OrdinalEncoder(encoded_missing_value=-1).fit_transform(X[words])
    return X.to_numpy(float), (y == ">50K").astype(int)


def margins(model, queries, labels):
    adapter, inputs = adapt(model, queries, None)
    return adapter.outputs(inputs, labels[:, None], "margin")[:, 0]


def margins_without(model, X, y, rows, queries, labels):
    keep = np.setdiff1d(np.arange(len(y)), rows)
    return margins(clone(model).fit(X[keep], y[keep]), queries, labels)


@common.memory.cache
def refits(model, X, y, removals, queries, labels):
    """Return (removals, queries) margins of models trained without some rows."""
    jobs = (
        delayed(margins_without)(model, X, y, rows, queries, labels)
        for rows in removals
    )
    return np.array(Parallel(2)(jobs))


def to_dense(X):
    return X.toarray() if sparse.issparse(X) else X


def accuracy(data):
    """Scores against real refits: the 3 most influential rows of each of 10 queries"""
    digits, digit = common.mnist(data)
    digits = digits.astype(float)
    pair = np.isin(digit, [1, 7])
    for name, model, (X, y), n in [
        ("Spambase, logistic", logistic(), spambase(data), 4000),
        (
            "SMS counts, logistic",
            logistic(),
            sms(data, CountVectorizer(max_features=1000)),
            5000,
        ),
        ("MNIST, multinomial", logistic(0.1), (digits, digit), 5000),
        (
            "MNIST 1 and 7, hinge",
            LinearSVC(loss="hinge", C=0.1, tol=1e-6, max_iter=10**6, random_state=0),
            (digits[pair], digit[pair] // 7),
            2000,
        ),
        (
            "Spambase, hinge",
            LinearSVC(loss="hinge", C=0.1, tol=1e-6, max_iter=10**6, random_state=0),
            spambase(data),
            4000,
        ),
        ("Spambase, RBF SVC", SVC(), spambase(data), 4000),
    ]:
        X, y, queries, truth = X[:n], y[:n], X[n : n + 10], y[n : n + 10]
        model.fit(X, y)
        for target in ("output", "loss") if "logistic" in name else ("output",):
            scores = {
                method: InfluenceExplainer(model, target=target, leverage=leverage)
                .fit(X, y)
                .transform(queries, truth)
                for method, leverage in [("skxai", True), ("classic formula", False)]
            }
            if target == "loss":
                peer = InfluenceFunctions().fit(model, to_dense(X), y)
                scores["pyinfluence"] = peer.explain(to_dense(queries), truth)
            # Chosen by the classic formula, so that the choice does not favour skxai.
            rows = np.argsort(-np.abs(scores["classic formula"]))[:, :3].ravel()
            own = np.repeat(np.arange(10), 3)
            before = margins(model, queries, truth)[own]
            after = refits(clone(model), X, y, rows, queries, truth)[np.arange(30), own]
            real = (
                before - after
                if target == "output"
                else np.logaddexp(0, -after) - np.logaddexp(0, -before)
            )
            for method, matrix in scores.items():
                found = matrix[own, rows]
                yield {
                    "data": name,
                    "target": target,
                    "method": method,
                    "Pearson": np.corrcoef(found, real)[0, 1],
                    "relative error": np.linalg.norm(found - real)
                    / np.linalg.norm(real),
                }


def speed(data):
    """fit and transform for 100 queries, against pyinfluence"""
    for name, (X, y) in [
        ("small, 500 x 20", make_classification(600, 20, random_state=0)),
        ("Spambase, 4,501 x 57", spambase(data)),
        ("tall, 100,000 x 200", make_classification(100_100, 200, random_state=0)),
        ("wide, 1,000 x 3,000", make_classification(1100, 3000, random_state=0)),
        ("SMS, 1,000 words", sms(data, CountVectorizer(max_features=1000))),
        ("SMS, 4,000 words", sms(data, TfidfVectorizer(max_features=4000))),
    ]:
        X, y, queries = X[100:], y[100:], X[:100]
        repeats = 30 if X.shape[0] * X.shape[1] < 1e6 else 3 if X.shape[1] < 2000 else 1
        for model in logistic().fit(X, y), Ridge(tol=1e-8).fit(X, y):
            ours, _ = common.timed(
                lambda: InfluenceExplainer(model).fit(X, y).transform(queries),
                max(repeats, 3),
            )
            rows, asked = to_dense(X), to_dense(queries)  # it takes no sparse input
            theirs, _ = common.timed(
                lambda: (
                    InfluenceFunctions("prediction").fit(model, rows, y).explain(asked)
                ),
                repeats,
            )
            yield {
                "data": name,
                "model": type(model).__name__,
                "skxai s": ours,
                "pyinfluence s": theirs,
                "ratio": theirs / ours,
            }


def boostin(X, y, queries, labels):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exchange.npz")
        np.savez(path, X=X, y=y, queries=queries, labels=labels)
        script = Path(__file__).with_name("tree_influence_peer.py")
        subprocess.run([os.environ["TREE_INFLUENCE_PYTHON"], script, path], check=True)
        with np.load(path) as result:
            return float(result["seconds"]), result["scores"]


def trees(data):
    """Drop in the predicted probability without a query's top 1% of rows, 50 queries"""
    for name, (X, y) in [("Spambase", spambase(data)), ("Adult", adult(data))]:
        X, y, queries = X[:3000], y[:3000], X[3000:3100]
        for model in (
            GradientBoostingClassifier(),
            HistGradientBoostingClassifier(),
            RandomForestClassifier(),
        ):
            labels = model.set_params(random_state=0).fit(X, y).predict(queries)
            methods = {
                "skxai": common.timed(
                    lambda: InfluenceExplainer(model).fit(X, y).transform(queries)
                )
            }
            if (
                isinstance(model, GradientBoostingClassifier)
                and "TREE_INFLUENCE_PYTHON" in os.environ
            ):
                methods["tree-influence"] = boostin(X, y, queries, labels)
            methods["random"] = (
                np.nan,
                np.random.default_rng(0).random((1, 3000)).repeat(100, 0),
            )
            for method, (seconds, scores) in methods.items():
                removals, which = np.unique(
                    np.argsort(-scores[:50])[:, :30], axis=0, return_inverse=True
                )
                after = refits(clone(model), X, y, removals, queries, labels)[
                    which, range(50)
                ]
                before = margins(model, queries, labels)[:50]
                yield {
                    "data": name,
                    "model": type(model).__name__,
                    "rows chosen by": method,
                    "drop": np.mean(expit(before) - expit(after)),
                    "s, 100 queries": seconds,
                }


def mislabels(data):
    """Finding 10% of flipped labels, against cleanlab on five-fold predictions"""
    digits, digit = common.mnist(data)
    census, income = adult(data)
    for name, model, (X, y) in [
        ("Spambase", LogisticRegression(max_iter=1000), spambase(data)),
        (
            "SMS, TF-IDF",
            LogisticRegression(max_iter=1000),
            sms(data, TfidfVectorizer()),
        ),
        (
            "SMS, 1,000 words",
            LogisticRegression(max_iter=1000),
            sms(data, CountVectorizer(max_features=1000)),
        ),
        ("Adult", LogisticRegression(max_iter=1000), (scale(census), income)),
        (
            "MNIST",
            LogisticRegression(C=0.1, max_iter=1000),
            (digits[:5000], digit[:5000]),
        ),
        ("Spambase", RandomForestClassifier(random_state=0), spambase(data)),
        (
            "MNIST",
            RandomForestClassifier(random_state=0),
            (digits[:5000], digit[:5000]),
        ),
        ("Spambase", HistGradientBoostingClassifier(), spambase(data)),
        ("Adult", HistGradientBoostingClassifier(random_state=0), (census, income)),
    ]:
        flipped, y = common.flip_labels(y)
        model.fit(X, y)
        ours = common.timed(
            lambda: InfluenceExplainer(model).fit(X, y).mislabel_scores()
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
    warnings.filterwarnings("ignore", module="pyinfluence")
    common.main(accuracy, speed, trees, mislabels)
