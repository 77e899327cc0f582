"""The networks that the benchmarks explain. Trained weights are cached on disk."""

import torch
from common import memory
from skorch import NeuralNetClassifier
from skorch.callbacks import LRScheduler
from torch import nn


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
