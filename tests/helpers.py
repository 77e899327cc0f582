"""Small data sets and nets that several test files use."""

from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_classification
from skorch import NeuralNetClassifier
from torch import nn


def blobs(n=120, n_classes=3, n_features=6, seed=0):
    return make_classification(
        n,
        n_features,
        n_informative=4,
        n_redundant=0,
        n_classes=n_classes,
        n_clusters_per_class=1,
        class_sep=1.5,
        random_state=seed,
    )


def texts(n=90):
    rng = np.random.default_rng(0)
    topics = {
        "spam": ["win", "cash", "prize", "free", "claim", "offer", "urgent"],
        "ham": ["lunch", "home", "later", "mum", "train", "sorry", "tonight"],
    }
    shared = [f"word{i}" for i in range(40)]
    y = rng.choice(list(topics), n)
    X = [" ".join([*rng.choice(topics[t], 2), *rng.choice(shared, 5)]) for t in y]
    return X, y


def people(n=150):
    """A frame with numbers, gaps, categories and an index of its own."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, n),
            "income": rng.lognormal(10, 0.5, n),
            "town": pd.Categorical(rng.choice(["Ayr", "Bude", "Cork", None], n)),
            "owner": rng.random(n) < 0.5,
        },
        index=[f"id{i}" for i in range(n)],
    )
    y = np.where(X["age"] + 25 * (X["town"] == "Ayr") > 55, "yes", "no")
    X.loc[rng.random(n) < 0.1, "income"] = np.nan
    return X, y


def images(n=60):
    rng = np.random.default_rng(0)
    y = np.arange(n) % 3
    X = rng.normal(size=(n, 3, 8, 8)).astype(np.float32)
    X[np.arange(n), y] += 1
    return X, y


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = []
    for n_in, n_out in pairwise(widths):
        layers += [nn.Linear(n_in, n_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(0.2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def train(module, X, y, kind=NeuralNetClassifier, **options):
    defaults = {
        "criterion": nn.CrossEntropyLoss,
        "optimizer": torch.optim.Adam,
        "lr": 0.05,
        "max_epochs": 15,
        "train_split": None,
        "verbose": 0,
    }
    torch.manual_seed(0)
    return kind(module, **defaults | options).fit(X, y)
