"""Reading a table's columns, and recombining its cells, whatever container holds it."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse

from .dtypes import Column, dtype_of, join_narwhals, join_pandas
from .dtypes import is_missing as is_missing
from .optional import is_instance, require
from .rows import dense, is_frame
from .typing import Array, Rows


def _is_pandas(X: Rows) -> bool:
    return is_instance(X, "pandas.DataFrame")


def column_names(X: Rows) -> list[Any]:
    """Return a frame's column names, or else x0, x1 and so on."""
    if is_frame(X):
        return list(X.columns if _is_pandas(X) else nw.from_native(X).columns)
    return [f"x{j}" for j in range(X.shape[1])]


def column_arrays(X: Rows) -> list[Array]:
    """Return each column as an array."""
    if is_frame(X):
        return [column.to_numpy() for column in _series(X)]
    return list(dense(X).T)


def declared_categories(X: Rows) -> Array:
    """Mask the columns whose dtype says that they are categories."""
    if _is_pandas(X):
        return (X.dtypes == "category").to_numpy()
    return np.zeros(X.shape[1], dtype=bool)


def float_columns(X: Rows) -> Array:
    """Mask the columns whose dtype is floating-point."""
    if _is_pandas(X):
        return np.array([dtype.kind == "f" for dtype in X.dtypes])
    if is_frame(X):
        return np.array([column.dtype.is_float() for column in _series(X)])
    return np.full(X.shape[1], X.dtype.kind == "f")


def check_same_columns(X: Rows, other: Rows, names: str) -> None:
    """Refuse two tables whose columns differ in number, or in their names' order."""
    if np.shape(X)[1:] != np.shape(other)[1:]:
        raise ValueError(
            f"{names} must have the same columns, but have shapes {np.shape(X)} and "
            f"{np.shape(other)}."
        )
    if is_frame(X) and is_frame(other):
        for a, b in zip(column_names(X), column_names(other), strict=True):
            if a != b:
                raise ValueError(
                    f"{names} must have the same columns in the same order, but one "
                    f"has {a!r} where the other has {b!r}."
                )


def with_columns(X: Rows, columns: Mapping[int, Any]) -> Rows:
    """Return a copy of `X` with new values, but the same dtypes, at these positions."""
    if not is_frame(X):
        X = X.copy()
        for j, values in columns.items():
            X[:, j] = values
        return X
    series = _series(X)
    for j, values in columns.items():
        old = series[j]
        if _is_pandas(X):
            series[j] = type(old)(values, old.index, old.dtype)
        else:
            new = nw.new_series(old.name, values, backend=old.implementation)
            series[j] = new.cast(old.dtype).zip_with(~old.is_null(), old)
    return _frame(series, X)


def _series(X: Rows) -> list[Column]:
    if _is_pandas(X):
        return [column for _, column in X.items()]
    return list(nw.from_native(X).iter_columns())


def _frame(columns: Sequence[Column], like: Rows) -> Rows:
    """Undo `_series`."""
    if _is_pandas(like):
        pd = require("pandas", extra="plot")
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = like.columns
        return frame
    named = {column.name: column.to_native() for column in columns}
    return nw.from_dict(named, backend=nw.get_native_namespace(like)).to_native()


def _converted(X: Rows, like: Rows) -> list[Column]:
    """Return the columns of `X` as Series of the library that holds `like`."""
    if type(X) is type(like):
        return _series(X)
    if _is_pandas(like):
        pd = require("pandas", extra="plot")
        return [pd.Series(column).infer_objects() for column in column_arrays(X)]
    backend = nw.get_native_namespace(like)
    return [
        nw.new_series(
            name,
            [None if is_missing(x) else x for x in column]
            if column.dtype == object
            else column,
            backend=backend,
        )
        for name, column in zip(column_names(like), column_arrays(X), strict=True)
    ]


def concatenate(known: Rows, queries: Rows, *more: Rows) -> Rows:
    """Join training rows, queries and more rows, in the form that a model expects.

    A frame's column keeps the queries' dtype if that holds every value, or else the
    training rows'. It is widened only if neither does.
    """
    tables = known, queries, *more
    like = queries if is_frame(queries) else known
    if not is_frame(like):
        rows = np.concatenate([dense(X) for X in tables])
        return type(like)(rows) if sparse.issparse(like) else rows
    join = join_pandas if _is_pandas(like) else join_narwhals
    order = (1, 0) if like is queries else (0, 1)
    by_column = zip(*(_converted(X, like) for X in tables), strict=True)
    return _frame([join(parts, [parts[i] for i in order]) for parts in by_column], like)


def recoded_columns(X: Rows, other: Rows) -> list[Any]:
    """Name the categorical columns of frame `X` that have another dtype in `other`."""
    return [
        name
        for name, a, b in zip(column_names(X), _series(X), _series(other), strict=True)
        if hasattr(a.dtype, "categories") and dtype_of(a) != dtype_of(b)
    ]


def gather(X: Rows, sources: Array) -> Rows:
    """Make new rows, in which column j of row i comes from row ``sources[j, i]``."""
    if _is_pandas(X):
        pd = require("pandas", extra="plot")
        # pandas would infer strings from objects, were they not in a Series.
        columns = [
            pd.Series(column.array.take(rows), dtype=column.dtype, copy=False)
            for column, rows in zip(_series(X), sources, strict=True)
        ]
        return _frame(columns, X)
    if is_frame(X):
        pairs = zip(_series(X), sources, strict=True)
        return _frame([column[rows] for column, rows in pairs], X)
    table = dense(X)
    rows = np.empty(sources.shape[::-1], table.dtype, order="F")
    for column, positions, out in zip(table.T, sources, rows.T, strict=True):
        column.take(positions, out=out, mode="wrap")  # "raise" would buffer the output
    return type(X)(rows) if sparse.issparse(X) else rows
