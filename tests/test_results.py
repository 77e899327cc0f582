import dataclasses
import pickle
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, convnet, images, people, texts, train
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skxai import (
    GraphInfluenceSelector,
    InfluenceExplainer,
    KSDExplainer,
    LimeTabularExplainer,
    PrototypeSelector,
)


def written(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.texts]


def text_explainer(X, y, **options):
    model = make_pipeline(CountVectorizer(), LogisticRegression())
    return KSDExplainer(model, **options).fit(X, y)


def test_frame_keeps_the_users_index_labels_and_rows():
    X, y = people()
    X = X.rename(columns={"age": "score"})
    explainer = KSDExplainer(HistGradientBoostingClassifier(max_iter=5), top_k=2)
    why = explainer.fit(X, y).explain(X[10:13])
    table, rows = why.to_frame(), why.indices.ravel()
    assert table["query"].tolist() == ["id10"] * 2 + ["id11"] * 2 + ["id12"] * 2
    assert table["rank"].tolist() == [1, 2] * 3
    assert_array_equal(table["row"], X.index[rows])
    assert_array_equal(table["row_label"], y[rows])
    assert_allclose(table["score"], why.scores.ravel())
    assert_allclose(table["score_raw"], X["score"].iloc[rows])
    assert table["town"].dtype == "category"
    assert "town" in written(why.plot(columns=["town"]))
    with pytest.raises(ValueError, match="no column 'city'"):
        why.plot(columns=["city"])


def test_rows_that_do_not_support_are_left_out():
    X, y = blobs()
    why = KSDExplainer(LogisticRegression()).fit(X, y).explain([X[0], X[0] + 20])
    assert why.scores[1].max() <= 0
    with pytest.warns(UserWarning, match="No training row supports 1"):
        assert set(why.to_frame()["query"]) == {0}
    for view in repr(why), why._repr_html_(), " ".join(written(why.plot())):
        assert view.count("no training row supports") == 1
    nothing = dataclasses.replace(why, scores=-np.abs(why.scores))
    with pytest.warns(UserWarning, match="No training row supports 2"):
        assert nothing.to_frame().empty


def test_text_stays_text():
    X, y = texts()
    X[0] = r"<script>x</script> $\nomacro{$ win cash"
    why = text_explainer(X, y).explain(X[:1])
    assert "<script>" not in why._repr_html_()
    assert "&lt;script&gt;" in why._repr_html_()
    assert X[0] in written(why.plot())
    assert why.to_frame()["text"].tolist() == [X[i] for i in why.indices[0]]


def test_result_holds_no_other_training_rows():
    X, y = texts()
    why = text_explainer(X, y, top_k=1).explain(X[:1])
    saved = pickle.dumps(why)
    assert sum(text.encode() in saved for text in X) <= 2


def test_image_grids():
    X, y = images()
    why = KSDExplainer(train(convnet(), X, y), top_k=3).fit(X, y).explain(X[:2])
    ax = plt.subplots()[1]
    assert why.plot(1, ax=ax) is ax
    drawn, source = ax.images[2].get_array(), X[why.indices[1, 1]].transpose(1, 2, 0)
    assert_allclose(drawn, (source - source.min()) / np.ptp(source), atol=1e-6)

    flat = X.reshape(60, -1)
    why = KSDExplainer(LogisticRegression(), top_k=1).fit(flat, y).explain(flat[:2])
    assert len(why.plot(image_shape=(3, 16, 4), channel_axis=0).images) == 4
    with pytest.raises(ValueError, match="channel_axis"):
        why.plot(image_shape=(3, 16, 4))


def test_missing_extra_gives_the_command(monkeypatch):
    why = text_explainer(*texts()).explain(["win cash"])
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "skxai\[plot\]"'):
        why.plot()
    monkeypatch.undo()


def drawn_boxes(ax):
    ax.figure.canvas.draw()
    return [text.get_window_extent() for text in ax.texts]


def assert_no_overlap(ax):
    for a, b in combinations(drawn_boxes(ax), 2):
        assert not a.padded(-0.3).overlaps(b.padded(-0.3))


def flat_model():
    flatten = FunctionTransformer(lambda X: X.reshape(len(X), -1))
    return make_pipeline(flatten, LogisticRegression())


def test_a_query_is_captioned_as_the_prediction():
    X, y = blobs()
    y = np.array(["cat", "dog", "eel"])[y]
    model = LogisticRegression(C=0.01).fit(X, y)
    explainer, proba = KSDExplainer(model).fit(X, y), model.predict_proba(X[:1])[0]
    best, worst = model.classes_[[proba.argmax(), proba.argmin()]]
    why, other = explainer.explain(X[:1]), explainer.explain(X[:1], worst)
    assert_allclose([*why.probabilities, *other.probabilities], np.sort(proba)[[2, 0]])
    assert other.predictions.tolist() == [best]
    for view in repr, type(why)._repr_html_, lambda why: " ".join(written(why.plot())):
        assert f"predicted {best}" in view(why)
        assert f"probability {proba.max():.0%}" in view(why)
        assert "predicted" not in view(other)
        assert f"the model predicts {best}" in view(other)
    svm = InfluenceExplainer(RidgeClassifier()).fit(X, y).explain(X[:1])
    assert svm.probabilities is None
    assert "probability" not in repr(svm)


