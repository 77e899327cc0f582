"""The boosting libraries' adapters: their proofs, their settings and their data."""

import pickle
import warnings

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from boosters import booster, table
from helpers import people
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skxai
from skxai import InfluenceExplainer
from skxai._models import adapt
from skxai._models.boosting import base

X, labels, weights = table()
queries, query_labels, _ = table(60, seed=1)
binary, real = labels["binary"], labels["real"]
THREE = ["xgboost", "lightgbm", "catboost"]
BAGGING = {"subsample": 0.8, "subsample_freq": 1}


def scores(model, X=X, y=binary, asked=queries, **params):
    return InfluenceExplainer(model, **params).fit(X, y).transform(asked)


@pytest.mark.parametrize(
    ("library", "kind", "params"),
    [
        *(
            (library, kind, {})
            for library in [*THREE, "hist", "plain"]
            for kind in ("multiclass", "real")
        ),
        ("xgboost", "binary", {"subsample": 0.8}),
        ("xgboost", "real", {"subsample": 0.8}),
        ("lightgbm", "binary", BAGGING),
        ("lightgbm", "real", BAGGING),
        ("lightgbm", "binary", {"boosting_type": "goss"}),
        ("catboost", "binary", {"leaf_estimation_iterations": 10}),
        ("hist", "binary", {"early_stopping": True}),
        ("hist", "real", {"loss": "absolute_error"}),
        ("plain", "binary", {"subsample": 0.8}),
        ("plain", "real", {"subsample": 0.8, "loss": "huber"}),
    ],
    ids=str,
)
def test_wrong_training_data_is_named(library, kind, params):
    y, (others, other_labels, _) = labels[kind], table(seed=5)
    plain = booster(library, kind, 12, **params).fit(X, y)
    weighted = booster(library, kind, 12, **params).fit(X, y, sample_weight=weights)
    InfluenceExplainer(plain).fit(X, y)
    InfluenceExplainer(weighted).fit(X, y, weights)
    for model, data, cause in [
        (plain, (X, np.random.default_rng(0).permutation(y)), "labels, so"),
        (plain, (X, y, weights), "without a sample_weight"),
        (weighted, (X, y), "sample_weight that is missing"),
        (plain, (others, other_labels[kind]), "do not hold these rows"),
        (plain, (X[:300], y[:300]), "do not hold these rows"),
    ]:
        with pytest.warns(UserWarning, match=cause):
            explainer = InfluenceExplainer(model).fit(*data)
        assert np.isfinite(explainer.transform(queries[:3])).all()


@pytest.mark.parametrize(
    ("library", "kind", "params"),
    [
        ("xgboost", "binary", {"tree_method": "exact", "gamma": 2, "base_score": 0.3}),
        ("xgboost", "multiclass", {"num_parallel_tree": 3, "subsample": 0.5}),
        ("xgboost", "multiclass", {"objective": "multi:softmax"}),
        ("xgboost", "binary", {"min_child_weight": 60, "tree_method": "approx"}),
        ("xgboost", "real", {"subsample": 0.2, "max_depth": 10}),
        ("lightgbm", "binary", {"is_unbalance": True, "subsample": 0.5}),
        ("lightgbm", "binary", {"neg_bagging_fraction": 0.5, "subsample_freq": 2}),
        ("lightgbm", "binary", {"boost_from_average": False, "scale_pos_weight": 2}),
        ("lightgbm", "multiclass", {"class_weight": "balanced", "min_split_gain": 15}),
        ("lightgbm", "binary", {"use_quantized_grad": True}),
        ("lightgbm", "positive", {"objective": "mape"}),
        ("catboost", "multiclass", {"auto_class_weights": "Balanced"}),
        (
            "catboost",
            "binary",
            {"boosting_type": "Ordered", "boost_from_average": True},
        ),
        ("catboost", "multiclass", {"grow_policy": "Lossguide"}),
        ("catboost", "binary", {"leaf_estimation_method": "Gradient"}),
        ("catboost", "real", {"monotone_constraints": [1, -1, 0, 0, 0]}),
        ("catboost", "real", {"loss_function": "Quantile:alpha=0.8"}),
        ("plain", "real", {"subsample": 0.3, "max_depth": None}),
        ("plain", "multiclass", {"subsample": 0.7, "n_iter_no_change": 3}),
    ],
    ids=str,
)
def test_right_training_data_passes(library, kind, params):
    y, some_zero = labels[kind], weights * (np.arange(len(X)) % 7 > 0)
    model = booster(library, kind, **params).fit(X, y, sample_weight=some_zero)
    found = InfluenceExplainer(model).fit(X, y, some_zero).transform(X[:30])
    assert not found[:, ::7].any()
    assert np.isfinite(found).all()
    assert found.any()


