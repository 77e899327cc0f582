"""Influence in boosters, against finite differences and real refits."""

import numpy as np
import pytest
from boosters import RECIPES, booster, explained, table
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from skxai import InfluenceExplainer
from skxai._influence import backward, boosting
from skxai._utils.groups import add_by_group, sum_by_group

X, labels, weights = table()
queries = table(6, seed=1)[0]
LIBRARIES = ["xgboost", "lightgbm", "catboost", "hist", "plain"]
QUANTILES = [
    ("xgboost", {"objective": "reg:absoluteerror", "max_depth": 3}),
    (
        "xgboost",
        {"objective": "reg:quantileerror", "quantile_alpha": 0.7, "max_depth": 3},
    ),
    ("lightgbm", {"objective": "l1"}),
    ("lightgbm", {"objective": "quantile", "alpha": 0.7}),
    ("catboost", {"loss_function": "MAE", "depth": 3}),
    ("hist", {"loss": "absolute_error"}),
    ("hist", {"loss": "quantile", "quantile": 0.7}),
    ("plain", {"loss": "absolute_error"}),
    ("plain", {"loss": "huber"}),
]


def fitted(library, kind, y=None, **params):
    y = labels[kind] if y is None else y
    return InfluenceExplainer(booster(library, kind, **params)).fit(X, y)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_scores_are_derivatives_of_the_recomputed_leaves(recipe):
    y = labels[recipe.kind]
    model = recipe.model().fit(X, y, sample_weight=weights)
    explainer = InfluenceExplainer(model).fit(X, y, weights)
    scores, predicted = explainer.transform(queries), np.ravel(model.predict(queries))
    rows = [*abs(scores).argmax(axis=1)[:3], 0, 1]
    outputs, slopes = recipe.finite_differences(
        model, X, y, weights, queries, predicted, rows
    )
    assert_allclose(outputs, explained(model, queries, predicted), atol=1e-3)
    assert abs(scores[:, rows] - slopes).max() < 1e-5 * abs(slopes).max()
    assert explainer.units_.endswith(", with the splits held fixed")


@pytest.mark.parametrize(
    "recipe", [r for r in RECIPES if r.kind == "multiclass" and not r.params], ids=str
)
def test_an_intercept_of_zero_from_balanced_classes_still_follows_the_rows(recipe):
    rows, ones = X[:300], np.ones(300)
    y = np.argsort(np.argsort(labels["real"][:300])) // 100
    model = recipe.model().fit(rows, y)
    scores = InfluenceExplainer(model).fit(rows, y).transform(queries, [1] * 6)
    asked = queries, np.ones(6, int), [0, 1, 2]
    _, slopes = recipe.finite_differences(model, rows, y, ones, *asked)
    assert_allclose(scores[:, :3], slopes, atol=1e-6)


@pytest.mark.parametrize("library", LIBRARIES)
def test_scores_of_the_loss_follow_by_the_chain_rule(library):
    model = booster(library, "multiclass").fit(X, labels["multiclass"])
    asked = np.arange(6) % 3
    on_output, on_loss = (
        InfluenceExplainer(model, target=target)
        .fit(X, labels["multiclass"])
        .transform(queries, asked)
        for target in ("output", "loss")
    )
    missing = 1 - model.predict_proba(queries)[np.arange(6), asked]
    assert_allclose(on_loss, missing[:, None] * on_output, atol=1e-6)


@pytest.mark.parametrize(("library", "params"), QUANTILES, ids=str)
def test_quantile_leaves_give_scores_in_the_units_of_the_labels(library, params):
    y = labels["real"]
    explainer = fitted(library, "real", **params)
    scores = explainer.transform(X[:40])
    assert "smoothed" in explainer.units_
    scaled = fitted(library, "real", 1024 * y, **params).transform(X[:40])
    assert np.linalg.norm(scaled) == pytest.approx(
        1024 * np.linalg.norm(scores), rel=0.2
    )

    # Real refits move in the predicted direction, and by a like amount.
    rng, predicted, real = np.random.default_rng(0), [], []
    for keep in rng.random((8, len(y))) < 0.6:
        predicted.append(scores @ keep)
        real.append(
            booster(library, "real", **params).fit(X[keep], y[keep]).predict(X[:40])
        )
    predicted, real = (
        np.ravel(each - np.mean(each, axis=0)) for each in (predicted, real)
    )
    assert np.corrcoef(predicted, real)[0, 1] > 0.2
    assert 0.5 < predicted @ real / (predicted @ predicted) < 3


def test_a_far_label_moves_a_median_no_more_than_a_near_one():
    y, row = labels["real"].copy(), labels["real"].argmax()
    near = fitted("hist", "real", loss="absolute_error").transform(X[[row]])
    y[row] = 1e9
    far = fitted("hist", "real", y, loss="absolute_error").transform(X[[row]])
    assert far[0, row] == pytest.approx(near[0, row], rel=0.3)


