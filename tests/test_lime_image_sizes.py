"""Image LIME on PIL images, Datasets, images that differ in size, and large ones."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import convnet, images, train
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from skimage import data
from sklearn.model_selection import GridSearchCV
from torch.utils.data import Dataset, TensorDataset

import skxai
from skxai import LimeImageExplainer
from skxai.metrics import deletion_gap, explanation_distance

PHOTO = data.astronaut()
ARRAYS = [PHOTO[::16, ::16], PHOTO[::24, ::12], PHOTO[::12, ::24]]
PICTURES = list(map(Image.fromarray, ARRAYS))


def explain(model, X, y=None, **options):
    return LimeImageExplainer(model, **options).fit(X).explain(X, y)


def corner(batch):
    """Two classes, by the brightness of the top left quarter."""
    arrays = map(np.asarray, batch)
    p = np.array([x[: len(x) // 2, : x.shape[1] // 2].mean() for x in arrays]) / 255
    return np.column_stack([1 - p, p])


def of_pictures(batch):
    assert isinstance(batch, list)
    return corner([picture.convert("RGB") for picture in batch])


class Items(Dataset):
    def __init__(self, items):
        self.items, self.n_read = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.n_read += 1
        return self.items[index]


@pytest.mark.parametrize(
    ("model", "X"),
    [
        (corner, ARRAYS),
        (corner, pd.Series(ARRAYS)),
        (corner, [torch.tensor(x) for x in ARRAYS]),
        (of_pictures, PICTURES),
        (of_pictures, Items([(picture, 0) for picture in PICTURES])),
        (corner, Items([{"image": x, "label": 0, "id": 7} for x in ARRAYS])),
        (lambda batch: corner(batch + 0), PICTURES),
    ],
)
def test_each_image_is_explained_as_it_would_be_alone(model, X):
    explainer = pickle.loads(pickle.dumps(LimeImageExplainer(corner)))
    why = skxai.explain(explainer.set_params(estimator=model).fit(X), X)
    gaps = []
    for i, image in enumerate(ARRAYS):
        alone = explain(corner, image[None])
        assert_allclose(why.attribution[i], alone.attribution[0], atol=1e-12)
        assert_array_equal(why.top_regions(2)[i], alone.top_regions(2)[0])
        gaps.append(deletion_gap(corner, image[None], alone))
    assert deletion_gap(model, X, why) == explainer.score(X) == np.mean(gaps)
    assert not explanation_distance(why, why).any()
    assert set(why.to_frame()["query"]) == {0, 1, 2}


def test_a_search_saving_and_plots_with_several_sizes():
    explainer = LimeImageExplainer(of_pictures, class_names=["dark", "$light$"])
    search = GridSearchCV(explainer, {"intensity": [1]}, cv=2).fit(PICTURES)
    loaded = pickle.loads(pickle.dumps(search.best_estimator_))
    assert type(loaded.X_train_) is list
    assert loaded.transform(PICTURES).shape == (3, 32 * 32)
    why = loaded.explain(pd.Series(PICTURES, list("abc")), "$light$")
    assert why._repr_html_().count("<img") == 3
    for kind in "neighbours", "regions", "overlay":
        ax = why.plot(kind=kind)
    assert ax.texts[1].get_text() == "image b: $light$"
    for drawn, image in zip(ax.images, ARRAYS, strict=True):
        left, right, bottom, top = drawn.get_extent()
        assert (bottom - top) / (right - left) == pytest.approx(
            len(image) / image.shape[1]
        )
    assert "image 0: class 1" in repr(explain(corner, ARRAYS[:1], 1))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "CMYK", "1", "P", "F"])
def test_a_model_that_took_pil_images_gets_them_in_their_mode(mode):
    picture, seen = PICTURES[0].convert(mode), set()
    picture.info["exif"] = b"turned"

    def model(batch):
        seen.update((x.mode, x.size, x.info.get("exif")) for x in batch)
        return of_pictures(batch)

    explainer = LimeImageExplainer(model).fit(PICTURES[:1] * 2)
    seen.clear()
    found = abs(explainer.explain([picture]).attribution[0])
    assert seen == {(mode.replace("P", "RGB"), picture.size, b"turned")}
    assert found[:16, :16].mean() > 10 * found[22:, 22:].mean()


def test_queries_take_the_form_of_the_images_in_fit():
    expected = explain(corner, ARRAYS[1:2]).attribution
    explainer = LimeImageExplainer(of_pictures).fit(PICTURES[:1])
    assert_allclose(explainer.explain(ARRAYS[1:2]).attribution, expected)
    with pytest.raises(ValueError, match="got PIL images in fit"):
        explainer.explain([ARRAYS[0] / 255])
    explainer = LimeImageExplainer(lambda batch: corner(batch + 0)).fit(ARRAYS[:1])
    assert_allclose(explainer.explain(PICTURES[1:2]).attribution, expected)
    for queries, message in [
        ([PICTURES[0].convert("L")], "Only the height and the width"),
        ([ARRAYS[0], ARRAYS[1] / 255], "Scale it as they were"),
        ([], "no rows"),
        (PICTURES[0], "single image"),
    ]:
        with pytest.raises(ValueError, match=message):
            explainer.explain(queries)


def test_a_net_takes_a_dataset_of_which_fit_reads_little():
    X, y = images()
    net, lazy = train(convnet(), X, y, max_epochs=1), Items([(X[0], 0)] * 5000)
    explainer = LimeImageExplainer(net).fit(lazy)
    assert lazy.n_read < 100
    found = explainer.explain(TensorDataset(torch.tensor(X[:2]), torch.tensor(y[:2])))
    assert_allclose(found.attribution, explain(net, X[:2]).attribution, atol=1e-6)
    wide = explainer.explain([X[0], np.dstack(X[:2])])
    assert [each.shape for each in wide.attribution] == [(8, 8), (8, 16)]


@pytest.mark.parametrize("segmenter", ["grid", "slic", "quickshift", ["grid", "slic"]])
def test_top_regions_are_whole_regions(segmenter):
    why = explain(corner, [PHOTO[::8, ::8]], 1, segmenter=segmenter)
    table = why.to_frame()
    assert table["pixels"].min() > 64 * 64 / len(table) / 6
    assert_array_equal(why.top_regions(3), np.isin(why.segments, table["segment"][:3]))
    best = why.segments == table["segment"][0]
    assert why.attribution[best].mean() == pytest.approx(table["attribution"][0])


@pytest.mark.parametrize("distortion", ["fade", "contrast"])
def test_a_large_image_gives_the_map_of_its_smaller_copy_in_little_memory(distortion):
    small = PHOTO[::2, ::2, 0]
    large = small.repeat(4, axis=0).repeat(4, axis=1)

    def model(batch):
        step = batch.shape[1] // 32
        return batch[:, ::step, ::step][:, :12, 8:20].std(axis=(1, 2))

    expected = explain(model, small[None], distortion=distortion).attribution
    tracemalloc.start()
    why = explain(model, large[None], distortion=distortion)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(why.attribution[:, ::4, ::4], expected, atol=1e-6)
    assert peak < 1.5 * 3 * why.attribution.nbytes
