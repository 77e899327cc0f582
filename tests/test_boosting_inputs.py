"""Boosters on targets with ties, frozen inside a wrapper, and loaded from files."""

import numpy as np
import pytest
from catboost import CatBoostClassifier
from explainers import assert_close
from lightgbm import LGBMRegressor
from refits import refit_error, table
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from xgboost import XGBRegressor

from skxai import InfluenceExplainer


@pytest.mark.parametrize(
    "model",
    [
        LGBMRegressor(objective="quantile", alpha=0.9, verbose=-1, n_jobs=1),
        LGBMRegressor(objective="l1", verbose=-1, n_jobs=1),
        XGBRegressor(objective="reg:absoluteerror", n_jobs=1),
    ],
    ids=lambda model: model.objective,
)
def test_quantiles_of_a_target_with_many_ties_keep_its_scale(model):
    X, y, queries = table(n=500)
    for tied in np.maximum(y - np.quantile(y, 0.7), 0), np.floor(2 * y):
        scores = InfluenceExplainer(model).fit(X, tied).transform(queries)
        assert 0 < np.abs(scores).max() < np.ptp(tied)


def test_a_frozen_catboost_model_stays_frozen():
    X, y, queries = table(2, n=400)
    model = CatBoostClassifier(20, verbose=0, allow_writing_files=False)
    wrapper = CalibratedClassifierCV(FrozenEstimator(model.fit(X[:200], y[:200])))
    assert refit_error(wrapper, X[200:], y[200:], queries) < 0.1


def test_settings_lost_in_a_file_are_named_and_can_be_given_back(tmp_path):
    X, y, queries = table()
    settings = {"monotone_constraints": (1, -1, 1, 0, 0, 0), "max_delta_step": 0.1}
    model = XGBRegressor(n_estimators=20, n_jobs=1, **settings).fit(X, y)
    model.save_model(tmp_path / "model.json")
    (loaded := XGBRegressor()).load_model(tmp_path / "model.json")
    with pytest.warns(UserWarning, match="lost its settings"):
        InfluenceExplainer(loaded).fit(X, y)
    found = InfluenceExplainer(loaded.set_params(**settings)).fit(X, y)
    expected = InfluenceExplainer(model).fit(X, y)
    assert_close(found.transform(queries), expected.transform(queries), 1e-4)
