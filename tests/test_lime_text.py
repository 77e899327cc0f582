"""LimeTextExplainer, against models with known answers, and the shared contract."""

import io
import pickle
import re
import tracemalloc
from html.parser import HTMLParser
from itertools import product

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from explainers import assert_close, logistic
from helpers import texts
from lime import lime_text
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import skxai
from skxai import LimeTextExplainer
from skxai.metrics import deletion_gap, explanation_distance

X, y = texts()
LINEAR = make_pipeline(CountVectorizer(), logistic()).fit(X, y)
CURVED = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), logistic()).fit(X, y)
WEIGHTS = dict(zip(LINEAR[0].get_feature_names_out(), LINEAR[1].coef_[0], strict=True))
QUERIES = [X[0], f"{X[1]}, {X[2].upper()}! {X[1]}?", "Win unseen cash", "mum", "", "?!"]


def explain(model, queries, y=None, **options):
    return LimeTextExplainer(model, **options).fit(queries).explain(queries, y)


def asked(text, **options):
    """Return the result, and the batches that followed the query's prediction."""
    batches = []

    def model(batch):
        batches.append(list(batch))
        return [len(sample) ** 0.5 for sample in batch]

    explainer = LimeTextExplainer(model, **options).fit([text])
    batches.clear()
    return explainer.explain([text]), batches[1:]


def document(n_sentences, planted=()):
    """Sentences of ten dull words, of which some start with a telling one."""
    rng = np.random.default_rng(0)
    words = np.array([f"word{i}" for i in range(40)])[rng.choice(40, (n_sentences, 10))]
    for sentence, word in planted:
        words[sentence, 0] = word
    return " ".join(" ".join(sentence) + "." for sentence in words)


@pytest.mark.parametrize(
    ("final", "labels", "weights"),
    [
        (logistic(), y, lambda model: model.coef_[0]),
        (MultinomialNB(), y, lambda model: np.diff(model.feature_log_prob_.T).ravel()),
        (Ridge(), y == "spam", lambda model: model.coef_),
    ],
)
def test_a_linear_model_on_counts_gives_its_own_weights(final, labels, weights):
    model = make_pipeline(CountVectorizer(), final).fit(X, labels)
    own = dict(zip(model[0].get_feature_names_out(), weights(final), strict=True))
    queries = [*QUERIES, " ".join(X[:40])]
    explainer = LimeTextExplainer(model).fit(X)
    why = explainer.explain(queries, "spam")
    for text, tokens, found in zip(queries, why.tokens, why.attribution, strict=True):
        assert tokens.tolist() == re.findall(r"\w+", text)
        assert_allclose(found, [own.get(word.lower(), 0) for word in tokens], atol=1e-7)

    found = explainer.transform([f"{X[0]} unseen {X[0]}", ""], "spam")
    assert sparse.issparse(found)
    assert_array_equal(explainer.get_feature_names_out(), list(own))
    counts = model[0].transform([f"{X[0]} {X[0]}", ""]).toarray()
    assert_allclose(found.toarray(), counts * weights(final), atol=1e-7)


def test_the_predicted_class_is_explained_by_default():
    why, spam = explain(LINEAR, X[:6]), explain(LINEAR, X[:6], "spam")
    assert_array_equal(why.labels, LINEAR.predict(X[:6]))
    signs = np.where(why.labels == "spam", 1, -1)
    assert len(set(signs)) == 2
    assert_close(why.attribution, signs[:, None] * spam.attribution)
    assert_close(spam.intercept, LINEAR[1].intercept_.repeat(6))


def test_a_short_text_gets_every_subset_once_and_the_exact_fit():
    why, batches = asked("One, two  - three!", kernel_width=0.5)
    masks = np.array(list(product([0, 1], repeat=3)))
    samples = [f"{'One' * a}, {'two' * b}  - {'three' * c}!" for a, b, c in masks]
    assert len(batches) == 1
    assert sorted(batches[0]) == sorted(samples)
    root = np.exp(-0.5 * (1 - np.sqrt(masks.mean(axis=1))) ** 2 / 0.5**2)
    design = root[:, None] * np.column_stack([masks, np.ones(8)])
    outputs = root * np.sqrt([len(sample) for sample in samples])
    expected = np.linalg.lstsq(design, outputs, rcond=None)[0]
    assert_close([*why.attribution[0], why.intercept[0]], expected)
    assert not why.std_error[0].any()


def test_repeated_samples_are_asked_once_in_batches():
    batches = asked("哈" * 16, batch_size=4)[1]
    samples = [sample for batch in batches for sample in batch]
    assert len(set(samples)) == len(samples) > max(map(len, batches)) == 4


