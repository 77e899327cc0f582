"""
One explanation through a net's layers
======================================

At the input, the rows that explain a digit share its pixels. Deeper in the net they
share what it has learned, and may sit elsewhere in the frame. Needs the ``torch``
extra.
"""

from collections import OrderedDict

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from skorch import NeuralNetClassifier
from torch import nn

from skxai import KSDExplainer

# Put each digit at a random place in a larger frame.
digits = load_digits()
X, y = np.zeros((len(digits.target), 1, 14, 14), dtype=np.float32), digits.target
for i, (top, left) in enumerate(np.random.default_rng(0).integers(7, size=(len(y), 2))):
    X[i, 0, top : top + 8, left : left + 8] = digits.images[i] / 16

torch.manual_seed(0)
layers = OrderedDict(
    edges=nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU()),
    strokes=nn.Sequential(nn.Conv2d(16, 48, 5), nn.ReLU()),
    pool=nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten()),
    head=nn.Linear(48, 10),
)
net = NeuralNetClassifier(
    nn.Sequential(layers),
    criterion=nn.CrossEntropyLoss,
    optimizer=torch.optim.Adam,
    max_epochs=15,
    train_split=None,
    verbose=0,
).fit(X[:1500], y[:1500])

# %%
# ``layer`` takes the name of any submodule.

names = ["input", "edges", "strokes", "last"]
_, axes = plt.subplots(len(names), figsize=(8, 8), layout="constrained")
for layer, ax in zip(names, axes, strict=True):
    explainer = KSDExplainer(net, layer=layer).fit(X[:1500], y[:1500])
    explainer.explain(X[[1501]]).plot(ax=ax).set_title(f'layer="{layer}"')
plt.show()
