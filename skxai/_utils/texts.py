"""Texts as users hold them: in lists, arrays or Series, or in a table's column."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_series

from .rows import is_frame, take
from .typing import Rows


def _is_records(X: Rows) -> bool:
    return isinstance(X, list) and isinstance(X[0], Mapping)


def _text_key(X: Rows, column: Any) -> Any:
    """Return the column of texts, or None if `X` has no columns."""
    if is_frame(X):
        keys = nw.from_native(X).columns
    elif isinstance(X, Mapping) or _is_records(X):
        keys = list(X[0] if isinstance(X, list) else X)
    elif isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OUT":
        keys = list(range(X.shape[1]))
    elif isinstance(X, list) or is_into_series(X) or getattr(X, "ndim", 0) == 1:
        return None
    else:
        raise ValueError(
            "X must hold raw texts, in a list, an array, a Series or a table's column, "
            f"but is a {type(X).__name__} of shape {getattr(X, 'shape', None)}. Keep "
            "the vectorizer or tokenizer inside the model."
        )
    if column is None and len(keys) == 1:
        return keys[0]
    if column not in keys:
        raise ValueError(
            f"X has the columns {keys}. Set text_column to the one with the texts."
        )
    return column


def are_texts(X: Rows) -> bool:
    """Tell whether each row of `X` is one string."""
    is_flat = isinstance(X, list) or len(getattr(X, "shape", ())) == 1
    return is_flat and isinstance(next(iter(X), None), str)


def texts_in(X: Rows, column: Any = None) -> list[str]:
    """Return the text of each row."""
    if (key := _text_key(X, column)) is None:
        values = X
    elif _is_records(X):
        values = [row.get(key) for row in X]
    else:
        values = X[:, key] if isinstance(X, np.ndarray) else X[key]
    texts = list(values)
    for position, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(
                f"X must hold raw texts, but row {position} holds {text!r:.40}. Decode "
                'bytes, and fill missing texts with "".'
            )
    return list(map(str, texts))


def with_texts(row: Rows, texts: list[str], column: Any = None) -> Rows:
    """Repeat one row in its container, with each of `texts` in place of its own."""
    key, n = _text_key(row, column), len(texts)
    if isinstance(row, list):
        return list(texts) if key is None else [{**row[0], key: t} for t in texts]
    if is_into_series(row):
        return _series_like(nw.from_native(row, series_only=True), texts).to_native()
    if isinstance(row, Mapping):
        repeated = take(row, np.zeros(n, np.intp))
        return repeated | {key: with_texts(row[key], texts)}
    if isinstance(row, np.ndarray):
        # An array of fixed width would cut longer texts short.
        rows = row.astype(object).repeat(n, axis=0)
        rows.reshape(n, -1)[:, key or 0] = texts
        return rows.astype(str) if row.dtype.kind == "U" else rows
    frame = nw.maybe_reset_index(nw.from_native(row)[[0] * n])
    return frame.with_columns(_series_like(frame.get_column(key), texts)).to_native()


def _series_like(series: Any, texts: list[str]) -> Any:
    """Return a Series of strings, since a categorical dtype could not hold new ones."""
    found = nw.new_series("", texts, nw.String, backend=series.implementation)
    return found.alias(series.name)
