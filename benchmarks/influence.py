"""InfluenceExplainer on scikit-learn models, against refits and against its peers."""

import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import common
import numpy as np
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from joblib import Parallel, delayed
from pyinfluence import InfluenceFunctions
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_digits, make_classification
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.feature_extraction.text import (
    CountVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from sklearn.linear_model import HuberRegressor, Lasso, LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import (
    PredefinedSplit,
    TunedThresholdClassifierCV,
    cross_val_predict,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import (
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    StandardScaler,
    scale,
)
from sklearn.svm import SVC, LinearSVC, LinearSVR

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
        ("SMS, TF-IDF, logistic", logistic(), sms(data, TfidfVectorizer()), 5000),
        ("TF-IDF, 6 classes", logistic(), topics(3010, 20_000, 6, 60), 3000),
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
            if target == "loss" and X.shape[1] <= 1000:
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


def wrapped(data):
    """Refits of whole models on 3,000 Adult rows: the top 3 rows of 10 queries"""
    census, income = common.adult(data)
    X, y = census[:3010], income[:3010]
    ages = X["age"].to_numpy(float)
    words = list(X.select_dtypes(exclude="number"))
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), words),
        remainder=StandardScaler(),
    )
    table = clone(columns).fit_transform(X)
    others = columns.fit_transform(X.drop(columns="age"))
    folds = np.arange(3000) % 5
    svr = {"tol": 1e-6, "max_iter": 10**6, "random_state": 0}

    def calibrated(model, **options):
        return lambda keep: CalibratedClassifierCV(
            model, cv=PredefinedSplit(folds[keep]), **options
        )

    members = [("weak", logistic(0.01)), ("strong", logistic())]
    for name, model, rows, labels in [
        ("logistic alone", logistic(), table, y),
        ("tuned threshold", TunedThresholdClassifierCV(logistic(), cv=2), table, y),
        ("sigmoid calibration", calibrated(logistic()), table, y),
        ("sigmoid, no ensemble", calibrated(logistic(), ensemble=False), table, y),
        ("isotonic calibration", calibrated(logistic(), method="isotonic"), table, y),
        ("sigmoid on LinearSVC", calibrated(LinearSVC(C=0.1, tol=1e-8)), table, y),
        ("soft vote", VotingClassifier(members, voting="soft"), table, y),
        (
            "one-vs-rest",
            OneVsRestClassifier(logistic()),
            others,
            np.digitize(ages, [30, 45]),
        ),
        (
            "log target",
            TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp),
            others,
            ages,
        ),
        (
            "power target",
            TransformedTargetRegressor(Ridge(), transformer=PowerTransformer()),
            others,
            ages,
        ),
        ("Huber", HuberRegressor(alpha=1, max_iter=1000), others, ages),
        ("LinearSVR", LinearSVR(**svr), others, ages),
        ("Lasso", Lasso(0.02, tol=1e-9, max_iter=10**5), others, ages),
        ("SMOTE, 10 draws", make_pipeline(SMOTE(), logistic()), table, y),
    ]:
        seeds = range(10) if "SMOTE" in name else [None]
        queries, rows, labels = rows[3000:], rows[:3000], labels[:3000]

        def fit(without, seed):
            keep = np.arange(3000) != without
            twin = clone(model) if hasattr(model, "fit") else model(keep)
            if seed is not None:
                twin.set_params(smote__random_state=seed)
            return twin.fit(rows[keep], labels[keep])

        explainers = [
            InfluenceExplainer(fit(-1, seed)).fit(rows, labels) for seed in seeds
        ]
        explained = explainers[0].explain(queries).labels
        scores = np.mean([e.transform(queries, explained) for e in explainers], axis=0)
        on = "probability" if "probability" in explainers[0].units_ else "margin"

        def outputs(without):
            found = []
            for seed in seeds:
                adapter, inputs = adapt(fit(without, seed), queries)
                found.append(
                    adapter.outputs(inputs, adapter.encode(explained)[:, None], on)
                )
            return np.mean(found, axis=0)[:, 0]

        top, own = np.argsort(-np.abs(scores))[:, :3].ravel(), np.repeat(range(10), 3)
        after = {row: outputs(row) for row in {-1, *top}}
        real = [after[-1][q] - after[row][q] for q, row in zip(own, top, strict=True)]
        error = np.linalg.norm(scores[own, top] - real) / np.linalg.norm(real)
        yield {"model": name, "relative error": error}


def speed(data):
    """fit and transform for 100 queries, against pyinfluence with as many repeats"""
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
                lambda: InfluenceExplainer(model).fit(X, y).transform(queries), repeats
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


