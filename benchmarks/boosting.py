"""InfluenceExplainer on boosters, against finite differences, refits and peers."""

import sys
from copy import deepcopy
from pathlib import Path

import catboost
import common
import numpy as np
from scipy.special import expit
from sklearn.base import is_classifier
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.preprocessing import OrdinalEncoder

from skxai import InfluenceExplainer
from skxai.metrics._datamodeling import _subset, mean_spearman

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import boosters

LIBRARIES = ["xgboost", "lightgbm", "catboost", "hist"]
N_ROWS, N_QUERIES, N_HALVES = 2000, 200, 40


def default(library, kind, rounds=100, **params):
    """Return a library's default model on one thread, with `rounds` rounds."""
    rate = {"xgboost": 0.3, "catboost": None}.get(library, 0.1)
    return boosters.booster(library, kind, rounds, learning_rate=rate, **params)


def tables(data):
    """Yield each data set's name, kind of label, rows and labels."""
    yield "Spambase", "binary", *common.spambase(data)
    X, y = common.adult(data)
    words = X.select_dtypes(exclude="number").columns
    X[words] = OrdinalEncoder(encoded_missing_value=-1).fit_transform(X[words])
    yield "Adult", "binary", X.to_numpy(float), (y == ">50K").astype(int)
    digits, digit = common.mnist(data)
    digits = PCA(16, svd_solver="covariance_eigh").fit_transform(digits.astype(float))
    yield "MNIST", "multiclass", digits.round(4), digit
    yield (
        "Adult's age",
        "real",
        X.drop(columns="age").to_numpy(float),
        X["age"].to_numpy(float),
    )


def cases(data, libraries=LIBRARIES):
    """Yield a row's first fields, an unfitted model, its data and some queries."""
    for name, kind, X, y in tables(data):
        for library in libraries:
            rows = X[:N_ROWS], y[:N_ROWS], X[N_ROWS : N_ROWS + N_QUERIES]
            yield {"data": name, "library": library}, default(library, kind), *rows


def trained(model, X, y):
    return deepcopy(model).fit(X, y)


@common.memory.cache(ignore=["model"])
def refit(settings, model, X, y, kept, queries, labels):
    """Return the outputs of a model trained on the rows `kept`."""
    return boosters.explained(trained(model, X[kept], y[kept]), queries, labels)


def refits(model, X, y, masks, queries, labels):
    settings = type(model).__name__, repr(model.get_params())
    return np.array([refit(settings, model, X, y, m, queries, labels) for m in masks])


def halves(model, y):
    """Draw the masks that `score` would, with half of each class."""
    rng, groups = np.random.RandomState(0), y if is_classifier(model) else 0 * y
    return np.array([_subset(groups, 0.5, rng) for _ in range(N_HALVES)])


def boostin(explainer, queries, labels, *, published=True):
    """Score by BoostIn (Brophy et al. 2023), with the formula of tree-influence.

    That package cannot read today's libraries, so this takes skxai's reading of the
    trees. A regressor's trees count alike, as its prediction is explained. Without
    `published` a leaf's value is left out of the numerator, as in skxai 0.1.0.
    """
    booster = explainer._engine._booster
    history, ensemble = booster.history, booster.history.ensemble
    margins, leaves = booster.run(queries)
    scores = np.zeros((len(queries), len(history.weights)))
    for trees, own_margins in history.forwards():
        round_ = history.round(trees, own_margins)
        g, _, h, _ = ensemble.loss.derivatives(own_margins, history.y)
        slopes = np.ones_like(margins)
        if is_classifier(explainer.estimator_):
            slopes = -ensemble.loss.derivatives(
                margins, ensemble.labels(labels)
            ).gradient
        for t, (tree, own) in enumerate(zip(trees, round_.leaves, strict=True)):
            k = tree.output
            curvatures = round_.total(t, h[k]) + tree.l2 + 1e-12
            moves = -(g[k] + published * tree.values[own] * h[k]) / curvatures[own]
            is_shared = leaves[tree.position][:, None] == own
            scores += tree.rate * slopes[k][:, None] * is_shared * moves
        ensemble.add(margins, trees, leaves)
    return scores


def object_importance(model, X, y, queries, labels, update_method):
    """Return CatBoost's own scores, with support positive."""
    # It explains the loss. A regressor's falls as the prediction rises to a far label.
    labels = labels if is_classifier(model) else labels + 10 * y.std()
    rows, values = model.get_object_importance(
        catboost.Pool(queries, labels),
        catboost.Pool(X, y),
        type="PerObject",
        update_method=update_method,
        thread_count=1,
    )
    scores = np.zeros((len(queries), len(y)))
    np.put_along_axis(scores, np.array(rows), -np.array(values), axis=1)
    return scores


