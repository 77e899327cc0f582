"""The networks that the benchmarks explain. Trained weights are cached on disk."""

import numpy as np
import torch
from common import memory
from skorch import NeuralNetClassifier
from skorch.callbacks import LRScheduler
from torch import nn

from skxai._models.links import log_odds
from skxai.callbacks import RecordCheckpoints


class CNN(nn.Module):
    """Three convolutional blocks and global pooling; flips its input in training."""

    def __init__(self, widths=(32, 64, 128)):
        super().__init__()
        blocks = [
            nn.Sequential(
                nn.Conv2d(n_in, n_out, 3, padding=1, bias=False),
                nn.BatchNorm2d(n_out),
                nn.ReLU(),
                nn.MaxPool2d(2),
            )
            for n_in, n_out in zip((3, *widths), widths, strict=False)
        ]
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, X):
        if self.training:
            flip = torch.rand(len(X), 1, 1, 1) < 0.5
            X = torch.where(flip, X.flip(-1), X)
        return self.head(self.blocks(X).mean((2, 3)))


def cnn(n_rows, *, epochs=20, widths=(32, 64, 128)):
    """Return an untrained CIFAR-10 classifier with a schedule for `n_rows` rows."""
    schedule = LRScheduler(
        torch.optim.lr_scheduler.OneCycleLR,
        max_lr=0.01,
        total_steps=epochs * -(-n_rows // 64),
        step_every="batch",
    )
    return NeuralNetClassifier(
        CNN,
        module__widths=widths,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.AdamW,
        max_epochs=epochs,
        batch_size=64,
        iterator_train__shuffle=True,
        train_split=None,
        callbacks=[schedule],
        verbose=0,
    )


@memory.cache
def trained_cnn(X, y, *, seed=0, **settings):
    """Return `cnn` trained on the images `X`."""
    torch.manual_seed(seed)
    return cnn(len(X), **settings).fit(X, y)


class MLP(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Linear(784, 128),
            nn.ReLU(),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )


def mlp(n_rows):
    """Return an untrained MNIST classifier."""
    return NeuralNetClassifier(
        MLP,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.SGD,
        optimizer__momentum=0.9,
        optimizer__weight_decay=1e-4,
        lr=0.03,
        max_epochs=20,
        batch_size=64,
        iterator_train__shuffle=True,
        train_split=None,
        verbose=0,
    )


def small_cnn(n_rows):
    """Return a CIFAR-10 classifier that is quick enough to retrain many times."""
    net = cnn(n_rows, epochs=12)
    return net.set_params(callbacks=[*net.callbacks, RecordCheckpoints(3)])


@memory.cache
def trained(make, X, y, seed=0):
    """Return `make`'s net, trained."""
    torch.manual_seed(seed)
    net = make(len(X)).set_params(iterator_train=Shuffled)
    return net.fit(X, y)


class Shuffled:
    """Batches by slicing, which is several times faster than a DataLoader."""

    def __init__(self, dataset, batch_size, shuffle):
        self.X, self.y, self.size = (
            torch.tensor(dataset.X),
            torch.tensor(dataset.y),
            batch_size,
        )
        if self.X.ndim == 4:
            self.X = self.X.contiguous(memory_format=torch.channels_last)

    def __iter__(self):
        return (
            (self.X[rows], self.y[rows])
            for rows in torch.randperm(len(self.X)).split(self.size)
        )


@memory.cache
def logits_after(make, X, y, queries, seed):
    """Return the queries' logits from a net trained on these rows."""
    return trained.func(make, X, y, seed).forward(queries).numpy()


def ground_truth(make, X, y, queries, labels, n_halves, n_seeds):
    """Return random halves, and the mean log-odds of nets trained on each."""
    rng = np.random.default_rng(0)
    halves = np.array([rng.permutation(len(y)) < len(y) // 2 for _ in range(n_halves)])
    margins = np.zeros((n_halves, len(queries)))
    for i, half in enumerate(halves):
        for seed in range(n_seeds):
            own = 1000 + i * n_seeds + seed
            logits = logits_after(make, X[half], y[half], queries, own)
            margins[i] += log_odds(logits, labels) / n_seeds
    return halves, margins
