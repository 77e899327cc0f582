"""Saved explainers open in a new process, and in later releases."""

import io
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from explainers import MAKERS, X, assert_close, logistic, y
from helpers import mlp, people, train
from sklearn.ensemble import HistGradientBoostingClassifier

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


def test_changed_training_rows_are_never_saved_in_silence():
    rows = X.copy()
    explainer = skxai.KSDExplainer(logistic()).fit(rows, y)
    rows -= 1
    with pytest.raises(ValueError, match="changed in place"):
        pickle.dumps(explainer)

    frame = pd.DataFrame(X)
    explainer.fit(frame, y)
    frame["prediction"] = y
    loaded = pickle.loads(pickle.dumps(explainer))
    assert_close(loaded.transform(X[:3]), explainer.transform(X[:3]))
