"""Saved explainers open in a new process, and in later releases."""

import importlib
import io
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from explainers import MAKERS, X, assert_close, logistic, y
from helpers import mlp, people, train
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

import skxai

LOADER = """
import joblib, numpy as np, pickle, sys
for path, load in (sys.argv[1], pickle.load), (sys.argv[2], joblib.load):
    with open(path, "rb") as file:
        for explainer, queries, expected, why, text in load(file):
            found = explainer.transform(queries)
            np.testing.assert_allclose(found, expected, atol=1e-6 * abs(expected).max())
            assert repr(why) == text
"""


def net():
    return train(mlp(6, 5, 3), X.astype(np.float32), y)


@pytest.fixture(scope="module")
def cases():
    frame, labels = people()
    booster = HistGradientBoostingClassifier(max_iter=5).fit(frame, labels)
    fitted = [
        (make(model, random_state=None).fit(X, y), X[:3])
        for model in (logistic().fit(X, y), net())
        for make in MAKERS.values()
    ] + [
        (make(booster).fit(frame, labels), frame[:3])
        for name, make in MAKERS.items()
        if name.startswith(("KSD", "Influence", "Proto", "LimeTab"))
    ]
    return [
        (explainer, Q, explainer.transform(Q), why := explainer.explain(Q), repr(why))
        for explainer, Q in fitted
    ]


def test_a_new_process_gets_the_same_results(cases, tmp_path):
    paths = tmp_path / "pickle", tmp_path / "joblib"
    paths[0].write_bytes(pickle.dumps(cases))
    joblib.dump(cases, paths[1])
    subprocess.run([sys.executable, "-c", LOADER, *paths], check=True)


def test_a_pickle_names_none_of_the_private_modules(cases):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module.partition(".")[0])
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(cases))).load()
    assert "sklearn" in modules
    assert "skxai" not in modules


def test_a_later_format_is_refused():
    explainer = skxai.KSDExplainer(logistic())
    state = explainer.__getstate__()
    state["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade skxai"):
        explainer.__setstate__(state)


def test_later_changes_do_not_reach_a_saved_explainer(tmp_path):
    model, copy, file = net(), net(), tmp_path / "weights.pt"
    torch.save(mlp(6, 5, 3, seed=1).state_dict(), file)
    explainers = [
        skxai.TracInExplainer(model, checkpoints=[file]).fit(X, y),
        skxai.InfluenceExplainer(model, copies=[copy]).fit(X, y),
        skxai.KSDExplainer(model).fit(X, y).set_params(kernel="imq", layer="input"),
    ]
    expected = [explainer.transform(X[:3]) for explainer in explainers]
    file.unlink()
    for changed in model, copy:
        changed.partial_fit(X.astype(np.float32), y[::-1].copy())
    for loaded, scores in zip(
        pickle.loads(pickle.dumps(explainers)), expected, strict=True
    ):
        assert_close(loaded.transform(X[:3]), scores)
    assert loaded.kernel == "imq"


def sparse_rows():
    rows = sparse.csr_matrix(X)
    rows.indices = rows.indices.reshape(-1, 6)[:, ::-1].ravel()
    rows.data = rows.data.reshape(-1, 6)[:, ::-1].ravel()
    rows.has_sorted_indices = False
    return rows


@pytest.mark.parametrize(
    ("make", "cells"),
    [
        (X.copy, np.asarray),
        (lambda: np.asfortranarray(X, dtype=np.float32), np.asarray),
        (lambda: X.astype(object), np.asarray),
        (sparse_rows, lambda rows: rows.data.reshape(-1, 6)),
    ],
)
def test_changed_training_rows_are_never_saved_in_silence(make, cells):
    for change in (
        lambda A: np.negative(A[51, :2], out=A[51, :2]),
        lambda A: np.put(A, 307, 0.5),
        lambda A: np.copyto(A[50:52], A[[51, 50]]),
    ):
        explainer = skxai.KSDExplainer(logistic().fit(X, y)).fit(rows := make(), y)
        rows.max()  # which sorts a sparse matrix's indices
        pickle.dumps(explainer)
        change(cells(rows))
        with pytest.raises(ValueError, match="changed in place"):
            pickle.dumps(explainer)


def test_later_changes_to_labels_weights_and_frames_do_not_reach_it():
    frame, numbers, weights = pd.DataFrame(X[:, 1:]), X[:, 0].copy(), np.ones(len(X))
    explainer = skxai.InfluenceExplainer(Ridge()).fit(frame, numbers, weights)
    expected = explainer.transform(X[:3, 1:])
    frame["prediction"] = y
    numbers *= 10
    weights[:9] = 0
    assert_close(pickle.loads(pickle.dumps(explainer)).transform(X[:3, 1:]), expected)


@pytest.mark.parametrize("wrap", [lambda model: model, FrozenEstimator])
@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomForestClassifier(50).fit(X, y),
        lambda: train(
            mlp(6, 3000, 3), X.astype(np.float32), y, optimizer=torch.optim.SGD
        ),
    ],
)
def test_a_model_is_saved_once_unless_it_has_changed(make, wrap):
    model = make()
    explainer = skxai.KSDExplainer(wrap(model)).fit(X, y)
    saved = pickle.dumps(explainer)
    assert len(saved) < 1.3 * len(pickle.dumps(model))
    loaded, rows = pickle.loads(saved), X.astype(np.float32)
    assert type(loaded.estimator) is type(explainer.estimator)
    assert loaded.estimator is not loaded.estimator_
    assert_close(loaded.estimator.predict_proba(rows), model.predict_proba(rows))

    model.fit(rows, y[::-1].copy())
    loaded = pickle.loads(pickle.dumps(explainer))
    assert_close(loaded.estimator.predict_proba(rows), model.predict_proba(rows))
    assert_close(loaded.transform(X[:3]), explainer.transform(X[:3]))


@pytest.mark.parametrize(
    "source",
    [
        "def model(X): return X[:, 0] + {} * (X[:, 1] > 2)",
        "W = dict(b={})\ndef model(X): return X[:, 0] + W['b'] * (X[:, 1] > 2)",
        "def step(x): return {} * (x > 2)\nmodel = lambda X: X[:, 0] + step(X[:, 1])",
        "class M:\n def __call__(self, X): return X[:, 0] + {} * (X[:, 1] > 2)\n"
        "model = M()",
    ],
)
def test_memory_notices_an_edited_module(source, tmp_path, monkeypatch):
    """The edit changes nothing on the first rows, so only the code can show it."""
    rows = np.vstack(
        [np.zeros((2, 2)), np.random.default_rng(0).uniform(0, 4, (99, 2))]
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for weight in 1, -5:
        (tmp_path / "edited.py").write_text(source.format(weight))
        model = importlib.reload(importlib.import_module("edited")).model
        cached, fresh = (
            skxai.LimeTabularExplainer(model, memory=memory)
            .fit(rows)
            .transform([[1, 3]])
            for memory in (tmp_path, None)
        )
        assert_close(cached, fresh)
    del sys.modules["edited"]


def test_later_writes_to_a_polars_frame_do_not_reach_it():
    frame = pl.DataFrame(X[:, 1:])
    explainer = skxai.InfluenceExplainer(Ridge()).fit(frame, X[:, 0])
    queries = frame[:3].clone()
    frame[0, 0] = 50.0
    loaded = pickle.loads(pickle.dumps(explainer))
    assert_close(loaded.transform(queries), explainer.transform(queries))
