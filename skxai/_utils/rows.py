"""Counting and selecting rows, whatever container holds them."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series
from scipy import sparse

from .optional import is_instance
from .sklearn_private import num_samples, safe_indexing
from .typing import Array, Matrix, Rows

#: Where an item of a Dataset that is a dict holds its label.
LABEL_KEYS = "labels", "label"


class Pictures(list[Any]):
    """PIL images that are to reach a model as such, and not as one array."""


def is_frame(X: Rows) -> bool:
    """Tell whether `X` is a pandas, polars or other data frame."""
    return is_into_dataframe(X)


def is_dataset(X: Rows) -> bool:
    """Tell whether `X` is a torch Dataset, or one of Hugging Face's."""
    return any(is_instance(X, f"{m}.Dataset") for m in ("torch.utils.data", "datasets"))


def as_rows(X: Rows) -> Rows:
    """Return `X` in a container that `take` can index, copying only if it must."""
    if type(X) is np.ndarray or isinstance(X, Pictures):
        return X
    if isinstance(X, str):
        raise ValueError("X is a single string. Pass a list of texts, such as [text].")
    if is_instance(X, "torch.utils.data.DataLoader"):
        raise TypeError("X is a DataLoader. Pass its dataset, loader.dataset.")
    if is_instance(X, "torch.utils.data.IterableDataset"):
        raise TypeError(
            "X is an IterableDataset, whose rows cannot be looked up. Pass a Dataset "
            "with __getitem__ and __len__, or arrays."
        )
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, Mapping):
        return {key: as_rows(field) for key, field in X.items()}
    if is_instance(X, "torch.Tensor"):
        is_bfloat = str(X.dtype) == "torch.bfloat16"  # which NumPy lacks
        return (X.float() if is_bfloat else X).detach().cpu().numpy()
    if is_instance(X, "skorch.helper.SliceDataset") and X.idx == 0:
        return X.dataset if X.indices is None else take(X.dataset, X.indices_)
    if is_frame(X) or is_into_series(X) or is_dataset(X):
        return X
    if isinstance(X, Sequence) and len(X) and isinstance(X[0], str | Mapping):
        return list(X)
    if is_pictures(X) and not _make_one_array(X):
        return list(X)
    if _differ_in_size(X):
        return np.fromiter(map(as_rows, X), object)
    rows = np.asarray(X)
    # NumPy turns every cell into a string if one is.
    mixed = isinstance(X, Sequence) and rows.dtype.kind == "U"
    return np.asarray(X, dtype=object) if mixed else rows


def _differ_in_size(X: Rows) -> bool:
    """Tell whether `X` lists images or sequences that do not make one array."""
    has_axes = isinstance(X, Sequence) and len(X) and getattr(X[0], "ndim", 0) > 1
    return bool(has_axes) and len({np.shape(row) for row in X}) > 1


def is_pictures(X: Rows) -> bool:
    """Tell whether `X` is a sequence of PIL images."""
    return (
        isinstance(X, Sequence) and len(X) > 0 and is_instance(X[0], "PIL.Image.Image")
    )


def _make_one_array(pictures: Sequence[Any]) -> bool:
    """Tell whether PIL images share one size, and one mode without a palette."""
    forms = {(picture.mode, picture.size) for picture in pictures}
    return len(forms) == 1 and not pictures[0].mode.startswith("P")


def n_rows(X: Rows) -> int:
    """Count the rows of `X`."""
    if isinstance(X, np.ndarray) and X.ndim:
        return len(X)
    return num_samples(next(iter(X.values())) if isinstance(X, Mapping) else X)


def take(X: Rows, rows: slice | Array) -> Rows:
    """Select rows by position, keeping the container."""
    if isinstance(X, np.ndarray):
        return X[rows]
    if isinstance(X, Mapping):
        return {key: take(field, rows) for key, field in X.items()}
    if is_dataset(X):
        from torch.utils.data import Subset

        return Subset(X, np.arange(len(X))[rows].tolist())
    if isinstance(X, Pictures):
        return Pictures(safe_indexing(X, rows))
    return safe_indexing(X, rows)


def spaced(n: int, limit: int) -> Array:
    """Return at most `limit` positions spread evenly over `n` rows."""
    return np.linspace(0, n - 1, min(n, limit)).astype(np.intp)


def dense(X: Matrix) -> Array:
    """Return a block of rows as a NumPy array."""
    return X.toarray() if sparse.issparse(X) else np.asarray(X)


def like(X: Rows, values: Array) -> Rows:
    """Put an array of rows in the container of `X`, with its columns and dtypes."""
    if isinstance(X, np.ndarray):
        return values
    if sparse.issparse(X):
        return type(X)(values)
    if is_instance(X, "pandas.DataFrame"):
        frame = type(X)(values, columns=X.columns, copy=False)
        is_uniform = (X.dtypes == values.dtype).all()
        return frame if is_uniform else frame.astype(X.dtypes)
    old = nw.from_native(X)
    return nw.from_numpy(values, old.schema, backend=old.implementation).to_native()


def stack(blocks: Sequence[Matrix], *, axis: int = 0) -> Matrix:
    """Join matrices along `axis`. The result is CSR if any of them is sparse."""
    if any(map(sparse.issparse, blocks)):
        join = sparse.hstack if axis else sparse.vstack
        return join([sparse.csr_array(block) for block in blocks], format="csr")
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=axis)


def not_empty(X: Rows) -> Rows:
    """Return `X`, which must have a row."""
    if not n_rows(X):
        raise ValueError("X has no rows.")
    return X
