"""A table as points in a vector space, and back, for models that are only called."""

from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.utils import assert_all_finite, check_array

from ..._utils.blocks import check_fits
from ..._utils.rows import dense, is_frame, stack
from ..._utils.scaling import distributions
from ..._utils.tables import is_missing
from ..._utils.typing import Array, Matrix, Rows

# Where only distances matter, more one-hot columns than this are kept sparse.
_MAX_DENSE_LEVELS = 256


class TableEmbedding:
    """Numbers, then a flag for each that can be missing, then one-hot categories.

    Dates are numbers, and so are numbers held as objects or as text.
    `decode` maps any point, not just an encoded row, to a row that the model takes.

    With `rescale`, numbers are in units of their typical difference. With
    `one_way`, nothing is decoded, so names and identifiers can be left out.
    """

    def __init__(
        self,
        X: Rows,
        categorical: Array | None = None,
        *,
        rescale: bool = False,
        one_way: bool = False,
    ) -> None:
        self._row_shape = X.shape[1:]
        self._is_sparse = sparse.issparse(X)
        self._frame = nw.from_native(X) if is_frame(X) else None
        self._rows = X = self._flat(X)
        self._levels: dict[int, dict[Any, tuple[int, int]]] = {}
        mask = np.zeros(X.shape[1], bool) if categorical is None else categorical.copy()
        # Dates, and numbers held as text, cannot be handed back as floats.
        opaque = []
        for j in np.flatnonzero(mask | ~self._has_numeric_dtype(X)).tolist():
            levels = _levels(column := self._column(X, j))
            mask[j] |= _is_declared_category(column) or not all(map(is_number, levels))
            if mask[j] and not (one_way and len(levels) > max(0.9 * X.shape[0], 9)):
                self._levels[j] = levels
            elif not mask[j] and any(
                isinstance(v, str | date | timedelta) for v in levels
            ):
                opaque.append(j)
        self._numeric = np.flatnonzero(~mask)
        n_levels = sum(map(len, self._levels.values()))
        self._has_sparse_levels = one_way and n_levels > _MAX_DENSE_LEVELS
        if not one_way and n_levels > _MAX_DENSE_LEVELS:
            check_fits(
                "The one-hot categories",
                (X.shape[0], n_levels),
                "Encode or drop names and free text in an outer Pipeline.",
            )

        # Trees take infinity, as a value beyond all others. No distance could hold it.
        numbers = self._any_numbers(X)
        self._limits = None if one_way else _finite_limits(numbers)
        numbers = self._limited(numbers)
        whole, typical, self._fill = np.zeros((3, len(self._numeric)))
        for i, column in distributions(numbers):
            ordinary = column.without_outliers()
            whole[i], typical[i] = (
                column.typical_difference,
                ordinary.typical_difference,
            )
            self._fill[i] = ordinary.mean
        # Where scale means nothing, a constant column has no unit and is dropped.
        self._scale = whole if rescale else np.ones_like(whole)
        #: What each number is multiplied by.
        self.inverse = 1 / np.where(self._scale > 0, self._scale, np.inf)
        self._gappy = np.flatnonzero(np.isnan(np.asarray(numbers.sum(axis=0)).ravel()))
        #: The typical difference between ordinary rows along each axis of the space.
        self.spread = np.append(
            typical * self.inverse, np.ones(len(self._gappy) + n_levels)
        )
        #: Masks the axes along which the decoded rows change in jumps.
        self.is_discrete = np.arange(len(self.spread)) >= len(self._numeric)
        sizes = [len(levels) for levels in self._levels.values()]
        #: For each axis, the number of its column's categories, or 0.
        self.n_levels = np.append(
            np.zeros(len(self.spread) - n_levels), np.repeat(sizes, sizes)
        )
        #: For each axis, the position of its column.
        self.columns = np.concatenate(
            [
                self._numeric,
                self._numeric[self._gappy],
                np.repeat([*self._levels], sizes),
            ]
        ).astype(np.intp)
        self._observed: dict[int, tuple[Array, Array]] = {}
        if opaque and not one_way:
            self.keep_to_observed_values(opaque)

    def keep_to_observed_values(self, columns: list[int] | None = None) -> None:
        """Decode numeric `columns`, or all, as the nearest cell of a training row."""
        numbers = dense(self._numbers(self._rows))
        for i, j in enumerate(self._numeric.tolist()):
            if columns is None or j in columns:
                self._observed[j] = np.unique(numbers[:, i], return_index=True)
                self.is_discrete[i] = True

    def _flat(self, X: Rows) -> Any:
        if self._frame is not None and not is_frame(X):
            columns = dict(zip(self._frame.columns, dense(X).T, strict=True))
            return nw.from_dict(columns, backend=self._frame.implementation)
        if is_frame(X):
            return (
                nw.from_native(X).to_numpy()
                if self._frame is None
                else nw.from_native(X)
            )
        return X if X.ndim == 2 else X.reshape(len(X), -1)

    def _has_numeric_dtype(self, X: Any) -> Array:
        if self._frame is None:
            return np.full(X.shape[1], X.dtype.kind in "biufc")
        return np.array([t.is_numeric() or t == nw.Boolean for t in X.schema.dtypes()])

    def _column(self, X: Any, j: int) -> Any:
        return X[:, int(j)] if self._frame is not None else dense(X[:, [j]]).ravel()

    def _numbers(self, X: Any) -> Matrix:
        return self._limited(self._any_numbers(X))

    def _limited(self, numbers: Matrix) -> Matrix:
        cells = numbers.data if sparse.issparse(numbers) else numbers
        if self._limits is None or not np.isinf(cells).any():
            assert_all_finite(numbers, allow_nan=True, input_name="X")
            return numbers
        if not sparse.issparse(numbers):
            return np.where(np.isinf(cells), cells.clip(*self._limits), cells)
        limited = np.where(
            np.isinf(cells), cells.clip(*self._limits[:, numbers.indices]), cells
        )
        return type(numbers)((limited, numbers.indices, numbers.indptr), numbers.shape)

    def _any_numbers(self, X: Any) -> Matrix:
        is_numeric = self._has_numeric_dtype(X)
        if self._frame is not None or not is_numeric.all():
            columns = [
                self._column(X, j).cast(nw.Float64).to_numpy()
                if is_numeric[j]
                else self._parse(X, j)
                for j in self._numeric.tolist()
            ]
            X = np.column_stack([np.empty((len(X), 0)), *columns])
        elif len(self._numeric) < X.shape[1]:
            X = X[:, self._numeric]
        return check_array(
            X,
            accept_sparse="csr",
            dtype=np.float64,
            ensure_all_finite=False,
            ensure_min_features=0,
            input_name="X",
        )

    def numbers(self, X: Rows) -> Matrix:
        """Return the numeric columns as they are."""
        return self._numbers(self._flat(X))

    def _parse(self, X: Any, j: int) -> Array:
        try:
            return np.array([number(cell) for cell in cells_of(self._column(X, j))])
        except (TypeError, ValueError) as error:
            name = int(j) if self._frame is None else self._frame.columns[j]
            raise ValueError(
                f"Column {name!r} held numbers in the rows given to fit, but: {error}."
            ) from error

    def encode(self, X: Rows) -> Matrix:
        """Return the points for rows `X`, sparse if the training rows were."""
        X = self._flat(X)
        numbers = self._numbers(X)
        flags = [np.isnan(dense(numbers[:, self._gappy]))]
        flags += [self._one_hot(X, j) for j in self._levels]
        if self._is_sparse:
            numbers = sparse.csr_array(numbers, copy=True)
            gaps = np.isnan(numbers.data)
            numbers.data[gaps] = self._fill[numbers.indices[gaps]]
        elif (gaps := np.isnan(numbers := dense(numbers))).any():
            numbers = np.where(gaps, self._fill, numbers)
        parts = [numbers * self.inverse, *(part for part in flags if part.shape[1])]
        return stack(parts, axis=1).astype(np.float64, copy=False)

    def _one_hot(self, X: Any, j: int) -> Matrix:
        """Flag each row's category. One that training lacked gets no flag."""
        levels, cells = self._levels[j], cells_of(self._column(X, j))
        known = {cell: levels.get(_key(cell), (0, -1))[1] for cell in set(cells)}
        codes = np.array([known[cell] for cell in cells])
        if not self._has_sparse_levels:
            return codes[:, None] == np.arange(len(levels))
        rows = np.flatnonzero(codes >= 0).astype(np.int32)
        cells_set = np.ones(len(rows)), (rows, codes[rows].astype(np.int32))
        return sparse.csr_array(cells_set, (len(codes), len(levels)))

    def decode(self, points: Matrix) -> Rows:
        """Return the rows nearest to `points`, in the training rows' container."""
        n_numeric = len(self._numeric)
        if self._is_sparse and points.shape[1] == n_numeric:
            rows = sparse.csr_matrix(points * self._scale)
            rows.indices, rows.indptr = map(np.int32, (rows.indices, rows.indptr))
            return rows
        sizes = [n_numeric, len(self._gappy), *map(len, self._levels.values())]
        numbers, missing, *one_hots = np.split(dense(points), np.cumsum(sizes)[:-1], 1)
        numbers = np.where(self._scale > 0, numbers * self._scale, self._fill)
        numbers[:, self._gappy] = np.where(
            missing > 0.5, np.nan, numbers[:, self._gappy]
        )
        if self._frame is None and not (self._levels or self._observed):
            return numbers.reshape(-1, *self._row_shape)

        columns = dict(zip(self._numeric.tolist(), numbers.T, strict=True))
        # For the other columns, the training rows from which to copy each cell.
        sources = {
            j: rows[_nearest(values, columns[j])]
            for j, (values, rows) in self._observed.items()
        }
        for (j, levels), one_hot in zip(self._levels.items(), one_hots, strict=True):
            examples = np.array([row for row, _ in levels.values()])
            sources[j] = examples[one_hot.argmax(axis=1)]
        for j, positions in sources.items():
            cells = self._column(self._rows, j)[positions]
            is_series = self._frame is not None
            columns[j] = nw.maybe_reset_index(cells).to_native() if is_series else cells
        ordered = [columns[j] for j in range(len(columns))]
        if self._frame is None:
            return np.column_stack(ordered).reshape(-1, *self._row_shape)
        named = dict(zip(self._frame.columns, ordered, strict=True))
        return nw.from_dict(named, backend=self._frame.implementation).to_native()