@pytest.mark.parametrize(
    "params", [BAGGING, {"monotone_constraints": [1, -1, 1, 0, 0]}], ids=str
)
def test_a_weak_fit_to_few_rows_passes(params):
    for seed in range(8):
        rows, _, own = table(50, seed)
        noise = np.random.default_rng(seed + 100).normal(size=50)
        model = booster("lightgbm", "real", **params).fit(
            rows, noise, sample_weight=own
        )
        assert np.isfinite(
            InfluenceExplainer(model).fit(rows, noise, own).transform(rows)
        ).all()


def test_the_order_of_the_rows_matters_only_to_a_validation_split():
    order = np.random.default_rng(0).permutation(len(X))
    model = booster("hist", "binary").fit(X, binary)
    assert_allclose(
        scores(model, X[order], binary[order]), scores(model)[:, order], atol=1e-12
    )
    model.set_params(early_stopping=True).fit(X, binary)
    with pytest.warns(UserWarning, match="in this order"):
        scores(model, X[order], binary[order])


def test_validation_rows_given_to_fit_leave_no_row_out():
    model = booster("hist", "binary", early_stopping=True)
    model.fit(X, binary, X_val=queries, y_val=query_labels["binary"])
    assert_allclose(scores(model), scores(booster("hist", "binary", model.n_iter_)))


@pytest.mark.parametrize("library", THREE)
def test_early_stopping_uses_the_rounds_that_predict(library):
    model = booster(library, "binary", 200, early_stopping_rounds=3, learning_rate=0.6)
    validation = {"eval_set": [(queries, query_labels["binary"])]}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*eval_set")
        model.fit(X, binary, **validation)
    best = (
        model.best_iteration + 1
        if library == "xgboost"
        else model.best_iteration_ + (library == "catboost")
    )
    short = booster(library, "binary", best, learning_rate=0.6)
    if library == "catboost":  # whose default depends on the number of rounds
        short.set_params(leaf_estimation_iterations=10)
    assert best < 30
    assert_allclose(scores(model), scores(short), atol=1e-6)
    assert InfluenceExplainer(model, n_subsets=6).fit(X, binary).score(queries) > 0.1


def test_an_offset_is_named_as_a_cause():
    model = booster("xgboost", "real").fit(X, real, base_margin=X[:, 0])
    with pytest.warns(UserWarning, match="base_margin"):
        scores(model, y=real)


@pytest.mark.parametrize(
    "params", [{}, {"subsample": 0.7}, {"reg_alpha": 0.5}], ids=str
)
def test_xgboost_settings_are_recovered_after_a_file_lost_them(params, tmp_path):
    model = booster("xgboost", "binary", learning_rate=0.07, reg_lambda=4, **params)
    model.fit(X, binary).save_model(tmp_path / "model.json")
    loaded = xgboost.XGBClassifier()
    loaded.load_model(tmp_path / "model.json")
    expected = scores(model)
    tolerance = 0.06 if "subsample" in params else 1e-4
    assert_allclose(scores(loaded), expected, atol=tolerance * expected.max())


def test_a_model_that_was_trained_further_at_another_rate():
    model = booster("hist", "real", warm_start=True).fit(X, real)
    model.set_params(max_iter=12, learning_rate=0.05).fit(X, real)
    ensemble = InfluenceExplainer(model).fit(X, real)._engine._ensemble
    assert_allclose(
        [trees[0].rate for trees in ensemble.rounds], [0.25] * 8 + [0.05] * 4, rtol=1e-5
    )
    with pytest.warns(UserWarning, match="other labels"):
        scores(model, y=1000 * real)


def test_a_model_that_was_trained_further_on_other_rows():
    first = booster("xgboost", "real").fit(X, real)
    model = booster("xgboost", "real").fit(
        queries, query_labels["real"], xgb_model=first
    )
    with pytest.warns(UserWarning, match="trained further"):
        scores(model, y=real)


@pytest.mark.parametrize(
    ("library", "params"),
    [("xgboost", {"reg_lambda": 0, "min_child_weight": 0}), ("catboost", {"depth": 2})],
    ids=str,
)
def test_rounding_in_a_perfect_fit_is_not_taken_for_wrong_data(library, params):
    y = (X[:, 0] > 0).astype(int)
    found = scores(booster(library, "binary", 250, **params).fit(X, y), y=y)
    assert np.isfinite(found).all()


