"""Caches, memory maps, refusals, workers and interruptions."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster, get_task_stream
from explainers import EXAMPLE_EXPLAINERS, MAKERS, X, assert_close, logistic, y
from helpers import blobs, mlp, train
from sklearn.model_selection import GridSearchCV
from threadpoolctl import ThreadpoolController, threadpool_info

import skxai
from skxai._utils.parallel import map_blocks

each_estimator = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@pytest.fixture(scope="module")
def net():
    return train(mlp(6, 5, 3), X.astype(np.float32), y)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def thread_counts():
    return [pool["num_threads"] for pool in threadpool_info()]


@each_estimator
@pytest.mark.parametrize("backend", ["threading", "loky", "dask"])
def test_backends_change_nothing(make, backend, net, client):
    for model in logistic().fit(X, y), net:
        expected = make(model).fit(X, y).transform(X[:6])
        with joblib.parallel_config(backend):
            found = make(model, n_jobs=2).fit(X, y).transform(X[:6])
        assert_close(found, expected, 1e-4)


def test_a_search_runs_on_dask(net, client):
    search = GridSearchCV(skxai.KSDExplainer(net), {"gamma": [0.1, 1]}, cv=2)
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    with joblib.parallel_config("dask"):
        assert_close(search.fit(X, y).cv_results_["mean_test_score"], expected, 1e-5)


def test_dask_gets_the_training_data_once_for_each_worker(client):
    rows, labels = blobs(20_000, n_features=30)
    explainer = (
        skxai.KSDExplainer(logistic()).fit(rows, labels).set_params(batch_size=4)
    )
    with joblib.parallel_config("dask"), pytest.MonkeyPatch.context() as patch:
        sent, scatter = [], client.scatter
        patch.setattr(
            client, "scatter", lambda *a, **k: sent.append(a) or scatter(*a, **k)
        )
        with get_task_stream() as stream:
            found = explainer.explain(rows[:120])
    assert len(sent) == 1
    assert len(stream.data) >= 10
    assert len({task["worker"] for task in stream.data}) == 2
    assert_close(found.scores, explainer.explain(rows[:120]).scores)


def test_killing_a_dask_worker_changes_nothing(client, tmp_path):
    calls, parent = tmp_path / "calls", os.getpid()

    def model(rows):
        if os.getpid() != parent:
            with calls.open("a") as file:
                file.write(".")
                is_fifth = file.tell() == 5
            if is_fifth:
                os._exit(1)
            time.sleep(0.02)
        return np.tanh(rows[:, 0]) * rows[:, 1]

    explainer = skxai.LimeTabularExplainer(model, n_samples=100, batch_size=100).fit(X)
    with joblib.parallel_config("dask"):
        found = explainer.transform(X[:20])
    assert calls.stat().st_size > 20
    assert_close(found, explainer.transform(X[:20]))
    client.wait_for_workers(2)


@pytest.fixture
def blas():
    """BLAS's pools with four threads, since a pool of one has nothing to share."""
    pools = ThreadpoolController().select(user_api="blas").lib_controllers
    before = [pool.num_threads for pool in pools]

    def resize(counts):
        # On a thread that ends: threadpoolctl obeys only the first that is alive.
        with ThreadPoolExecutor(1) as thread:
            list(thread.map(lambda pool, n: pool.set_num_threads(n), pools, counts))

    resize([4] * len(pools))
    yield lambda: {pool.num_threads for pool in pools}
    resize(before)


@pytest.mark.parametrize("slowest", [0, 1])
def test_threads_share_the_cores_and_give_them_back(blas, slowest):
    meeting = threading.Barrier(2, timeout=30)

    def count(block):
        meeting.wait()
        time.sleep(0.1 * (block[0] == slowest))  # either may be the last to leave
        return blas()

    assert list(map_blocks(count, np.arange(2), size=1, n_jobs=2)) == [{2}, {2}]
    assert blas() == {4}