def is_mixed(X: Rows) -> bool:
    """Tell whether `X` holds text, objects or dates, or is a frame with gaps."""
    if not is_frame(X):
        values = X if hasattr(X, "ndim") and not hasattr(X, "iloc") else np.asarray(X)
        return bool(values.dtype.kind in "OUSmM")
    return any(
        not (column.dtype.is_numeric() or column.dtype == nw.Boolean)
        or column.null_count()
        or (column.dtype.is_float() and column.is_nan().any())
        for column in nw.from_native(X).iter_columns()
    )


def mixed_features(X: Rows) -> Callable[[Rows], Matrix]:
    """Return the map from rows like `X` to numbers, where no model makes one."""
    if len(getattr(X, "shape", ())) > 1:
        table = TableEmbedding(X, one_way=True)
        if len(table.spread):
            return table.encode
    raise ValueError(
        "X holds neither numbers nor categories that recur. Pass a transformer that "
        "turns it into numbers, such as estimator=TfidfVectorizer() for texts."
    )


def _finite_limits(numbers: Matrix) -> Array:
    """Return values a little below and a little above each column's finite ones."""
    if sparse.issparse(numbers):
        low, high = np.zeros((2, numbers.shape[1]))
        cells = np.nan_to_num(numbers.data, posinf=0, neginf=0)
        np.minimum.at(low, numbers.indices, cells)
        np.maximum.at(high, numbers.indices, cells)
    else:
        is_finite = np.isfinite(numbers)
        low = numbers.min(axis=0, where=is_finite, initial=np.inf)
        high = numbers.max(axis=0, where=is_finite, initial=-np.inf)
        low, high = np.where(low <= high, [low, high], 0)
    margin = np.where(high > low, high / 10 - low / 10, 1)
    with np.errstate(over="ignore"):  # the largest float is a common sentinel
        return np.nan_to_num([low - margin, high + margin])


