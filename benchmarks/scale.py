"""Every estimator through every interface, on generated inputs, small and large."""

import os
import tempfile
import warnings
from functools import partial

import joblib
import lime.lime_tabular
import numpy as np
import pandas as pd
import torch
from apricot import FacilityLocationSelection
from captum.influence import TracInCP
from common import main, peak_mb, sparse_rows, timed
from distributed import Client, LocalCluster
from lime_images import lime_maps
from nets import CNN
from pyinfluence import InfluenceFunctions
from scipy import ndimage
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from skorch import NeuralNetClassifier
from threadpoolctl import threadpool_limits
from torch import nn

import skxai
from skxai._utils.rows import take

ESTIMATORS = {
    "KSD": skxai.KSDExplainer,
    "Influence": partial(skxai.InfluenceExplainer, n_subsets=3),
    "TracIn": partial(skxai.TracInExplainer, n_subsets=3),
    "Representer": partial(skxai.RepresenterExplainer, n_subsets=3),
    "Prototypes": lambda model, **options: skxai.PrototypeSelector(30, **options),
    "Graph": lambda model, **options: skxai.GraphInfluenceSelector(30, **options),
    "LIME table": skxai.LimeTabularExplainer,
    "LIME image": skxai.LimeImageExplainer,
}


def dense_case(n, d, model=None):
    X, y = make_classification(n, d, n_informative=d // 2, random_state=1)
    return X, y, (model or LogisticRegression(solver="newton-cholesky")).fit(X, y)


def sparse_case(n, d):
    X, y = sparse_rows(n, d)
    return X, y, LogisticRegression(solver="newton-cg", tol=1e-8).fit(X, y)


def frame_case(n):
    X, y = make_classification(n, 12, n_informative=8, random_state=1)
    frame = pd.DataFrame(X).add_prefix("x")
    for name in frame.columns[:4]:
        frame[name] = pd.qcut(frame[name], 6, list("abcdef")).astype(str)
    prepare = make_column_transformer(
        (OneHotEncoder(sparse_output=False), frame.columns[:4]),
        remainder=StandardScaler(),
    )
    booster = HistGradientBoostingClassifier(random_state=0)
    return frame, y, make_pipeline(prepare, booster).fit(frame, y)


def trained_net(module, X, y):
    torch.manual_seed(0)
    options = {"optimizer": torch.optim.Adam, "train_split": None, "verbose": 0}
    net = NeuralNetClassifier(
        module, criterion=nn.CrossEntropyLoss, max_epochs=2, **options
    )
    return X, y, net.fit(X, y)


def mlp_case(n):
    X, y, _ = dense_case(n, 64)
    module = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 2))
    return trained_net(module, X.astype(np.float32), y)


def cnn_case(n, side=24):
    noise = np.random.default_rng(1).normal(size=(n, 3, side, side))
    X = ndimage.gaussian_filter(4 * noise, (0, 0, 1.5, 1.5)).astype(np.float32)
    return trained_net(CNN(), X, X.mean(axis=(2, 3)).argmax(axis=1))


def pyinfluence(X, y, model, queries):
    scores = InfluenceFunctions("prediction").fit(model, X, y).explain(queries)
    np.argpartition(scores, [4, -5])


def captum(X, y, net, queries):
    tracin = TracInCP(
        net.module_.eval(),
        torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y)),
        ["final"],
        lambda module, checkpoint: 1.0,
        loss_fn=nn.CrossEntropyLoss(reduction="sum"),
        batch_size=500,
        sample_wise_grads_per_batch=True,
    )
    tracin.influence((torch.tensor(queries), torch.tensor(net.predict(queries))), k=5)


def apricot(X, y, model, queries):
    picks = (
        FacilityLocationSelection(30, metric="euclidean", optimizer="lazy")
        .fit(X)
        .ranking
    )
    NearestNeighbors(n_neighbors=3).fit(X[picks]).kneighbors(queries)


