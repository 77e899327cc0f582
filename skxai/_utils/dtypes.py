"""Giving one column of several frames a dtype that a model has already been given.

A frame library would pick a third one: objects for booleans and numbers, or sorted
levels for two lists of categories. A model that reads a category's codes, or their
order, would then answer another question.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import narwhals as nw
import numpy as np

from .optional import require

Column = Any


def join_pandas(columns: Sequence[Column], preferred: Sequence[Column]) -> Column:
    """Join Series, in the dtype of the first of `preferred` that holds every value.

    Failing that, the first column's categories are extended, or its dtype is widened.
    """
    pd = require("pandas", extra="plot")

    def cast(column: Column, dtype: Any) -> Column:
        if dtype_of(column) == _in_order(dtype):
            return column
        if isinstance(dtype, pd.CategoricalDtype):
            # `astype` would take two orders of the same levels for one dtype.
            codes = dtype.categories.get_indexer(column.astype(object))
            return _checked(
                column, pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
            )
        return _checked(column, column.astype(dtype))

    dtypes = [column.dtype for column in preferred]
    parts = _first_cast(columns, dtypes, cast)
    if parts is None and isinstance(first := columns[0].dtype, pd.CategoricalDtype):
        levels = _levels(first.categories, columns)
        parts = _first_cast(columns, [pd.CategoricalDtype(levels, first.ordered)], cast)
    return pd.concat(parts or columns, ignore_index=True)


def join_narwhals(columns: Sequence[Column], preferred: Sequence[Column]) -> Column:
    """Do as `join_pandas` does, for the Series of any other library."""

    def cast(column: Column, dtype: Any) -> Column:
        return column if column.dtype == dtype else _checked(column, column.cast(dtype))

    first = columns[0]
    parts = _first_cast(columns, [column.dtype for column in preferred], cast)
    if parts is None and first.dtype == nw.Enum:
        levels = _levels(first.dtype.categories, columns)
        parts = _first_cast(columns, [nw.Enum(levels)], cast)
    if parts is None and all(column.dtype.is_numeric() for column in columns):
        parts = [column.cast(nw.Float64) for column in columns]
    if parts is None:
        found = " and ".join(dict.fromkeys(str(column.dtype) for column in columns))
        raise ValueError(
            f"Column {first.name!r} has the dtypes {found}, and neither holds the "
            "other's values. Give the queries the training rows' dtypes."
        )
    return nw.concat([part.to_frame() for part in parts]).get_column(first.name)


def dtype_of(column: Column) -> Any:
    """Return a Series' dtype, in a form whose equality heeds the order of levels."""
    return _in_order(column.dtype)


def _in_order(dtype: Any) -> tuple[Any, ...]:
    return str(dtype), dtype, list(getattr(dtype, "categories", ()))


def _first_cast(
    columns: Sequence[Column], dtypes: list[Any], cast: Callable[[Column, Any], Column]
) -> list[Column] | None:
    for dtype in dtypes:
        # Each library has its own errors for a cast that loses values.
        with suppress(Exception):
            return [cast(column, dtype) for column in columns]
    return None


def _checked(column: Column, cast: Column) -> Column:
    if _cells(cast) != _cells(column):
        raise ValueError("The cast changes values.")
    return cast


def _levels(known: Sequence[Any], columns: Sequence[Column]) -> list[Any]:
    cells = [cell for column in columns for cell in _cells(column) if cell is not None]
    return list(dict.fromkeys([*known, *cells]))


def _cells(column: Column) -> list[Any]:
    return [None if is_missing(cell) else cell for cell in column.to_list()]


def is_missing(value: Any) -> bool:
    """Tell whether a cell holds None, NaN, NaT or pandas' NA."""
    is_itself = value == value
    return value is None or not (is_itself is True or is_itself is np.True_)