@each_estimator
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_interruption_leaves_everything_as_it_was(make, error, monkeypatch):
    model, rows = train(mlp(6, 5, 3), X.astype(np.float32), y), X.copy()

    def state():
        return joblib.hash(
            [
                [
                    parameter.detach().numpy()
                    for parameter in model.module_.parameters()
                ],
                [(m.training, len(m._forward_hooks)) for m in model.module_.modules()],
                rows,
                random.getstate(),
                np.random.get_state(),  # noqa: NPY002
                torch.get_rng_state().numpy(),
                (torch.get_num_threads(), torch.is_grad_enabled(), thread_counts()),
            ]
        )

    def fail(*args):
        raise error

    before, explainer = state(), make(model, n_jobs=2).fit(rows, y)
    expected = explainer.transform(rows[:4])
    for backend in "sequential", "threading":
        with monkeypatch.context() as patch, joblib.parallel_config(backend):
            patch.setattr(torch.nn.Tanh, "forward", fail)
            for call in explainer.explain, explainer.score, make(model).fit:
                with pytest.raises((error, ValueError)):
                    call(rows[:40], y[:40]).explain(rows)
    time.sleep(0.05)  # for the other thread to meet the error too
    assert state() == before
    assert_close(explainer.transform(rows[:4]), expected)


@each_estimator
def test_read_only_memory_maps(make, net, tmp_path):
    joblib.dump((X, y), tmp_path / "data")
    rows, labels = joblib.load(tmp_path / "data", mmap_mode="r")
    for model in logistic(), net:
        found = make(model).fit(rows, labels).transform(rows[:3])
        assert_close(found, make(model).fit(X, y).transform(X[:3]))


@pytest.mark.parametrize(
    ("name", "parameter", "values"),
    [
        ("KSDExplainer", "gamma", [0.03, 0.1, 0.3, 1]),
        ("PrototypeSelector", "gamma", [0.03, 0.1, 0.3, 1]),
        ("LimeImageExplainer", "kernel_width", [0.1, 0.3, 1, 3]),
        ("LimeTabularExplainer", "max_features", [2, 3, 4, 5]),
    ],
)
def test_memory_spares_the_model(name, parameter, values, net, tmp_path, monkeypatch):
    forward, seen = torch.nn.Tanh.forward, []
    monkeypatch.setattr(
        torch.nn.Tanh,
        "forward",
        lambda self, x: seen.append(len(x)) or forward(self, x),
    )
    rows, scores = [], []
    for memory in None, tmp_path:
        split = [(np.arange(110), np.arange(110, 114))]
        explainer = MAKERS[name](net, memory=memory)
        search = GridSearchCV(explainer, {parameter: values}, cv=split, refit=False)
        scores.append(search.fit(X, y).cv_results_["mean_test_score"])
        rows.append(sum(seen) - sum(rows))
    assert_close(*scores)
    assert rows[1] < 0.75 * rows[0]


def test_memory_tells_layers_labels_and_weights_apart(net, tmp_path):
    other = train(mlp(6, 5, 3, seed=1), X.astype(np.float32), y)
    for model, layer, labels in [
        (net, "last", y),
        (net, "input", y),
        (other, "last", y),
        (net, "last", net.predict(X.astype(np.float32))),
    ]:
        found, expected = (
            skxai.KSDExplainer(model, layer=layer, memory=memory)
            .fit(X, labels)
            .transform(X[:3])
            for memory in (tmp_path, None)
        )
        assert_close(found, expected)


@pytest.mark.parametrize("Explainer", EXAMPLE_EXPLAINERS)
def test_a_transform_too_large_for_memory_is_refused(Explainer):
    queries = np.broadcast_to(X[0], (10**10, 6))
    with pytest.raises(ValueError, match=r"9,600.0 GB.*Use explain"):
        Explainer(logistic()).fit(X, y).transform(queries)


def test_too_many_images_are_refused():
    images = np.broadcast_to(np.uint8(0), (10**6, 1000, 1000))
    explainer = skxai.LimeImageExplainer(lambda batch: batch[:, 0, 0]).fit(images)
    with pytest.raises(ValueError, match="fewer images"):
        explainer.explain(images)
