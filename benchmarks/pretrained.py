"""Pretrained models with new heads, explained end to end. Downloads weights."""

import warnings

import common
import numpy as np
import torch
from resnet import ResNet18
from skorch import NeuralNetClassifier
from torch import nn
from transformers import AutoModel, AutoTokenizer

from skxai import (
    InfluenceExplainer,
    KSDExplainer,
    RepresenterExplainer,
    TracInExplainer,
)
from skxai._utils.rows import take

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = (
            AutoModel.from_pretrained(ENCODER, add_pooling_layer=False),
            nn.Linear(384, 2),
        )

    def forward(self, input_ids, attention_mask):
        states, mask = (
            self.encoder(input_ids, attention_mask)[0],
            attention_mask[..., None],
        )
        return self.head((states * mask).sum(1) / mask.sum(1))


def explained(module, X, y, queries, truth, *, lr, epochs):
    torch.manual_seed(0)
    net = NeuralNetClassifier(
        module,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=lr,
        max_epochs=epochs,
        batch_size=32,
        verbose=0,
    ).fit(X, y)
    for Explainer in (
        InfluenceExplainer,
        TracInExplainer,
        RepresenterExplainer,
        KSDExplainer,
    ):
        explainer = Explainer(net)
        with warnings.catch_warnings(record=True) as caught:
            seconds, why = common.timed(
                lambda: explainer.fit(X, y).explain(take(queries, slice(10))), 1
            )
        yield {
            "explainer": Explainer.__name__,
            "accuracy": net.score(queries, truth),
            "layers": len(getattr(explainer, "layers_", ["last"])),
            "supporters of the same class": (
                y[why.indices] == why.labels[:, None]
            ).mean(),
            "s": seconds,
            "warning": " ".join(str(warning.message)[:90] for warning in caught),
        }


def resnet(data):
    """ResNet-18, last stage and head tuned on 500 128 x 128 images, 10 queries"""
    X, y = common.cifar10(data)
    X = nn.functional.interpolate(torch.tensor(X[:700]), 128, mode="bilinear").numpy()
    module = ResNet18().requires_grad_(False)
    module.layer4.requires_grad_()
    module.fc = nn.Linear(512, 10)
    return explained(module, X[:500], y[:500], X[500:], y[500:700], lr=1e-3, epochs=3)


def text(data):
    """MiniLM, fully fine-tuned on 500 SMS messages, 10 queries"""
    messages, y = common.sms_spam(data)
    y = (y[:700] == "spam").astype(np.int64)
    tokens = AutoTokenizer.from_pretrained(ENCODER)(
        list(messages[:700]),
        padding=True,
        truncation=True,
        max_length=32,
        return_tensors="np",
        return_token_type_ids=False,
    )
    X, queries = (
        {k: v[rows] for k, v in tokens.items()}
        for rows in (slice(500), slice(500, None))
    )
    return explained(TextClassifier(), X, y[:500], queries, y[500:], lr=1e-4, epochs=2)


if __name__ == "__main__":
    common.main(resnet, text)
