"""The selectors against apricot, mmd-critic, random rows and the published curves."""

import warnings
from functools import partial
from unittest.mock import patch

import common
import numpy as np
import pandas as pd
from apricot import FacilityLocationSelection
from mmd_critic import MMDCritic
from mmd_critic.kernels import RBFKernel
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize, scale

from skxai import GraphInfluenceSelector, PrototypeSelector
from skxai._prototypes import selector
from skxai.metrics import mmd

SIZES, GAMMA = (110, 219, 410), 0.026


def usps(data):
    with np.load(data / "usps.npz") as file:
        return file["X_train"], file["y_train"], file["X_test"], file["y_test"]


def others(data):
    digits, digit = common.mnist(data)
    yield "MNIST", (digits[:7000], digit[:7000], digits[7000:], digit[7000:])
    X, y = common.spambase(data)
    X = scale(X)
    yield "Spambase", (X[:3500], y[:3500], X[3500:], y[3500:])


def judged(split, rows):
    """Return the 1-NN test error of some rows, and the mean distance to them."""
    X, y, X_test, y_test = split
    neighbours = KNeighborsClassifier(1).fit(X[rows], y[rows])
    return {
        "error": 1 - neighbours.score(X_test, y_test),
        "distance": neighbours.kneighbors(X_test)[0].mean(),
    }


def random_rows(n, size, seed):
    return np.random.default_rng(seed).choice(n, size, replace=False)


def facility_location(X, size):
    return (
        FacilityLocationSelection(size, metric="euclidean", optimizer="lazy")
        .fit(X)
        .ranking
    )


def our_run(split, size, labels, seed):
    X, fit = split[0], PrototypeSelector(size, random_state=seed).fit
    seconds, found = common.timed(partial(fit, X, labels), 1)
    rows = found.prototype_indices_
    return judged(split, rows) | {
        "MMD": mmd(X, X[rows], weights=found.weights_),
        "s": seconds,
    }


def against_apricot(data):
    """The default against apricot's facility location, as means of 5 runs each"""
    for name, split, sizes in [
        ("USPS", usps(data), SIZES),
        *((n, s, (110,)) for n, s in others(data)),
    ]:
        X, y = split[:2]
        facility_location(X[:200], 5)  # which starts numba
        for size in sizes:
            common_part = {"data": name, "rows": size}
            for method, labels in ("labels", y), ("no labels", None):
                runs = [our_run(split, size, labels, seed) for seed in range(5)]
                means = pd.DataFrame(runs).mean().to_dict()
                yield common_part | {"method": f"skxai, {method}"} | means
            peer = [
                common.timed(partial(facility_location, X, size), 1) for _ in range(5)
            ]
            seconds, rows = np.mean([seconds for seconds, _ in peer]), peer[0][1]
            yield common_part | {
                "method": "apricot",
                **judged(split, rows),
                "s": seconds,
            }
            rows = random_rows(len(X), size, 0)
            yield common_part | {
                "method": "random",
                **judged(split, rows),
                "MMD": mmd(X, X[rows]),
            }


def against_mmd_critic(data):
    """method="mmd" on USPS, against the mmd-critic package"""
    X = usps(data)[0].astype(float)
    for size in SIZES:

        def ours():
            return X[
                PrototypeSelector(size, 0, method="mmd", gamma=GAMMA)
                .fit(X)
                .prototype_indices_
            ]

        def theirs():
            return MMDCritic(X, RBFKernel(sigma=(2 * GAMMA) ** -0.5)).select_prototypes(
                size
            )[0]

        (our_time, our_rows), (their_time, their_rows) = (
            common.timed(ours),
            common.timed(theirs),
        )
        yield {
            "rows": size,
            "same picks": np.array_equal(our_rows, their_rows),
            "skxai s": our_time,
            "mmd-critic s": their_time,
            "ratio": their_time / our_time,
            "skxai MB": common.peak_mb(ours),
            "mmd-critic MB": common.peak_mb(theirs),
        }


def curves(data):
    """1-NN test error on USPS with labels and gamma = 0.026"""
    split = X, y, *_ = usps(data)
    found = {
        m: [PrototypeSelector(n, n, method=m, gamma=GAMMA).fit(X, y) for n in SIZES]
        for m in ("graph", "mmd")
    }
    choices = {
        f"{m}, {kind}s": [[getattr(f, f"{kind}_indices_")] for f in found[m]]
        for m in found
        for kind in ("prototype", "criticism")
    }
    choices["random, 10 draws"] = [
        [random_rows(len(X), n, seed) for seed in range(10)] for n in SIZES
    ]
    for name, by_size in choices.items():
        errors = [
            np.mean([judged(split, rows)["error"] for rows in draws])
            for draws in by_size
        ]
        yield {"rows": name} | dict(zip(SIZES, errors, strict=True))


def citeseer(data):
    """Accuracy on Citeseer from nodes chosen without labels, over 5 seeds"""
    with np.load(data / "citeseer.npz") as file:
        X, y, edges, test = (
            sparse.csr_array(file["X"].astype(float)),
            file["y"],
            file["edges"],
            file["test"],
        )
    edges = edges if len(edges) == 2 else edges.T
    graph = sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), (len(y), len(y)))
    graph = (graph + graph.T).astype(bool).astype(float)
    walk = normalize(graph + sparse.eye_array(len(y)), "l1")
    smoothed = walk @ (walk @ X)

    def accuracy(nodes):
        nodes, unseen = nodes[y[nodes] >= 0], np.setdiff1d(test, nodes)
        return (
            LogisticRegression()
            .fit(smoothed[nodes], y[nodes])
            .score(smoothed[unseen], y[unseen])
        )

    for size in 10, 20, 30, 40:
        select = partial(GraphInfluenceSelector, size, metric="autoencoder")
        chosen = np.mean(
            [
                accuracy(select(random_state=seed).fit(X, graph=graph).indices_)
                for seed in range(5)
            ]
        )
        random = np.mean(
            [accuracy(random_rows(len(y), size, seed)) for seed in range(50)]
        )
        yield {
            "labels": size,
            "chosen": chosen,
            "random, 50 draws": random,
            "gain": chosen - random,
        }


def large(data):
    """50 prototypes from generated rows of 32 features, and what sampling loses"""
    X, y = make_classification(
        1_010_000,
        32,
        n_informative=12,
        n_classes=5,
        n_clusters_per_class=4,
        random_state=0,
    )
    split = X, y, X[-10_000:], y[-10_000:]
    for method in "auto", "mmd":
        for n, limit in (1_000_000, 20_000), (80_000, 20_000), (80_000, 80_000):
            # The picks are judged in the raw units, so they are made in them.
            summary = PrototypeSelector(50, method=method, scale=False)
            fit = partial(summary.fit, X[:n], y[:n])
            with patch.object(selector, "EXACT_ROWS", limit):
                seconds, found = common.timed(fit, 1)
            yield {
                "method": method,
                "rows": n,
                "rows used": limit,
                **judged(split, found.prototype_indices_),
                "s": seconds,
                "peak MB": common.peak_mb(fit) if n > 10**5 else np.nan,
            }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message="The number of unique classes")
    common.main(against_apricot, against_mmd_critic, curves, citeseer, large)
