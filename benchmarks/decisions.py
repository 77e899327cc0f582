"""Groups, harmful rows and flipping sets, each against real refits."""

import time

import common
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import OneHotEncoder, StandardScaler, scale
from xgboost import XGBClassifier, XGBRegressor

from skxai import InfluenceExplainer

LOGISTIC = LogisticRegression(max_iter=1000)
EXACT = LogisticRegression(solver="newton-cg", tol=1e-10, max_iter=1000)
BOOSTER = LGBMClassifier(n_estimators=60, num_leaves=15, n_jobs=1, verbose=-1)


def adult(data, n):
    """Return the raw frame, its encoding and the labels."""
    frame, y = common.adult(data)
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(sparse_output=False, min_frequency=50),
    )
    y = np.unique(y, return_inverse=True)[1]
    return frame[:n], encoder.fit_transform(frame[:n]), y[:n]


def loss(model, X, y):
    if hasattr(model, "predict_proba"):
        return log_loss(y, model.predict_proba(X))
    return mean_squared_error(y, model.predict(X))


def without(model, X, y, rows):
    keep = np.delete(np.arange(len(y)), rows)
    return clone(model).fit(X[keep], y[keep])


def groups(data):
    """40 clusters of 3,000 rows: the relative error of their effects on the loss"""
    spam, is_spam = common.spambase(data)
    frame, census, income = adult(data, 4500)
    digits, digit = common.mnist(data)
    texts, kind = common.sms_spam(data)
    for name, model, X, y in [
        ("Spambase, logistic", EXACT, scale(spam), is_spam),
        ("Adult, logistic", EXACT, census, income),
        ("Adult's age, ridge", Ridge(), census[:, 1:], frame["age"].to_numpy(float)),
        (
            "MNIST, 10 classes",
            EXACT,
            PCA(20).fit_transform(digits.astype(float)),
            digit,
        ),
        ("SMS, TF-IDF", EXACT, TfidfVectorizer().fit_transform(texts), kind),
    ]:
        X, y, valid = X[:3000], y[:3000], (X[3000:4500], y[3000:4500])
        clusters = KMeans(40, random_state=0).fit_predict(X)
        explainer = InfluenceExplainer(model).fit(X, y)
        members = [np.flatnonzero(clusters == k) for k in range(40)]
        refits, real = common.timed(
            lambda: [loss(without(model, X, y, rows), *valid) for rows in members], 1
        )
        real = np.array(real) - loss(explainer.estimator_, *valid)
        seconds, found = common.timed(
            lambda: explainer.metric_influence(*valid, groups=clusters).scores, 1
        )
        sums = np.bincount(clusters, explainer.metric_influence(*valid).scores)
        yield {
            "data, model": name,
            "sums": np.linalg.norm(sums - real) / np.linalg.norm(real),
            "groups": np.linalg.norm(found - real) / np.linalg.norm(real),
            "times as fast as refits": refits / seconds,
        }


def sources(data):
    """One of 10 sources has other units: its rank among them, and its effect"""
    frame, census, income = adult(data, 7000)
    source, columns = np.arange(4000) % 10, list(frame.select_dtypes("number"))
    hours = frame["hours-per-week"].to_numpy(float)
    is_hours = np.arange(census.shape[1]) == columns.index("hours-per-week")
    classifiers = [LOGISTIC, BOOSTER, XGBClassifier(max_depth=3, n_jobs=1)]
    regressors = [
        Ridge(),
        LGBMRegressor(**BOOSTER.get_params()),
        XGBRegressor(max_depth=3, n_jobs=1),
    ]
    for changed, models, X, y in [
        ("numeric columns times 10", classifiers, census, income),
        ("target times 2", regressors, census[:, ~is_hours], hours),
    ]:
        X, y, valid = X[:4000].copy(), y[:4000].copy(), (X[4000:], y[4000:])
        if models is classifiers:
            X[source == 7, : len(columns)] *= 10
        else:
            y[source == 7] *= 2
        for model in models:
            explainer = InfluenceExplainer(model).fit(X, y)
            found = explainer.metric_influence(*valid, groups=source)
            sums = np.bincount(source, explainer.metric_influence(*valid).scores)
            cleaned = without(model, X, y, source == 7)
            yield {
                "change": changed,
                "model": type(model).__name__,
                "rank": 1 + (found.scores < found.scores[7]).sum(),
                "score": found.scores[7],
                "refit": loss(cleaned, *valid) - loss(explainer.estimator_, *valid),
                "sum of rows": sums[7],
                "next score": np.delete(found.scores, 7).min(),
                "harmful": np.unique(source[found.harmful]).tolist(),
            }


