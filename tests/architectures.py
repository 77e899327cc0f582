"""Modules as people write them, and per-row autograd to hold skxai to."""

import numpy as np
import torch
import transformers as hf
from helpers import blobs, images
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune


def close(found, expected, tol=1e-4):
    expected = np.asarray(expected)
    assert np.abs(expected).max() > 0
    assert_allclose(found, expected, rtol=0, atol=tol * np.abs(expected).max())


def row_gradients(parameters, losses):
    """Stack the flat gradient of each of some losses."""
    parameters = [p for p in parameters if p.requires_grad]
    rows = [
        torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses
    ]
    real = [[torch.view_as_real(g) if g.is_complex() else g for g in r] for r in rows]
    flat = [torch.cat([g.to_dense().flatten() for g in row]) for row in real]
    return torch.stack(flat).detach().double().numpy()


def tracin_by_autograd(module, X, y, loss=F.cross_entropy, parameters=None):
    """Return the dot products of the rows' loss gradients, each row run alone."""
    module.eval()
    losses = (
        loss(module(torch.as_tensor(X[i : i + 1])), torch.as_tensor(y[i : i + 1]))
        for i in range(len(y))
    )
    G = row_gradients(parameters or module.parameters(), losses)
    return G @ G.T


def table(n=14):
    X, y = blobs(n)
    return X.astype(np.float32), y


def tokens(n=14):
    ids = np.random.default_rng(0).integers(1, 20, size=(n, 5))
    ids[::2, -2:] = 0
    return ids, ids[:, 0] % 3


def pictures(n=14):
    return images(n)


class Module(nn.Module):
    """Some parts, and a function of them and the input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) / 2)


def lstm():
    return Module(
        lambda m, x: m.head(m.rnn(m.emb(x))[0][:, -1]),
        emb=nn.Embedding(20, 4),
        rnn=nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, dropout=0.3),
        head=nn.Linear(6, 3),
    )


def positions():
    def forward(m, x):
        h = m.emb(x) + m.pos(torch.arange(x.shape[1], device=x.device))
        h = torch.cat([m.cls.expand(len(x), -1, -1), h], 1)
        h += m.offsets
        return m.head((m.gain * h.tanh()).mean(1))

    return Module(
        forward,
        emb=nn.Embedding(20, 4),
        pos=nn.Embedding(9, 4),
        cls=weight(1, 1, 4),
        offsets=weight(1, 6, 4),
        gain=weight(4),
        head=nn.Linear(4, 3),
    )


def lora():
    return Module(
        lambda m, x: m.head((m.base(x) + x @ m.A.T @ m.B.T).tanh()),
        base=nn.Linear(6, 5).requires_grad_(False),
        A=weight(2, 6),
        B=weight(5, 2),
        head=nn.Linear(5, 3).requires_grad_(False),
    )


def merged_lora():
    module = lora()
    module.function = lambda m, x: m.head(F.linear(x, m.base.weight + m.B @ m.A).tanh())
    return module


def tied():
    return Module(
        lambda m, x: (m.mix(m.emb(x).mean(1)).tanh() @ m.emb.weight.T)[:, :3],
        emb=nn.Embedding(20, 4),
        mix=nn.Linear(4, 4),
    )


def used_twice():
    return Module(
        lambda m, x: m.head(m.body(x).tanh() * m.body.weight.sum(1)),
        body=nn.Linear(6, 4),
        head=nn.Linear(4, 3),
    )


def biases_only():
    module = nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 3))
    for part in module:
        part.weight.requires_grad_(False)
    return module


def weight_normed():
    head = parametrizations.weight_norm(nn.Linear(4, 3))
    return nn.Sequential(nn.Linear(6, 4), nn.PReLU(), head)


def pruned():
    module = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))
    prune.l1_unstructured(module[0], "weight", 0.4)
    return module


def experts():
    def forward(m, x):
        out = m.common(x)
        for expert, chosen in (m.left, x[:, 0] < 0), (m.rare, x[:, 0] == m.mark):
            if chosen.any():
                out = out.index_add(0, chosen.nonzero()[:, 0], expert(x[chosen]))
        return out

    names = "common", "left", "rare", "never"
    parts = {name: nn.Linear(6, 3) for name in names}
    return Module(forward, mark=float(table()[0][4, 0]), **parts)


def squeezing():
    return Module(
        lambda m, x: m.head(m.prelu(m.conv(x)).mean((2, 3)).squeeze()).view(-1, 3),
        conv=nn.ConvTranspose2d(3, 4, 2),
        prelu=nn.PReLU(),
        head=nn.Linear(4, 3),
    )


def fourier():
    return Module(
        lambda m, x: m.head(torch.fft.irfft(torch.fft.rfft(x) * m.filter)),
        filter=nn.Parameter(torch.randn(4, dtype=torch.cfloat)),
        head=nn.Linear(6, 3),
    )


def bag():
    return nn.Sequential(nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, 3))


SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def bert_model():
    config = hf.BertConfig(vocab_size=20, intermediate_size=12, num_labels=3, **SMALL)
    return hf.BertForSequenceClassification(config)


def _with_mask(model):
    return Module(lambda m, x: m.model(x, attention_mask=x > 0).logits, model=model)


def bert():
    return _with_mask(bert_model())


def gpt2():
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = hf.GPT2Config(vocab_size=20, n_positions=8, num_labels=3, **ids, **SMALL)
    return _with_mask(hf.GPT2ForSequenceClassification(config))


def llama():
    config = hf.LlamaConfig(
        vocab_size=20, intermediate_size=12, num_labels=3, pad_token_id=0, **SMALL
    )
    return _with_mask(hf.LlamaForSequenceClassification(config))


def vit_model():
    config = hf.ViTConfig(
        image_size=8, patch_size=4, intermediate_size=12, num_labels=3, **SMALL
    )
    return hf.ViTForImageClassification(config)


def vit():
    return Module(lambda m, x: m.model(x).logits, model=vit_model())


def resnet():
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=3
    )
    model = hf.ResNetForImageClassification(config)
    return Module(lambda m, x: m.model(x).logits, model=model)


#: Those whose every parameter should be tapped, and then the others.
FACTORED = {
    positions: tokens,
    lora: table,
    biases_only: table,
    bert: tokens,
    gpt2: tokens,
    llama: tokens,
    vit: pictures,
    resnet: pictures,
}
ARCHITECTURES = FACTORED | {
    lstm: tokens,
    merged_lora: table,
    tied: tokens,
    used_twice: table,
    weight_normed: table,
    pruned: table,
    experts: table,
    squeezing: pictures,
    bag: tokens,
    fourier: table,
}
