"""Showing the user's rows as columns, one-line summaries or pictures."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_series
from scipy import sparse

from .._utils.images import ImageLayout
from .._utils.rows import LABEL_KEYS, as_rows, is_dataset, is_frame, is_pictures, n_rows
from .._utils.typing import Array, Rows

# Unnamed columns beyond this many are pixels or embeddings, which nobody reads.
_MAX_UNNAMED_COLUMNS = 100
_MAX_SPARSE_ENTRIES = 8
_THUMBNAIL = 128, 128


def row_names(X: Rows) -> list[Any] | None:
    """Return the index of a pandas object."""
    return X.index.tolist() if hasattr(X, "iloc") else None


def materialise(X: Rows) -> Rows:
    """Read a Dataset's inputs into memory. Other containers come back as they are."""
    # Records of plain values, as a DictVectorizer takes, may differ in their keys.
    has_arrays = (
        isinstance(X, list)
        and isinstance(X[0], Mapping)
        and any(
            np.ndim(value) and np.asarray(value).dtype.kind in "biuf"
            for value in X[0].values()
        )
    )
    if not (is_dataset(X) or has_arrays):
        return X
    items = [X[i] for i in range(len(X))]
    items = [item[0] if isinstance(item, list | tuple) else item for item in items]
    if isinstance(items[0], Mapping):
        keys = [key for key in items[0] if key not in LABEL_KEYS]
        return {key: _stacked([item[key] for item in items]) for key in keys}
    return _stacked([x[0] if isinstance(x, list | tuple) else x for x in items])


def _stacked(values: list[Any]) -> Rows:
    """Join rows in one array, of objects if they differ in shape."""
    if is_pictures(values):
        return as_rows(values)
    rows = [np.asarray(x) if isinstance(x, str) else as_rows(x) for x in values]
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    return np.fromiter(rows, object)


def columns(X: Rows) -> dict[str, list[Any]]:
    """Return the readable content of rows `X`, by column name."""
    X = materialise(X)
    if is_frame(X):
        frame = nw.from_native(X)
        return {str(name): frame.get_column(name).to_list() for name in frame.columns}
    if is_into_series(X):
        return {str(X.name or "text"): X.to_list()}
    if isinstance(X, Mapping):
        shown = {key: field for key, field in X.items() if not is_pictures(field)}
        flat = {key: np.reshape(x, (n_rows(X), -1)) for key, x in shown.items()}
        return {k: v[:, 0].tolist() for k, v in flat.items() if v.shape[1] == 1}
    if sparse.issparse(X):
        return {"features": [_largest_entries(X[[i]]) for i in range(X.shape[0])]}
    if is_pictures(X):
        return {}
    if isinstance(X, list) or X.ndim == 1:
        return {"text": [str(row) for row in X]}
    if X.ndim == 2 and X.shape[1] <= _MAX_UNNAMED_COLUMNS:
        return {f"x{j}": column.tolist() for j, column in enumerate(X.T)}
    return {}


def _largest_entries(row: Any) -> str:
    order = np.argsort(-np.abs(row.data), kind="stable")[:_MAX_SPARSE_ENTRIES]
    return ", ".join(f"x{row.indices[i]}={row.data[i]:.3g}" for i in order)


def cell(value: Any, width: int) -> str:
    """Format a value as one line of at most `width` characters."""
    if isinstance(value, float):
        value = f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    elif isinstance(value, np.datetime64):
        value = np.datetime_as_string(value, unit="auto")
    text = " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())
    return text if len(text) <= width else text[: width - 1] + "…"


def summaries(X: Rows, width: int) -> list[str]:
    """Describe each row in one line."""
    table = columns(X)
    if len(table) == 1:
        return [cell(value, width) for value in next(iter(table.values()))]
    return [
        cell(", ".join(f"{k}={cell(v[i], width)}" for k, v in table.items()), width)
        for i in range(n_rows(X))
    ]


def pictures(
    X: Rows, image_shape: tuple[int, ...] | None, channel_axis: int | None
) -> Array | None:
    """Return rows as channels-last images, or None if they are not images."""
    X = materialise(X)
    if is_pictures(X):
        return np.stack([x.convert("RGB").resize(_THUMBNAIL) for x in X])
    if isinstance(X, Mapping):
        return pictures(max(X.values(), key=_n_axes), image_shape, channel_axis)
    if image_shape is not None:
        X = np.reshape(X.toarray() if sparse.issparse(X) else X, (-1, *image_shape))
    if not isinstance(X, np.ndarray) or X.ndim not in {3, 4}:
        return None
    return ImageLayout.of(X, None, channel_axis).to_last(X)


def _n_axes(field: Rows) -> int:
    return 4 if is_pictures(field) else np.ndim(field)


def to_rgb(images: Array) -> Array:
    """Stretch channels-last images of any range and band count to RGB in [0, 1]."""
    images = images.astype(np.float64)
    if images.shape[-1] not in {3, 4}:
        images = images.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
    images = images[..., :3] - images[..., :3].min()
    return images / (images.max() or 1)