def test_a_schedule_of_learning_rates():
    rates = [0.5, 0.4, 0.3, 0.25, 0.2, 0.1, 0.1, 0.05]
    schedule = xgboost.callback.LearningRateScheduler(rates)
    models = [
        booster("xgboost", "real", callbacks=[schedule]).fit(X, real),
        booster("lightgbm", "real").fit(
            X, real, callbacks=[lightgbm.reset_parameter(learning_rate=rates)]
        ),
    ]
    for model in models:
        ensemble = InfluenceExplainer(model).fit(X, real)._engine._ensemble
        found = [trees[0].rate for trees in ensemble.rounds]
        assert_allclose(
            found[2:], rates[2:] if model is models[1] else rates[1:-1], rtol=1e-4
        )


@pytest.mark.parametrize(
    ("library", "params", "name"),
    [
        ("xgboost", {"booster": "dart"}, "DART"),
        ("xgboost", {"booster": "gblinear"}, "gblinear"),
        ("xgboost", {"objective": "rank:pairwise"}, "rank:pairwise"),
        ("xgboost", {"objective": lambda y, F: (F - y, y**0)}, "custom objective"),
        ("lightgbm", {"boosting_type": "dart"}, "DART"),
        ("lightgbm", {"boosting_type": "rf"} | BAGGING, '"rf"'),
        ("lightgbm", {"linear_tree": True}, "linear trees"),
        ("lightgbm", {"objective": lambda y, F: (F - y, y**0)}, "custom objective"),
        ("catboost", {"loss_function": "Expectile:alpha=0.3"}, "Expectile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_rebuilt_is_refused_by_name(library, params, name):
    model = booster(library, "real", **params).fit(X, binary * 1.0)
    with pytest.raises(ValueError, match=name):
        scores(model)


def test_rankers_are_refused_by_name():
    for ranker in (
        xgboost.XGBRanker(n_estimators=2),
        lightgbm.LGBMRanker(n_estimators=2, verbose=-1),
    ):
        with pytest.raises(ValueError, match=r"objective (rank:ndcg|lambdarank)"):
            scores(ranker.fit(X, binary, group=[len(X)]))


def categorical(library):
    """Return a frame with gaps and with few and many categories, and a model of it."""
    frame, y = people(600)
    rng = np.random.default_rng(0)
    frame["street"] = pd.Categorical(rng.integers(12, size=600).astype(str))
    y = ((y == "yes") | frame["street"].isin(["1", "5", "7"])).to_numpy(int)
    y = y ^ (rng.random(600) < 0.1)
    options = {
        "xgboost": {"enable_categorical": True},
        "lightgbm": {"min_data_per_group": 10},
        "catboost": {"cat_features": ["town", "street"]},
    }.get(library, {})
    if library == "catboost":
        frame["town"] = frame["town"].cat.add_categories("none").fillna("none")
    return frame, y, booster(library, "binary", 20, **options).fit(frame, y)


@pytest.mark.parametrize("library", [*THREE, "hist"])
def test_every_explainer_takes_native_categories_and_gaps(library):
    frame, y, model = categorical(library)
    asked = frame[:60]
    assert InfluenceExplainer(model, n_subsets=20).fit(frame, y).score(asked) > 0.25
    why = skxai.KSDExplainer(model).fit(frame, y).explain(asked)
    assert np.mean(y[why.indices] == why.labels[:, None]) > 0.7
    why = skxai.LimeTabularExplainer(model).fit(frame).explain(asked[:10])
    assert frame.columns[abs(why.attribution).mean(axis=0).argmax()] in {
        "age",
        "street",
    }
    selector = skxai.PrototypeSelector(20, estimator=model).fit(frame, y)
    assert len(set(selector.prototype_indices_)) == 20
    with pytest.warns(UserWarning, match="do not hold these rows"):
        InfluenceExplainer(model).fit(frame.assign(age=frame["age"] + 9), y)


@pytest.mark.parametrize("library", [*THREE, "plain"])
def test_sparse_rows(library):
    rows = sparse.csr_matrix(np.where(X > 0, X, 0))
    model = booster(library, "binary").fit(rows, binary)
    # XGBoost takes what a sparse matrix leaves out for missing.
    full = np.where(X > 0, X, np.nan if library == "xgboost" else 0)
    assert_allclose(
        scores(model, rows, asked=rows[:5]), scores(model, full, asked=full[:5])
    )
    assert np.isfinite(
        skxai.KSDExplainer(model).fit(rows, binary).transform(rows[:2])
    ).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, "frame", "categories"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "hist"])
def test_routing_by_columns_finds_the_librarys_leaves(library, dtype):
    if dtype == "categories":
        rows, _, model = categorical(library)
    else:
        gaps = np.random.default_rng(0).random(X.shape) < [0.1, 0, 0, 0.3, 0]
        rows = np.where(gaps, np.nan, X.round(1))
        rows = pd.DataFrame(rows) if dtype == "frame" else rows.astype(dtype)
        model = booster(library, "binary").fit(rows, binary)
    adapter, inputs = adapt(model, rows)
    expected = adapter._apply(inputs).T
    leaves = np.zeros(expected.shape, np.uint8)
    assert adapter._route(inputs, leaves)
    assert_array_equal(leaves, expected)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "hist"])