def test_classic_settings_agree_with_lime():
    text = f"{X[0]} {X[1]}"
    peer = lime_text.LimeTextExplainer(bow=False, mask_string="?", random_state=0)
    found = peer.explain_instance(text, CURVED.predict_proba, num_features=99)
    expected = [weight for _, weight in sorted(found.local_exp[1])]
    why = explain(CURVED, [text], "spam", output="probability", kernel_width=0.354)
    # lime also draws samples with few words, where this model is flatter.
    assert_close(why.attribution[0], expected, 0.15)
    assert np.corrcoef(why.attribution[0], expected)[0, 1] > 0.995


def test_standard_errors_match_the_spread_between_seeds():
    def model(batch):
        return expit(3 * LINEAR.decision_function(batch))

    runs = [explain(model, [" ".join(X[:5])], random_state=seed) for seed in range(12)]
    spread = np.std([why.attribution for why in runs], axis=0, ddof=1).mean()
    assert 0.7 < np.mean([why.std_error for why in runs]) / spread < 1.4


@pytest.mark.parametrize(
    "words",
    [
        "Don't|pay|3|50|x_y",
        "l\u2019été|cafe\u0301|Ünï|привет|مرحبا",
        "हिन्दी|भाषा|한국어",
        "👍🏽|👨‍👩‍👧|🇫🇷|❤️|1️⃣",
    ],
)
def test_default_words(words):
    words = words.split("|")
    assert asked("(" + ", ".join(words) + ")…")[0].tokens[0].tolist() == words
    assert asked(" - ".join(words))[0].tokens[0].tolist() == words


def test_scripts_without_spaces_are_cut_into_characters():
    def model(batch):
        return [3 * text.count("好") - text.count("😡") for text in batch]

    why = explain(model, ["这iPhone很好😡😡。", "コーヒーが好き", "น้ำดี"])
    assert why.tokens[0].tolist() == ["这", "iPhone", "很", "好", "😡", "😡"]
    assert_allclose(why.attribution[0], [0, 0, 0, 3, -1, -1], atol=1e-8)
    assert why.tokens[1].tolist() == ["コーヒー", "が", "好", "き"]
    assert why.tokens[2].tolist() == ["น้", "ำ", "ดี"]


def test_removing_an_emoji_does_not_join_its_neighbours():
    found = explain(LINEAR, ["win🎉🎉cash"], "spam").attribution[0]
    assert_allclose(found, [WEIGHTS["win"], 0, 0, WEIGHTS["cash"]], atol=1e-8)


@pytest.mark.parametrize(
    ("tokenizer", "spans"),
    [
        (r"\S+", [[0, 3], [4, 7], [8, 13]]),
        (str.split, [[0, 3], [4, 7], [8, 13]]),
        (lambda text: ["he", "said"], [[4, 6], [8, 12]]),
        (lambda text: ["t", "he", "he", ",", "sa", "id"], None),
    ],
)
def test_the_users_tokenizer(tokenizer, spans):
    found = asked("The he, SAID.", tokenizer=tokenizer)[0].spans[0].tolist()
    assert found == (spans or [[0, 1], [1, 3], [4, 6], [6, 7], [8, 10], [10, 12]])


def test_replacements():
    samples = asked("a, b", replacement="[MASK]")[1][0]
    assert set(samples) == {"a, b", "[MASK], b", "a, [MASK]", "[MASK], [MASK]"}
    why = explain(
        LINEAR, ["win cash"], "spam", replacement=lambda w: w.replace("win", "mum")
    )
    assert_allclose(why.attribution[0], [WEIGHTS["win"] - WEIGHTS["mum"], 0])


