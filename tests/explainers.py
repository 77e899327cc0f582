"""One small instance of each estimator, for the tests that all of them must pass."""

import numpy as np
from helpers import blobs
from sklearn.linear_model import LogisticRegression

import skxai

X, y = blobs()
EXAMPLE_EXPLAINERS = [
    skxai.KSDExplainer,
    skxai.InfluenceExplainer,
    skxai.TracInExplainer,
    skxai.RepresenterExplainer,
]
MAKERS = {cls.__name__: cls for cls in EXAMPLE_EXPLAINERS} | {
    "PrototypeSelector": lambda model, **options: skxai.PrototypeSelector(
        6, estimator=model, **options
    ),
    "GraphInfluenceSelector": lambda model, **options: skxai.GraphInfluenceSelector(
        6, estimator=model, **options
    ),
    "LimeImageExplainer": lambda model, **options: skxai.LimeImageExplainer(
        model, image_shape=(2, 3), **options
    ),
    "LimeTabularExplainer": lambda model, **options: skxai.LimeTabularExplainer(
        model, n_samples=200, **options
    ),
}


def logistic():
    return LogisticRegression(tol=1e-10, solver="newton-cg")


def assert_close(found, expected, tolerance=1e-8):
    scale = np.abs(expected).max()
    assert np.isfinite(scale)
    assert scale > 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
