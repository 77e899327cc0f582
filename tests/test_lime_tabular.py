"""LimeTabularExplainer, against models whose answers are known."""

import datetime

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, mlp, people, texts, train
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, make_moons
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import skxai
from skxai import LimeTabularExplainer
from skxai.metrics import deletion_gap

X, y = blobs(300)
SAMPLERS = ["density", "independent"]


def curved(rows):
    rows = rows.toarray() if sparse.issparse(rows) else np.asarray(rows, float)
    return np.tanh(rows[:, 0]) + rows[:, 1] * rows[:, 2]


def explain(model, X, queries, y=None, **options):
    return LimeTabularExplainer(model, **options).fit(X).explain(queries, y)


def mixed(n=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "float": rng.normal(size=n).astype(np.float32),
            "int": rng.integers(0, 100, n).astype(np.int16),
            "nullable": pd.array(rng.integers(0, 50, n), dtype="Int64"),
            "flag": rng.random(n) < 0.3,
            "maybe": pd.array(rng.choice([True, False, None], n), dtype="boolean"),
            "string": pd.array(rng.choice(["a", "b", "c", None], n), dtype="string"),
            "object": pd.Series(rng.choice(["x", "y", None], n), dtype=object),
            "category": pd.Categorical(rng.choice([10, 20, 30], n), [30, 20, 10, 5]),
            "day": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
            "constant": 7,
        }
    )
    frame["zoned"] = (
        frame["day"].sample(frac=1, random_state=0).array.tz_localize("UTC")
    )
    frame.loc[::7, "nullable"] = pd.NA
    frame.loc[::9, "day"] = pd.NaT
    return frame.set_axis([f"id{i}" for i in range(n)])


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_linear_model_gives_its_coefficients_back(sampler):
    rows, labels = load_breast_cancer(return_X_y=True)  # with correlations of 0.998
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, labels)
    coef = model[1].coef_[0] / model[0].scale_
    queries = np.vstack([rows[:3], 3 * rows.max(axis=0)])
    why = explain(model, rows, queries, [1] * 4, sampler=sampler)
    assert_allclose(why.coef, np.tile(coef, (4, 1)), rtol=1e-4)
    assert_allclose(why.attribution, coef * (queries - rows.mean(axis=0)), atol=1e-4)
    assert_allclose(why.prediction, model.decision_function(queries), atol=1e-4)
    assert_allclose(why.intercept, model.decision_function(rows).mean(), atol=1e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
def test_units_change_nothing(scale, offset):
    expected = explain(curved, X, X[:2])
    rows = X * scale + offset
    found = explain(lambda rows: curved((rows - offset) / scale), rows, rows[:2])
    assert_allclose(found.attribution, expected.attribution, atol=1e-4)
    assert_allclose(found.coef * scale, expected.coef, atol=1e-4)


@pytest.mark.parametrize("noise", [0, 0.01, 0.3])
def test_an_unread_column_gets_nothing_however_correlated(noise):
    rows = np.column_stack([X, X[:, 0] + noise * X[::-1, 5]])
    why = explain(lambda rows: (rows[:, 0] > 0.3) + rows[:, 1] ** 2, rows, rows[:10])
    assert not why.attribution[:, 2:].any()
    assert not why.coef[:, 2:].any()
    assert why.attribution[:, :2].all()


def test_a_column_that_is_read_only_near_the_query_is_found():
    query = X[:1].copy()
    query[0, 3] = 50
    why = explain(lambda rows: rows[:, 0] + 5 * (rows[:, 3] > 40), X, query)
    assert why.attribution[0, 3] == pytest.approx(5, abs=0.2)


def test_every_dtype_reaches_the_model_and_gets_its_known_effect():
    frame = mixed()

    def parts(rows):
        assert rows.dtypes.equals(frame.dtypes)
        start = pd.Timestamp("2020")
        return np.column_stack(
            [
                2 * rows["float"],
                rows["int"] / 50,
                rows["nullable"].fillna(-30) / 20,
                -1.0 * rows["flag"],
                3 * rows["maybe"].isna(),
                rows["string"].fillna("d").map({"a": 1, "b": 5, "c": 2, "d": -1}),
                rows["object"].isna(),
                rows["category"] == 20,
                (rows["day"] - start).dt.days.fillna(0) / 300,
                rows["constant"],
                (rows["zoned"] - start.tz_localize("UTC")).dt.days / 100,
            ]
        ).astype(float)

    why = explain(lambda rows: parts(rows).sum(axis=1), frame, frame[:10])
    expected = parts(frame[:10]) - parts(frame).mean(axis=0)
    assert_allclose(why.attribution, expected, atol=1e-4)
    assert_allclose(why.coef[1, [0, 1, 3, 8, 10]], [2, 0.02, -1, 1 / 300, 0.01], 1e-4)
    table = why.to_frame().set_index(["query", "feature"])
    assert table.loc[("id1", "category"), "value"] == frame["category"].iloc[1]
    assert "nullable = missing" in repr(why)


def test_polars_keeps_its_schema():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "n": pl.Series([None, *rng.integers(0, 90, 199).tolist()], dtype=pl.Int32),
            "s": rng.choice(["a", "b", None], 200).tolist(),
            "e": pl.Series(rng.choice(["u", "v"], 200), dtype=pl.Enum(["u", "v"])),
            "d": [datetime.date(2020, 1, 1 + i % 30) for i in range(200)],
        }
    )

    def model(rows):
        assert rows.schema == frame.schema
        total = (
            rows["n"].fill_null(0)
            + 9 * rows["s"].is_null().cast(int)
            + rows["d"].dt.day()
        )
        return total.to_numpy()

    why = explain(model, frame, frame[1:4])
    assert_allclose(why.coef[:, [0, 2, 3]], [[1, 0, 1]] * 3, atol=1e-4)
    assert_allclose(why.prediction, model(frame[1:4]), atol=1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        lambda X: pd.DataFrame(X).astype("Float64"),
        pl.DataFrame,
        sparse.csr_matrix,
        sparse.coo_array,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda X: X.astype(object),
    ],
)
def test_containers_change_nothing(convert):
    found = explain(curved, convert(X), convert(X[:3]))
    assert_allclose(found.attribution, explain(curved, X, X[:3]).attribution)
    assert len(found.to_frame()) == 18


