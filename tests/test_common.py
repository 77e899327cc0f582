"""The contract that every estimator keeps."""

import copy
import pickle
import subprocess
import sys
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from explainers import EXAMPLE_EXPLAINERS, MAKERS, X, assert_close, logistic, y
from helpers import blobs, mlp, texts, train
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch import NeuralNetClassifier

import skxai
from skxai import (
    InfluenceExplainer,
)

SELECTORS = [
    *(skxai.PrototypeSelector(2, method=method) for method in ("auto", "mmd", "graph")),
    skxai.GraphInfluenceSelector(2),
]
SURROGATES = [
    skxai.LimeImageExplainer(LogisticRegression(), image_shape=(1, -1), n_samples=16),
    skxai.LimeTabularExplainer(LogisticRegression(), n_samples=64),
]


@pytest.fixture(params=EXAMPLE_EXPLAINERS)
def Explainer(request):
    return request.param


@pytest.fixture
def model():
    return logistic().fit(X, y)


def expected_failures(estimator):
    if not isinstance(estimator, InfluenceExplainer):
        return {}
    by_row = "transform has one column for each training row, so repeats add columns"
    return {
        "check_sample_weight_equivalence_on_dense_data": by_row,
        "check_sample_weight_equivalence_on_sparse_data": by_row,
        "check_transformer_n_iter": "max_iter bounds each later solve, not the fit",
    }


@parametrize_with_checks(
    [cls(LogisticRegression()) for cls in EXAMPLE_EXPLAINERS] + SELECTORS + SURROGATES,
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_import_loads_no_optional_dependency():
    code = "import sys, skxai; assert not {'torch', 'matplotlib'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_explain_gives_the_extremes_of_transform(Explainer, model):
    explainer = Explainer(model, top_k=4).fit(X, y)
    scores, why = explainer.transform(X[:9]), explainer.explain(X[:9])
    assert_array_equal(why.indices, np.argsort(-scores)[:, :4])
    assert_allclose(why.scores, -np.sort(-scores)[:, :4])
    assert_array_equal(why.labels, model.predict(X[:9]))
    if why.opposing_indices is not None:
        assert_array_equal(why.opposing_indices, np.argsort(scores)[:, :4])
        assert_allclose(why.opposing_scores, np.sort(scores)[:, :4])


def test_y_names_the_class_to_explain(Explainer, model):
    explainer = Explainer(model).fit(X, y)
    predicted = model.predict(X[:20])
    assert_allclose(explainer.transform(X[:20], predicted), explainer.transform(X[:20]))
    why = explainer.explain(X[:20], (predicted + 1) % 3)
    assert_array_equal(why.labels, (predicted + 1) % 3)
    assert not np.allclose(why.scores, explainer.explain(X[:20]).scores)


def test_fit_transform_explains_the_predicted_class(Explainer, model):
    assert_allclose(
        Explainer(model).fit_transform(X, y), Explainer(model).fit(X, y).transform(X)
    )


def test_fitted_model_is_never_refitted_or_changed(Explainer, model):
    before = joblib.hash(model)
    explainer = clone(clone(Explainer(model))).fit(X, y)
    assert_array_equal(explainer.estimator_.coef_, model.coef_)
    with pytest.raises(ValueError, match="frozen"):
        GridSearchCV(Explainer(model), {"estimator__C": [1, 2]}).fit(X, y)
    assert joblib.hash(model) == before


@pytest.mark.parametrize("wrap", [lambda model: model, FrozenEstimator])
def test_later_training_does_not_reach_the_explainer(Explainer, model, wrap):
    explainer = Explainer(wrap(model)).fit(X, y)
    before = explainer.transform(X[:3])
    model.fit(X, (y + 1) % 3)
    assert_array_equal(explainer.transform(X[:3]), before)


def test_unfitted_model_is_cloned_and_trained(Explainer, model):
    unfitted = logistic()
    explainer = Explainer(unfitted).fit(X, y)
    assert not hasattr(unfitted, "coef_")
    assert_allclose(explainer.estimator_.coef_, model.coef_)


def test_uninitialised_module_instance_is_not_trained(Explainer):
    net = NeuralNetClassifier(mlp(6, 3))
    for estimator in net, make_pipeline(StandardScaler(), net):
        with pytest.raises(ValueError, match=r"\.initialize\(\)"):
            Explainer(estimator).fit(X, y)


def test_wrapping_a_pipeline_equals_being_its_last_step(Explainer):
    inside = Explainer(make_pipeline(StandardScaler(), "passthrough", logistic()))
    outside = make_pipeline(StandardScaler(), Explainer(logistic()))
    assert_allclose(inside.fit_transform(X, y), outside.fit_transform(X, y))


def test_fitted_search_is_its_best_estimator(Explainer):
    search = GridSearchCV(logistic(), {"C": [0.1, 1]}).fit(X, y)
    assert_allclose(
        Explainer(search).fit_transform(X, y),
        Explainer(search.best_estimator_).fit_transform(X, y),
    )


def test_explain_through_a_search_of_a_longer_pipeline_shows_raw_queries(Explainer):
    messages, labels = texts()
    steps = (
        TfidfVectorizer(),
        Explainer(logistic()),
        StandardScaler(),
        LogisticRegression(),
    )
    search = GridSearchCV(make_pipeline(*steps), {}, cv=2).fit(messages, labels)
    why = skxai.explain(search, messages[:2])
    assert why.queries == messages[:2]
    assert messages[0][:20] in repr(why)
    assert_array_equal(why.labels, labels[:2])
    why.plot()


def test_explain_without_an_explainer(model):
    with pytest.raises(TypeError, match="holds no explainer"):
        skxai.explain(make_pipeline(model), X)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda X: pd.DataFrame(X).add_prefix("x").astype("Float64"),
        pl.DataFrame,
        sparse.csr_matrix,
        sparse.coo_array,
        lambda X: X.astype(np.float32),
        lambda X: X.astype(object),
    ],
)
def test_containers_change_nothing(Explainer, model, convert):
    expected = Explainer(model).fit(X, y).transform(X[:5])
    explainer = Explainer(LogisticRegression(tol=1e-6)).fit(convert(X), y)
    queries = convert(X[:5])
    assert_allclose(explainer.transform(queries), expected, atol=2e-3 * expected.max())
    assert len(explainer.explain(queries).to_frame()) >= 5


