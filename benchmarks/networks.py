"""Influence, TracIn and representer points on nets, against kronfluence and captum."""

import copy
import logging
import os
import tempfile
import warnings
from functools import partial

import common
import nets
import numpy as np
import torch
from captum.influence import TracInCP, TracInCPFast
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from retrieval import NeighbourControl, last_layer, retrieval_figures
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from skxai import (
    InfluenceExplainer,
    KSDExplainer,
    RepresenterExplainer,
    TracInExplainer,
)


def case(make, X, y, n_rows, n_queries, n_halves, n_seeds):
    """Return a net, its rows and labels, queries, and `common.lds` for its scores."""
    X, y, queries = X[:n_rows], y[:n_rows], X[5000 : 5000 + n_queries]
    net = nets.trained(make, X, y)
    halves, margins = nets.ground_truth(
        make, X, y, queries, net.predict(queries), n_halves, n_seeds
    )
    return net, X, y, queries, partial(common.lds, halves, margins)


def mlp_case(data):
    return case(nets.mlp, *common.mnist(data), 5000, 500, 60, 3)


def cnn_case(data):
    return case(nets.small_cnn, *common.cifar10(data), 2000, 100, 30, 2)


class Classification(Task):
    def compute_train_loss(self, batch, model, sample=False):
        logits, labels = model(batch[0]), batch[1]
        if sample:
            labels = torch.multinomial(logits.detach().softmax(1), 1).flatten()
        return cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch, model):
        logits, chosen = model(batch[0]), nn.functional.one_hot(batch[1], 10).bool()
        return -(
            logits[chosen] - logits.masked_fill(chosen, -torch.inf).logsumexp(1)
        ).sum()


def tensors(X, y):
    return TensorDataset(torch.tensor(X), torch.tensor(y))


def kronfluence(net, X, y, queries, batch, dampings=(None,)):
    """Return its EK-FAC scores for each damping. None is its heuristic."""
    task, rows, asked = (
        Classification(),
        tensors(X, y),
        tensors(queries, net.predict(queries)),
    )
    model = prepare_model(copy.deepcopy(net.module_), task)
    with tempfile.TemporaryDirectory() as folder:
        analyzer = Analyzer(
            "run",
            model,
            task,
            cpu=True,
            disable_tqdm=True,
            output_dir=folder,
            log_level=logging.ERROR,
        )
        analyzer.fit_all_factors("f", rows, batch, factor_args=FactorArguments())
        for i, damping in enumerate(dampings):
            analyzer.compute_pairwise_scores(
                str(i),
                "f",
                asked,
                rows,
                len(queries),
                batch,
                score_args=ScoreArguments(damping_factor=damping),
            )
        return [
            analyzer.load_pairwise_scores(str(i))["all_modules"].numpy()
            for i in range(len(dampings))
        ]


def influence(net, X, y, queries, **options):
    # Only `explain` uses an index, so `transform` is timed without building one.
    return InfluenceExplainer(net, index=False, **options).fit(X, y).transform(queries)


def affine_layers(net):
    return [
        name
        for name, m in net.module_.named_modules()
        if isinstance(m, nn.Linear | nn.Conv2d)
    ]


def at_best_batch(run, batches):
    """Return the fastest batch size, the best of three times with it, and a result."""
    first = {batch: common.timed(partial(run, batch), 1)[0] for batch in batches}
    batch = min(first, key=first.get)
    seconds, result = common.timed(partial(run, batch), 2)
    return batch, min(seconds, first[batch]), result


@common.memory.cache(ignore=["net"])
def at_each_damping(net, weights, X, y, queries):
    """Return kronfluence's scores. They are cached by the net's `weights`."""
    dampings = (1e-8, None, 1e-5, 1e-4, 1e-3, 1e-2)
    scores = kronfluence(net, X, y, queries, 128, dampings)
    return dict(zip(dampings, scores, strict=True))