def harmful(data):
    """Half a subgroup's labels are wrong: the share of the test loss recovered"""
    frame, census, income = adult(data, 12_000)
    spam, is_spam = common.spambase(data)
    sets = {
        "Adult": (census, income, frame["age"].to_numpy() < 40, [4000, 7000]),
        "Spambase": (scale(spam), is_spam, spam[:, 4] > 0, [2000, 3200]),
    }
    models = {
        "logistic": LOGISTIC,
        "boosted": BOOSTER,
        "forest": RandomForestClassifier(60, min_samples_leaf=5, random_state=0),
        "MLP": MLPClassifier(32, alpha=1, learning_rate_init=0.01, random_state=0),
    }
    for name, (X, y, subgroup, ends) in sets.items():
        (X, *others), (y, *labels) = np.split(X, ends), np.split(y, ends)
        valid, test = zip(others, labels, strict=True)
        planted = np.flatnonzero(subgroup[: len(y)])[::2]
        wrong = y.copy()
        wrong[planted] ^= 1
        for kind, model in models.items():
            row = {"data": name, "model": kind, "planted": len(planted)}
            for case, given in ("dirty", wrong), ("clean", y):
                explainer = InfluenceExplainer(model).fit(X, given)
                rows = explainer.metric_influence(*valid).harmful
                before = loss(explainer.estimator_, *test)
                gain = before - loss(without(model, X, given, rows), *test)
                row[f"{case}: dropped"] = len(rows)
                if case == "clean":
                    row["change in loss"] = -gain / before
                else:
                    best = loss(without(model, X, given, planted), *test)
                    row["recovered"] = gain / (before - best)
            yield row


def one_shot(explainer, query):
    """Return the shortest prefix whose scores sum past the margin, if any does."""
    model, scores = explainer.estimator_, explainer.transform(query)[0]
    margin = np.ptp(np.log(model.predict_proba(query)))
    order = np.argsort(-scores)
    is_past = scores[order].cumsum() > margin
    return order[: is_past.argmax() + 1] if is_past.any() else None


def flipping(data):
    """Flipping sets among 3,000 rows, against the one-shot prefix"""
    spam, is_spam = common.spambase(data)
    texts, kind = common.sms_spam(data)
    counts = CountVectorizer(max_features=1000).fit_transform(texts)
    for name, model, X, y, n_queries in [
        ("Spambase, logistic", LOGISTIC, scale(spam), is_spam, 60),
        ("SMS counts, logistic", LOGISTIC, counts, kind, 60),
        (
            "SMS TF-IDF, logistic",
            LOGISTIC,
            TfidfVectorizer().fit_transform(texts),
            kind,
            60,
        ),
        ("Spambase, LightGBM", BOOSTER, spam, is_spam, 20),
        ("SMS counts, LightGBM", BOOSTER, counts.astype(float), kind, 20),
    ]:
        X, y, queries = X[:3000], y[:3000], X[3000 : 3000 + n_queries]
        explainer = InfluenceExplainer(model).fit(X, y)
        start = time.perf_counter()
        found = explainer.flipping_rows(queries)
        seconds = (time.perf_counter() - start) / n_queries

        def flips(i, rows):
            if rows is None or len(set(np.delete(y, rows))) < 2:
                return False
            return without(model, X, y, rows).predict(queries[[i]]) != found.labels[i]

        prefixes = [one_shot(explainer, queries[[i]]) for i in range(n_queries)]
        sizes = np.array([len(rows) or np.inf for rows in found.indices])
        others = np.array([len(y) if rows is None else len(rows) for rows in prefixes])
        yield {
            "data, model": name,
            "flipped": np.mean(
                [bool(flips(*pair)) for pair in enumerate(found.indices)]
            ),
            "median size": np.median(sizes),
            "one-shot: flipped": np.mean(
                [bool(flips(*p)) for p in enumerate(prefixes)]
            ),
            "one-shot: none found": np.mean([rows is None for rows in prefixes]),
            "one-shot: median size": np.median(others),
            "median ratio": np.median(sizes / others),
            "where one is found": pd.Series(sizes / others)[others < len(y)].median(),
            "refits": found.n_refits.mean(),
            "seconds a query": seconds,
        }


if __name__ == "__main__":
    common.main(groups, sources, harmful, flipping)