def test_queries_may_have_values_that_training_lacked():
    frame = pd.DataFrame(
        {"n": np.arange(99), "s": pd.Categorical(["a", "b", "c"] * 33)}
    )
    queries = pd.DataFrame({"n": [0.5, np.nan], "s": pd.Categorical(["z", "a"])})

    def model(rows):
        return rows["n"].fillna(149) + 10 * (rows["s"] == "z")

    why = explain(model, frame, queries)
    assert_allclose(why.attribution, [[-48.5, 10], [100, 0]], atol=1e-4)


def test_codes_are_categories_if_declared():
    rows = np.column_stack([X[:, 0], np.arange(300) % 5])
    effects = np.array([3.0, -1, 4, 0, 2])

    def model(rows):
        return rows[:, 0] + effects[rows[:, 1].astype(int)]

    why = explain(model, rows, rows[:5], categorical_features=[1])
    assert_allclose(why.attribution[:, 1], effects - effects.mean(), atol=1e-5)
    assert why.coef[0, 1] == pytest.approx(3 - effects[1:].mean())


def test_a_pipeline_is_explained_in_its_raw_columns():
    frame, labels = people(400)
    prepare = make_column_transformer(
        (SimpleImputer(), ["age", "income"]), (OneHotEncoder(), ["town", "owner"])
    )
    model = make_pipeline(prepare, HistGradientBoostingClassifier(max_iter=20))
    explainer = LimeTabularExplainer(model).set_output(transform="pandas")
    found = explainer.fit(frame, labels).transform(frame[:20], ["yes"] * 20)
    assert found.abs().mean().nlargest(2).index.tolist() == ["age", "town"]
    assert ((found["town"] > 0) == (frame["town"][:20] == "Ayr")).all()


def test_samples_keep_dependence_bounds_and_integers():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1000, 8))
    rows[:, 1] = rows[:, 0] + 0.2 * rows[:, 1]
    rows[:, 2] = rng.poisson(30, 1000)
    rows[:, 3] = rng.exponential(size=1000)
    density, independent = (
        LimeTabularExplainer(curved, sampler=name).fit(rows).sample(rows[:1])
        for name in SAMPLERS
    )
    assert np.corrcoef(density.T)[0, 1] > 0.8 > 0.2 > np.corrcoef(independent.T)[0, 1]
    assert_array_equal(density[:, 2], density[:, 2].round())
    assert density[:, 3].min() >= 0


def test_samples_follow_the_moons_and_narrow_with_the_kernel():
    rows, _ = make_moons(1000, noise=0.05, random_state=0)

    def draw(**options):
        explainer = LimeTabularExplainer(lambda rows: rows[:, 0], **options)
        return explainer.fit(rows).sample(rows[:1])

    gaps = [
        NearestNeighbors().fit(rows).kneighbors(draw(sampler=name), 1)[0].mean()
        for name in SAMPLERS
    ]
    assert gaps[0] < gaps[1] / 2
    reach = [abs(draw(kernel_width=w) - rows[0]).mean() for w in (0.1, 0.5, np.inf)]
    assert reach[0] < reach[1] / 2 < reach[2] / 2