def against_kronfluence(name, make, net, X, y, queries, lds, batches):
    peer = partial(kronfluence, net, X, y, queries)
    batch, seconds, _ = at_best_batch(peer, batches)
    weights = [p.detach().numpy() for p in net.module_.parameters()]
    scores = at_each_damping(net, weights, X, y, queries)
    best = max(scores, key=lambda damping: lds(scores[damping])[0])

    def row(method, seconds, found, run=None):
        return {
            "net": name,
            "method": method,
            "s": seconds,
            "LDS": common.with_error(*lds(found)),
            "over kronfluence": common.with_error(*lds(found, scores[best])),
            "peak MB": common.peak_mb(run) if run else np.nan,
        }

    title = f"kronfluence, batch {batch}"
    yield row(f"{title}, default damping", seconds, scores[1e-8])
    method = f"{title}, best damping, {best or 'heuristic'}"
    yield row(method, seconds, scores[best], partial(peer, batch))
    for method, options in [
        ("same layers", {"layers": affine_layers(net)}),
        ("default", {}),
        ("three copies", {"copies": [nets.trained(make, X, y, s) for s in (1, 2)]}),
    ]:
        run = partial(influence, net, X, y, queries, **options)
        yield row(f"skxai, {method}", *common.timed(run), run)


def mlp(data):
    """A 784-128-64-10 MLP, 5,000 MNIST rows, 500 queries: fit and transform"""
    return against_kronfluence("MLP", nets.mlp, *mlp_case(data), (100, 500))


def cnn(data):
    """A three-block CNN, 2,000 CIFAR-10 rows, 100 queries: fit and transform"""
    return against_kronfluence("CNN", nets.small_cnn, *cnn_case(data), (32, 128))


def tracin(data):
    """TracIn on that CNN with three checkpoints, against captum"""
    net, X, y, queries, _ = cnn_case(data)
    checkpoints = net.callbacks[-1].checkpoints_
    asked = torch.tensor(queries), torch.tensor(net.predict(queries))

    def load(module, checkpoint):
        module.load_state_dict(checkpoint[0])
        return checkpoint[1]

    module = copy.deepcopy(net.module_).eval()
    shared = {
        "train_dataset": tensors(X, y),
        "checkpoints": checkpoints,
        "checkpoints_load_func": load,
        "loss_fn": nn.CrossEntropyLoss(reduction="sum"),
    }
    for name, layers, peer in [
        (
            "TracInCP",
            affine_layers(net),
            partial(
                TracInCP,
                module,
                layers=affine_layers(net),
                sample_wise_grads_per_batch=True,
            ),
        ),
        ("TracInCPFast", "last", partial(TracInCPFast, module, module.head)),
    ]:
        ours, found = common.timed(
            lambda: (
                TracInExplainer(net, layers=layers, index=False)
                .fit(X, y)
                .transform(queries)
            )
        )
        _, theirs, expected = at_best_batch(
            lambda batch: peer(batch_size=batch, **shared).influence(asked).numpy(),
            (100, 250),
        )
        yield {
            "class": name,
            "captum s": theirs,
            "skxai s": ours,
            "ratio": theirs / ours,
            "correlation": np.corrcoef(found.ravel(), expected.ravel())[0, 1],
        }


def comparison(data):
    """Every example explainer on that CNN: 100 queries, top 3, 10% of labels flipped"""
    net, X, y, queries, lds = cnn_case(data)
    flipped, noisy = common.flip_labels(y)
    misled = nets.trained(nets.small_cnn, X, noisy)
    for name, make in {
        "KSD, last layer": KSDExplainer,
        "KSD, input": partial(KSDExplainer, layer="input"),
        "influence": InfluenceExplainer,
        "TracIn": TracInExplainer,
        "representer points": RepresenterExplainer,
        "neighbours, last layer": partial(NeighbourControl, embed=last_layer),
        "neighbours, pixels": NeighbourControl,
    }.items():
        seconds, _ = common.timed(lambda: make(net).fit(X, y).explain(queries), 2)
        explainer = make(net).fit(X, y)
        yield {
            "method": name,
            **retrieval_figures(explainer, queries),
            "LDS": common.with_error(*lds(explainer.transform(queries))),
            "mislabel AUC": roc_auc_score(
                flipped, make(misled).fit(X, noisy).mislabel_scores()
            ),
            "s": seconds,
        }


if __name__ == "__main__":
    os.environ["PYTHONWARNINGS"] = "ignore"  # the peers', in this process and others
    warnings.simplefilter("ignore")
    common.main(mlp, cnn, tracin, comparison)
