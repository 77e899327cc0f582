"""Run as a script by the tests, so that the module class lives in `__main__`."""

import joblib
import numpy as np
from helpers import blobs, train
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from torch import nn

import skxai


class ScriptNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, X):
        return self.head(self.hidden(X).relu())


if __name__ == "__main__":
    X, y = blobs(300)
    X = X.astype(np.float32)
    net = train(ScriptNet, X, y, max_epochs=4)
    weights = [parameter.detach().clone() for parameter in net.module_.parameters()]
    grid = {"kernel": ["rbf", "imq"], "gamma": np.logspace(-5, 4, 10)}
    serial, parallel = (
        GridSearchCV(
            skxai.KSDExplainer(net), grid, cv=2, n_jobs=n_jobs, error_score="raise"
        ).fit(X, y)
        for n_jobs in (1, 2)
    )
    scores = [search.cv_results_["mean_test_score"] for search in (serial, parallel)]
    assert_allclose(*scores, atol=1e-3)
    assert 1e-4 < parallel.best_params_["gamma"] < 1e3
    with joblib.parallel_config("loky"):
        why = parallel.best_estimator_.set_params(n_jobs=2).explain(X[:4])
    assert_array_equal(why.indices, skxai.explain(serial, X[:4]).indices)
    assert net.module_.training
    assert all(map(lambda a, b: a.equal(b), weights, net.module_.parameters()))