def test_own_sampler_gives_the_gradient():
    def sampler(query, n, rng):
        return query + 1e-3 * rng.normal(size=(n, 6))

    why = explain(curved, X, X[:2], sampler=sampler, kernel_width=1)
    gradient = [1 / np.cosh(X[:2, 0]) ** 2, X[:2, 2], X[:2, 1]]
    assert_allclose(why.coef.T[:3], gradient, atol=2e-3)


def test_intercept_and_attributions_are_the_surrogates_own():
    explainer = LimeTabularExplainer(curved).fit(X)
    why, outputs = explainer.explain(X[:3]), explainer.surrogate_outputs(X[:3], X)
    assert_allclose(why.prediction, outputs.diagonal())
    assert_allclose(why.intercept, outputs.mean(axis=1))
    samples = explainer.sample(X[:1])[:-1]
    error = explainer.surrogate_outputs(X[:1], samples) - curved(samples)
    assert why.r2[0] == pytest.approx(1 - error.var() / curved(samples).var())


@pytest.mark.parametrize("width", [6, 30])
def test_standard_errors_match_the_spread_between_seeds(width):
    rows, _ = blobs(300, n_features=width)
    runs = [explain(curved, rows, rows[:8], random_state=seed) for seed in range(12)]
    # Only the two columns that interact have any sampling error.
    spread = np.var([why.attribution[:, 1:3] for why in runs], axis=0, ddof=1)
    claimed = np.square([why.std_error[:, 1:3] for why in runs]).mean(axis=0)
    assert 0.8 < np.sqrt(np.median(claimed / spread)) < 1.6


def test_max_features_keeps_the_strongest():
    def model(rows):
        return rows @ [1, 2, 3, 4, 5, 6]

    full, few = (explain(model, X, X[:5], max_features=k) for k in (None, 2))
    is_top = abs(full.attribution).argsort().argsort() >= 4
    assert_array_equal(few.attribution != 0, is_top)
    assert (few.r2 < full.r2).all()


def test_probabilities_log_odds_and_other_scores():
    net = train(mlp(6, 5, 3), X.astype(np.float32), y)
    labels = net.predict(X[:2].astype(np.float32))
    by_class = [explain(net, X, X[:2], [k] * 2, output="probability") for k in range(3)]
    assert_allclose(sum(why.prediction for why in by_class), 1, atol=0.05)
    assert by_class[0].units == "probability"
    why = explain(net, X, X[:2])
    assert (why.units, why.labels.tolist()) == ("log-odds", labels.tolist())
    assert explain(SVC().fit(X, y), X, X[:1]).units == "softmax log-odds"
    why = explain(lambda rows: rows[:, :2], X, X[:2], [1, 1])
    assert why.units == "the output"
    assert_allclose(why.coef[:, 1], 1)


def test_many_queries_share_few_calls():
    sizes = []

    def model(rows):
        sizes.append(len(rows))
        return curved(rows)

    explainer = LimeTabularExplainer(model, n_samples=500).fit(X)
    sizes.clear()
    explainer.explain(X[:30])
    assert len(sizes) == 2
    explainer.set_params(batch_size=200).fit(X)
    sizes.clear()
    explainer.explain(X[:3])
    assert max(sizes) == 200


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_batches_workers_and_company_change_nothing(backend):
    expected = explain(curved, X, X[:6]).attribution
    with joblib.parallel_config(backend):
        found = explain(curved, X, X[2:6], n_jobs=2, batch_size=700).attribution
    assert_allclose(found, expected[2:], atol=1e-10)


def test_a_search_rejects_a_degenerate_width():
    model = RandomForestClassifier(20, random_state=0).fit(X, y)
    grid = {"kernel_width": [1e-3, "auto"]}
    search = GridSearchCV(LimeTabularExplainer(model, n_samples=300), grid, cv=2).fit(
        X[:80]
    )
    assert search.best_params_ == {"kernel_width": "auto"}
    why = skxai.explain(search, X[:9])
    assert (
        search.score(X[:9]) == deletion_gap(model, X[:9], why, background=X[:80]) > 0.2
    )


def test_deletion_gap_of_a_sum():
    rows, effects = np.ones((1, 10)), np.arange(10.0)
    expected = np.mean([effects[k:].sum() - effects[:-k].sum() for k in range(1, 10)])
    gap = deletion_gap(lambda X: X @ effects, rows, [effects], background=0 * rows)
    assert gap == pytest.approx(expected)


