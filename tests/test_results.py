import dataclasses
import pickle
import sys

import numpy as np
import pytest
from helpers import blobs, convnet, images, people, texts, train
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from skxai import KSDExplainer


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
