"""Running blocks of rows on joblib's workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from .allocator import reuse_freed_memory_in_worker
from .blocks import runs
from .optional import is_instance, require
from .pickling import Parcel
from .rows import n_rows, take
from .threads import share_of_cores
from .typing import Rows

T = TypeVar("T")


@dataclass
class _Block:
    """A task's own rows. Dask would put bare arrays on one worker, which may die."""

    parts: list[Rows]


def map_blocks(
    function: Callable[..., T],
    *parts: Rows,
    size: int,
    n_jobs: int | None = 1,
    prefer: str | None = "threads",
    progress: str | None = None,
) -> Iterator[T]:
    """Yield `function` of each run of at most `size` rows of `parts`, in order.

    A part may be None. Unless the user has chosen a backend, workers are the
    ``"threads"`` or ``"processes"`` that `prefer` names, and None runs the job inline.
    `progress` is the title of a progress bar, or None for no bar.
    """
    n, workers = n_rows(parts[0]), _count_workers(n_jobs, prefer)
    blocks = runs(n, min(size, -(-n // workers)))
    tasks = (
        _Block([None if X is None else take(X, rows) for X in parts]) for rows in blocks
    )
    if workers == 1:
        results = (function(*task.parts) for task in tasks)
    else:
        run, shared = _dispatch(function, min(workers, len(blocks)), prefer)
        parallel = Parallel(workers, prefer=prefer, return_as="generator", batch_size=1)
        results = parallel(delayed(run)(shared, task) for task in tasks)
    if progress is None:
        return results
    return iter(tqdm(results, desc=progress, total=len(blocks), unit="block"))


def _count_workers(n_jobs: int | None, prefer: str | None) -> int:
    """Count the workers. A job that is already on one, as in a search, stays there."""
    if n_jobs == 1:
        return 1
    backend = get_active_backend()[0]
    is_chosen = get_active_backend(prefer="threads")[0] is backend
    is_nested = backend.nesting_level or (
        _is_dask(backend)
        and hasattr(require("distributed.worker", extra="dask").thread_state, "key")
    )
    return 1 if is_nested or not (prefer or is_chosen) else effective_n_jobs(n_jobs)


def _is_dask(backend: Any) -> bool:
    return is_instance(backend, "joblib._dask.DaskDistributedBackend")


def _dispatch(
    function: Callable[..., T], workers: int, prefer: str | None
) -> tuple[Callable[[Any, _Block], T], Any]:
    """Return what workers should call, and the first argument that all tasks share."""
    backend = get_active_backend(prefer=prefer)[0]
    if getattr(backend, "supports_sharedmem", False):
        return partial(_run_on_thread, workers), function
    parcel = Parcel(function)
    if _is_dask(backend):
        # One copy for each worker, so that any of them can take over from another.
        (parcel,) = backend.client.scatter([parcel], broadcast=True, hash=False)
    return _run_in_process, parcel


def _run_on_thread(workers: int, function: Callable[..., T], block: _Block) -> T:
    with share_of_cores(workers):
        return function(*block.parts)


def _run_in_process(parcel: Parcel, block: _Block) -> Any:
    reuse_freed_memory_in_worker()
    return parcel.open()(*block.parts)