def test_queries_may_list_their_categories_in_another_order(library, monkeypatch):
    frame, y, model = categorical(library)
    expected = scores(model, frame, y, frame[:9])
    monkeypatch.setattr(base, "_ROWS_WORTH_ROUTING", 0)
    towns = frame["town"].cat.reorder_categories(["Cork", "Ayr", "Bude"])
    assert_array_equal(scores(model, frame, y, frame.assign(town=towns)[:9]), expected)


def test_many_rows_are_routed_to_the_same_scores(monkeypatch):
    expected = scores(model := booster("lightgbm", "binary").fit(X, binary))
    monkeypatch.setattr(base, "_ROWS_WORTH_ROUTING", 0)
    assert_array_equal(scores(model), expected)


@pytest.mark.parametrize("kind", ["binary", "real"])
def test_one_of_xgboosts_several_outputs(kind):
    Y = np.column_stack([X[:, 4] > 0, labels[kind]])
    model = booster("xgboost", kind).fit(X, Y)
    alone = scores(booster("xgboost", kind), y=labels[kind])
    assert_allclose(scores(model, y=Y, output_index=1), alone, atol=1e-5)
    model.set_params(multi_strategy="multi_output_tree").fit(X, Y)
    with pytest.raises(ValueError, match="multi_output_tree"):
        scores(model, y=Y, output_index=1)


@pytest.mark.parametrize("library", THREE)
def test_inside_pipelines_and_wrappers(library):
    plain = scores(
        booster(library, "binary"),
        StandardScaler().fit_transform(X),
        asked=StandardScaler().fit(X).transform(queries),
    )
    pipeline = make_pipeline(StandardScaler(), booster(library, "binary"))
    assert_allclose(scores(FixedThresholdClassifier(pipeline, threshold=0.5)), plain)

    alone = scores(booster(library, "real"), y=real)
    twice = VotingRegressor([(name, booster(library, "real")) for name in "ab"])
    assert_allclose(scores(twice, y=real), alone, atol=1e-9)
    scaled = TransformedTargetRegressor(
        booster(library, "real"), func=lambda y: y / 4, inverse_func=lambda y: y * 4
    )
    assert_allclose(scores(scaled, y=real), alone, atol=1e-5)

    calibrated = CalibratedClassifierCV(booster(library, "binary"), cv=2)
    assert (
        InfluenceExplainer(calibrated, n_subsets=6).fit(X, binary).score(queries) > 0.2
    )


@pytest.mark.parametrize("kind", ["binary", "multiclass", "positive"])
@pytest.mark.parametrize("library", THREE[:2])
def test_a_wrapped_booster_is_explained_like_its_estimator(library, kind):
    y = labels[kind]
    poisson = "count:poisson" if library == "xgboost" else "poisson"
    model = booster(
        library, kind, **{"objective": poisson} if kind == "positive" else {}
    ).fit(X, y)
    native = model.get_booster() if library == "xgboost" else model.booster_
    names = None if kind == "positive" else np.array(["c", "a", "b"])[: y.max() + 1]
    wrapped, named = skxai.wrap(native, classes=names), y if names is None else names[y]
    explainer = InfluenceExplainer(wrapped, n_subsets=6).fit(X, named)
    expected = scores(model, y=y)
    assert_allclose(explainer.transform(queries), expected)
    saved = pickle.dumps(explainer)
    assert b"skxai._models" not in saved
    assert_allclose(pickle.loads(saved).transform(queries), expected)
    assert explainer.score(queries) > 0.2
    lime = [
        skxai.LimeTabularExplainer(each).fit(X).transform(queries[:2])
        for each in (model, wrapped)
    ]
    assert_allclose(*lime, atol=1e-4)


def test_wrap_names_what_it_cannot_take():
    model = booster("lightgbm", "binary").fit(X, binary)
    with pytest.raises(TypeError, match="to an explainer as it is"):
        skxai.wrap(model)
    with pytest.raises(ValueError, match="2 labels"):
        skxai.wrap(model.booster_, classes=["a", "b", "c"])
    with pytest.raises(ValueError, match="for a classifier"):
        skxai.wrap(booster("lightgbm", "real").fit(X, real).booster_, classes=[0, 1])