def _nearest(values: Array, numbers: Array) -> Array:
    """Return the position of each number's nearest in sorted `values`. NaN is last."""
    finite = values[~np.isnan(values)]
    nearest = np.searchsorted((finite[:-1] + finite[1:]) / 2, numbers)
    return np.where(np.isnan(numbers), len(values) - 1, nearest)


def cells_of(column: Any) -> list[Any]:
    """List the cells of a narwhals Series or an array."""
    if isinstance(column, nw.Series):
        return column.to_list()
    # NumPy lists its finest dates as integers.
    unit = f"{column.dtype.kind}8[us]" if column.dtype.kind in "mM" else column.dtype
    return column.astype(unit, copy=False).tolist()


def _key(cell: Any) -> Any:
    """Return None for each kind of missing value."""
    return None if is_missing(cell) else cell


def _levels(column: Any) -> dict[Any, tuple[int, int]]:
    """Map each category to a row that has it, and to its position."""
    try:
        found = {cell: row for row, cell in enumerate(cells_of(column))}
    except TypeError as error:
        raise TypeError(
            f"Each cell of the X argument must be a string, date or number: {error}."
        ) from error
    rows = {_key(cell): row for cell, row in found.items()}
    return {key: (rows[key], i) for i, key in enumerate(sorted(rows, key=str))}


def _is_declared_category(column: Any) -> bool:
    return isinstance(column, nw.Series) and column.dtype in (nw.Categorical, nw.Enum)


def number(cell: Any) -> float:
    """Read a number, or a date or a duration in seconds."""
    if is_missing(cell):
        return np.nan
    if isinstance(cell, datetime):
        clock = cell.replace(tzinfo=None) - datetime(1970, 1, 1)
        cell = clock - (cell.utcoffset() or timedelta())
    elif isinstance(cell, date):
        cell -= date(1970, 1, 1)
    return cell.total_seconds() if isinstance(cell, timedelta) else float(cell)


def is_number(cell: Any) -> bool:
    """Tell whether a cell is a quantity. Text such as "02139" is a code."""
    if isinstance(cell, str) and cell[:1] == "0" and cell[1:2].isdigit():
        return False
    try:
        number(cell)
    except (TypeError, ValueError):
        return False
    return True
