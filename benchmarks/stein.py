"""KSDExplainer: speed, retrieval, the default bandwidth, gradients and drift tests."""

import copy
import pickle
import warnings

import common
import numpy as np
import torch
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from nets import trained_cnn
from retrieval import NeighbourControl, last_layer, retrieval_figures
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import make_blobs, make_classification, make_moons
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, NuSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from skxai import KSDExplainer
from skxai._kernels import distances_between, median_squared_distance
from skxai._utils.rows import take
from skxai.metrics import coverage, hit_rate

N_QUERIES = 300


def cifar_case(data):
    X, y = common.cifar10(data)
    return trained_cnn(X[:5000], y[:5000]), X[:5000], y[:5000], X[5000:][:N_QUERIES]


def census(data):
    """Return Adult with its strings as categories, and labels of 0 and 1."""
    X, y = common.adult(data)
    strings = X.select_dtypes(exclude="number")
    return X.astype(dict.fromkeys(strings, "category")), (y == ">50K").astype(int)


def cases(data):
    """Yield a name, a fitted model, its training rows and labels, and queries."""
    for name, model, (X, y) in [
        (
            "Spambase, logistic",
            make_pipeline(StandardScaler(), LogisticRegression()),
            common.spambase(data),
        ),
        (
            "Spambase, forest",
            ensemble.RandomForestClassifier(random_state=0),
            common.spambase(data),
        ),
        ("Adult, boosting", ensemble.HistGradientBoostingClassifier(), census(data)),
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
    ours, why = common.timed(lambda: explainer.explain(queries))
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


def catboost(*args):
    return CatBoostClassifier(*args, verbose=0, allow_writing_files=False)


def costs(name, model, X, y):
    """Time training, fit and loading, each as often: thrice, or once if it is slow."""
    training, fitted = common.timed(lambda: clone(model).fit(X, y), 1)
    repeats = 1 if training > 3 else 3
    if repeats > 1:
        training = min(training, common.timed(lambda: clone(model).fit(X, y), 2)[0])
    fit, explainer = common.timed(lambda: KSDExplainer(fitted).fit(X, y), repeats)
    saved = pickle.dumps(explainer)
    load = common.timed(lambda: pickle.loads(saved), repeats)[0]
    ready = common.timed(lambda: pickle.loads(saved).explain(X[:1]), repeats)[0]
    return {
        "model": name,
        "rows": len(y),
        "train s": training,
        "fit s": fit,
        "fit / train": fit / training,
        "load / train": load / training,
        "load and one query / train": ready / training,
    }


def svm_speed(data):
    """fit and loading around support vector machines, on 64 columns"""
    warnings.filterwarnings("ignore", ".*probability", FutureWarning)
    for n_classes in 2, 10:
        X, y = make_classification(
            3000, 64, n_informative=20, n_classes=n_classes, random_state=0
        )
        models = {"SVC": SVC(), "probability=True": SVC(probability=True)}
        if n_classes > 2:
            calibrated = CalibratedClassifierCV(make_pipeline(StandardScaler(), SVC()))
            voters = [("a", calibrated), ("b", LogisticRegression())]
            models |= {
                "poly": SVC(kernel="poly"),
                "sigmoid": SVC(kernel="sigmoid"),
                "linear": SVC(kernel="linear", C=0.01),
                "NuSVC": NuSVC(),
                "calibrated": calibrated,
                "soft vote": ensemble.VotingClassifier(voters, voting="soft"),
            }
        for name, model in models.items():
            yield costs(f"{name}, {n_classes} classes", model, X, y)


def tree_speed(data):
    """fit and loading around forests and boosters, on 32 columns"""
    X, y = make_classification(100_000, 32, n_informative=12, random_state=0)
    for name, model, n in [
        ("random forest, 20", ensemble.RandomForestClassifier(20), None),
        ("extra trees, 20", ensemble.ExtraTreesClassifier(20), None),
        ("decision tree", DecisionTreeClassifier(), None),
        ("histogram boosting", ensemble.HistGradientBoostingClassifier(), None),
        ("XGBoost", XGBClassifier(), None),
        ("XGBoost, 20", XGBClassifier(n_estimators=20), None),
        ("LightGBM", LGBMClassifier(verbose=-1), None),
        ("CatBoost", catboost(), None),
        ("gradient boosting", ensemble.GradientBoostingClassifier(), 10_000),
        ("bagging", ensemble.BaggingClassifier(), 15_000),
        ("AdaBoost", ensemble.AdaBoostClassifier(), 20_000),
    ]:
        yield costs(name, model, X[:n], y[:n])
    yield costs("LightGBM, Adult", LGBMClassifier(verbose=-1), *census(data))


def read_against_steps(data):
    """Retrieval with gradients from kernels and leaves, and with those by steps"""
    with np.load(data / "usps.npz") as file:
        usps = file["X_train"], file["y_train"]
    moons, spam = make_moons(2300, noise=0.3, random_state=0), common.spambase(data)
    forest = ensemble.RandomForestClassifier(50, random_state=0)
    for name, model, (X, y) in [
        ("Spambase, forest", forest, spam),
        ("USPS, forest", forest, usps),
        (
            "SMS, forest",
            make_pipeline(TfidfVectorizer(), forest),
            common.sms_spam(data),
        ),
        ("moons, forest", forest, moons),
        ("Spambase, XGBoost", XGBClassifier(), spam),
        ("Spambase, CatBoost", catboost(200), spam),
        ("Adult, LightGBM", LGBMClassifier(verbose=-1), census(data)),
        ("moons, LightGBM", LGBMClassifier(verbose=-1), moons),
        ("Spambase, SVC", SVC(), spam),
        ("USPS, SVC", SVC(), usps),
    ]:
        X, y, queries = X[:2000], y[:2000], X[2000:][:N_QUERIES]
        row, model = {"data": name}, clone(model).fit(X, y)
        for gradient in "auto", "steps":
            explainer = KSDExplainer(model, gradient=gradient, top_k=3).fit(X, y)
            row |= {
                f"hit rate, {gradient}": hit_rate(explainer),
                f"coverage, {gradient}": coverage(explainer, queries),
                f"score, {gradient}": explainer.score(queries),
            }
        yield row


def adult_logistic():
    numbers = StandardScaler(), make_column_selector(dtype_include="number")
    strings = OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(
        make_column_transformer(numbers, remainder=strings),
        LogisticRegression(max_iter=500),
    )


def drift_cases(data):
    """Return for each name a model, its data, and the sizes of training and a batch."""
    text = make_pipeline(TfidfVectorizer(), LogisticRegression(C=100))
    forest = ensemble.RandomForestClassifier(30, random_state=0)
    many = make_blobs(20_000, 8, centers=100, cluster_std=3, random_state=0)
    X, y = common.cifar10(data)
    return {
        "Adult, logistic": (adult_logistic(), common.adult(data), 3000, 1500),
        "Adult, LightGBM": (LGBMClassifier(verbose=-1), census(data), 1500, 500),
        "Spambase, forest": (forest, common.spambase(data), 1500, 200),
        "Spambase, 30 rows": (forest, common.spambase(data), 30, 10),
        "SMS, TF-IDF logistic": (text, common.sms_spam(data), 1500, 300),
        "MNIST, MLP": (MLPClassifier(random_state=0), common.mnist(data), 1500, 300),
        "100 classes, forest": (forest, many, 1500, 300),
        "CIFAR-10, CNN": (trained_cnn(X[:5000], y[:5000]), (X, y), 5000, 100),
    }


def rejections(model, rows, n_train, n_batch, n_draws=200):
    """Test batches of held-out rows against one training set."""
    (X, y), rng = rows, np.random.default_rng(0)
    explainer = KSDExplainer(model).fit(X[:n_train], y[:n_train])
    model, found = explainer.estimator_, []
    classes, codes = np.unique(y, return_inverse=True)
    for draw in range(n_draws):
        at = n_train + rng.choice(len(y) - n_train, n_batch, replace=False)
        batch = take(X, at)
        edges = model.predict_proba(batch).cumsum(axis=1)[:, :-1]
        drawn = (rng.random((n_batch, 1)) > edges).sum(axis=1)
        shifts = (rng.random(n_batch) < 0.05) * rng.integers(1, len(classes), n_batch)
        labels = [codes[at], drawn, (codes[at] + shifts) % len(classes)]
        real, *others = (
            explainer.goodness_of_fit(batch, classes[own], n_permutations=99)
            for own in labels[: 3 if draw < 20 else 2]
        )
        found.append(
            {
                "inputs": real.inputs_pvalue,
                "real labels": real.labels_pvalue,
                "the model's labels": others[0].labels_pvalue,
                "real labels, calibration alone": real.calibration_pvalue,
            }
        )
        if others[1:]:
            found[-1]["5% flipped"] = others[1].labels_pvalue
    return {
        test: np.mean([row[test] <= 0.05 for row in found if test in row])
        for test in found[0]
    }


def level(data):
    """Share of 200 clean batches rejected at 0.05, and of 20 with flipped labels"""
    for name, case in drift_cases(data).items():
        yield {"data": name, "training": case[2], "batch": case[3]} | rejections(*case)


def power(data):
    """20 batches of 1,500 Adult rows, against 5,000 that trained a logistic model"""
    (X, y), rng = census(data), np.random.default_rng(0)
    explainer = KSDExplainer(adult_logistic()).fit(X[:5000], y[:5000])

    def rescaled(column, factor):
        return lambda X, y: (X.assign(**{column: factor * X[column]}), y)

    for name, change in {
        "none": lambda X, y: (X, y),
        "5% of labels flipped": lambda X, y: (X, y ^ (rng.random(len(y)) < 0.05)),
        "labels shuffled": lambda X, y: (X, rng.permutation(y)),
        "age times 1.1": rescaled("age", 1.1),
        "hours times 4": rescaled("hours-per-week", 4),
        "only those over 30": lambda X, y: (X[X["age"] > 30], y[X["age"] > 30]),
    }.items():
        draws = (5000 + rng.choice(len(y) - 5000, 1500, False) for _ in range(20))
        batches = [change(X.iloc[at], y[at]) for at in draws]
        fits = [explainer.goodness_of_fit(*batch) for batch in batches]
        values = [explainer.discrepancy(*batch) for batch in batches]
        yield {
            "change": name,
            "inputs p < 0.01": np.mean([fit.inputs_pvalue < 0.01 for fit in fits]),
            "labels p < 0.01": np.mean([fit.labels_pvalue < 0.01 for fit in fits]),
            "discrepancy": np.mean(values),
            "its deviation": np.std(values),
            "the paper's": explainer.discrepancy(*batches[0], statistic="stein"),
        }


def large_batch(data):
    """Testing 100,000 rows of 32 columns against 100,000 training rows"""
    X, y = make_classification(200_000, 32, n_informative=12, random_state=0)
    explainer = KSDExplainer(LogisticRegression()).fit(X[::2], y[::2])
    for method in "goodness_of_fit", "discrepancy":

        def call(method=method):
            return getattr(copy.copy(explainer), method)(X[1::2], y[1::2])

        seconds, result = common.timed(call, 1)
        if method == "goodness_of_fit":
            result = f"p = {result.inputs_pvalue:.2f}, {result.labels_pvalue:.2f}"
        yield {
            "call": method,
            "s": seconds,
            "MB": common.peak_mb(call),
            "result": result,
        }


if __name__ == "__main__":
    common.main(
        speed,
        quality,
        bandwidth,
        svm_speed,
        tree_speed,
        read_against_steps,
        level,
        power,
        large_batch,
    )