def test_sparse_and_dense_rows_mix(Explainer, model):
    expected = Explainer(model).fit(X, y).transform(X[:5])
    for rows, queries in (sparse.csr_array(X), X[:5]), (X, sparse.csr_array(X[:5])):
        found = Explainer(model).fit(rows, y).transform(queries)
        assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("names", [["no", "yes"], [False, True], [-1.0, 7.0]])
def test_labels_of_any_type(Explainer, names):
    labels = pd.Series(np.array(names)[y % 2])
    explainer = Explainer(logistic()).fit(X, labels)
    assert_allclose(
        explainer.transform(X), Explainer(logistic()).fit_transform(X, y % 2)
    )
    assert explainer.explain(X[:2], names).labels.tolist() == names


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({"batch_size": 7}, "loky"),
        ({"n_jobs": 2}, "threading"),
        ({"n_jobs": 2}, "loky"),
    ],
)
def test_blocks_and_workers_change_nothing(Explainer, model, options, backend):
    expected = Explainer(model).fit(X, y)
    with joblib.parallel_config(backend), config_context(working_memory=0.05):
        found = Explainer(model, **options).fit(X, y)
        assert_allclose(found.transform(X), expected.transform(X), atol=1e-10)
        assert_array_equal(found.explain(X).indices, expected.explain(X).indices)
    assert_allclose(expected.transform(X[5:6]), expected.transform(X)[5:6], atol=1e-10)


def test_explain_holds_no_full_matrix(Explainer):
    rows, labels = blobs(5000)
    explainer = Explainer(logistic()).fit(rows, labels)
    tracemalloc.start()
    explainer.explain(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 5000**2 / 5


def test_set_output_survives_clone(Explainer, model):
    explainer = clone(Explainer(model).set_output(transform="pandas")).fit(X, y)
    frame = explainer.transform(pd.DataFrame(X[:2], index=["a", "b"]))
    assert frame.index.tolist() == ["a", "b"]
    assert_array_equal(frame.columns, explainer.get_feature_names_out())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_copies_around_a_net_agree(Explainer, duplicate):
    net = train(mlp(6, 5, 3), X.astype(np.float32), y)
    explainer = Explainer(net).fit(X, y)
    twin = duplicate(explainer)
    assert type(twin.estimator) is type(twin.estimator_) is NeuralNetClassifier
    assert_allclose(twin.transform(X[:3]), explainer.transform(X[:3]))


def test_progress_bar(Explainer, model, capsys):
    Explainer(model).fit(X, y).explain(X)
    assert not capsys.readouterr().err
    Explainer(model, verbose=1).fit(X, y).explain(X)
    assert "explain: 100%" in capsys.readouterr().err


def test_warns_of_a_model_at_chance(Explainer, model):
    with pytest.warns(UserWarning, match="no better than chance"):
        Explainer(model).fit(X, np.random.default_rng(0).permutation(y))


def test_bad_queries_name_the_cause(Explainer):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    model = logistic().fit(frame, y)
    explainer = Explainer(model).fit(frame, y)
    before = joblib.hash((model, frame))
    for queries, labels, message in [
        (frame[list("bacdef")], None, "same order"),
        (frame.assign(a=np.nan), None, "NaN"),
        (frame.iloc[0], None, r"X.iloc\[\[i\]\]"),
        (frame[:0], None, "no rows"),
        (frame[:2], [0, 9], "unknown label 9"),
        (frame[:2], ["0", "1"], "unknown label '0'"),
        (frame[:2], [0], "2 rows, but y has 1"),
        ("some text", None, "single string"),
    ]:
        with pytest.raises(ValueError, match=message):
            explainer.explain(queries, labels)
    with pytest.raises(ValueError, match="same order"):
        explainer.fit(frame[list("bacdef")], y)
    with pytest.raises(NotFittedError):
        explainer.explain(frame)
    assert joblib.hash((model, frame)) == before


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("classes", [["no", "maybe", "yes"], [5, 0, 2]])
def test_one_label_stands_for_every_row(name, classes):
    labels = np.array(classes)[y]
    explainer = MAKERS[name](logistic()).fit(X, labels)
    expected = explainer.transform(X[:4], [classes[1]] * 4)
    for label in classes[1], np.array(classes)[1], np.array(classes[1]):
        assert_close(explainer.transform(X[:4], label), expected)
        assert skxai.explain(explainer, X[:4], label).labels.tolist() == [label] * 4
    with pytest.raises(ValueError, match="unknown label 'nay'"):
        explainer.explain(X[:4], "nay")


@pytest.mark.parametrize(
    "name", ["PrototypeSelector", "GraphInfluenceSelector", "LimeTabularExplainer"]
)
def test_progress_in_fit(name, capsys):
    MAKERS[name](logistic()).fit(X, y)
    assert not capsys.readouterr().err
    MAKERS[name](logistic(), verbose=1).fit(X, y)
    assert "fit: 100%" in capsys.readouterr().err
