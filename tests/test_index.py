"""The index of a net's gradients, against scoring every row."""

import pickle

import joblib
import numpy as np
import pytest
import torch
from architectures import bert, close, lstm
from helpers import train
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from skorch import NeuralNetClassifier
from torch import nn

from skxai import InfluenceExplainer, TracInExplainer
from skxai._influence import index, sketch
from skxai._models.torch.running import Runner
from skxai.callbacks import RecordCheckpoints

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*no better than chance", "ignore::sklearn.exceptions.ConvergenceWarning"
)
pixels, digits = load_digits(return_X_y=True)
pixels = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
X, y, queries = pixels[:600], digits[:600], pixels[600:640]


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(288, 40),
        nn.ReLU(),
        nn.Linear(40, 10),
    )
    return train(module, X, y, lr=0.01, max_epochs=4, callbacks=[RecordCheckpoints(2)])


@pytest.fixture
def rows_run(monkeypatch):
    """The sizes of the batches that go through any net."""
    sizes, run = [], Runner.run

    def counted(self, batch, *watchers):
        sizes.append(batch.size)
        return run(self, batch, *watchers)

    monkeypatch.setattr(Runner, "run", counted)
    return sizes


def check_against_transform(explainer, queries, least_recall=0.98):
    why, scores = explainer.explain(queries), explainer.transform(queries)
    for indices, found, sign in [
        (why.indices, why.scores, 1),
        (why.opposing_indices, why.opposing_scores, -1),
    ]:
        close(found, np.take_along_axis(scores, indices, axis=1))
        assert (np.diff(sign * found) <= 0).all()
        best = np.argsort(-sign * scores)[:, :5]
        assert np.mean(list(map(np.isin, best, indices))) >= least_recall


@pytest.mark.parametrize("Explainer", [InfluenceExplainer, TracInExplainer])
def test_the_shortlist_is_short_and_holds_the_top_rows(net, Explainer, rows_run):
    explainer = Explainer(net).fit(X, y)
    check_against_transform(explainer, queries)
    rows_run.clear()
    alone = explainer.explain(queries[7:8])
    assert sum(rows_run) < 150
    assert_array_equal(alone.indices[0], explainer.explain(queries).indices[7])


def test_without_an_index_every_row_is_scored(net, rows_run):
    explainer = InfluenceExplainer(net, index=False).fit(X, y)
    rows_run.clear()
    explainer.explain(queries[:1])
    assert sum(rows_run) > 600


@pytest.mark.parametrize("Explainer", [InfluenceExplainer, TracInExplainer])
@pytest.mark.parametrize("make", [bert, lstm])
def test_projected_and_untapped_layers(make, Explainer, monkeypatch):
    monkeypatch.setattr(sketch, "_WIDTHS", [251])
    monkeypatch.setattr(index, "_MAX_LISTED", 0)  # which leaves more to a second round
    monkeypatch.setattr(sketch, "_SIDES", [8])
    monkeypatch.setattr(sketch, "_PROJECTED_PER_BUCKET", 1)
    ids = np.random.default_rng(0).integers(1, 20, size=(210, 5))
    torch.manual_seed(0)
    net = train(make(), ids[:200], ids[:200, 0] % 3, lr=0.01, max_epochs=3)
    explainer = Explainer(net, index=True).fit(ids[:200], ids[:200, 0] % 3)
    check_against_transform(explainer, ids[200:])


def test_an_exact_curvature_with_weights_and_held_out_rows():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 10))
    net = NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, verbose=0).fit(
        X, y
    )
    weights = np.random.default_rng(0).random(600)
    check_against_transform(InfluenceExplainer(net).fit(X, y, weights), queries)


def test_an_mlp_beyond_working_memory_gets_an_index():
    flat = X.reshape(600, -1)
    model = MLPClassifier((40,), max_iter=30, random_state=0).fit(flat, y)
    assert InfluenceExplainer(model).fit(flat, y)._engine.index is None
    with config_context(working_memory=0.5):
        explainer = InfluenceExplainer(model).fit(flat, y)
        assert explainer._engine.index is not None
        check_against_transform(explainer, queries.reshape(40, -1))


@pytest.mark.parametrize("Explainer", [InfluenceExplainer, TracInExplainer])
def test_a_saved_index_is_mapped_and_not_built_again(
    net, Explainer, rows_run, tmp_path
):
    explainer = Explainer(net).fit(X, y)
    expected = explainer.explain(queries)
    joblib.dump(explainer, tmp_path / "explainer.joblib")
    assert b"skxai._" not in pickle.dumps(explainer)
    rows_run.clear()
    loaded = joblib.load(tmp_path / "explainer.joblib", mmap_mode="r")
    assert sum(rows_run) < 200
    for each in loaded, pickle.loads(pickle.dumps(loaded)):
        assert_array_equal(each.explain(queries).indices, expected.indices)
        close(each.explain(queries).scores, expected.scores)
    assert loaded.fit(X[:520], y[:520]).explain(queries).indices.max() < 520


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_workers_build_the_same_index(net, backend, capsys):
    expected = InfluenceExplainer(net).fit(X, y).explain(queries)
    with joblib.parallel_config(backend):
        explainer = InfluenceExplainer(net, n_jobs=2, batch_size=50, verbose=1)
        found = explainer.fit(X, y).explain(queries)
    assert "index: 100%" in capsys.readouterr().err
    assert_array_equal(found.indices, expected.indices)


def test_more_rows_wanted_than_there_are(net):
    explainer = TracInExplainer(net, index=True, top_k=50).fit(X[:9], y[:9])
    assert_array_equal(
        explainer.explain(queries).indices, np.argsort(-explainer.transform(queries))
    )


def test_an_index_that_cannot_be_had_is_refused(net):
    with pytest.raises(ValueError, match="index=True needs"):
        InfluenceExplainer(net, solver="cg", index=True).fit(X[:20], y[:20])


def test_sparse_rows_are_scored_without_an_index():
    rows = sparse.random(600, 3000, 0.01, "csr", random_state=0)
    labels = np.arange(600) % 2
    with config_context(working_memory=1):
        explainer = TracInExplainer(LogisticRegression()).fit(rows, labels)
    assert len(pickle.dumps(explainer)) < 600 * 1024
