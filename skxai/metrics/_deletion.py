"""Whether a prediction falls when what an explanation points to is deleted."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from .._models import Model, adapt
from .._models.copying import snapshot
from .._models.targets import for_each_row
from .._results import TextExplanation
from .._utils.blocks import runs
from .._utils.image_rows import (
    HeldImage,
    batch_of,
    first_batch,
    held_images,
    pictures_or_arrays,
    read_images,
)
from .._utils.images import ImageLayout, cast_pixels
from .._utils.rows import as_rows, is_frame, n_rows, not_empty, take
from .._utils.tables import check_same_columns, column_names, concatenate, gather
from .._utils.texts import are_texts, texts_in, with_texts
from .._utils.typing import Array, Estimator, Rows
from .._utils.words import Words, find_spans
from ._distance import attribution_of, attributions_of, in_order
from ._recoding import check_recoding

_N_DRAWS = 16
_SHARES = np.arange(1, 10) / 10


def deletion_gap(
    estimator: Estimator,
    X: Rows,
    explanation: Any,
    y: Rows = None,
    *,
    background: Rows = None,
    image_shape: tuple[int, ...] | None = None,
    channel_axis: int | None = None,
    output_index: int | None = None,
) -> float:
    """Return how much better a prediction survives deleting what matters least.

    From 10% to 90% of the pixels, words or columns are deleted, the lowest attributions
    first and then the highest first. The gap is the difference in the mean class
    probability, or in a regressor's mean prediction. Higher is better. A random order
    gives about 0.

    Parameters
    ----------
    estimator : estimator, Pipeline, skorch net or callable
        The fitted model.
    X : array-like
        The images, texts or rows that were explained, as the model takes them.
    explanation : result of a LIME explainer, or array-like
        Their attributions, from any method: of shape (n_images, height, width) or
        (n_rows, n_features), or an array for each text with an entry for each of
        `LimeTextExplainer`'s default words.
    y : label or array-like of shape (n_queries,), optional
        The classes that were explained. By default, the result's or the predicted ones.
    background : float, str or array-like, optional
        For images, the colour of a deleted pixel, or one image to take it from: by
        default its own image's mean colour. For a table it is required: the training
        rows, of which 16 in turn supply the deleted columns. For texts, what a deleted
        word becomes: by default nothing.
    image_shape : tuple of int, optional
        The shape of one image, where images are held as flat rows.
    channel_axis : {0, -1}, optional
        The axis of one image that holds its channels, if that is ambiguous.
    output_index : int, optional
        The output that was explained, of a model with several.

    Returns
    -------
    float
        The mean over the queries.
    """
    X, attributions = not_empty(read_images(X)), attributions_of(explanation)
    if len(attributions) != n_rows(X):
        raise ValueError(
            f"X has {n_rows(X)} rows, but the attributions have {len(attributions)}."
        )
    y = getattr(explanation, "labels", None) if y is None else y

    def adapted(rows: Rows, predict: Callable[[Model], Array]) -> tuple[Model, Array]:
        """Return the model, and the target of each row."""
        model = adapt(snapshot(estimator), rows, None, output_index)[0]
        if (names := getattr(explanation, "class_names", None)) is not None:
            model.name_classes(names)
        if y is None or not model.is_classifier:
            return model, predict(model)
        if len(targets := model.encode(for_each_row(y, X))) != n_rows(X):
            raise ValueError(f"X has {n_rows(X)} rows, but y has {len(targets)}.")
        return model, targets

    def of_images(X: Rows) -> Array:
        images = held_images(X, image_shape, channel_axis)
        model, targets = adapted(first_batch(images), partial(predicted, images=images))
        return image_gaps(model, images, attributions, targets, background)

    is_text = isinstance(explanation, TextExplanation) or are_texts(X)
    shape, size = getattr(X, "shape", ()), attributions[0].shape
    if image_shape is None and len(size) == 2 and shape[1:] == (np.prod(size),):
        image_shape = size  # flat rows, which must be grey
    if not is_text and (len(shape) != 2 or image_shape is not None):
        return float(pictures_or_arrays(of_images, X).mean())
    model, targets = adapted(take(X, slice(2)), lambda m: m.predict(m.prepare(X)))
    gaps = text_gaps if is_text else _checked_table_gaps
    return float(gaps(model, X, explanation, targets, background).mean())


def _checked_table_gaps(
    model: Model, X: Rows, explanation: Any, targets: Array, background: Rows
) -> Array:
    attribution, expected = attribution_of(explanation), X.shape
    if (owners := getattr(explanation, "feature_of_column", None)) is not None:
        check_same_columns(X, explanation._rows, "X and the explanation's queries")
        expected = n_rows(X), owners.max() + 1
    if attribution.shape != expected:
        raise ValueError(
            f"The attributions have shape {attribution.shape}, but X needs {expected}."
        )
    if background is None or np.ndim(background := as_rows(background)) != 2:
        raise ValueError("For a table, pass the training rows as background.")
    check_same_columns(X, not_empty(background), "X and background")
    if owners is None:
        attribution = in_order(attribution, explanation, column_names(X))
    if is_frame(background) and not is_frame(X):
        background = np.asarray(background)
    return table_gaps(model, X, attribution, targets, background, owners)


def _fill(background: Array, layout: ImageLayout) -> Array:
    """Return a colour, or one image, with its channels last."""
    n_channels = np.prod(layout.shape) // np.prod(layout.size)
    if background.size in {1, n_channels}:
        return background.ravel()
    if background.size != np.prod(layout.shape) or (
        background.squeeze().ndim > 1
        and background.squeeze().shape != tuple(n for n in layout.shape if n > 1)
    ):
        raise ValueError(
            "For images, background must be a number, one for each channel, or one "
            f"image of shape {layout.shape}, but it has shape {background.shape}."
        )
    return layout.to_last(background.reshape(layout.shape))


def _deleted(attribution: Array) -> Array:
    """Rank cells for deleting the lowest first and the highest first, as shares."""
    flat = attribution.ravel()
    shares = np.empty((2, flat.size), np.float32)
    for share, key in zip(shares, (flat, -flat), strict=True):
        # Ties go in one order both ways, so that they add nothing to the gap.
        share[np.argsort(key, kind="stable")] = (np.arange(flat.size) + 0.5) / flat.size
    return (shares[:, None] < _SHARES[:, None]).reshape(
        2 * len(_SHARES), *attribution.shape
    )


def _gap(outputs: Array) -> float:
    least_first, most_first = outputs.reshape(2, -1).mean(axis=1)
    return least_first - most_first


def predicted(
    model: Model, images: Sequence[HeldImage], batch_size: int | None = None
) -> Array:
    """Return the predicted targets. Only images of one size share a batch."""
    found = []
    for _, group in groupby(images, lambda image: image.kind):
        alike = list(group)
        size = batch_size or model.rows_per_call(alike[0].pixels.nbytes)
        for run in runs(len(alike), size):
            found.append(model.predict(model.prepare(batch_of(alike[run]))))
    return np.concatenate(found)


def image_gaps(
    model: Model,
    images: Sequence[HeldImage],
    attributions: Iterable[Array],
    targets: Array,
    background: Rows = None,
) -> Array:
    """Return the deletion gap of each image."""
    gaps = []
    for image, attribution, target in zip(images, attributions, targets, strict=True):
        layout, pixels = image.layout, image.last
        if attribution.shape not in {layout.size, (np.prod(layout.size),)}:
            raise ValueError(
                f"An image's attributions have shape {attribution.shape}, but X needs "
                f"{layout.size}."
            )
        if background is None:
            fill = pixels.mean(axis=(0, 1), dtype=float)
        else:
            fill = _fill(as_rows(background), layout)
        fill = cast_pixels(fill, pixels.dtype)
        deleted, outputs = _deleted(attribution.reshape(*layout.size, 1)), []
        for run in runs(len(deleted), model.rows_per_call(pixels.nbytes)):
            batch = layout.from_last(np.where(deleted[run], fill, pixels))
            rows = image.rows(np.ascontiguousarray(batch))
            outputs.append(model.outputs(model.prepare(rows), np.array([[target]])))
        gaps.append(_gap(np.concatenate(outputs)))
    return np.array(gaps)


def text_gaps(
    model: Model, X: Rows, explanation: Any, targets: Array, background: Rows = None
) -> Array:
    """Return the deletion gap of each text."""
    column = getattr(explanation, "_text_column", None)
    texts, attributions = texts_in(X, column), attributions_of(explanation)
    if getattr(explanation, "texts", texts) != texts:
        raise ValueError("The explanation is of other texts than those in X.")
    spans = getattr(explanation, "spans", None) or list(map(find_spans, texts))
    if (found := [*map(len, attributions)]) != (needed := [*map(len, spans)]):
        raise ValueError(
            f"The texts have {needed!s:.60} words, but there are {found!s:.60} "
            "attributions."
        )
    if not isinstance(background, str | None):
        raise ValueError("For texts, background is what a deleted word becomes.")
    gaps = []
    for i, attribution in enumerate(attributions):
        words = Words.of(texts[i], spans[i], background or "")
        each = np.arange(len(words))
        samples = words.writer(each, each)(~_deleted(attribution))
        rows = model.prepare(with_texts(take(X, slice(i, i + 1)), samples, column))
        gaps.append(_gap(model.outputs(rows, targets[None, [i]])))
    return np.array(gaps)


def table_gaps(
    model: Model,
    X: Rows,
    attributions: Array,
    targets: Array,
    background: Rows,
    owners: Array | None = None,
) -> Array:
    """Return the deletion gap of each row. `owners` are the columns' groups, if any."""
    draws = np.random.default_rng(0).permutation(n_rows(background))[:_N_DRAWS]
    background, n, gaps = take(background, draws), len(draws), []
    check_recoding(model, X, background, targets)
    size = model.rows_per_call(8 * X.shape[1]) // (2 * len(_SHARES) * n)
    for run in runs(n_rows(X), size):
        deleted = np.array([_deleted(row) for row in attributions[run]])
        deleted = deleted if owners is None else deleted[..., owners]
        own = n + np.arange(len(deleted))[:, None, None]
        sources = np.where(deleted.transpose(2, 0, 1)[..., None], np.arange(n), own)
        table = concatenate(background, take(X, run))
        rows = model.prepare(gather(table, sources.reshape(len(sources), -1)))
        outputs = model.outputs(rows, targets[run].repeat(sources[0, 0].size)[:, None])
        gaps += [_gap(one) for one in outputs.reshape(len(deleted), -1)]
    return np.array(gaps)