def derivatives(data):
    """Largest error against finite differences of the recomputed leaves"""
    X, labels, weights = boosters.table(2000)
    queries = boosters.table(10, seed=1)[0]
    for recipe in boosters.RECIPES:
        y = labels[recipe.kind]
        model = recipe.model().fit(X, y, sample_weight=weights)
        scores = InfluenceExplainer(model).fit(X, y, weights).transform(queries)
        rows = [*abs(scores).argmax(axis=1), *range(10)]
        predicted = np.ravel(model.predict(queries))
        _, slopes = recipe.finite_differences(
            model, X, y, weights, queries, predicted, rows
        )
        error = abs(scores[:, rows] - slopes).max()
        yield {"model": recipe, "error": error, "relative": error / abs(slopes).max()}


def lds(data):
    """LDS on 40 halves of 2,000 rows, for 200 queries"""
    for row, model, X, y, queries in cases(data):
        fitted, masks = trained(model, X, y), halves(model, y)
        labels = np.ravel(fitted.predict(queries))
        outputs = refits(model, X, y, masks, queries, labels)
        explainer = InfluenceExplainer(fitted).fit(X, y)
        methods = {
            "BoostIn": boostin(explainer, queries, labels),
            "skxai": explainer.transform(queries),
            "damping=1": InfluenceExplainer(fitted, damping=1)
            .fit(X, y)
            .transform(queries),
        }
        if row["library"] == "catboost" and len(set(y)) != 10:  # it refuses multiclass
            for method in "SinglePoint", "AllPoints":
                methods[method] = common.memory.cache(
                    object_importance, ignore=["model"]
                )(fitted, X, y, queries, labels, method)
        row |= {
            name: mean_spearman(masks @ s.T, outputs) for name, s in methods.items()
        }
        lead = common.lds(masks, outputs, methods["skxai"], methods["BoostIn"])
        yield row | {"lead over BoostIn": common.with_error(*lead)}


def removal(data):
    """Drop in the output without a query's top 30 rows, for 20 queries"""
    for row, model, X, y, queries in cases(data):
        fitted, queries = trained(model, X, y), queries[:20]
        labels = np.ravel(fitted.predict(queries))
        before = boosters.explained(fitted, queries, labels)
        link = expit if is_classifier(model) else np.positive
        explainer = InfluenceExplainer(fitted).fit(X, y)
        for name, scores in [
            ("0.1.0's method", boostin(explainer, queries, labels, published=False)),
            ("skxai", explainer.transform(queries)),
        ]:
            masks = np.argsort(np.argsort(-scores)) >= 30
            after = refits(model, X, y, masks, queries, labels).diagonal()
            row[name] = np.mean(link(before) - link(after))
        # `scores` and `after` are now skxai's.
        yield row | {"real / predicted": (before - after).sum() / scores[~masks].sum()}


def forests(data):
    """Forests' LDS, with and without the region around each leaf"""
    from skxai._models.sklearn import forest

    for name, kind, X, y in tables(data):
        X, y, queries = X[:N_ROWS], y[:N_ROWS], X[N_ROWS : N_ROWS + N_QUERIES]
        make = RandomForestRegressor if kind == "real" else RandomForestClassifier
        row, model = {"data": name}, make(random_state=0).fit(X, y)
        for column, size in ("leaves alone", 0), ("skxai", forest._REGION_ROWS):
            forest._REGION_ROWS = size
            explainer = InfluenceExplainer(model, memory=common.memory).fit(X, y)
            row[column] = explainer.score(queries)
        yield row


def scale(data):
    """fit and 10 explanations on 100,000 rows of 20 features and 300 trees"""
    X, y = make_classification(
        100_010, 20, n_informative=10, flip_y=0.05, random_state=0
    )
    X, y, queries = X[10:], y[10:], X[:10]
    for library in LIBRARIES:
        params = {"early_stopping": False} if library == "hist" else {}
        model = default(library, "binary", 300, **params)
        training, model = common.timed(lambda: trained(model, X, y), 2)

        def explain():
            return InfluenceExplainer(model).fit(X, y).explain(queries)

        seconds, _ = common.timed(explain, 2)
        yield {
            "library": library,
            "training s": training,
            "skxai s": seconds,
            "ratio": seconds / training,
            "MB": common.peak_mb(explain),
        }


def catboost_speed(data):
    """fit and 10 explanations against CatBoost's own method, with 300 trees"""
    for n in 500, 1000, 2000:  # its time grows with the square of the rows
        X, y = make_classification(
            n + 10, 20, n_informative=10, flip_y=0.05, random_state=0
        )
        X, y, queries = X[10:], y[10:], X[:10]
        model = default("catboost", "binary", 300).fit(X, y)
        labels = model.predict(queries)
        ours, _ = common.timed(
            lambda: InfluenceExplainer(model).fit(X, y).explain(queries), 1
        )
        theirs, _ = common.timed(
            lambda: object_importance(model, X, y, queries, labels, "AllPoints"), 1
        )
        yield {
            "rows": n,
            "skxai s": ours,
            "AllPoints s": theirs,
            "ratio": theirs / ours,
        }


if __name__ == "__main__":
    common.main(derivatives, lds, removal, forests, scale, catboost_speed)
