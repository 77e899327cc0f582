"""LimeTextExplainer against lime and shap, on SMS spam and on film reviews."""

from functools import cache, partial

import numpy as np
import torch
from common import main, memory, sms_spam, timed
from lime import lime_text
from scipy.special import softmax
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import skxai
from skxai import LimeTextExplainer
from skxai._utils.words import find_spans
from skxai.metrics import deletion_gap, explanation_distance

N_TRAIN = 4000
# Written by a language model for this benchmark, before any method was run on them.
REVIEWS = [
    "The plot is thin, but the two leads are so charming that I never once cared.",
    "A handsome production that is not half as clever as it thinks it is.",
    "I expected a dull sequel and got a funny, tender film about growing old.",
    "Despite a strong opening, the story soon drowns in noise and lazy jokes.",
]


@memory.cache
def bigram_mlp(data):
    X, y = sms_spam(data)
    steps = (
        TfidfVectorizer(ngram_range=(1, 2), min_df=2),
        MLPClassifier(64, max_iter=15, tol=1e-2, n_iter_no_change=3, random_state=0),
    )
    return make_pipeline(*steps).fit(X[:N_TRAIN], y[:N_TRAIN])


def messages(data, n=50):
    """Return the first `n` held-out messages of each class."""
    X, y = (part[N_TRAIN:] for part in sms_spam(data))
    return [text for label in np.unique(y) for text in X[y == label][:n]]


@cache
def distilbert():
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return transformers.pipeline("text-classification", name, device="cpu")


@torch.inference_mode()
def sentiment(texts):
    """The fastest function that we could give the peers: batches of like length."""
    tokenizer, net = distilbert().tokenizer, distilbert().model
    tokens = tokenizer(list(texts))["input_ids"]
    order, logits = np.argsort([len(ids) for ids in tokens]), np.empty((len(texts), 2))
    for rows in np.array_split(order, -(-len(texts) // 64)):
        batch = tokenizer.pad({"input_ids": [tokens[i] for i in rows]})
        logits[rows] = net(**batch.convert_to_tensors("pt")).logits.numpy()
    return softmax(logits, axis=1)


def function_of(model):
    return sentiment if model == "DistilBERT" else model.predict_proba


def on_words(text, starts, values):
    """Sum the values of a peer's tokens over the words of the deletion gap."""
    ends = find_spans(text)[:, 1]
    return np.bincount(ends.searchsorted(starts, "right"), values, len(ends) + 1)[:-1]


def lime_words(model, text, seed=0):
    """lime's defaults, but with every word reported, which is also its fastest."""
    predict = function_of(model)
    label = predict([text]).argmax()
    explainer = lime_text.LimeTextExplainer(feature_selection="none", random_state=seed)
    found = explainer.explain_instance(text, predict, [label], num_features=len(text))
    index = found.domain_mapper.indexed_string
    pairs = [
        (start, value)
        for word, value in found.local_exp[label]
        for start in index.string_position(word)
    ]
    return on_words(text, *zip(*pairs, strict=True))


def shap_words(model, text, log_odds):
    """shap's Partition explainer. It removes words, as the deletion gap does."""
    import shap

    predict = function_of(model)
    label = predict([text]).argmax()

    def output(texts):
        proba = predict(list(texts)).clip(1e-300)
        odds = np.log(proba[:, label] / proba[:, 1 - label])
        return odds if log_odds else proba[:, label]

    np.random.seed(0)  # noqa: NPY002
    masker = shap.maskers.Text(r"\W+", mask_token=" ")
    found = shap.PartitionExplainer(output, masker)([text], batch_size=64, silent=True)
    starts = np.cumsum([0, *map(len, found.data[0])])[:-1]
    return on_words(text, starts, found.values[0])


@memory.cache
def peer(method, model, text, setting):
    """The peers' attributions are cached, so that a run can be resumed."""
    return {"lime": lime_words, "shap": shap_words}[method](model, text, setting)


def cases(data):
    """Yield a name, the model as skxai and the peers get it, and the queries."""
    has_words = (text for text in messages(data) if len(find_spans(text)) > 1)
    yield "SMS, bigram MLP", bigram_mlp(data), bigram_mlp(data), list(has_words)
    yield "Reviews, DistilBERT", skxai.wrap(distilbert()), "DistilBERT", REVIEWS


def linear(data):
    """Attributions against a logistic regression's own weights on word counts"""
    X, y = sms_spam(data)
    model = make_pipeline(CountVectorizer(), LogisticRegression())
    model.fit(X[:N_TRAIN], y[:N_TRAIN])
    why = LimeTextExplainer(model).fit(X[:N_TRAIN]).explain(X[N_TRAIN:], "spam")
    tokens, found = np.concatenate(why.tokens), np.concatenate(why.attribution)
    weights = model[0].transform(tokens) @ model[1].coef_[0]
    yield {
        "texts": len(why),
        "words": len(tokens),
        "largest weight": abs(weights).max(),
        "largest error": abs(found - weights).max(),
    }


def speed(data):
    """Each side's defaults: at most 512 model calls a text, against lime's 5,000"""
    X = sms_spam(data)[0][:N_TRAIN]
    for name, model, plain, queries in cases(data):
        queries, repeats = (
            (queries[:2], 1) if plain == "DistilBERT" else (queries[::4], 3)
        )
        fit, explainer = timed(partial(LimeTextExplainer(model).fit, X), 1)
        ours = timed(partial(explainer.explain, queries), repeats)[0]
        theirs = timed(lambda: [lime_words(plain, text) for text in queries], repeats)[
            0
        ]
        yield {
            "case": name,
            "fit s": fit,
            "skxai ms a text": 1000 * ours / len(queries),
            "lime": 1000 * theirs / len(queries),
            "times as fast": theirs / ours,
        }


def quality(data):
    """The deletion gap, and the mean scale-free distance between two seeds"""
    for name, model, plain, X in cases(data):
        explainers = (LimeTextExplainer(model, random_state=seed) for seed in (0, 1))
        runs = {
            "skxai": [each.fit(X).explain(X).attribution for each in explainers],
            "lime": [[peer("lime", plain, t, seed) for t in X] for seed in (0, 1)],
            "shap, probability": [[peer("shap", plain, t, False) for t in X]],
            "shap, log-odds": [[peer("shap", plain, t, True) for t in X]],
        }
        for method, found in runs.items():
            gaps = [deletion_gap(model, X, attributions) for attributions in found]
            distances = [
                explanation_distance([a], [b], scale_free=True)
                for a, b in zip(found[0], found[-1], strict=True)
            ]
            yield {
                "case": name,
                "method": method,
                "deletion gap": np.mean(gaps),
                "between seeds": np.mean(distances) if len(found) > 1 else None,
            }


def long_texts(data):
    """Messages joined into one document, with the bigram MLP"""
    words, model = " ".join(sms_spam(data)[0]).split(), bigram_mlp(data)
    for n in 100, 1000, 10_000:
        X = [" ".join(words[:n])]
        seconds, why = timed(partial(LimeTextExplainer(model).fit(X).explain, X), 1)
        yield {
            "words": len(why.tokens[0]),
            "seconds": seconds,
            "examined alone": (why.passage_length[0] == 1).sum(),
        }


if __name__ == "__main__":
    main(linear, speed, quality, long_texts)