def lime_table(X, y, model, queries):
    predict, categories = model.predict_proba, []
    if isinstance(X, pd.DataFrame):
        levels, categories, names = np.array(list("abcdef")), list(range(4)), X.columns

        def predict(rows):
            decoded = {
                name: levels[rows[:, j].astype(int)] for j, name in enumerate(names[:4])
            }
            return model.predict_proba(
                pd.DataFrame(rows, columns=names).assign(**decoded)
            )

        X, queries = (
            np.column_stack([levels.searchsorted(A.iloc[:, :4]), A.iloc[:, 4:]])
            for A in (X, queries)
        )
    peer = lime.lime_tabular.LimeTabularExplainer(X, categorical_features=categories)
    for row in queries:
        peer.explain_instance(row, lambda rows: predict(rows.astype(X.dtype)))


def lime_image(X, y, net, queries):
    images = queries.transpose(0, 2, 3, 1)
    lime_maps(
        lambda b: net.predict_proba(b.transpose(0, 3, 1, 2)),
        images,
        net.predict(queries),
    )


ON_TABLES = ["KSD", "Influence", "Prototypes", "Graph", "LIME table"]
ON_NETS = ["KSD", "Influence", "TracIn", "Representer"]
LINEAR = {"Influence": pyinfluence, "Prototypes": apricot, "LIME table": lime_table}
NETS = {"Influence": captum, "TracIn": captum}
#: Each input, the estimators that take it, and the peers that do too.
CASES = {
    "300 x 10": (partial(dense_case, 300, 10), ON_TABLES, LINEAR),
    "15,000 x 40": (partial(dense_case, 15_000, 40), ON_TABLES, LINEAR),
    "sparse 15,000 x 20,000": (partial(sparse_case, 15_000, 20_000), ON_TABLES[:4], {}),
    "frame 20,000 x 12, boosted": (
        partial(frame_case, 20_000),
        ["KSD", "Influence", "LIME table"],
        {"LIME table": lime_table},
    ),
    "MLP, 10,000 x 64": (
        partial(mlp_case, 10_000),
        [*ON_NETS, "LIME table"],
        NETS | {"LIME table": lime_table},
    ),
    "CNN, 2,000 x 3 x 24 x 24": (
        partial(cnn_case, 2000),
        [*ON_NETS, "LIME image"],
        NETS | {"LIME image": lime_image},
    ),
}


def best_time(function):
    """Repeat a quick call, and time a slow one once."""
    seconds = timed(function, 1)[0]
    return seconds if seconds > 1 else min(seconds, timed(function, 2)[0])


def side_by_side(*functions):
    """Time each as often as the others: three times, or once if any is slow."""
    seconds = np.array([timed(function, 1)[0] for function in functions])
    if seconds.max() > 3:
        return seconds
    return np.minimum(seconds, [timed(function, 2)[0] for function in functions])


