"""Reading a table's columns, and recombining its cells, whatever container holds it."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse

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
    if _is_pandas(X):
        return [column.to_numpy() for _, column in X.items()]
    if is_frame(X):
        return [column.to_numpy() for column in nw.from_native(X).iter_columns()]
    return list(dense(X).T)


def declared_categories(X: Rows) -> Array:
    """Mask the columns whose dtype says that they are categories."""
    if _is_pandas(X):
        return (X.dtypes == "category").to_numpy()
    return np.zeros(X.shape[1], dtype=bool)


def concatenate(tables: Sequence[Rows]) -> Rows:
    """Join tables in the first one's container, widening a dtype only if it must."""
    first = tables[0]
    if not is_frame(first):
        rows = np.concatenate([dense(X) for X in tables])
        return type(first)(rows) if sparse.issparse(first) else rows
    names = column_names(first)
    if _is_pandas(first):
        pd = require("pandas", extra="plot")
        frames = [
            X
            if _is_pandas(X)
            else pd.DataFrame(dense(X), columns=names).infer_objects()
            for X in tables
        ]
        joined = pd.concat(frames, ignore_index=True)
        lost = declared_categories(first) & ~declared_categories(joined)
        return (
            joined.astype(dict.fromkeys(first.columns[lost], "category"))
            if lost.any()
            else joined
        )
    schema, backend = nw.from_native(first).schema, nw.get_native_namespace(first)
    frames = [
        nw.from_native(X)
        if type(X) is type(first)
        else nw.from_dict(
            dict(zip(names, column_arrays(X), strict=True)), backend=backend
        )
        for X in tables
    ]
    for frame in frames:
        floats = (k for k, dtype in frame.schema.items() if dtype.is_float())
        schema.update({k: nw.Float64() for k in floats if schema[k].is_integer()})
    casts = [nw.col(name).cast(dtype) for name, dtype in schema.items()]
    return nw.concat(
        [frame if frame.schema == schema else frame.select(casts) for frame in frames]
    ).to_native()


def gather(X: Rows, sources: Array) -> Rows:
    """Make new rows, in which column j of row i comes from row ``sources[j, i]``."""
    if _is_pandas(X):
        pd = require("pandas", extra="plot")
        # pandas would infer strings from objects, were they not in a Series.
        columns = (
            pd.Series(column.array.take(rows), dtype=column.dtype, copy=False)
            for (_, column), rows in zip(X.items(), sources, strict=True)
        )
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = X.columns
        return frame
    if is_frame(X):
        old = nw.from_native(X)
        pairs = zip(old.iter_columns(), sources, strict=True)
        new = {column.name: column[rows].to_native() for column, rows in pairs}
        return nw.from_dict(new, backend=old.implementation).to_native()
    table = dense(X)
    rows = np.empty(sources.shape[::-1], table.dtype, order="F")
    for column, positions, out in zip(table.T, sources, rows.T, strict=True):
        column.take(positions, out=out, mode="wrap")  # "raise" would buffer the output
    return type(X)(rows) if sparse.issparse(X) else rows


def is_missing(value: Any) -> bool:
    """Tell whether a cell holds None, NaN, NaT or pandas' NA."""
    is_itself = value == value
    return value is None or not (is_itself is True or is_itself is np.True_)
