"""LimeTabularExplainer against lime and shap, on three real tables."""

from functools import partial

import lime.lime_tabular
import numpy as np
import pandas as pd
import shap
from common import adult, main, spambase, timed
from scipy.special import expit
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skxai import LimeTabularExplainer
from skxai.metrics import deletion_gap, explanation_distance

N_QUERIES, N_TIMED = 100, 40


def tables(data):
    """Yield numeric arrays, as lime needs, with the positions of their categories."""
    frame, income = adult(data)
    is_text = [dtype.kind not in "if" for dtype in frame.dtypes]
    codes = frame.apply(lambda c: c if c.dtype.kind in "if" else c.factorize()[0] + 1)
    for name, (X, y), categories in [
        (
            "Adult",
            (codes.to_numpy(float), income == income.max()),
            np.flatnonzero(is_text),
        ),
        ("Spambase", spambase(data), []),
        ("Breast cancer", load_breast_cancer(return_X_y=True), []),
    ]:
        split = train_test_split(X, y.astype(int), test_size=0.4, random_state=0)
        yield name, *split[:3], list(categories)


def speed(data):
    """Milliseconds a row at each side's defaults, and skxai's time to fit"""
    for name, train, test, y, categories in tables(data):
        for kind, model in {
            "logistic": LogisticRegression(solver="newton-cholesky"),
            "boosted": HistGradientBoostingClassifier(random_state=0),
        }.items():
            model.fit(train, y)
            ours = LimeTabularExplainer(model, categorical_features=categories)
            peer = lime.lime_tabular.LimeTabularExplainer(
                train, categorical_features=categories
            )
            fit, _ = timed(lambda: ours.fit(train))
            rows = test[:N_TIMED]
            batched, _ = timed(lambda: ours.explain(rows), 2)
            singly, _ = timed(lambda: [ours.explain(row[None]) for row in rows], 2)
            theirs, _ = timed(
                lambda: [peer.explain_instance(r, model.predict_proba) for r in rows], 2
            )
            yield {
                "data": name,
                "model": kind,
                "fit": 1000 * fit,
                "skxai": 1000 * batched / len(rows),
                "lime": 1000 * theirs / len(rows),
                "ratio": theirs / batched,
                "ratio, one row a call": theirs / singly,
            }


def run_lime(model, train, queries, others, categories, seed):
    """Return attributions, the surrogates' probabilities for `others`, and samples."""
    peer = lime.lime_tabular.LimeTabularExplainer(
        train, categorical_features=categories, random_state=seed
    )
    attributions, outputs, samples = [], [], []

    def predict(rows):
        samples.append(rows[1:11])
        return model.predict_proba(rows)

    bins = peer.discretizer.discretize(others)
    for row, label in zip(queries, model.predict(queries), strict=True):
        found = peer.explain_instance(row, predict, [label], num_features=len(row))
        attributions.append([weight for _, weight in sorted(found.local_exp[label])])
        is_same = bins == peer.discretizer.discretize(row)
        outputs.append(
            np.clip(found.intercept[label] + is_same @ attributions[-1], 0, 1)
        )
    return np.array(attributions), np.array(outputs), np.array(samples)


def run_skxai(model, train, queries, others, categories, seed):
    ours = LimeTabularExplainer(
        model, categorical_features=categories, random_state=seed
    )
    samples = ours.fit(train).sample(queries).reshape(len(queries), -1, train.shape[1])
    outputs = expit(ours.surrogate_outputs(queries, others))
    # A place in the order holds the same kind of sample for every query.
    places = np.random.default_rng(0).integers(
        samples.shape[1], size=(len(queries), 10)
    )
    return (
        ours.transform(queries),
        outputs,
        np.take_along_axis(samples, places[..., None], axis=1),
    )


def detectability(samples, real):
    """Return the AUC for telling samples from real rows, on unseen queries."""
    rows = np.vstack([*samples, real])
    groups = np.r_[np.arange(len(samples)).repeat(samples.shape[1]), : len(real)]
    is_sample = np.arange(len(rows)) < len(rows) - len(real)
    return cross_val_score(
        HistGradientBoostingClassifier(random_state=0),
        rows,
        is_sample,
        groups=groups,
        cv=GroupKFold(3),
        scoring="roc_auc",
    ).mean()


def relative_change(a, b):
    """Return the length of two explanations' difference over that of their mean."""
    sizes = np.linalg.norm([a - b, (a + b) / 2], axis=-1)
    return np.mean(sizes[0] / sizes[1])


