"""Files that released versions saved, held to the outputs that those versions gave."""

import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from explainers import assert_close
from sklearn.base import clone
from sklearn.utils.fixes import parse_version

import skxai
from skxai._utils.rows import dense

FOLDERS = sorted((Path(__file__).parent / "saved").glob("format_*"))
FILES = [file for folder in FOLDERS for file in sorted(folder.glob("*.joblib"))]
#: The files of format 1 whose methods have been corrected. The changelog names each.
CORRECTED = {
    "influence_svc",
    "influence_booster",
    "influence_forest",
    "influence_undersampled",
    "lime_first_output",
    "lime_frame",
    "lime_table",
}

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning"
)


def load(file):
    if parse_version(sklearn.__version__) < parse_version(
        file.with_name("scikit-learn.txt").read_text()
    ):
        pytest.skip("scikit-learn cannot read the models of its later releases")
    return joblib.load(file)


@pytest.fixture(params=FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def case(request):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cannot be replayed")
        yield load(request.param) | {
            "is_corrected": request.param.parent == FOLDERS[0]
            and request.param.stem in CORRECTED
        }


def test_every_estimator_and_result_has_a_file():
    with warnings.catch_warnings(action="ignore"):
        cases = [load(file) for file in FOLDERS[-1].glob("*.joblib")]
    saved = {type(case["explainer"]) for case in cases}
    saved |= {type(case["result"]) for case in cases + load(FOLDERS[-1] / "results.gz")}
    assert saved == {x for x in vars(skxai).values() if isinstance(x, type)}


def test_parameters_are_whole(case):
    for explainer in case["explainer"], case["unfitted"]:
        assert type(explainer).__name__ in repr(explainer)
        params = clone(explainer).get_params(deep=False)
        for name in case["params"].keys() - {"estimator"}:
            assert params[name] == case["params"][name]


def refitted(old):
    """Fit today's method to the saved model and rows."""
    twin = clone(old).set_params(estimator=old.estimator_)
    return twin.fit(old.X_train_, getattr(old, "y_train_", None))


def test_fitted_values_and_scores_are_kept(case):
    old = case["explainer"]
    for explainer in old, pickle.loads(pickle.dumps(old)):
        scores = dense(explainer.transform(case["queries"]))
        if case["is_corrected"]:
            assert_close(scores, refitted(old).transform(case["queries"]), 1e-5)
            assert not np.allclose(scores, case["transform"])
            continue
        assert_close(scores, case["transform"], 1e-4)
        for name, value in case["fitted"].items():
            if np.asarray(value).dtype.kind == "f":
                np.testing.assert_allclose(getattr(explainer, name), value, atol=1e-6)
            else:
                np.testing.assert_array_equal(getattr(explainer, name), value)


@pytest.mark.parametrize("file", [file for file in FILES if "index" in file.stem])
def test_a_saved_index_finds_the_same_rows(file):
    case = load(file)
    why = case["explainer"].explain(case["queries"])
    np.testing.assert_array_equal(why.indices, case["fields"]["indices"])


def test_results_are_whole(case):
    assert_whole(case)


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_further_results_are_whole(folder):
    for case in load(folder / "results.gz"):
        assert_whole(case)


def assert_whole(case):
    why = case["result"]
    for name, value in case["fields"].items():
        found = getattr(why, name)
        if not isinstance(value, list):  # whose arrays may differ in length
            found, value = np.asarray(found), np.asarray(value)
        np.testing.assert_equal(found, value)
    expected = pd.DataFrame(case["table"])
    found = pd.DataFrame(why.to_frame().to_dict("list"))
    pd.testing.assert_frame_equal(found[expected.columns], expected)
    assert type(why).__name__ in repr(why)
    assert type(why).__name__ in why._repr_html_()


@pytest.mark.parametrize("name", ["ksd_linear", "prototypes_mmd", "graph_selector"])
def test_loading_uses_the_stored_bandwidth_and_not_the_rule(name):
    case = load(FOLDERS[0] / f"{name}.joblib")
    old = case["explainer"]
    old.gamma_ *= 2  # as if another rule had chosen it
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded.gamma == "auto"
    assert loaded.gamma_ == old.gamma_
    scores = loaded.transform(case["queries"])
    if name == "ksd_linear":
        twin = clone(old).set_params(gamma=old.gamma_).fit(old.X_train_, old.y_train_)
        assert_close(scores, twin.transform(case["queries"]))
    else:
        assert_close(scores, case["transform"] ** 2)