def test_a_long_text_goes_from_sentences_to_words_in_bounded_memory():
    planted = [(3, "win"), (500, "mum"), (998, "cash")]
    text, calls = document(1000, planted), []

    def model(batch):
        calls.append(len(batch))
        return [
            t.count("win") - 2 * t.count("mum") + 3 * t.count("cash") for t in batch
        ]

    tracemalloc.start()
    why = explain(model, [text], n_samples=512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 512 * len(text) / 4
    assert sum(calls) < 530
    expected = np.zeros(10_000)
    expected[[30, 5000, 9980]] = 1, -2, 3
    assert_allclose(why.attribution[0], expected, atol=1e-7)
    assert (why.passage_length[0][[30, 5000, 9980]] == 1).all()
    assert len(why._repr_html_()) < 20_000
    assert len(why.plot().texts) < 250


def test_a_passages_words_share_its_effect_until_the_budget_reaches_them():
    text = document(30)
    own = np.array([WEIGHTS[word] for word in re.findall(r"\w+", text)])
    why = explain(LINEAR, [text], "spam", n_samples=200)
    found, alone = why.attribution[0], why.passage_length[0] == 1
    assert 0 < alone.sum() < 100
    assert_close(found[alone], own[alone], 1e-6)
    assert_close(*(x.reshape(30, 10).sum(axis=1) for x in (found, own)), 1e-6)


@pytest.mark.parametrize("last", [logistic(), DecisionTreeClassifier(random_state=0)])
def test_unknown_last_words_are_no_truncation(last):
    model = make_pipeline(CountVectorizer(ngram_range=(1, 2)), last)
    model.fit(["not good", "very good", "good", "not bad", "bad"], [0, 1, 1, 1, 0])
    text = "we all sat down and thought it was not good at any point said Ann"
    assert explain(model, [text + " to a friend of hers"]).passage_length[0].all()


def test_a_kernel_that_leaves_one_sample_claims_no_fit():
    why = explain(LINEAR, QUERIES[:1], kernel_width=1e-3)
    assert np.isinf(why.std_error[0]).all()
    assert why.r2[0] == 0


def test_words_beyond_a_models_truncation_get_nothing():
    def model(batch):
        return LINEAR.predict_proba([" ".join(text.split()[:45]) for text in batch])

    text = document(20, [(1, "win"), (6, "cash")])
    why = explain(model, [text], 1)
    expected = [WEIGHTS[word] for word in why.tokens[0][:45]] + [0] * 155
    assert_close(why.attribution[0], expected, 1e-6)
    assert "only the first 45 of the 200 words" in why._repr_html_()


@pytest.mark.parametrize(
    "convert", [tuple, np.array, lambda X: np.array(X, object), pd.Series, pl.Series]
)
def test_texts_reach_the_model_in_their_container(convert):
    def model(batch):
        assert isinstance(batch, list if convert is tuple else type(convert(X)))
        return CURVED.predict_proba(list(batch))

    found, expected = (
        explain(*pair, replacement="a_long_replacement")
        for pair in ((model, convert(QUERIES)), (CURVED, QUERIES))
    )
    assert_allclose(explanation_distance(found, expected), 0, atol=1e-20)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.set_axis(table.index[::-1]).astype({"body": "category"}),
        lambda table: pl.DataFrame(table.to_dict("list")),
    ],
)
def test_a_tables_other_columns_are_held_fixed(convert):
    table = convert(pd.DataFrame({"size": np.arange(90.0) % 3, "body": X}))
    steps = make_column_transformer(
        (CountVectorizer(), "body"), remainder=FunctionTransformer(np.asarray)
    )
    model = make_pipeline(steps, logistic()).fit(table, y)
    explainer = LimeTextExplainer(model, text_column="body").fit(table)
    why = explainer.explain(table[:3], "spam")
    coef = model[1].coef_[0]
    assert_close(why.intercept, model[1].intercept_ + coef[-1] * np.arange(3), 1e-6)
    assert deletion_gap(model, table[:3], explainer.explain(table[:3])) > 0.1
    with pytest.raises(ValueError, match="text_column"):
        LimeTextExplainer(model).fit(table)


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_batches_workers_and_company_change_nothing(backend):
    expected = LimeTextExplainer(CURVED).fit(X).transform(QUERIES)[1:]
    explainer = LimeTextExplainer(CURVED, n_jobs=2, batch_size=200).fit(X)
    with joblib.parallel_config(backend):
        assert_close(explainer.transform(QUERIES[1:]).toarray(), expected.toarray())


def test_a_fitted_model_is_kept_and_an_unfitted_one_is_trained():
    before, model = joblib.hash(CURVED), clone(CURVED)
    kept = clone(LimeTextExplainer(CURVED)).fit(X, y[::-1]).transform(X[:2])
    assert_close(LimeTextExplainer(model).fit(X, y).transform(X[:2]).data, kept.data)
    assert joblib.hash(CURVED) == before
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.raises(NotFittedError):
        LimeTextExplainer(CURVED).explain(X)


def test_a_search_and_a_pipeline():
    steps = FunctionTransformer(np.char.lower), LimeTextExplainer(CURVED)
    grid = {"limetextexplainer__kernel_width": [1e-3, "auto"]}
    queries = pd.Series([text.upper() for text in X[:4]], list("abcd")).to_numpy(str)
    search = GridSearchCV(make_pipeline(*steps), grid, cv=2).fit(queries)
    assert list(search.best_params_.values()) == ["auto"]
    why = skxai.explain(search, queries)
    assert why.queries is queries
    assert search.score(queries) == deletion_gap(CURVED, X[:4], why) > 0.1


