"""Raw rows of any kind as numbers, by rules that learn nothing from their values."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import normalize

from ..._models.gradients.table import cells_of, is_number, number
from ..._results.display import materialise
from ..._utils.blocks import runs
from ..._utils.dtypes import is_missing
from ..._utils.optional import is_instance
from ..._utils.rows import dense, is_frame, n_rows, spaced, stack, take
from ..._utils.scaling import have_unit_length
from ..._utils.typing import Array, Matrix, Rows

_LEVEL_BINS, _WORD_BINS = 2**12, 2**17
# An image or a series is averaged down to about this many values.
_MAX_VALUES, _PICTURE_SIDE = 768, 64
_BLOCK_ROWS, _BLOCK_IMAGES = 4096, 256
# A dense matrix of this many columns, with so few of its cells set, is a sparse one.
_MIN_SPARSE_COLUMNS, _MAX_DENSITY = 64, 0.1
# Strings that recur are categories, unless they have more words and signs than this.
_MAX_NAME_WORDS = 6
# Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|\w+|[^\w\s]")


class Features(NamedTuple):
    """Rows in three parts, any of which may have no columns."""

    #: Dense, with NaN for a missing value.
    numbers: Array
    #: Sparse: categories, and the columns of a sparse table.
    levels: Matrix
    #: Sparse, and compared by direction alone.
    words: Matrix

    @classmethod
    def join(cls, blocks: Iterable[Self]) -> Self:
        """Concatenate blocks of rows."""
        return cls(*map(stack, zip(*blocks, strict=True)))

    def take(self, rows: Array | slice) -> Self:
        """Select rows."""
        return type(self)(*(part[rows] for part in self))

    def hashes(self) -> Array:
        """Return a number for each row, which only equal rows share."""
        found = np.array([hash(row.tobytes()) for row in self.numbers])
        for part in self.levels, self.words:
            found *= 31
            # Weights that look random, so that no two sets of columns have one sum.
            weighted = part.data * np.sin(1.0 + part.indices)
            rows = np.repeat(np.arange(len(found)), np.diff(part.indptr))
            found += (
                np.bincount(rows, weighted, len(found)).astype(float).view(np.int64)
            )
        return found


class Reader:
    """Reads rows like `X`, but for the columns at the positions in `unused`."""

    def __init__(self, X: Rows, unused: Collection[int] = ()) -> None:
        shape: tuple[int, ...] = getattr(X, "shape", ())
        self._names = [str(c) for c in nw.from_native(X).columns] if is_frame(X) else []
        self._used = np.setdiff1d(np.arange(shape[1] if _is_table(X) else 0), [*unused])
        self._block = _BLOCK_ROWS if len(shape) in {1, 2} else _BLOCK_IMAGES
        first = take(X, spaced(n_rows(X), self._block))
        self._is_matrix = _is_table(first) and _holds_numbers(first, unused)
        self._kinds = {name: _kind(x) for name, x in self._fields(first).items()}
        #: Whether the sparse columns were made before skxai saw the rows.
        self.is_vectorised = bool({"sparse", "unit"} & {*self._kinds.values()})
        self._owners = self._read(take(X, slice(1)))[1]

    def __call__(self, X: Rows, rows: Array | None = None) -> Features:
        """Read `X`, or the `rows` at some positions."""
        rows = np.arange(n_rows(X)) if rows is None else rows
        blocks = (take(X, rows[run]) for run in runs(len(rows), self._block))
        return Features.join(self._read(block)[0] for block in blocks)

    def column_names(self, columns: list[Array]) -> list[str]:
        """Name the raw column behind some `columns` of each part of `Features`."""
        names = []
        for owners, own in zip(self._owners, columns, strict=True):
            starts = np.cumsum([0, *(width for _, width in owners)])
            positions = starts.searchsorted(own, side="right") - 1
            for i, j in zip(positions, own - starts[positions], strict=True):
                names.append(owners[i][0] or self._name(self._used[j]))
        return names

    def _name(self, j: int) -> str:
        return self._names[j] if self._names else f"x{j}"

    def _fields(self, X: Rows) -> dict[str, Any]:
        """Split rows into named fields. A whole matrix of numbers has no name."""
        X = materialise(X)
        if isinstance(X, Mapping):
            # A tokenizer's other fields say how its batch was padded.
            if "input_ids" in X:
                masks = X.get("attention_mask", [1] * n_rows(X))
                pairs = zip(X["input_ids"], masks, strict=True)
                return {
                    "text": [" ".join(map(str, i[i * 0 + m > 0])) for i, m in pairs]
                }
            return {str(name): _as_field(field) for name, field in X.items()}
        if not _is_table(X):
            field = _as_field(X)
            return {"text" if isinstance(field[0], str) else "input": field}
        used = self._used.astype(np.intp)
        X = nw.from_native(X) if is_frame(X) else X
        if not self._is_matrix:
            return {self._name(j): _as_field(X[:, j]) for j in used.tolist()}
        X = X[:, used] if len(used) < X.shape[1] else X
        if isinstance(X, nw.DataFrame):
            X = X.select(nw.all().cast(nw.Float64)).to_numpy()
        return {"": X if X.dtype.kind in "biuf" else X.astype(float)}

    def _read(self, X: Rows) -> tuple[Features, list[list[tuple[str, int]]]]:
        """Return the features, and for each part its fields' names and widths."""
        fields, n = self._fields(X), n_rows(X)
        if missing := self._kinds.keys() - fields.keys():
            raise ValueError(f"X lacks {missing.pop()!r}, which the training rows had.")
        empty = sparse.csr_array((n, 0))
        parts: list[list[tuple[str, Matrix]]]
        numbers, levels, words = parts = [
            [("", dense(empty))],
            [("", empty)],
            [("", empty)],
        ]
        for name, kind in self._kinds.items():
            field = fields[name]
            match kind:
                case "matrix":
                    numbers.append((name, dense(field).reshape(n, -1)))
                case "number":
                    numbers.append((name, np.array([[_or_nan(c)] for c in field])))
                case "array":
                    numbers.append((name, _summaries(field)))
                case "sparse":
                    levels.append((name, _as_sparse(field)))
                case "unit":
                    words.append((name, _as_sparse(field)))
                case "record":
                    levels.append((name, _as_sparse(FeatureHasher().transform(field))))
                case "category":
                    tokens = [[_level(cell)] for cell in field]
                    levels.append((name, _hashed(tokens, _LEVEL_BINS)))
                case "text":
                    texts = ["" if is_missing(t) else str(t) for t in field]
                    tokens = [list({*_WORD.findall(text.lower())}) for text in texts]
                    words.append((name, normalize(_hashed(tokens, _WORD_BINS))))
                    numbers.append((name, np.log1p([[len(text)] for text in texts])))
        features = Features(*(stack([X for _, X in part], axis=1) for part in parts))
        return features, [[(name, X.shape[1]) for name, X in part] for part in parts]