def quality(data):
    """A boosted model on 100 held-out queries, with lime reporting every column"""
    for name, train, test, y, categories in tables(data):
        model = HistGradientBoostingClassifier(random_state=0).fit(train, y)
        queries, others = test[:N_QUERIES], test[N_QUERIES:][:3000]
        squares = np.square((queries[:, None] - others) / train.std(axis=0))
        squares[..., categories] = 2 * (squares[..., categories] > 0)
        near = squares.sum(axis=-1).argsort(axis=1)[:, :10]
        truth = model.predict_proba(others)[near, model.predict(queries)[:, None]]
        for method, run in {"skxai": run_skxai, "lime": run_lime}.items():
            (a, outputs, samples), (b, *_) = (
                run(model, train, queries, others, categories, seed) for seed in (0, 1)
            )
            errors = np.take_along_axis(outputs, near, axis=1) - truth
            yield {
                "data": name,
                "method": method,
                "seeds: scale-free": explanation_distance(a, b, scale_free=True).mean(),
                "seeds: relative": relative_change(a, b),
                "deletion gap": deletion_gap(model, queries, a, background=train),
                "error nearby": np.sqrt(np.square(errors).mean()),
                "detection AUC": detectability(samples, others[:1000]),
            }


def shap_methods(model, train, categories, trial):
    """Return functions from queries and a seed to log-odds attributions for class 1.

    Equal calls are counted on the `trial` queries.
    """
    calls = []

    def decide(rows):
        calls.append(len(rows))
        return model.decision_function(rows)

    def skxai(queries, seed):
        explainer = LimeTabularExplainer(
            model, categorical_features=categories, random_state=seed
        )
        return explainer.fit(train).transform(queries, 1)

    def background(size, seed):
        rows = shap.sample(train, size, random_state=seed)
        return shap.maskers.Independent(rows, max_samples=size)

    def permutation(queries, seed, size=100, max_evals=500):
        explainer = shap.PermutationExplainer(decide, background(size, seed), seed=seed)
        return explainer(queries, max_evals=max_evals, silent=True).values

    def tree(queries, seed, size=100):
        explainer = shap.TreeExplainer(model, size and background(size, seed))
        return explainer.shap_values(queries, check_additivity=False)

    # Two passes there and back came nearer the truth than one or four, at equal calls.
    # shap skips the cells that equal the query's, so its calls must be counted.
    passes = 2 * (2 * train.shape[1] + 1)
    permutation(trial, 0, 20, passes)
    ours = LimeTabularExplainer(model, categorical_features=categories).fit(train)
    size = round(20 * len(ours.sample(trial)) / sum(calls))
    return {
        "skxai": skxai,
        "Permutation, equal calls": partial(permutation, size=size, max_evals=passes),
        "Permutation, defaults": permutation,
        "Tree, 100 background rows": tree,
        "Tree, 1,000 background rows": partial(tree, size=1000),
        "Tree, path-dependent": partial(tree, size=None),
    }


def against_shap(data):
    """A boosted model's log-odds on 40 held-out queries, as means of two seeds"""
    for name, train, test, y, categories in tables(data):
        model = HistGradientBoostingClassifier(random_state=0).fit(train, y)
        queries = test[:N_TIMED]
        signs = 2 * model.predict(queries)[:, None] - 1
        for method, run in shap_methods(model, train, categories, queries[:10]).items():
            run(queries[:1], 0)  # which compiles shap's loops
            seconds, (a, b) = zip(
                *(timed(partial(run, queries, seed), 1) for seed in (0, 1)), strict=True
            )
            gaps = [
                deletion_gap(model, queries, signs * x, background=train)
                for x in (a, b)
            ]
            yield {
                "data": name,
                "method": method,
                "ms a row, with set-up": 1000 * np.mean(seconds) / len(queries),
                "deletion gap": np.mean(gaps),
                "seeds: relative": relative_change(a, b),
            }


def raw_frame(data):
    """A ColumnTransformer Pipeline on the raw Adult frame, which lime cannot take"""
    X, y = adult(data)
    prepare = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    model = make_pipeline(prepare, HistGradientBoostingClassifier()).fit(X, y)
    fit, explainer = timed(lambda: LimeTabularExplainer(model).fit(X))
    seconds, why = timed(lambda: explainer.explain(X[:N_QUERIES]))
    strength = pd.Series(abs(why.attribution).mean(axis=0), why.feature_names)
    yield {
        "fit s": fit,
        "ms a row": 1000 * seconds / N_QUERIES,
        "median R²": np.median(why.r2),
        "strongest columns": ", ".join(strength.nlargest(3).index),
    }


if __name__ == "__main__":
    main(speed, quality, against_shap, raw_frame)
