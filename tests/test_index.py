"""The index of a net's gradients, against scoring every row."""

import copy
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
    monkeypatch.setattr(sketch, "_BUDGETS", [251])
    monkeypatch.setattr(index, "_MAX_LISTED", 0)  # which leaves more to a second round
    monkeypatch.setattr(sketch, "_SIDES", [8])
    monkeypatch.setattr(sketch, "_PROJECTED_PER_BUCKET", 1)
    ids = np.random.default_rng(0).integers(1, 20, size=(210, 5))
    torch.manual_seed(0)
    net = train(make(), ids[:200], ids[:200, 0] % 3, lr=0.01, max_epochs=3)
    explainer = Explainer(net, index=True).fit(ids[:200], ids[:200, 0] % 3)
    check_against_transform(explainer, ids[200:])


def test_a_query_is_explained_alike_among_many(net):
    explainer = TracInExplainer(net).fit(X, y)
    with config_context(working_memory=8):
        many = explainer.explain(pixels[600:800])
    few = explainer.explain(queries)
    assert_array_equal(many.labels, net.predict(pixels[600:800]))
    assert_array_equal(many.opposing_indices[:40], few.opposing_indices)
    close(many.scores[:40], few.scores)


class Bagged(nn.Module):
    """An embedding and a dense layer, whose factors are small, and a convolution."""

    def __init__(self):
        super().__init__()
        self.emb, self.conv = nn.Embedding(900, 8), nn.Conv1d(8, 6, 3, padding=1)
        self.head = nn.Sequential(nn.Linear(6, 50), nn.Tanh(), nn.Linear(50, 3))

    def forward(self, ids):
        mask = (ids > 0)[:, None]
        return self.head((self.conv(self.emb(ids).mT * mask) * mask).mean(2))


@pytest.mark.parametrize("Explainer", [InfluenceExplainer, TracInExplainer])
def test_kept_factors_give_the_scores_without_noise(Explainer, rows_run):
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 900, (220, 9)) * (
        np.arange(9) < rng.integers(1, 10, (220, 1))
    )
    labels = ids[:200, 0] % 3
    torch.manual_seed(0)
    net = train(
        Bagged(), ids[:200], labels, callbacks=[RecordCheckpoints(2)], max_epochs=2
    )
    explainer = pickle.loads(
        pickle.dumps(Explainer(net, index=True).fit(ids[:200], labels))
    )
    check_against_transform(explainer, ids[200:], least_recall=1)
    rows_run.clear()
    explainer.explain(ids[200:201])
    assert sum(rows_run) <= 30


def test_an_understated_error_is_measured_on_the_first_round(net, monkeypatch):
    monkeypatch.setattr(sketch, "_BUDGETS", [211])
    explainer = TracInExplainer(net).fit(X, y)
    explainer._engine.index._buckets.noise[:] /= 10
    check_against_transform(explainer, queries, least_recall=0.95)


def test_an_index_of_other_layers_is_built_again(net):
    state = InfluenceExplainer(net).fit(X, y).__getstate__()
    saved = state["_precomputed"]
    saved["layers"].reverse(), saved["whiteners"][0].reverse()
    loaded = object.__new__(InfluenceExplainer)
    loaded.__setstate__(copy.deepcopy(state))
    check_against_transform(loaded, queries)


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
    shown = capsys.readouterr().err
    assert "curvature: 100%" in shown
    assert "index: 100%" in shown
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