def test_users_text_stays_text():
    name, value = "<b>$x_$", "<script>$^^$"
    frame = pd.DataFrame({name: [value, "b"] * 20, "n": range(40)})
    why = explain(lambda rows: rows["n"] + (rows[name] == "b"), frame, frame[:3])
    assert "<script>" not in why._repr_html_()
    assert "&lt;script&gt;" in why._repr_html_()
    for kind in "waterfall", "bar", "summary":
        ax = why.plot(kind=kind)
        ax.figure.canvas.draw()
        assert any(name in label.get_text() for label in ax.get_yticklabels())


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pd.DataFrame])
def test_raw_text_is_pointed_to_the_example_explainers(convert):
    with pytest.raises(ValueError, match="InfluenceExplainer"):
        LimeTabularExplainer(lambda X: np.ones(len(X))).fit(convert(texts()[0]))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (X[..., None], {}, "LimeImageExplainer"),
        (np.ones((3, 2001)), {}, "limit is 2000"),
        (np.where(X > 3, np.inf, X)[::-1], {}, "infinity"),
        (X, {"n_samples": 10}, "too few"),
        (X, {"categorical_features": ["age"]}, "no column 'age'"),
    ],
)
def test_errors_name_the_cause(rows, options, message):
    with pytest.raises(ValueError, match=message):
        LimeTabularExplainer(curved, **options).fit(rows)


def test_a_wide_table_and_a_very_rare_value_keep_their_coefficients():
    rows = np.random.default_rng(0).normal(size=(30_000, 70))
    rows[:, 5] = np.arange(len(rows)) == 77
    coef = np.arange(70.0)
    assert_allclose(
        explain(lambda X: X @ coef, rows, rows[:1]).coef[0], coef, atol=1e-4
    )


def test_infinity_is_a_value_for_a_model_that_takes_it():
    rows = X.copy()
    rows[::10, 0], rows[5::50, 0] = np.inf, -np.inf

    def effect(rows):
        return 3.0 * np.isposinf(rows[:, 0]) + np.clip(rows[:, 0], -1, 1)

    why = explain(lambda rows: effect(rows) + rows[:, 1], rows, rows[:6])
    assert_allclose(
        why.attribution[:, 0], effect(rows[:6]) - effect(rows).mean(), atol=0.02
    )
    assert np.isfinite([why.coef, why.std_error]).all()
    unseen = explain(lambda rows: effect(rows) + rows[:, 1], X, rows[:1])
    assert unseen.attribution[0, 0] == pytest.approx(4 - effect(X).mean(), abs=0.02)
    booster = HistGradientBoostingClassifier(max_iter=5)
    booster.fit(rows[:200], np.isinf(rows[:200, 0]))
    assert explain(booster, rows, rows[:1]).attribution[0].argmax() == 0


def test_a_waterfall_leads_from_the_intercept_to_the_models_output():
    model = HistGradientBoostingClassifier(max_iter=10).fit(X, np.where(y, "ok", "no"))
    why = explain(model, X, X[:1], "no")
    ax = why.plot(top=3)
    bars = ax.containers[-1]
    starts = np.array([bar.get_x() for bar in bars])
    ends = starts + [bar.get_width() for bar in bars]
    assert_allclose(starts, [why.intercept[0], *ends[:-1]])
    assert_allclose(ends[-2:], [why.prediction[0], -model.decision_function(X[:1])[0]])
    assert_allclose(why.probabilities, model.predict_proba(X[:1])[:, 0])
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend == ["supports no", "opposes no"]


def test_a_summary_keeps_to_one_class():
    def dots(why, **options):
        return why.plot(kind="summary", **options).collections[0].get_offsets()[:, 0]

    binary = LogisticRegression().fit(X, y == 1)
    mixed_classes = explain(binary, X, X[:20])
    assert len(set(mixed_classes.labels)) == 2
    expected = dots(explain(binary, X, X[:20], True))
    assert_allclose(dots(mixed_classes), expected, atol=1e-9)
    assert_allclose(dots(mixed_classes, label=False), -expected, atol=1e-9)

    model = LogisticRegression().fit(X, y)
    why, own = explain(model, X, X[:20]), X[:20][model.predict(X[:20]) == 2]
    assert_allclose(dots(why, label=2), dots(explain(model, X, own)))
    assert len(dots(why)) == np.bincount(why.labels).max()
    with pytest.raises(ValueError, match="Pass that class to explain"):
        why.plot(kind="summary", label=7)


def test_a_functions_classes_can_be_named():
    model = LogisticRegression().fit(X, y).predict_proba
    why = explain(model, X, X[:3], "b", class_names=["a", "b", "c"])
    expected = explain(model, X, X[:3], 1)
    assert_allclose(why.attribution, expected.attribution)
    assert "explained b" in repr(why) or "predicted b" in repr(why)
    gaps = {deletion_gap(model, X[:3], each, background=X) for each in (why, expected)}
    assert len(gaps) == 1
