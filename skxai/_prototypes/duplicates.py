"""Equal rows, which may have different labels."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._kernels import Cloud, Kernel
from .._utils.typing import Array


def equal_rows(cloud: Cloud) -> Array:
    """Give each row the number of its set of equal rows, in order of appearance."""
    X = cloud.X
    if sparse.issparse(X):
        X = X.sorted_indices()
        X.eliminate_zeros()
        keys = [
            X.indices[a:b].tobytes() + X.data[a:b].tobytes()
            for a, b in pairwise(X.indptr)
        ]
    else:
        keys = [row.tobytes() for row in X + 0.0]  # which turns -0 into 0
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(key, len(seen)) for key in keys])


def first_of_each(sets: Array) -> Array:
    """Return the position at which each number first occurs in `sets`, in order."""
    return np.sort(np.unique(sets, return_index=True)[1])


class Candidates(NamedTuple):
    """One row for each set of equal rows, with the label that most of them have."""

    #: Positions in the data given to `fit`.
    rows: Array
    cloud: Cloud
    #: The share of the data that each stands for.
    weights: Array
    groups: Array
    is_repeated: Array

    def take(self, chosen: Array) -> "Candidates":
        """Select candidates."""
        return Candidates(
            self.rows[chosen],
            self.cloud.take(chosen),
            self.weights[chosen],
            self.groups[chosen],
            self.is_repeated[chosen],
        )

    def merged(self, sets: Array, kernel: Kernel) -> "Candidates":
        """Merge each of the `sets` of equal rows into one."""
        if sets[-1] == len(sets) - 1:
            return self
        pairs = sets * (self.groups.max() + 1) + self.groups
        _, firsts, codes = np.unique(pairs, return_index=True, return_inverse=True)
        votes, owners = np.bincount(codes, self.weights), sets[firsts]
        most = np.zeros(sets.max() + 1)
        np.maximum.at(most, owners, votes)
        leaders = firsts[votes >= most[owners] * (1 - 1e-9)]

        # A tied vote goes to the class that is commoner around the row.
        support = np.zeros(len(leaders))
        is_tied = np.bincount(sets[leaders])[sets[leaders]] > 1
        for group in np.unique(self.groups[leaders[is_tied]]):
            asked = is_tied & (self.groups[leaders] == group)
            members = self.take(np.flatnonzero(self.groups == group))
            points = self.cloud.take(leaders[asked])
            support[asked] = kernel.times(points, members.cloud, members.weights)
        leaders = leaders[np.lexsort((-support, sets[leaders]))]
        return self.take(leaders[first_of_each(sets[leaders])])._replace(
            weights=np.bincount(sets, self.weights), is_repeated=np.bincount(sets) > 1
        )