def topics(n, width, n_classes, length):
    """Return TF-IDF of made-up articles, whose words follow Zipf's law.

    15% of an article's words are those of a topic, which is mostly its class.
    """
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=n)
    lengths = np.maximum(5, rng.lognormal(np.log(length) - 0.3, 0.8, n))
    rows = np.arange(n).repeat(lengths.astype(int))
    ranks = (3 * (width / 3 + 1) ** rng.random(len(rows)) - 3).astype(int)
    is_own = rng.random(len(rows)) < 0.6
    topic = np.where(is_own, y[rows], rng.integers(n_classes, size=n)[rows])
    vocabularies = np.array([rng.permutation(width) for _ in range(n_classes)])
    words = np.where(rng.random(len(rows)) < 0.15, vocabularies[topic, ranks], ranks)
    counts = sparse.csr_matrix((np.ones(len(rows)), (rows, words)), (n, width))
    return TfidfTransformer().fit_transform(counts), y


def clusters(n, width, n_classes):
    rng, y = np.random.default_rng(0), np.arange(n) % n_classes
    return rng.normal(size=(n_classes, width))[y] + rng.normal(size=(n, width)), y


def costs(name, model, X, y, n_queries, repeats=1):
    """Time training, `fit` and `explain` once each, or take the best of `repeats`."""
    training, _ = common.timed(lambda: model.fit(X, y), repeats)
    fit, explain = np.inf, np.inf
    for _ in range(repeats):
        explainer = InfluenceExplainer(model)
        fit = min(fit, common.timed(lambda: explainer.fit(X, y), 1)[0])
        explain = min(
            explain, common.timed(lambda: explainer.explain(X[:n_queries]), 1)[0]
        )
    return {
        "data": name,
        "queries": n_queries,
        "training s": training,
        "fit s": fit,
        "explain s": explain,
        "times training": (fit + explain) / training,
    }


def many_words(data):
    """Logistic regression on TF-IDF with many classes"""
    for n, width, n_classes, length, C in [
        (11_000, 50_000, 20, 160, 1),
        (11_000, 50_000, 20, 160, 10),
        (20_000, 30_000, 8, 40, 1),
    ]:
        name = f"{n:,} x {width:,}, {n_classes} classes, C={C}"
        model = LogisticRegression(C=C, max_iter=1000)
        yield costs(name, model, *topics(n, width, n_classes, length), 10)


def many_queries(data):
    """Binary logistic regression on sparse rows, best of two"""
    for name, (X, y) in [
        ("15,000 x 20,000, 20 words a row", common.sparse_rows(15_000, 20_000)),
        ("TF-IDF, 15,000 x 20,000", topics(15_000, 20_000, 2, 30)),
        ("SMS, TF-IDF", sms(data, TfidfVectorizer())),
    ]:
        yield costs(name, logistic(), X, y, 2000, repeats=2)


def many_classes(data):
    """Logistic regression on dense rows with many classes, and its peak memory"""
    for n, width, n_classes in (5000, 32, 500), (20_000, 50, 100):
        X, y = clusters(n, width, n_classes)
        model = LogisticRegression(max_iter=1000)
        row = costs(f"{n:,} x {width}, {n_classes} classes", model, X, y, 10)
        explainer = InfluenceExplainer(model)
        yield row | {"MB": common.peak_mb(lambda: explainer.fit(X, y).explain(X[:10]))}


def hinges(data):
    """Models with a hinge, whose rows near the margin are refitted, best of two"""
    linear = LinearSVC(loss="hinge", tol=1e-6, max_iter=10**6, random_state=0)
    X, y = spambase(data)
    for name, model, rows in [
        ("Spambase, linear", clone(linear).set_params(C=0.1), (X[:4000], y[:4000])),
        ("Spambase, RBF SVC", SVC(), (X[:4000], y[:4000])),
        ("SMS, TF-IDF, linear", linear, sms(data, TfidfVectorizer())),
        ("digits, RBF SVC", SVC(), load_digits(return_X_y=True)),
    ]:
        yield costs(name, model, *rows, 100, repeats=2)


def left_out(data):
    """Left-out outputs for 10% of flipped labels, against five-fold predictions"""
    digits, digit = common.mnist(data)
    for name, C, (X, y) in [
        ("SMS, TF-IDF", 1, sms(data, TfidfVectorizer())),
        ("SMS, TF-IDF", 10, sms(data, TfidfVectorizer())),
        ("MNIST", 0.1, (digits[:5000], digit[:5000])),
    ]:
        flipped, y = common.flip_labels(y)
        model = LogisticRegression(C=C, max_iter=1000).fit(X, y)
        ours, scores = common.timed(
            lambda: InfluenceExplainer(model).fit(X, y).mislabel_scores(), 2
        )
        theirs, proba = common.timed(
            lambda: cross_val_predict(model, X, y, method="predict_proba"), 2
        )
        yield {
            "data": name,
            "C": C,
            "skxai AUC": roc_auc_score(flipped, scores),
            "five-fold AUC": roc_auc_score(flipped, -proba[np.arange(len(y)), y]),
            "skxai s": ours,
            "five-fold s": theirs,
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


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="pyinfluence")
    shapes = many_words, many_queries, many_classes, hinges, left_out
    common.main(accuracy, wrapped, speed, *shapes, trees)
