"""What the benchmarks share: the command line, the data sets, timing and tables."""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory
from joblib.externals import loky
from scipy import sparse
from tqdm import tqdm

from skxai._utils.pickling import Parcel
from skxai.metrics._datamodeling import mean_spearman

memory = Memory(Path(__file__).parent / ".cache", verbose=0)


def main(*sections):
    """Run the sections named on the command line, or all, and print their tables."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default="data", help="the data folder")
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    args = parser.parse_args()
    for name in args.only:
        print(f"\n## {by_name[name].__doc__}\n", flush=True)
        table = pd.DataFrame(
            tqdm(by_name[name](args.data), unit="row", leave=False, disable=None)
        )
        print(table.to_markdown(index=False, floatfmt=".4g"), flush=True)


def timed(function, repeats=3):
    """Return the best of `repeats` wall times in seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def lds(subsets, outputs, scores, baseline=None):
    """Return the LDS of `scores`, less that of any `baseline`, and its standard error.

    `subsets` is a (models, rows) mask, `outputs` is (models, queries), and the scores
    are (queries, rows). The error is for these queries. It comes from a bootstrap of
    the models, with the same draws for both sets of scores, so that a difference is
    known better than either figure.
    """
    sums = [subsets @ each.T for each in (scores, baseline) if each is not None]

    def statistic(drawn):
        first, *others = (mean_spearman(each[drawn], outputs[drawn]) for each in sums)
        return first - sum(others)

    draws = np.random.default_rng(0).integers(len(outputs), size=(200, len(outputs)))
    return statistic(...), np.std(list(map(statistic, draws)), ddof=1)


def with_error(value, error):
    """Format a figure and its standard error for a table."""
    return f"{value:.3f} ± {error:.3f}"


def cifar10(data):
    """Return standardised channels-first images and their labels."""
    with np.load(data / "cifar10.npz") as file:
        X, y = file["X"].transpose(0, 3, 1, 2), file["y"]
    X = np.ascontiguousarray((X - X.mean()) / X.std(), dtype=np.float32)
    return X, y.astype(np.int64)


def mnist(data):
    """Return flat digits in [0, 1] and their labels."""
    with np.load(data / "mnist.npz") as file:
        X, y = file["X"], file["y"]
    return X.reshape(len(X), -1).astype(np.float32) / 255, y.astype(np.int64)


def _shuffled_table(path, target):
    table = pd.read_csv(path).sample(frac=1, random_state=0, ignore_index=True)
    return table.drop(columns=target), table[target].to_numpy()


def spambase(data):
    """Return the e-mails' features, log-transformed, and their labels."""
    X, y = _shuffled_table(data / "spambase.csv.gz", "spam")
    return np.log1p(X.to_numpy()), y


def sms_spam(data):
    """Return the raw messages and their labels."""
    X, y = _shuffled_table(data / "sms_spam.csv.gz", "label")
    return X["text"].to_numpy(), y


def adult(data):
    """Return the raw census frame and the income labels."""
    return _shuffled_table(data / "adult.csv.gz", "income")


def sparse_rows(n, d):
    """Return rows of 20 words each, some far more common than others, and labels."""
    rng = np.random.default_rng(1)
    words = (d * rng.random(20 * n) ** 3).astype(np.int32)
    rows = np.arange(n, dtype=np.int32).repeat(20)
    X = sparse.csr_matrix((np.full(20 * n, 0.2), (rows, words)), (n, d))
    return X, (X @ rng.normal(size=d) > rng.normal(0, 0.3, n)).astype(int)


def flip_labels(y, share=0.1):
    """Return a mask of random rows, and labels in which those have another class."""
    rng = np.random.default_rng(0)
    flipped, n_classes = rng.random(len(y)) < share, y.max() + 1
    return flipped, (y + flipped * rng.integers(1, n_classes, len(y))) % n_classes


def peak_mb(function):
    """Return how far a new process's resident memory rises in `function`, on Linux."""

    def resident(field):
        return int(
            re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        )

    def measure(parcel):
        function = parcel.open()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident("VmRSS")
        function()
        return (resident("VmHWM") - before) / 1024

    with loky.ProcessPoolExecutor(1) as pool:
        return pool.submit(measure, Parcel(function)).result()