def _is_table(X: Rows) -> bool:
    return len(getattr(X, "shape", ())) == 2 and not isinstance(X, Mapping)


def _holds_numbers(X: Rows, unused: Collection[int]) -> bool:
    if not is_frame(X):
        return bool(getattr(X, "dtype", np.dtype(object)).kind in "biuf")
    dtypes = enumerate(nw.from_native(X).schema.dtypes())
    return all(t.is_numeric() or t == nw.Boolean for j, t in dtypes if j not in unused)


def _as_field(values: Any) -> Any:
    """Return an array of numbers, or else a list of cells."""
    values = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(values, nw.Series):
        return cells_of(values)
    if isinstance(values, np.ndarray):
        return values if values.dtype.kind in "biuf" else cells_of(values)
    return list(values)


def _kind(field: Any) -> str:
    if not isinstance(field, list):
        if field.ndim > 2:
            return "array"
        is_wide = field.ndim == 2 and field.shape[1] >= _MIN_SPARSE_COLUMNS
        if is_wide and (field != 0).sum() < _MAX_DENSITY * np.prod(field.shape):
            return "unit" if have_unit_length(_as_sparse(field)) else "sparse"
        return "matrix"
    if is_instance(field[0], "PIL.Image.Image") or _is_array(field[0]):
        return "array"
    cells = [cell for cell in field if not is_missing(cell)]
    if cells and isinstance(cells[0], Mapping):
        return "record"
    if all(map(is_number, cells)):
        return "number"
    texts = set(map(str, cells))
    n_words = np.mean([len(_WORD.findall(text)) for text in texts])
    is_free = 2 * len(texts) > len(cells) and n_words > 1.5
    return "text" if is_free or n_words > _MAX_NAME_WORDS else "category"


def _is_array(cell: Any) -> bool:
    return isinstance(cell, np.ndarray | list) and np.asarray(cell).dtype.kind in "iuf"


def _or_nan(cell: Any) -> float:
    try:
        return number(cell)
    except (TypeError, ValueError):
        return np.nan


def _level(cell: Any) -> str:
    """Name a category alike in any dtype."""
    if is_missing(cell):
        return "\0"
    return str(float(cell) if isinstance(cell, int | float | np.number) else cell)


def _hashed(tokens: list[list[str]], n_bins: int) -> Matrix:
    hasher = FeatureHasher(n_bins, input_type="string", alternate_sign=False)
    return sparse.csr_array(hasher.transform(tokens))


def _as_sparse(X: Matrix) -> Matrix:
    X = sparse.csr_array(X, dtype=np.float64, copy=True)
    X.data[~np.isfinite(X.data)] = 0
    X.sum_duplicates()
    X.eliminate_zeros()
    return X


def _summaries(field: Any) -> Array:
    """Return a small copy of each image or series, then its level and its texture."""
    if isinstance(field, list):  # whose items may differ in size
        return np.vstack([_summaries(_resized(item)[None]) for item in field])
    X = small = field.astype(np.float32, copy=False)
    axes = tuple(range(1, X.ndim))
    long = [axis for axis in axes if X.shape[axis] > 4]
    side = round((_MAX_VALUES / 3) ** (1 / max(len(long), 1)))
    for axis in long:
        starts = np.linspace(0, X.shape[axis], min(side, X.shape[axis]), endpoint=False)
        starts = starts.astype(np.intp)
        sizes = np.diff(starts, append=X.shape[axis]).astype(np.float32)
        small = np.add.reduceat(small, starts, axis=axis).swapaxes(axis, -1) / sizes
        small = small.swapaxes(axis, -1)
    # Averaging hides noise and blur.
    texture = [np.abs(np.diff(X, axis=axis)).mean(axes) for axis in long]
    return np.column_stack(
        [small.reshape(len(X), -1), X.mean(axes), X.std(axes), *texture]
    )


def _resized(item: Any) -> Array:
    """Bring an image or a series of any size to one size."""
    if is_instance(item, "PIL.Image.Image"):
        return np.asarray(item.convert("RGB").resize((_PICTURE_SIDE, _PICTURE_SIDE)))
    item = np.atleast_1d(item)
    picks = (
        np.linspace(0, size - 1, _PICTURE_SIDE if size > 4 or item.ndim == 1 else 4)
        for size in item.shape
    )
    return item[np.ix_(*(np.rint(at).astype(np.intp) for at in picks))]
