"""`skxai.wrap` around torch modules and transformers pipelines."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from architectures import (
    SMALL,
    bert_model,
    close,
    row_gradients,
    table,
    tokens,
    vit_model,
)
from architectures import tracin_by_autograd as by_autograd
from helpers import mlp, texts
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import skxai
from skxai import InfluenceExplainer, KSDExplainer, TracInExplainer

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")
X, y = table(20)


def binary(output, y):
    return F.binary_cross_entropy_with_logits(output[:, 0], y.float())


@pytest.mark.parametrize(
    ("head", "width", "criterion", "loss"),
    [
        (nn.Identity(), 3, None, F.cross_entropy),
        (nn.Softmax(1), 3, None, F.cross_entropy),
        (nn.LogSoftmax(1), 3, F.nll_loss, F.cross_entropy),
        (nn.Identity(), 3, nn.MultiMarginLoss, F.multi_margin_loss),
        (nn.Identity(), 3, lambda z, y: F.cross_entropy(z, y), F.cross_entropy),
        (nn.Identity(), 1, None, binary),
        (nn.Sigmoid(), 1, None, binary),
        (nn.Sigmoid(), 1, nn.BCELoss(), binary),
        (nn.Identity(), 1, nn.BCEWithLogitsLoss, binary),
    ],
)
def test_a_classifier(head, width, criterion, loss):
    body, labels = mlp(6, 4, width), y % max(width, 2)
    module, names = nn.Sequential(*body, head), np.array(list("cab")[: max(width, 2)])
    net = skxai.wrap(module, criterion=criterion, classes=names)
    assert module.training
    assert net.module_[0].weight is not module[0].weight
    explainer = TracInExplainer(net).fit(X.astype(float), names[labels])
    close(explainer.transform(X, names[labels]), by_autograd(body, X, labels, loss))
    assert_array_equal(explainer.explain(X).labels, net.predict(X.astype(float)))


def test_a_regressor():
    module, numbers = mlp(6, 4, 1), X[:, :1]
    explainer = TracInExplainer(skxai.wrap(module, criterion=F.smooth_l1_loss))
    close(
        explainer.fit(X, numbers).transform(X, numbers),
        by_autograd(module, X, numbers, F.smooth_l1_loss),
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"criterion": nn.MultiMarginLoss}, {"criterion": F.smooth_l1_loss}],
)
def test_a_saved_net_names_only_what_is_public(options):
    saved = pickle.dumps(net := skxai.wrap(mlp(6, 3), **options))
    assert b"skxai.wrapped" in saved
    assert b"skxai._" not in saved
    assert_array_equal(pickle.loads(saved).predict(X), net.predict(X))


def test_several_labels():
    module, labels = mlp(6, 4, 3), (X[:, :3] > 0).astype(np.float32)
    net = skxai.wrap(module, criterion=nn.BCEWithLogitsLoss)
    explainer = TracInExplainer(net, target="output", output_index=1).fit(X, labels)
    logits, parameters = module(torch.tensor(X)), list(module.parameters())
    rows = zip(torch.tensor(X), torch.tensor(labels), strict=True)
    G = row_gradients(parameters, (net.criterion_(module(x), t) for x, t in rows))
    Q = row_gradients(parameters, (module(x)[1] for x in torch.tensor(X)))
    close(explainer.transform(X, np.ones(20)), -Q @ G.T)
    assert_array_equal(net.predict(X), logits > 0)


def test_errors_name_the_cause():
    for Explainer in InfluenceExplainer, KSDExplainer, skxai.LimeTabularExplainer:
        with pytest.raises(TypeError, match=r"Sequential.*skxai\.wrap"):
            Explainer(mlp(6, 3)).fit(X, y)
    with pytest.raises(ValueError, match="MSELoss is a regressor's"):
        skxai.wrap(mlp(6, 1), criterion=nn.MSELoss, classes=[0, 1])
    with pytest.raises(ValueError, match="scores 3 classes"):
        KSDExplainer(skxai.wrap(mlp(6, 3), classes=[0, 1])).fit(X, y % 2)
    explainer = InfluenceExplainer(skxai.wrap(mlp(6, 3)), n_subsets=3).fit(X, y)
    with pytest.raises(ValueError, match="max_epochs=0"):
        explainer.score(X)
    explainer.estimator.set_params(max_epochs=3, lr=0.5)
    assert explainer.fit(X, y).score(X) != 0


class Records(Dataset):
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, i):
        ids = self.ids[i].tolist()
        return {"input_ids": ids, "labels": ids[0] % 3, "text": f"message {i}"}


def test_a_dataset_of_dicts_with_labels():
    model, ids = bert_model(), np.random.default_rng(0).integers(1, 20, size=(12, 4))
    explainer = TracInExplainer(skxai.wrap(model)).fit(Records(ids))
    labels = ids[:, 0] % 3
    expected = by_autograd(
        model, ids, labels, lambda o, y: F.cross_entropy(o.logits, y)
    )
    close(explainer.transform({"input_ids": ids}, labels), expected)
    table = explainer.explain(Records(ids[:2])).to_frame()
    assert list(table["text"]) == [f"message {i}" for i in table["row"]]
    assert set(table["row_label"]) <= {"LABEL_0", "LABEL_1", "LABEL_2"}


@pytest.mark.parametrize("form", ["tuples", "unpadded"])
def test_tokens_with_their_mask(form):
    model, (ids, labels) = bert_model().eval(), tokens(8)
    own = [torch.tensor(row[row > 0]) for row in ids]
    pairs = zip(own, torch.tensor(labels), strict=True)
    G = row_gradients(
        model.parameters(), (model(x[None], labels=t).loss for x, t in pairs)
    )
    if form == "tuples":
        columns = [*map(torch.tensor, (ids, ids > 0, labels))]
        rows, queries = TensorDataset(*columns), TensorDataset(*columns[:2])
        with pytest.raises(TypeError, match=r"loader\.dataset"):
            TracInExplainer(skxai.wrap(model)).fit(DataLoader(rows))
    else:
        rows = queries = [{"input_ids": x, "attention_mask": x > 0} for x in own]
    net = skxai.wrap(model)
    explainer = TracInExplainer(net).fit(rows, None if form == "tuples" else labels)
    close(explainer.transform(queries, labels), G @ G.T)
    assert_array_equal(net.predict(queries), explainer.explain(queries).labels)


def test_a_wrapped_net_takes_frames_names_and_loader_settings():
    net, names = skxai.wrap(mlp(6, 3), classes=list("abc")), np.array(list("abc"))[y]
    expected = net.predict_proba(X)
    net.set_params(iterator_train__shuffle=True).fit(pd.DataFrame(X), names)
    for rows in pd.DataFrame(X, columns=list("uvwxyz")), X.tolist():
        assert_allclose(net.predict_proba(rows), expected)


def text_pipeline(kind, messages):
    words = ["[PAD]", "[END]", *sorted({w for text in messages for w in text.split()})]
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "[END]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = SMALL | {"vocab_size": len(words), "id2label": {0: "spam", 1: "ham"}}
    torch.manual_seed(0)
    if kind == "bert":
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
        config = hf.BertConfig(
            intermediate_size=8, max_position_embeddings=9, **options
        )
    else:  # which has no padding token
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="[END]")
        config = hf.GPT2Config(n_positions=9, bos_token_id=1, eos_token_id=1, **options)
    model = hf.AutoModelForSequenceClassification.from_config(config).eval()
    return hf.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_text_pipeline(kind):
    messages, labels = texts(16)
    messages = [" ".join(text.split()[: 2 + i % 5]) for i, text in enumerate(messages)]
    pipe = text_pipeline(kind, messages)
    before = copy.deepcopy(pipe.model.config.to_dict())
    model = skxai.wrap(pipe)
    own = pipe(messages)
    assert list(model.predict(messages)) == [each["label"] for each in own]
    assert_allclose(
        model.predict_proba(messages).max(1), [e["score"] for e in own], 1e-5
    )

    losses = (
        pipe.model(
            **pipe.tokenizer(text, return_tensors="pt"),
            labels=torch.tensor([int(label == "ham")]),
        ).loss
        for text, label in zip(messages, labels, strict=True)
    )
    G = row_gradients(pipe.model.parameters(), losses)
    explainer = TracInExplainer(model, batch_size=5).fit(pd.Series(messages), labels)
    close(explainer.transform(messages, labels), G @ G.T)
    close(pickle.loads(pickle.dumps(explainer)).transform(messages, labels), G @ G.T)
    assert b"skxai._" not in pickle.dumps(explainer)
    table = (
        InfluenceExplainer(model)
        .fit(messages, labels)
        .explain(["win " * 50])
        .to_frame()
    )
    assert list(table["text"]) == [messages[i] for i in table["row"]]
    assert pipe.model.config.to_dict() | {"problem_type": None} == before
    frame = pd.DataFrame({"label": labels, "id": range(16), "text": messages})
    assert_array_equal(model.predict_proba(frame), model.predict_proba(messages))
    with pytest.raises(ValueError, match="text_pair"):
        model.predict(frame.assign(sender="Ann"))
    with pytest.raises(ValueError, match="none missing"):
        model.predict([messages[0], None])


def test_text_lime_on_a_pipeline_that_truncates():
    messages = texts(16)[0]
    pipe, text = text_pipeline("bert", messages), " ".join(messages[:4])
    explainer = skxai.LimeTextExplainer(skxai.wrap(pipe), tokenizer=pipe.tokenizer)
    why = explainer.fit(messages).explain([text, " ".join(text.split()[:9])])
    assert why.tokens[0].tolist() == text.split()
    assert why.passage_length[0].tolist() == [1] * 9 + [0] * 19
    np.testing.assert_allclose(why.attribution[0][:9], why.attribution[1], atol=1e-6)


def test_an_image_pipeline_takes_pictures_of_any_size():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(256, size=(9 + i, 12, 3), dtype=np.uint8) for i in range(9)]
    pictures, labels = list(map(Image.fromarray, arrays)), np.arange(9) % 3
    # Early 5.x releases give the PIL processor the plain name.
    kind = getattr(hf, "ViTImageProcessorPil", None) or hf.ViTImageProcessor
    processor = kind(size={"height": 8, "width": 8})
    pipe = hf.pipeline(
        "image-classification",
        vit_model().eval(),
        image_processor=processor,
        device="cpu",
    )
    model = skxai.wrap(pipe)
    assert_allclose(
        model.predict_proba(pictures).max(1),
        [e[0]["score"] for e in pipe(pictures)],
        1e-5,
    )
    pixels = processor(pictures, return_tensors="np")["pixel_values"]
    explainer = TracInExplainer(model).fit(pictures, labels)
    close(
        explainer.transform(pictures, labels),
        by_autograd(
            pipe.model, pixels, labels, lambda o, y: F.cross_entropy(o.logits, y)
        ),
    )
    assert b"skxai._" not in pickle.dumps([explainer, model[0].transform(pictures)])
    why = explainer.explain(pictures[:2])
    assert (
        len(why.plot().figure.findobj(lambda artist: hasattr(artist, "set_data"))) > 2
    )
    assert len(why.to_frame())
    lime = skxai.LimeImageExplainer(model, n_samples=16).fit(pictures)
    found = lime.explain(pictures[7:]).attribution[1]
    expected = lime.fit(arrays).explain(arrays[8][None]).attribution[0]
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())
