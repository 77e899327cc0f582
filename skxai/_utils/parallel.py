"""Running blocks of rows on joblib's workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import ThreadpoolController
from tqdm.auto import tqdm

from .blocks import runs, spare_memory
from .optional import is_instance, require
from .pickling import Parcel
from .rows import n_rows, take
from .threads import share_of_cores
from .typing import Rows

T = TypeVar("T")

# Enough tasks to even out the load, and few enough that sending them costs little.
_TASKS_PER_WORKER, _TASK_BYTES = 6, 2**23


@dataclass
class _Task:
    """A task's own rows. Dask would put bare arrays on one worker, which may die."""

    parts: Sequence[Rows]
    size: int

    def split(self, size: int) -> Iterator["_Task"]:
        for rows in runs(n_rows(self.parts[0]), size):
            yield _Task(
                [X if X is None else take(X, rows) for X in self.parts], self.size
            )

    def run(self, function: Callable[..., T]) -> Iterator[T]:
        return (function(*block.parts) for block in self.split(self.size))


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
    job = _Task(parts, min(size, -(-n // workers)))
    n_blocks = -(-n // job.size)
    if workers == 1:
        results = job.run(function)
    else:
        results = _on_workers(function, job, n_blocks, workers, prefer)
    if progress is None:
        return results
    return iter(tqdm(results, desc=progress, total=n_blocks, unit="block"))


def with_progress(items: Sequence[T], title: str, verbose: int) -> Iterable[T]:
    """Return `items`, behind a progress bar if `verbose`."""
    return tqdm(items, desc=title, leave=None) if verbose else items


@contextmanager
def stages(title: str, n: int, verbose: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that announces each of `n` stages on a bar, if `verbose`."""
    if not verbose:
        yield lambda _: None
        return
    with tqdm(desc=title, total=n, unit="stage") as bar:

        def begin(name: str) -> None:
            bar.update(bool(bar.postfix))
            bar.set_postfix_str(name)

        yield begin
        begin("")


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


def _on_workers(
    function: Callable[..., T],
    job: _Task,
    n_blocks: int,
    workers: int,
    prefer: str | None,
) -> Iterator[T]:
    backend = get_active_backend(prefer=prefer)[0]
    parallel = Parallel(workers, prefer=prefer, return_as="generator", batch_size=1)
    if getattr(backend, "supports_sharedmem", False):
        limit = partial(share_of_cores, ThreadpoolController(), min(workers, n_blocks))
        run = delayed(partial(_run_on_thread, function, limit))
        return parallel(map(run, job.split(job.size)))

    parcel = Parcel(function)
    if _is_dask(backend):
        # One copy for each worker, so that any of them can take over from another.
        (parcel,) = backend.client.scatter([parcel], broadcast=True, hash=False)
    n_tasks = max(
        _TASKS_PER_WORKER * workers, getattr(job.parts[0], "nbytes", 0) // _TASK_BYTES
    )
    tasks = job.split(job.size * -(-n_blocks // n_tasks))
    results = parallel(delayed(_run_in_process)(parcel, task) for task in tasks)
    return chain.from_iterable(map(Parcel.open, results))


def _run_on_thread(
    function: Callable[..., T], limit: Callable[[], Any], block: _Task
) -> T:
    with limit():
        return function(*block.parts)


def _run_in_process(parcel: Parcel, task: _Task) -> Parcel:
    with spare_memory():
        # Dask would send each small array of a bare list as a frame of its own.
        return Parcel(list(task.run(parcel.open())))