@pytest.mark.parametrize(
    ("library", "params", "words"),
    [
        ("plain", {"init": Ridge()}, "splits and the init estimator held fixed"),
        ("hist", {"monotonic_cst": [1, 0, 0, 0, 0]}, "ignoring the monotonic"),
        (
            "xgboost",
            {"monotone_constraints": (0, -1, 0, 0, 0)},
            "ignoring the monotonic",
        ),
        ("lightgbm", {"path_smooth": 5}, "ignoring path_smooth"),
    ],
    ids=str,
)
def test_units_say_what_is_passed_over(library, params, words):
    assert words in fitted(library, "real", **params).units_


@pytest.mark.parametrize("kind", ["binary", "multiclass", "real"])
@pytest.mark.parametrize("library", LIBRARIES[:4])
def test_score_predicts_refits(library, kind):
    explainer = fitted(library, kind).set_params(n_subsets=10)
    assert explainer.score(X[:60] + 0.1) > 0.3


def test_row_sampling_is_averaged_over():
    model = booster("xgboost", "binary", 20, subsample=0.6, max_depth=3)
    explainer = InfluenceExplainer(model, n_subsets=10).fit(X, labels["binary"])
    assert explainer.score(X[:60] + 0.1) > 0.4


def test_damping_predicts_refits_of_deep_trees_better():
    model = booster("xgboost", "real", 30).fit(X, labels["real"])
    plain, damped = (
        InfluenceExplainer(model, damping=damping, n_subsets=12).fit(X, labels["real"])
        for damping in ("auto", 1)
    )
    assert damped.units_ == f"{plain.units_}, under damping"
    others = table(100, seed=2)[0]
    assert damped.score(others) > plain.score(others)


@pytest.mark.parametrize("target", ["output", "loss"])
@pytest.mark.parametrize("kind", ["binary", "multiclass", "real"])
def test_self_influence_is_the_diagonal(kind, target, monkeypatch):
    explainer = InfluenceExplainer(booster("lightgbm", kind), target=target)
    diagonal = explainer.fit(X, labels[kind]).transform(X, labels[kind]).diagonal()
    assert_allclose(explainer.self_influence(), diagonal, atol=1e-12)
    monkeypatch.setattr(boosting, "_EXACT_DIAGONAL_CELLS", 0)
    error = explainer.self_influence() - diagonal
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(diagonal)


@pytest.mark.parametrize("library", LIBRARIES)
def test_mislabel_scores_find_wrong_labels(library):
    wrong, clean = np.arange(len(X)) < 40, np.digitize(X[:, 0], [-0.5, 0.5])
    explainer = fitted(library, "multiclass", (clean + wrong) % 3, rounds=30)
    assert roc_auc_score(wrong, explainer.mislabel_scores()) > 0.95
    explainer = fitted(library, "real", X[:, 0] + 2 * wrong, rounds=30)
    assert roc_auc_score(wrong, explainer.mislabel_scores()) > 0.95


def test_scores_do_not_depend_on_the_batches():
    explainer = fitted("catboost", "multiclass")
    whole = explainer.transform(X[:150])
    explainer.set_params(batch_size=7, n_jobs=2)
    assert_allclose(explainer.transform(X[:150]), whole, atol=1e-14)


def test_a_second_thread_gives_the_same_scores(monkeypatch):
    explainer = fitted("lightgbm", "multiclass")
    expected = explainer.transform(queries)
    monkeypatch.setattr(backward, "_CELLS_WORTH_A_THREAD", 0)
    monkeypatch.setattr(backward, "openmp_threads", lambda: 2)
    np.testing.assert_array_equal(explainer.transform(queries), expected)


def test_pooled_effects_are_sums_of_single_ones():
    engine = fitted("xgboost", "multiclass")._engine
    pooling = np.random.default_rng(0).normal(size=(2, 6))
    expected = pooling @ engine.effects(queries, 1)
    by_output = np.eye(engine.outputs(queries).shape[1])[1, :, None, None] * pooling
    assert_allclose(engine.pooled_effects(queries, by_output), expected, atol=1e-12)


def test_sums_by_group():
    rng = np.random.default_rng(0)
    groups, rows, factors = rng.integers(4, size=9), rng.random((9, 3)), rng.random(9)
    sums = sum_by_group(groups.astype(np.uint8), rows, 5)
    assert_allclose(sums, np.eye(5)[groups].T @ rows)
    expected = rows + factors[:, None] * sums[groups]
    add_by_group(rows, factors, sums, groups)
    assert_allclose(rows, expected)