@pytest.mark.parametrize("size", [None, (4, 3), (14, 1.5)])
def test_long_labels_do_not_overlap_in_any_axes(size):
    X, y = images()
    labels = np.array(["automobile", "W" * 30, "great white shark, man-eater " * 3])[y]
    pictures = KSDExplainer(flat_model(), top_k=4).fit(X, labels).explain(X[:2])
    words = KSDExplainer(LogisticRegression()).fit(X[:, 0, 0], labels)
    for why in pictures, words.explain(X[:2, 0, 0]):
        assert_no_overlap(why.plot(ax=size and plt.subplots(figsize=size)[1]))


@pytest.mark.parametrize(
    ("convert", "width"), [(pd.DataFrame, 30), (pl.DataFrame, 30), (np.asarray, 150)]
)
def test_tables_show_the_columns_that_matter(convert, width):
    X = np.random.default_rng(0).normal(size=(300, width))
    y = 2 * X[:, -3] + X[:, 17] > 0
    rows = convert(pd.DataFrame(X).add_prefix("x"))
    model = LogisticRegression().fit(rows, y)
    why = KSDExplainer(model).fit(rows, y).explain(rows[:1])
    selector = PrototypeSelector(4, estimator=model).fit(rows, y)
    for result in why, pickle.loads(pickle.dumps(why)), selector:
        header = [text for text in written(result.plot()) if text.startswith("x")]
        assert header[:2] == [f"x{width - 3}", "x17"]
    assert f"x{width - 3}=" in repr(why)
    assert b"LogisticRegression" not in pickle.dumps(why)
    assert b"skxai._" not in pickle.dumps(why)


def test_columns_are_ranked_only_when_shown_and_survive_a_strict_model():
    X, y = blobs()
    calls = []

    def check(rows):
        calls.append(len(rows))
        if not np.isin(rows.sum(axis=1), X.sum(axis=1)).all():
            raise ValueError("not a real row")
        return rows

    model = make_pipeline(FunctionTransformer(check), LogisticRegression())
    explainer = KSDExplainer(model).fit(X, y)
    calls.clear()
    why = explainer.explain(X[:1])
    assert calls == [1]
    assert "x0=" in repr(why)


def test_long_messages_wrap_whole():
    X, y = texts()
    X[0] = " ".join(f"word{i}" for i in range(60)) + " win cash"
    ax = text_explainer(X, y).explain(X[:1]).plot()
    shown = next(text for text in written(ax) if text.startswith("word0 word1"))
    assert shown.split() == X[0].split()
    assert shown.count("\n") >= 4
    assert_no_overlap(ax)


@pytest.mark.parametrize("shape", [(40, 1), (40, 3), (10, 4), (3, 40), (64, 9)])
def test_sequences_are_drawn_as_lines(shape):
    X = np.random.default_rng(0).normal(size=(60, *shape))
    why = KSDExplainer(flat_model(), top_k=2).fit(X, np.arange(60) % 2).explain(X[:1])
    ax, channels = why.plot(), X[0].T if shape[0] > shape[1] else X[0]
    assert not ax.images
    assert len(ax.lines) == 3 * len(channels)
    for line, channel in zip(ax.lines, channels, strict=False):
        # The y axis points down.
        assert np.corrcoef(line.get_ydata(), channel)[0, 1] == pytest.approx(-1)
    assert why._repr_html_().count("<polyline") == len(ax.lines)
    assert len(why.plot(image_shape=shape).images) == 3


def test_the_notebook_view_shows_images():
    X, y = images()
    why = KSDExplainer(flat_model(), top_k=2).fit(X, y).explain(X[:1])
    assert why._repr_html_().count("<img") == 3


@pytest.mark.parametrize("Selector", [PrototypeSelector, GraphInfluenceSelector])
def test_a_selectors_table_counts_the_rows_nearest_to_each_pick(Selector):
    X, y = blobs()
    frame = pd.DataFrame(X, [f"id{i}" for i in range(len(X))], ["share", *"bcdef"])
    selector = Selector(5, scale=False).fit(frame, y)
    table = selector.to_frame()
    picks = table[table["role"] != "criticism"]
    nearest = cdist(X, frame.loc[picks["row"]]).argmin(axis=1)
    assert_array_equal(picks["n_rows"], np.bincount(nearest))
    assert table["n_rows"].sum() == len(X)
    assert_array_equal(table["share_raw"], frame["share"][table["row"]])
    assert_array_equal(table["row_label"], pd.Series(y, frame.index)[table["row"]])
    assert any(f"{picks['n_rows'][0]} row" in t for t in written(selector.plot()))


def test_other_fonts_supply_missing_characters():
    # Of matplotlib's own fonts only STIX has it, and a missing glyph would warn.
    X, y = blobs()
    frame = pd.DataFrame(X).add_prefix("⌖")
    model = LogisticRegression().fit(frame, np.array(["⌖a", "⌖b", "⌖c"])[y])
    lime = LimeTabularExplainer(model, n_samples=100).fit(frame).explain(frame[:1])
    examples = PrototypeSelector(3).fit(frame, model.predict(frame))
    for ax in lime.plot(), lime.plot(kind="summary"), examples.plot():
        assert any("⌖" in text for text in [*written(ax), ax.get_xlabel()])
