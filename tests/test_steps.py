"""Pipeline steps that act otherwise in training, against what the last step got."""

import pickle
from copy import deepcopy
from itertools import product

import numpy as np
import pandas as pd
import pytest
from explainers import assert_close
from imblearn import FunctionSampler
from imblearn import over_sampling as over
from imblearn import under_sampling as under
from imblearn.combine import SMOTEENN
from imblearn.pipeline import make_pipeline
from numpy.testing import assert_allclose, assert_array_equal
from refits import relative_error, table
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

from skxai import InfluenceExplainer, RepresenterExplainer, TracInExplainer
from skxai._models.compose.provenance import trace_sources

X, y, queries = table(4, n=400)
y = (y == np.bincount(y).argmin()).astype(int)
rng = np.random.default_rng(0)
frame = pd.DataFrame(X[:, :3]).add_prefix("x")
frame["town"] = [f"town {i}" for i in rng.integers(60, size=len(y)) + 8 * y]


class Spy(LogisticRegression):
    """Keeps what it was trained on."""

    def fit(self, X, y):
        self.seen_ = deepcopy(X), np.array(y)
        return super().fit(X, y)


def spy():
    return Spy(tol=1e-10, solver="newton-cg")


def with_last_step(pipeline, keep):
    """Refit the last step on some of the rows that it got."""
    twin = deepcopy(pipeline)
    twin[-1].fit(*(part[keep] for part in twin[-1].seen_))
    return twin


def half_of_the_majority(X, y):
    keep = (y == 1) | (np.random.default_rng().random(len(y)) < 0.5)
    return X[keep], y[keep]


def seeded_encoder():
    if TargetEncoder().random_state is None:
        return TargetEncoder(random_state=0)
    return TargetEncoder(cv=KFold(shuffle=True, random_state=0))


def encoding(encoder):
    columns = make_column_transformer(
        (make_pipeline(encoder, StandardScaler()), ["town"]), remainder="passthrough"
    )
    return make_pipeline(columns, spy())


class LeaveOneOutMean(TransformerMixin, BaseEstimator):
    """A user's own cross-fitted step."""

    def fit(self, X, y):
        self.means_ = pd.Series(y).groupby(X["town"].to_numpy()).mean()
        return self

    def transform(self, X):
        return X["town"].map(self.means_).to_numpy()[:, None]

    def fit_transform(self, X, y):
        counts = X["town"].map(X["town"].value_counts()).to_numpy()
        sums = self.fit(X, y).transform(X)[:, 0] * counts
        return ((sums - y + y.mean()) / counts)[:, None]


@pytest.mark.parametrize(
    ("encoder", "is_fitted"),
    [(seeded_encoder(), True), (TargetEncoder(), False), (LeaveOneOutMean(), True)],
    ids=["seeded", "unseeded", "custom"],
)
def test_cross_fitted_encoders(encoder, is_fitted):
    pipeline = encoding(encoder)
    explainer = InfluenceExplainer(pipeline.fit(frame, y) if is_fitted else pipeline)
    loaded = pickle.loads(pickle.dumps(explainer.fit(frame, y)))
    model, rows = explainer.estimator_, np.arange(len(y))
    for each in explainer, loaded:
        error = relative_error(
            each, frame[:9], lambda i: with_last_step(model, rows != i)
        )
        assert error < 0.1
    assert_close(explainer.self_influence(), explainer.transform(frame, y).diagonal())


def test_a_frozen_encoder_was_not_cross_fitted():
    encoder = FrozenEstimator(TargetEncoder().fit(frame[["town"]], y))
    model, rows = encoding(encoder).fit(frame, y), np.arange(len(y))
    explainer = InfluenceExplainer(model).fit(frame, y)
    error = relative_error(
        explainer, frame[:9], lambda i: with_last_step(model, rows != i)
    )
    assert error < 0.1


@pytest.mark.parametrize(
    ("sampler", "is_fitted"),
    [
        (under.RandomUnderSampler(), True),
        (under.RandomUnderSampler(replacement=True), False),
        (under.NearMiss(), True),
        (under.TomekLinks(), True),
        (over.RandomOverSampler(), True),
        (FunctionSampler(func=half_of_the_majority), False),
    ],
    ids=lambda x: type(x).__name__,
)
def test_samplers_that_keep_whole_rows(sampler, is_fitted):
    pipeline = make_pipeline(StandardScaler(), sampler, spy())
    explainer = InfluenceExplainer(pipeline.fit(X, y) if is_fitted else pipeline)
    model = explainer.fit(X, y).estimator_
    source = np.isclose(model[-1].seen_[0][:, :1], model[0].transform(X)[:, 0]).argmax(
        1
    )
    for each in explainer, pickle.loads(pickle.dumps(explainer)):
        scores = each.transform(queries)
        assert_array_equal(np.flatnonzero(scores.any(axis=0)), np.unique(source))
    error = relative_error(
        explainer, queries, lambda i: with_last_step(model, source != i)
    )
    assert error < 0.15
    assert explainer.score(queries) > 0.5
    changes = model[-1].coef_ - with_last_step(model, source != source[-1])[-1].coef_
    assert_close(explainer.parameter_influence(source[-1])[0, :, :-1], changes, 0.15)


