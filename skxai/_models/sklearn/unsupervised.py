"""The adapters for clusterers and outlier detectors, whose predictions are labels."""

from functools import cached_property

import numpy as np
from sklearn.base import ClusterMixin, OutlierMixin
from sklearn.cluster import Birch, BisectingKMeans
from sklearn.metrics import euclidean_distances
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

from ..._utils.typing import Array, Estimator, Rows
from ..base import Model

# Neighbouring centres are taken to lie this many standard deviations apart.
_SEPARATION = 4


class OutlierModel(Model):
    """A binary classifier of -1 and 1, whose decision value is its score."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, OutlierMixin) and hasattr(estimator, "predict")

    def _classes(self) -> Array:
        return np.array([-1, 1])

    def units(self, scale: str) -> str:
        return "the detector's score" if scale == "log_odds" else super().units(scale)


class ClusterModel(Model):
    """A classifier of cluster numbers.

    Its probabilities are a mixture's own. Centres get those of round Gaussians of one
    size. Of any other clusterer, they are 1 for the cluster that it predicts.
    """

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        kinds = ClusterMixin, GaussianMixture, BayesianGaussianMixture
        return isinstance(estimator, kinds) and hasattr(estimator, "predict")

    def _classes(self) -> Array:
        for name in "weights_", "cluster_centers_":
            if hasattr(self.estimator, name):
                return np.arange(len(getattr(self.estimator, name)))
        name = "subcluster_labels_" if isinstance(self.estimator, Birch) else "labels_"
        return np.unique(getattr(self.estimator, name))

    @cached_property
    def _variance(self) -> float | None:
        """That of the Gaussians, or None unless it predicts the nearest centre."""
        centers = getattr(self.estimator, "cluster_centers_", ())
        if np.shape(centers)[0] < 2 or isinstance(self.estimator, BisectingKMeans):
            return None
        gaps = np.sort(euclidean_distances(centers, squared=True), axis=1)[:, 1]
        return float(np.median(gaps)) / _SEPARATION**2 or None

    @property
    def methods(self) -> list[str]:
        return super().methods or [
            "decision_function" if self._variance else "predict_proba"
        ]

    def respond(self, inputs: Rows, method: str) -> Array:
        if hasattr(self.estimator, method):
            return super().respond(inputs, method)
        if self._variance is None:
            return np.eye(len(self.classes))[self.predict(inputs)]
        centers = self.estimator.cluster_centers_
        distances = euclidean_distances(self.numeric(inputs), centers, squared=True)
        return distances / (-2 * self._variance)

    def units(self, scale: str) -> str:
        return f"{scale.replace('_', '-')} of membership"
