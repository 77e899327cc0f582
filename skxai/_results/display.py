"""Showing the user's rows as columns, one-line summaries or pictures."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any
from unicodedata import east_asian_width

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_series
from scipy import sparse

from .._utils.dtypes import is_missing
from .._utils.images import ImageLayout
from .._utils.optional import require
from .._utils.rows import (
    LABEL_KEYS,
    as_rows,
    dense,
    is_dataset,
    is_frame,
    is_pictures,
    n_rows,
)
from .._utils.typing import Array, Rows
from .markup import Picture

# Unnamed columns beyond this many are pixels or embeddings, which nobody reads.
_MAX_UNNAMED_COLUMNS = 100
_MAX_SPARSE_ENTRIES = 8
# A wider view than a terminal wraps its cells, so a text may take several lines.
_TERMINAL_WIDTH, _TEXT_LINES = 100, 6
_THUMBNAIL = 128, 128
# An array with two axes is a sequence if it has no more channels than the first of
# these, or than the second and is at least twice as long.
_FEW_CHANNELS, _MAX_CHANNELS = 4, 16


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


def columns(X: Rows, first: Iterable[str] = ()) -> dict[str, list[Any]]:
    """Return the readable content of rows `X` by column, from those named `first`."""
    first = list(first)
    table = _columns(materialise(X), is_wanted=bool(first))
    return {name: table[name] for name in first if name in table} | table


def _columns(X: Rows, *, is_wanted: bool) -> dict[str, list[Any]]:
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
    if is_pictures(X) or _is_ragged(X):
        return {}
    if isinstance(X, list) or X.ndim == 1:
        return {"text": [str(row) for row in X]}
    if X.ndim == 2 and (is_wanted or X.shape[1] <= _MAX_UNNAMED_COLUMNS):
        return {f"x{j}": column.tolist() for j, column in enumerate(X.T)}
    return {}


def with_raw_columns(table: Any, X: Rows, rows: Array) -> Any:
    """Extend each line of a pandas table by the columns of its row of `X`."""
    pd = require("pandas", extra="plot")
    raw = X if isinstance(X, pd.DataFrame) else pd.DataFrame(columns(X))
    if raw.empty:
        return table
    raw = raw.rename(columns={name: f"{name}_raw" for name in table.columns})
    return pd.concat([table, raw.iloc[rows].reset_index(drop=True)], axis=1)


def _largest_entries(row: Any) -> str:
    order = np.argsort(-np.abs(row.data), kind="stable")[:_MAX_SPARSE_ENTRIES]
    return ", ".join(f"x{row.indices[i]}={row.data[i]:.3g}" for i in order)


def _is_ragged(X: Rows) -> bool:
    """Tell whether `X` holds images or sequences that differ in size."""
    return isinstance(X, np.ndarray) and X.ndim == 1 and np.ndim(X[0]) > 1


def cell(value: Any, width: int) -> str:
    """Format a value as one line of at most `width` characters."""
    if not hasattr(value, "__len__") and is_missing(value):
        value = "missing"
    elif isinstance(value, float | np.floating):
        value = f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e9 else f"{value:.4g}"
    elif isinstance(value, np.datetime64):
        value = np.datetime_as_string(value, unit="auto")
    elif isinstance(value, datetime):
        value = str(value).removesuffix(" 00:00:00")
    text = " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())
    return text if len(text) <= width else text[: width - 1] + "…"


def prediction_name(label: Any, units: str, width: int) -> str:
    """Word what was explained, so that a bare number is not left to guess at."""
    text = cell(label, width)
    return f"prediction {text}" if units == "the prediction" else named("class", text)


def named(kind: str, text: str) -> str:
    """Turn a bare number such as "3" into "class 3", and leave other text as it is."""
    is_number = text.lstrip("-").replace(".", "", 1).isdigit()
    return f"{kind} {text}" if is_number else text


def length(text: str) -> int:
    """Measure a line in the characters of a monospaced font, where 語 takes two."""
    return sum(1 + (east_asian_width(c) in "WF") for c in text)


def wrapped(value: Any, width: int, n_lines: int) -> list[str]:
    """Format a value as at most `n_lines` lines, whose `length` is at most `width`."""
    rest = cell(value, width * n_lines + 1)
    lines: list[str] = []
    while rest and len(lines) < n_lines:
        end = int(np.searchsorted(np.cumsum([*map(length, rest)]), width, "right"))
        space = rest.rfind(" ", 0, end + 1)
        end = space if end < len(rest) and space > 0 else end
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    if rest:
        lines[-1] = lines[-1][: len(lines[-1]) - (length(lines[-1]) >= width)] + "…"
    return lines


def percent(probability: float) -> str:
    """Format a probability, without rounding it to a certainty."""
    if 0.005 < probability < 0.995 or probability in {0, 1}:
        return f"{probability:.0%}"
    return ">99%" if probability > 0.5 else "<1%"


def summaries(X: Rows, width: int, first: Iterable[str] = ()) -> list[str]:
    """Describe each row in one line, from the columns named `first`, or picture it."""
    table = columns(X, first)
    with suppress(ValueError):  # where only the user can tell the axis of channels
        if not table and (rows := panels(X, None, None)):
            scaled = in_lanes(rows) if rows[0].ndim == 2 else map(to_rgb, rows)
            return [Picture(row) for row in scaled]
    if len(table) == 1:
        width *= _TEXT_LINES if width > _TERMINAL_WIDTH else 1
        return [cell(value, width) for value in next(iter(table.values()))]
    shown = list(table.items())[: width // 4]
    return [
        cell(", ".join(f"{k}={cell(v[i], width)}" for k, v in shown), width)
        for i in range(n_rows(X))
    ]


def panels(
    X: Rows, image_shape: tuple[int, ...] | None, channel_axis: int | None
) -> list[Array] | None:
    """Return each row as a picture, or None if the rows are a table's or text.

    An image has shape (height, width, channels), and a sequence (steps, channels).
    """
    X = materialise(X)
    if is_pictures(X):
        thumbnails = [picture.convert("RGB") for picture in X]
        for thumbnail in thumbnails:
            thumbnail.thumbnail(_THUMBNAIL)
        return list(map(np.asarray, thumbnails))
    if isinstance(X, Mapping):
        return panels(max(X.values(), key=_n_axes), image_shape, channel_axis)
    if image_shape is not None:
        X = np.reshape(dense(X), (n_rows(X), *image_shape))
    if not (isinstance(X, np.ndarray) and (X.ndim in {3, 4} or _is_ragged(X))):
        return None
    if X[0].ndim == 3:
        return [ImageLayout.of(x[None], None, channel_axis).to_last(x) for x in X]
    shapes = np.array([x.shape for x in X])
    largest = shapes.max(axis=0)
    if channel_axis is None and image_shape is None:
        few, many = sorted(largest)
        is_long = many > few if few <= _FEW_CHANNELS else many >= 2 * few
        if is_long or np.ptp(shapes, axis=0).any():
            channel_axis = int(largest.argmin())
    if channel_axis is None or largest[channel_axis] > _MAX_CHANNELS:
        return [x[..., None] for x in X]
    return [np.moveaxis(x, channel_axis, -1) for x in X]


def _n_axes(field: Rows) -> int:
    return 4 if is_pictures(field) or _is_ragged(field) else np.ndim(field)


def in_lanes(sequences: Sequence[Array]) -> list[Array]:
    """Give each channel a strip of a unit square, on one scale for all sequences."""
    values = np.ma.masked_invalid(np.vstack(sequences).astype(np.float64))
    high, spread = values.max(axis=0).filled(0), values.ptp(axis=0).filled(0)
    lanes, steps = np.arange(len(high)), max(map(len, sequences))
    depths = ((high - x) / np.where(spread > 0, spread, 1) for x in sequences)
    return [
        np.pad(
            (lanes + 0.1 + 0.8 * depth) / len(lanes),
            [(0, steps - len(depth)), (0, 0)],
            constant_values=np.nan,
        )
        for depth in depths
    ]


def to_rgb(images: Array) -> Array:
    """Stretch channels-last images of any range and band count to RGB in [0, 1].

    Missing pixels are black.
    """
    images = images.astype(np.float64)
    if images.shape[-1] not in {3, 4}:
        images = images.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
    is_known = np.isfinite(images := images[..., :3])
    lowest = images.min(where=is_known, initial=np.finfo(float).max)
    images = np.where(is_known, images, lowest) - lowest
    return images / (images.max() or 1)
