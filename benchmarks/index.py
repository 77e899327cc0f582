"""The index of gradients: single queries, many queries, and what leaves the device."""

import copy
import tempfile
import warnings
from functools import partial
from itertools import chain
from pathlib import Path

import common
import joblib
import nets
import numpy as np
import torch
import transformers
from captum.influence import TracInCP
from minilm import tuned_minilm
from skorch import NeuralNetClassifier
from torch import nn
from torch.utils.data import TensorDataset
from traffic import Leaving

import skxai
from skxai import InfluenceExplainer, TracInExplainer


def cnn_case(data, n_queries):
    X, y = common.cifar10(data)
    net = nets.trained(nets.small_cnn, X[:5000], y[:5000])
    # The file has few other images, and mirrored ones cost as much to explain.
    queries = np.concatenate([X[5000:], X[::-1, :, :, ::-1]])[:n_queries]
    return net, X[:5000], y[:5000], queries


def minilm_case(data, n_queries):
    messages, y = common.sms_spam(data)
    messages, y = list(messages), y[:4000].astype(str)
    model, tokenizer = tuned_minilm(messages[:4000], y)
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer)
    return skxai.wrap(pipeline), messages[:4000], y, messages[4000 : 4000 + n_queries]


def recall(indices, scores):
    """Return the share of each query's five highest scores that were found."""
    return np.mean(list(map(np.isin, np.argsort(-scores)[:, :5], indices)))


def single_queries(Explainer, model, X, y, queries):
    fit, explainer = common.timed(lambda: Explainer(model).fit(X, y), 1)
    exact = common.timed(lambda: explainer.transform(queries[:1]), 1)[0]
    alone = [
        common.timed(partial(explainer.explain, queries[i : i + 1]), 1)[0]
        for i in range(10)
    ]
    with tempfile.TemporaryDirectory() as folder:
        joblib.dump(explainer, file := Path(folder) / "explainer.joblib")
        load = common.timed(lambda: joblib.load(file, mmap_mode="r"), 1)[0]
    why, scores = explainer.explain(queries), explainer.transform(queries)
    index = explainer.__getstate__()["_precomputed"]["index"]
    arrays = chain(index["buckets"], *index["factors"])
    return {
        "explainer": Explainer.__name__,
        "fit s": fit,
        "load s": load,
        "exact pass s": exact,
        "query s": np.mean(alone),
        "slowest s": max(alone),
        "pass / query": exact / np.mean(alone),
        "top 5 for": recall(why.indices, scores),
        "top 5 against": recall(why.opposing_indices, -scores),
        "KB a row": sum(array.nbytes for array in arrays) / len(y) / 1024,
    }


def cnn(data):
    """The CNN on 5,000 rows. TracIn has three checkpoints. Recall is of 100 queries"""
    for Explainer in InfluenceExplainer, TracInExplainer:
        yield single_queries(Explainer, *cnn_case(data, 100))


def minilm(data):
    """MiniLM, fully fine-tuned on 4,000 messages. Recall is of 20 queries"""
    yield single_queries(InfluenceExplainer, *minilm_case(data, 20))


def captum(data):
    """TracIn on that CNN with 2,000 queries: fit and explain, against captum's top 5"""
    net, X, y, queries = cnn_case(data, 2000)
    layers = [
        name
        for name, module in net.module_.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
    ]

    def load(module, checkpoint):
        module.load_state_dict(checkpoint[0])
        return checkpoint[1]

    ours, why = common.timed(
        lambda: TracInExplainer(net, layers=layers).fit(X, y).explain(queries), 1
    )
    asked = torch.tensor(queries), torch.tensor(net.predict(queries))
    peer = TracInCP(
        copy.deepcopy(net.module_).eval(),
        TensorDataset(torch.tensor(X), torch.tensor(y)),
        net.callbacks[-1].checkpoints_,
        load,
        layers=layers,
        loss_fn=nn.CrossEntropyLoss(reduction="sum"),
        batch_size=1000,
        sample_wise_grads_per_batch=True,
    )
    theirs, found = common.timed(lambda: peer.influence(asked, k=5), 1)
    yield {
        "captum s": theirs,
        "skxai s": ours,
        "ratio": theirs / ours,
        "top 5 shared": np.mean(list(map(np.isin, found.indices.numpy(), why.indices))),
    }


def device(data):
    """Kilobytes that leave torch, for CNNs of three widths: 512 rows, 32 queries"""
    X, y = common.cifar10(data)
    for width in 8, 32, 128:
        torch.manual_seed(0)
        module = nets.CNN((width, width, 2 * width))
        net = NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss).initialize()
        explainer, row = InfluenceExplainer(net), {}
        for name, call in {
            "fit": lambda: explainer.fit(X[:512], y[:512]),
            "transform": lambda: explainer.transform(X[512:544]),
            "explain": lambda: explainer.explain(X[512:544]),
        }.items():
            with Leaving() as count:
                call()
            row[name] = count.total / 1024
        yield {"parameters": sum(p.numel() for p in module.parameters()), **row}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    common.main(cnn, minilm, captum, device)