@pytest.mark.parametrize("Explainer", [TracInExplainer, RepresenterExplainer])
def test_other_explainers_leave_out_dropped_rows(Explainer):
    model = make_pipeline(under.RandomUnderSampler(), spy()).fit(X, y)
    explainer = Explainer(model).fit(X, y)
    used = np.flatnonzero(explainer.transform(queries).any(axis=0))
    assert_array_equal(used, np.sort(model[0].sample_indices_))
    assert explainer.mislabel_scores().shape == y.shape


def smote_error(seed):
    """A refit draws other rows, so both sides are averaged over draws."""
    X, y = make_classification(410, 8, weights=[0.9], random_state=seed)
    X, y, queries = X[10:], y[10:], X[:10]
    models = [
        make_pipeline(over.SMOTE(random_state=i), spy()).fit(X, y) for i in range(10)
    ]
    found = sum(
        InfluenceExplainer(m).fit(X, y).transform(queries, [1] * 10) for m in models
    )
    rows = np.argsort(-np.abs(found).max(axis=0))[:4]
    real = np.zeros((10, 4))
    for model, (k, row) in product(models, enumerate(rows)):
        twin = clone(model).fit(np.delete(X, row, 0), np.delete(y, row))
        real[:, k] += model.decision_function(queries) - twin.decision_function(queries)
    return np.linalg.norm(found[:, rows] - real) / np.linalg.norm(real)


def test_synthetic_rows_against_refits_of_the_whole_pipeline():
    assert np.mean([smote_error(seed) for seed in range(5)]) < 0.5


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("sampler", [over.SMOTE, over.ADASYN, SMOTEENN])
def test_sources_rebuild_each_synthetic_row(sampler, container):
    rows = container(np.vstack([X, X[:30]]) * [1, 1, 1, 1, 1, 5])
    labels = np.append(y, y[:30])
    new, new_labels = sampler(random_state=0).fit_resample(rows, labels)
    shares = trace_sources(None, rows, labels, new, new_labels)
    rows, new = (sparse.csr_array(A).toarray() for A in (rows, new))
    assert np.isclose(shares @ rows, new, atol=1e-6).all(axis=1).mean() > 0.99
    assert_allclose(shares @ labels, new_labels)


def test_synthetic_rows_of_a_frame_with_categories():
    columns = make_column_transformer(
        (OneHotEncoder(), ["town"]), remainder="passthrough"
    )
    model = make_pipeline(over.SMOTENC(["town"]), columns, spy())
    assert InfluenceExplainer(model).fit(frame, y).score(frame[:20]) > 0.4


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(
            over.SMOTE(), under.RandomUnderSampler(), RandomForestClassifier(9)
        ),
        make_pipeline(over.RandomOverSampler(shrinkage=0.2), spy()),
        CalibratedClassifierCV(make_pipeline(over.SMOTE(), spy()), cv=2),
        CalibratedClassifierCV(
            make_pipeline(over.SMOTE(), spy()), cv=2, ensemble=False
        ),
        GridSearchCV(
            make_pipeline(over.SMOTE(), spy()), {"smote": [over.ADASYN()]}, cv=2
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_an_unfitted_model_needs_no_seeds(model):
    explainer = InfluenceExplainer(model).fit(X, y)
    saved = pickle.dumps(explainer)
    assert b"skxai._" not in saved
    assert_close(pickle.loads(saved).transform(queries), explainer.transform(queries))


def test_what_cannot_be_replayed_is_named():
    for model, rows, name in [
        (make_pipeline(over.SMOTE(), spy()), X, "SMOTE"),
        (
            make_pipeline(over.SMOTE(random_state=np.random.RandomState(0)), spy()),
            X,
            "SMOTE",
        ),
        (
            make_pipeline(FunctionSampler(func=half_of_the_majority), spy()),
            X,
            "FunctionS",
        ),
        (encoding(TargetEncoder()), frame, "TargetEncoder"),
    ]:
        model.fit(rows, y)
        state = np.random.get_state()[1:3]  # noqa: NPY002
        with pytest.raises(ValueError, match=rf"{name}.*replayed.*clone\(model\)"):
            InfluenceExplainer(model).fit(rows, y)
        np.testing.assert_equal(np.random.get_state()[1:3], state)  # noqa: NPY002
        InfluenceExplainer(clone(model)).fit(rows, y)
    with pytest.raises(ValueError, match="ClusterCentroids made rows"):
        InfluenceExplainer(make_pipeline(under.ClusterCentroids(), spy())).fit(X, y)


@pytest.mark.parametrize("sampler", [over.SMOTE, under.RandomUnderSampler])
def test_a_replay_on_other_rows_is_noticed(sampler):
    model = make_pipeline(sampler(random_state=0), spy()).fit(X, y)
    with pytest.warns(UserWarning, match=f"{sampler.__name__} did not act on replay"):
        InfluenceExplainer(model).fit(X[::-1], y)