def interfaces(data):
    """Seconds. Many is 2,000 queries, or 40 for LIME, and the others take a tenth"""
    for case, (make_case, names, peers) in CASES.items():
        X, y, model = make_case()
        for name in names:
            n = 40 if name.startswith("LIME") else 2000
            many = take(X, np.arange(n) % len(y))
            few, one = take(many, slice(n // 10)), take(many, slice(1))
            explainer = ESTIMATORS[name](model)
            pipeline = make_pipeline(FunctionTransformer(), clone(explainer))
            split = ShuffleSplit(1, test_size=min(n, len(y)) // 10, random_state=0)
            search = GridSearchCV(
                explainer, {"random_state": [0, 1]}, cv=split, refit=False
            )
            row = {
                step: best_time(call)
                for step, call in {
                    "fit": lambda: explainer.fit(X, y),
                    "one": lambda: explainer.explain(one),
                    "many": lambda: explainer.explain(many),
                    "transform": lambda: explainer.transform(few),
                    "score": lambda: explainer.score(few),
                    "Pipeline": lambda: skxai.explain(pipeline.fit(X, y), few),
                    "search": lambda: search.fit(X, y),
                }.items()
            }
            unfitted = clone(explainer)
            row["MB"] = round(peak_mb(lambda: unfitted.fit(X, y).explain(many)))
            if peer := peers.get(name):
                ours, theirs = side_by_side(
                    lambda: unfitted.fit(X, y).explain(many),
                    lambda: peer(X, y, model, many),
                )
                row |= {"peer": peer.__name__, "times as fast": theirs / ours}
            yield {"input": case, "estimator": name} | row


def million(data):
    """1,000 queries against a million rows of 64 features"""
    X, y, model = dense_case(1_000_000, 64)
    for name in "KSD", "Influence":
        make = partial(ESTIMATORS[name], model)
        fit, explainer = timed(lambda: make().fit(X, y), 1)
        yield {
            "estimator": name,
            "fit s": fit,
            "fit MB": peak_mb(lambda: make().fit(X, y)),
            "explain s": timed(lambda: explainer.explain(X[:1000]), 1)[0],
            "explain MB": peak_mb(lambda: explainer.explain(X[:1000])),
        }


def tenfold(data):
    """fit and explain with ten times the training rows, or the images' pixels"""

    def job(name, growth):
        if name == "LIME image":
            side = round(200 * growth**0.5)
            X = ndimage.zoom(
                np.random.default_rng(0).random((9, 9, 3)), (side / 9, side / 9, 1)
            )
            X, y, model = X[None], None, lambda batch: batch[:, 50, 50]
        else:
            X, y, model = dense_case(
                4000 * growth if name == "Graph" else 20_000 * growth, 30
            )
        queries = X[: 20 if name.startswith("LIME") else 500]
        return lambda: ESTIMATORS[name](model).fit(X, y).explain(queries)

    for name in ESTIMATORS:
        usual, large = job(name, 1), job(name, 10)
        seconds, memory = (np.array([f(usual), f(large)]) for f in (best_time, peak_mb))
        yield {
            "estimator": name,
            "seconds": seconds[0],
            "times as long": seconds[1] / seconds[0],
            "MB": memory[0],
            "times the memory": memory[1] / memory[0],
        }


def workers(data):
    """How much faster two workers are than one"""
    X, y, model = dense_case(200_000, 40)
    images, labels, net = cnn_case(500, 32)
    jobs = {
        "KSD": (model, X, y, X[:12288]),
        "Influence": (model, X, y, X[:24576]),
        "LIME table": (model, X, y, X[:8000]),
        "LIME image": (net, images, labels, images),
    }
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster),
    ):
        for name, (model, X, y, queries) in jobs.items():
            explainer = ESTIMATORS[name](model).fit(X, y)

            def run(n_jobs, rows=queries):
                why = explainer.set_params(n_jobs=n_jobs).explain(rows)
                return why.attribution if name.startswith("LIME") else why.scores

            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            with threadpool_limits(1):
                alone, expected = timed(lambda: run(1), 2)
            torch.set_num_threads(threads)
            row = {"estimator": name, "one worker, s": alone}
            for backend in "loky", "dask":
                with joblib.parallel_config(backend):
                    # The first run includes the workers' start and imports.
                    seconds, found = timed(lambda: run(2), 2)
                np.testing.assert_allclose(
                    found, expected, atol=1e-4 * abs(expected).max()
                )
                row[backend] = alone / seconds
            for size, rows in {
                "long": queries[: len(queries) // 4],
                "short": queries[:2],
            }.items():
                times = [best_time(lambda: run(n_jobs, rows)) for n_jobs in (1, 2)]
                row[f"default backend, {size} job"] = times[0] / times[1]
            yield row


def cached_search(data):
    """12 kernel settings and 3 folds around a CNN, on 3,000 images of 32 x 32"""
    X, y, net = cnn_case(3000, 32)
    grid = {"kernel": ["rbf", "imq"], "gamma": np.logspace(-2, 1, 6)}
    with tempfile.TemporaryDirectory() as folder:
        for memory in None, folder:
            search = GridSearchCV(skxai.KSDExplainer(net, memory=memory), grid, cv=3)
            seconds = timed(lambda: search.fit(X, y), 1)[0]
            yield {
                "memory": bool(memory),
                "seconds": seconds,
                "score": search.best_score_,
            }


if __name__ == "__main__":
    # A search's folds are not the models' training sets.
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"
    main(interfaces, million, tenfold, workers, cached_search)
