"""KSDExplainer: speed, retrieval quality, the default bandwidth and sanity checks."""

import copy
import warnings

import common
import numpy as np
import torch
from nets import trained_cnn
from retrieval import NeighbourControl, last_layer, retrieval_figures
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skxai import KSDExplainer
from skxai._kernels import distances_between, median_squared_distance
from skxai.metrics import coverage, hit_rate

N_QUERIES = 300


def cifar_case(data):
    X, y = common.cifar10(data)
    return trained_cnn(X[:5000], y[:5000]), X[:5000], y[:5000], X[5000:][:N_QUERIES]


def cases(data):
    """Yield a name, a fitted model, its training rows and labels, and queries."""
    census, income = common.adult(data)
    census = census.astype(
        dict.fromkeys(census.select_dtypes(exclude="number"), "category")
    )
    for name, model, (X, y) in [
        (
            "Spambase, logistic",
            make_pipeline(StandardScaler(), LogisticRegression()),
            common.spambase(data),
        ),
        (
            "Spambase, forest",
            RandomForestClassifier(random_state=0),
            common.spambase(data),
        ),
        ("Adult, boosting", HistGradientBoostingClassifier(), (census, income)),
        (
            "SMS, TF-IDF logistic",
            make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)),
            common.sms_spam(data),
        ),
        (
            "MNIST, logistic",
            LogisticRegression(C=0.1, max_iter=500),
            common.mnist(data),
        ),
        ("MNIST, MLP", MLPClassifier(random_state=0), common.mnist(data)),
    ]:
        yield (
            name,
            model.fit(X[:4000], y[:4000]),
            X[:4000],
            y[:4000],
            X[4000:][:N_QUERIES],
        )
    yield "CIFAR-10, CNN", *cifar_case(data)


def points_and_scores(module, X, y=None):
    X = torch.tensor(X, requires_grad=True)
    log_p = module(X).log_softmax(1)
    y = log_p.argmax(1) if y is None else torch.tensor(y)
    (slopes,) = torch.autograd.grad(log_p[range(len(y)), y].sum(), X)
    z = torch.cat([X.detach().flatten(1), torch.eye(10)[y]], dim=1)
    return z, torch.cat([slopes.flatten(1), log_p.detach().exp()], dim=1)


def broadcast_top_k(module, queries, z_train, s_train, gamma, batch):
    """The RBF Stein kernel through a (queries, batch, D) array of differences."""
    z, s = points_and_scores(module, queries)
    parts = []
    for z_rows, s_rows in zip(z_train.split(batch), s_train.split(batch), strict=True):
        d = z[:, None] - z_rows
        r2 = d.square().sum(-1)
        mixed = (d * (s[:, None] - s_rows)).sum(-1)
        terms = s @ s_rows.T + 2 * gamma * (mixed + z.shape[1]) - 4 * gamma**2 * r2
        parts.append(torch.exp(-gamma * r2) * terms)
    return torch.cat(parts, dim=1).topk(5).indices.numpy()


def speed(data):
    """Explaining 100 CIFAR-10 queries at the input layer, against broadcasting"""
    net, X, y, queries = cifar_case(data)
    queries = queries[:100]
    explainer = KSDExplainer(net, layer="input").fit(X, y)
    ours, why = common.timed(lambda: explainer.explain(queries), repeats=10)
    module = net.module_.eval()
    z, s = points_and_scores(module, X, y)
    for batch in 1, 4, 16, 64, 256:
        theirs, indices = common.timed(
            lambda batch=batch: broadcast_top_k(
                module, queries, z, s, explainer.gamma_, batch
            )
        )
        yield {
            "their batch": batch,
            "broadcast s": theirs,
            "skxai s": ours,
            "ratio": theirs / ours,
            "same rows": (indices == why.indices).mean(),
        }


def quality(data):
    """Retrieval on CIFAR-10, 300 queries, top 3"""
    net, X, y, queries = cifar_case(data)
    explainers = {
        f"{layer}, {kernel}": KSDExplainer(net, layer=layer, kernel=kernel, top_k=3)
        for layer in ("last", "input")
        for kernel in ("rbf", "imq", "linear")
    } | {
        "neighbours, last layer": NeighbourControl(net, last_layer),
        "neighbours, pixels": NeighbourControl(net),
    }
    for name, explainer in explainers.items():
        yield {"method": name} | retrieval_figures(explainer.fit(X, y), queries)


def with_shuffled_weights(model):
    """Return a copy with each weight array shuffled, or None for trees."""
    model, rng = copy.deepcopy(model), np.random.default_rng(0)
    final = model[-1] if hasattr(model, "steps") else model
    if hasattr(final, "module_"):
        arrays = [p.detach().numpy() for p in final.module_.parameters() if p.ndim > 1]
    else:
        arrays = getattr(
            final, "coefs_", [final.coef_] if hasattr(final, "coef_") else []
        )
    for array in arrays:
        array[:] = rng.permuted(array)
    return model if arrays else None


def rows_kept(explainer, queries, *, pinned):
    """The share of the top rows that survives shuffling the model's weights."""
    shuffled = with_shuffled_weights(explainer.estimator)
    if shuffled is None:
        return np.nan
    other = copy.copy(explainer).set_params(estimator=shuffled)
    if pinned:
        other.set_params(gamma=explainer.gamma_)
    with warnings.catch_warnings(action="ignore"):  # it does no better than chance
        other.fit(explainer.X_train_, explainer.y_train_)
    before = explainer.explain(queries)
    after = other.explain(queries, before.labels if pinned else None)
    return (before.indices[:, :, None] == after.indices[:, None]).any(2).mean()


def bandwidth(data):
    """gamma="auto" against fixed rules, and the default layer against the input"""
    for name, model, X, y, queries in cases(data):
        auto = KSDExplainer(model, top_k=3).fit(X, y)
        z = auto._index.points.z
        settings = {
            "default": {},
            "1 / 2D": {"gamma": 1 / (2 * z.shape[1])},
            "4 / median": {
                "gamma": 4 / median_squared_distance(distances_between(z[:500]))
            },
        }
        if name.endswith(("MLP", "CNN")):
            settings["input layer"] = {"layer": "input"}
        for setting, params in settings.items():
            explainer = KSDExplainer(model, top_k=3, **params).fit(X, y)
            why = explainer.explain(queries)
            yield {
                "data": name,
                "setting": setting,
                "hit rate": hit_rate(explainer),
                "coverage": coverage(explainer, queries),
                "same class": (y[why.indices] == why.labels[:, None]).mean(),
                "score": explainer.score(queries),
                "kept, shuffled weights": rows_kept(explainer, queries, pinned=False),
                "kept, class and gamma fixed": rows_kept(
                    explainer, queries, pinned=True
                ),
            }


if __name__ == "__main__":
    common.main(speed, quality, bandwidth)
