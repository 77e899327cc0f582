"""Work is split into blocks, even where one row is larger than a block should be."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from skorch import NeuralNetClassifier
from torch import nn

from skxai import LimeImageExplainer, TracInExplainer
from skxai._utils.blocks import runs
from skxai.metrics import deletion_gap


@given(st.integers(0, 30), st.integers(0, 40))
def test_runs_cover_every_row_once(n, size):
    parts = [range(n)[run] for run in runs(n, size)]
    assert [row for part in parts for row in part] == list(range(n))
    assert all(1 <= len(part) <= max(size, 1) for part in parts)


def test_tracin_on_a_very_wide_convolution_matches_autograd():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1024, 1024, 3), nn.Flatten(), nn.Linear(50176, 2))
    net = NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss).initialize()
    X, y = torch.randn(2, 1024, 9, 9), torch.tensor([0, 1])
    gradients = []
    for row, label in zip(X, y, strict=True):
        loss = nn.functional.cross_entropy(module(row[None]), label[None])
        parts = torch.autograd.grad(loss, list(module.parameters()))
        gradients.append(nn.utils.parameters_to_vector(parts).double())
    expected = [(gradients[0] @ each).item() for each in gradients]
    explainer = TracInExplainer(net, checkpoints=[(module.state_dict(), 1.0)])
    found = explainer.fit(X, y).transform(X[:1], y[:1])
    assert_allclose(found[0], expected, rtol=2e-3)


def test_deletion_gap_of_a_very_wide_table():
    rows, effects = np.ones((2, 1900)), np.arange(1900.0)
    kept = [(effects[k:].sum(), effects[:-k].sum()) for k in range(190, 1900, 190)]
    gap = deletion_gap(
        lambda X: X @ effects, rows, [effects] * 2, background=np.zeros((20, 1900))
    )
    assert gap == pytest.approx(np.mean([high - low for high, low in kept]))


def test_image_lime_on_hundreds_of_bands():
    X = np.random.default_rng(0).random((1, 64, 64, 220), np.float32)
    quarters = np.arange(64)[:, None] // 32 * 2 + np.arange(64) // 32
    explainer = LimeImageExplainer(
        lambda batch: batch[:, :32, 32:, 100].mean(axis=(1, 2), dtype=float),
        distortion=lambda image, intensity: 0 * image,
        segmenter=quarters,
        channel_axis=-1,
    )
    found = explainer.fit(X).explain(X).attribution[0]
    assert_allclose(found, (quarters == 1) * X[0, :32, 32:, 100].mean(), atol=1e-6)