def test_the_deletion_gap_of_two_words():
    proba = LINEAR.predict_proba(["win", "mum"])[:, 1]
    # One word is gone from 30% to 70%. Before and after, both orders agree.
    expected = 5 / 9 * (proba[0] - proba[1])
    found = deletion_gap(LINEAR, ["win mum"], [[1, -1]], "spam")
    assert found == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"\[2\] words"):
        deletion_gap(LINEAR, ["win mum"], [[1, -1, 0]])


def test_output_index():
    tags = np.column_stack([np.arange(90) % 2, y == "spam"])
    model = make_pipeline(CountVectorizer(), MultiOutputClassifier(logistic()))
    why = explain(model.fit(X, tags), X[:2], 1, output_index=1)
    assert_close(why.attribution, explain(LINEAR, X[:2], "spam").attribution, 1e-6)
    with pytest.raises(ValueError, match="output_index"):
        explain(model, X[:2])


def test_class_names():
    explainer = LimeTextExplainer(LINEAR.predict_proba, class_names={1: "b", 0: "a"})
    why = explainer.fit(X).explain(["win", "mum"])
    assert why.labels.tolist() == ["b", "a"]
    assert explainer.explain(X[:2], "a").labels.tolist() == ["a", "a"]
    assert deletion_gap(LINEAR.predict_proba, X[:2], explainer.explain(X[:2])) > 0.1
    twins = explain(LINEAR.predict_proba, ["win"], class_names=["crane", "crane"])
    assert twins.labels.tolist() == ["crane (1)"]
    assert "text 0: evidence for class 1" in repr(
        explain(LINEAR.predict_proba, ["win"])
    )


def test_saving_names_only_public_classes():
    class Public(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("skxai")
            return super().find_class(module, name)

    explainer = LimeTextExplainer(CURVED, random_state=None).fit(X)
    why = explainer.explain(QUERIES)
    loaded, shown = Public(io.BytesIO(pickle.dumps((explainer, why)))).load()
    assert not (loaded.transform(QUERIES) != explainer.transform(QUERIES)).nnz
    pd.testing.assert_frame_equal(shown.to_frame(), why.to_frame())


def test_frames_keep_the_index_and_name_the_words():
    queries = pd.Series(["mum, win win", ""], ["a", "b"])
    explainer = LimeTextExplainer(LINEAR).set_output(transform="pandas").fit(X)
    table = explainer.transform(queries, "spam")
    assert table["win"].iloc[0] == pytest.approx(2 * WEIGHTS["win"])
    if not sklearn.__version__.startswith("1.7."):  # which keeps only a frame's index
        assert table.index.tolist() == ["a", "b"]
    lines = explainer.explain(queries, "spam").to_frame().set_index("position")
    assert lines.loc[0, ["query", "label", "token"]].tolist() == ["a", "spam", "mum"]


def test_memory_spares_calls_and_progress_shows(tmp_path, capsys):
    for width in 1, 2:
        explain(CURVED, X[:2], memory=tmp_path, kernel_width=width, verbose=1)
        assert len(list(tmp_path.rglob("output.pkl"))) == 2
    assert re.search("(?s)words: 100%.*texts: 100%", capsys.readouterr().err)


def test_views_show_the_text_as_it_is():
    text = '<script>win("&amp;")</script> $\\cash_{$ 好\n\tmum 🎉 \x00'
    why = explain(LINEAR, [text, "", "مرحبا win"])
    tags, data, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = data.append
    parser.feed(why._repr_html_())
    assert tags == {"div", "p", "span"}
    assert text in "".join(data)

    ax = why.plot()
    ax.figure.canvas.draw()
    tinted = {item.get_text() for item in ax.texts if item.get_bbox_patch()}
    assert {"win", "mum"} <= tinted
    assert "script" not in tinted
    assert "mum" in repr(why)
    why.plot(kind="bar").figure.canvas.draw()


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        ("win cash", {}, "single string"),
        ([], {}, "no rows"),
        (["win", None], {}, "row 1 holds None"),
        (pd.Series(["win", np.nan]), {}, "row 1 holds nan"),
        ([b"win"], {}, "Decode bytes"),
        (LINEAR[0].transform(X), {}, "inside the model"),
        (X, {"tokenizer": lambda text: ["stem"]}, "does not come next"),
        (X, {"replacement": len}, "to a string"),
        (X, {"n_samples": 4}, "too few"),
        (X, {"class_names": ["a", "b"]}, "labels of its own"),
    ],
)
def test_errors_name_the_cause(queries, options, message):
    with pytest.raises(ValueError, match=message):
        explain(LINEAR, queries, **options)
