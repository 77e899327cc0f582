"""The Stein-kernel explainer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._base import ExampleExplainer
from .._kernels import KERNELS, Cloud, Coordinates, paired_inner
from .._models.capabilities import alternative
from .._models.features import gradient_source
from .._models.gradients import Gradients
from .._models.links import other_classes
from .._models.units import SCALE_OPTIONS, feature_units
from .._results import GoodnessOfFit
from .._utils.blocks import Buffers, rows_that_fit, tiles
from .._utils.rows import as_rows, is_dataset, n_rows, stack, take
from .._utils.sklearn_private import Interval, StrOptions, fit_context, validate_params
from .._utils.typing import Array, Estimator, Rows
from .bandwidth import auto_gamma
from .drift import Draws, Reference
from .kernel import Points, Scored, SteinKernel
from .neighbors import break_ties


class KSDExplainer(ExampleExplainer):
    """Explain a classifier's predictions by training rows, with a Stein kernel.

    Two rows score highly when they are close and the model pulls on both in the same
    direction. Each is a point ``z = [x, onehot(y)]`` with the score
    ``s = [grad log p(y | x), p(x)]``, and the explanation of a query is the training
    rows with the largest Stein kernel. The method is HD-Explain [1]_.

    Parameters
    ----------
    estimator : classifier
        A scikit-learn or skorch classifier, or a Pipeline or search that ends in
        one. A fitted one is explained as it is. An unfitted one is cloned and
        trained by `fit`.
    kernel : {"rbf", "imq", "linear"}, default="rbf"
        The base kernel: ``exp(-gamma r²)``, ``(1 + gamma r²) ** -0.5`` or the dot
        product.
    gamma : float or "auto", default="auto"
        The inverse squared bandwidth. Large values look at distance alone, and small
        ones at the model alone. ``"auto"`` follows the distances and gradients of
        the training rows at `layer`.
    scale : bool or "auto", default="auto"
        Whether to standardise the columns before `gamma` applies. ``"auto"`` does so
        for a table, and not for pixels, embeddings, word weights or a hidden layer.
    layer : str, default="last"
        Where rows are compared. ``"input"`` is what the final estimator receives.
        ``"last"`` is the input of its last linear layer, or the input if it has no
        hidden layer. Any other name is the output of that submodule of a skorch
        net, or ``"hidden_1"``, ``"hidden_2"``, ... of an `MLPClassifier`.
    top_k : int, default=5
        The number of rows that `explain` finds for each query.
    output_index : int, optional
        Which output or label to explain, of a model with several. `fit` still takes
        the whole `y`.
    memory : str or joblib.Memory, optional
        Where to cache the model's gradients, so that a search over `kernel` and `gamma`
        computes them once.
    batch_size : int, optional
        The number of rows handled at once. By default it follows scikit-learn's
        `working_memory`, and a net's own batch size.
    n_jobs : int, optional
        The number of joblib workers.
    random_state : int, RandomState or None, default=0
        Seeds the steps that estimate the gradient of a model that has none in
        closed form, such as a forest.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    estimator_ : classifier
        A copy of the model, as it was at `fit`.
    gamma_ : float
        The value of `gamma` in use.
    scale_ : ndarray or None
        What each column at `layer` is divided by, if any is.
    units_ : str
        What a score measures.
    X_train_, y_train_ : array-like
        The rows given to `fit`, not copied, and their labels.

    References
    ----------
    .. [1] M. Sarvmaili, H. Sajjad and G. Wu, "Data-centric Prediction Explanation
       via Kernelized Stein Discrepancy", ICLR 2025.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skxai import KSDExplainer
    >>> X, y = load_digits(return_X_y=True)
    >>> model = LogisticRegression(max_iter=1000).fit(X[3:], y[3:])
    >>> why = KSDExplainer(model, top_k=2).fit(X[3:], y[3:]).explain(X[:2])
    >>> y[3:][why.indices]
    array([[0, 0],
           [1, 1]])
    """

    _parameter_constraints = ExampleExplainer._parameter_constraints | {
        "kernel": [StrOptions(KERNELS)],
        "gamma": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "scale": SCALE_OPTIONS,
        "layer": [str],
    }
    _added_in_format = {2: {"scale": False, "scale_": None}}
    # The kernel is negative for rows that are merely far away.
    _has_opposing = False

    def __init__(
        self,
        estimator: Estimator,
        *,
        kernel: str = "rbf",
        gamma: float | str = "auto",
        scale: bool | str = "auto",
        layer: str = "last",
        top_k: int = 5,
        output_index: int | None = None,
        memory: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel = kernel
        self.gamma = gamma
        self.scale = scale
        self.layer = layer
        self.top_k = top_k
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @fit_context(prefer_skip_nested_validation=False)
    def fit(self, X: Rows, y: Rows = None) -> Self:
        self.__dict__.pop("_training_set", None)
        inputs = self._read_training(X, y)
        rows = self._differentiate_training_rows(inputs)
        self.scale_ = feature_units(
            rows.features, inputs, self._model, self.layer, self.scale, self.gamma
        )
        self._fit_kernel(rows, inputs)
        return self._end_fit(inputs)

    def _check_model(self) -> None:
        if not self._model.is_classifier:
            raise ValueError(
                f"KSDExplainer needs a classifier, but {self._model.name} is not one. "
                f"{alternative(self._model)}"
            )
        super()._check_model()

    def _differentiate_training_rows(self, inputs: Rows) -> Gradients:
        self._width, targets = 0, self._model.encode(self.y_train_)
        self._source = gradient_source(self._model, inputs, self.layer, self._seed)
        compute = partial(self._gradients, inputs, targets, "fit")
        return self._cached(compute, "fit", targets)

    def _fit_kernel(self, rows: Gradients, inputs: Rows) -> None:
        self._width = rows.features.shape[1]
        self._space = Coordinates(rows.features, self.kernel, self.scale_)
        self._basis, self._to_basis = _rescaled(self._source.basis, self.scale_)
        scored = self._coordinates(rows)
        if self.gamma != "auto":
            self.gamma_ = float(self.gamma)
        else:
            slopes = scored.s[:, : rows.slopes.shape[1]]
            steepness = paired_inner(slopes, slopes)
            self.gamma_ = auto_gamma(
                scored,
                steepness,
                rows.proba,
                rows.targets,
                lambda at: self._coordinates(
                    self._differentiate(take(inputs, at), None)
                ),
            )
        self._kernel = SteinKernel(self.kernel, self.gamma_)
        self._points = self._kernel.points(*scored)
        self._proba, self._targets = rows.proba, rows.targets
        self.units_ = "Stein kernel"

    def _rebuild(self) -> None:
        self.gamma = self.gamma_
        inputs = self._reopen()
        self._fit_kernel(self._differentiate_training_rows(inputs), inputs)

    def _gradients(self, inputs: Rows, targets: Array, title: str) -> Gradients:
        return Gradients.join(self._map_rows(self._source, inputs, targets, title))

    def _coordinates(self, rows: Gradients) -> Scored:
        """Return the points, their scores, and the points in the scores' basis."""
        x, slopes, basis = rows.features, rows.slopes, self._basis
        if x.shape[1] != self._width:
            raise ValueError(
                f"These rows have {x.shape[1]} values at layer={self.layer!r}, but the "
                f"training rows had {self._width}. Pad both to the same length."
            )
        (x, marks), dtype = self._space(x), self._space.dtype
        if self.scale_ is not None:
            slopes = slopes * self.scale_ if basis is None else slopes @ self._to_basis
        classes = rows.targets[:, None] == np.arange(rows.proba.shape[1])
        labels = np.hstack([classes, marks])
        z = stack([x, labels], axis=1)
        s = np.hstack([slopes, rows.proba, np.zeros(marks.shape)], dtype=dtype)
        return Scored(
            z,
            s,
            None if basis is None else np.hstack([x @ basis, labels], dtype=dtype),
        )

    def _differentiate(self, inputs: Rows, targets: Array | None) -> Gradients:
        compute = partial(self._source, inputs, targets)
        return self._cached(compute, "gradients", inputs, targets)

    def _embed(self, inputs: Rows, targets: Array | None) -> tuple[Array, Points]:
        rows = self._differentiate(inputs, targets)
        return rows.targets, self._kernel.points(*self._coordinates(rows))

    @property
    def _block_size(self) -> int:
        is_dense = self._width and not self._space.is_sparse
        return min(512, rows_that_fit(64 * self._width if is_dense else 0))

    def _score_tiles(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        targets, queries = self._embed(inputs, targets)
        return targets, self._against(queries, self._points)

    def _against(self, queries: Points, rows: Points) -> Iterator[Array]:
        buffers = Buffers()
        for tile in tiles(len(rows.own), len(queries.own)):
            yield self._kernel(queries, rows.take(tile), buffers)

    def score(self, X: Rows, y: Rows = None) -> float:
        """Measure how well the rows that explain a prediction reproduce it.

        This is the R² with which the mean predicted probabilities of each query's
        supporting rows rebuild its own. Unlike the mean kernel, it can be compared
        across kernels, bandwidths and layers. A query with no support is given the
        training rows' mean.

        Parameters
        ----------
        X : array-like
            Queries, best held out from `fit`.
        y : ignored
            The predicted class is explained.

        Returns
        -------
        float
            At most 1. Higher is better.
        """
        inputs, _ = self._prepare(X, None)
        found = self._rank(inputs, None)
        supports = found["scores"] > 0
        totals = np.einsum("qk,qkc->qc", supports, self._proba[found["indices"]])
        counts = supports.sum(axis=1, keepdims=True)
        baseline = self._proba.mean(axis=0)
        rebuilt = np.where(counts > 0, totals / np.maximum(counts, 1), baseline)
        proba = self._cached(lambda: self._model.proba(inputs), "proba", inputs)
        # The baseline is the training mean: the queries' own would leave nothing to
        # explain in an unshuffled fold of one class.
        error, spread = (
            np.square(proba - guess).sum() for guess in (rebuilt, baseline)
        )
        return float(1 - error / spread) if spread else 0.0

    @validate_params(
        {"statistic": [StrOptions({"mmd", "stein"})]},
        prefer_skip_nested_validation=True,
    )
    def discrepancy(self, X: Rows, y: Rows = None, *, statistic: str = "mmd") -> float:
        """Measure how far some rows and their labels are from the training set.

        Parameters
        ----------
        X : array-like
            At least two rows.
        y : array-like of shape (n_rows,), optional
            Their labels. Without them, only the inputs count.
        statistic : {"mmd", "stein"}, default="mmd"
            ``"mmd"`` is the squared maximum mean discrepancy from the training rows, of
            the raw inputs plus that of the labels given the inputs. It is unbiased, so
            on clean rows it falls on either side of 0. ``"stein"`` is the paper's: the
            Stein kernel's mean over pairs of different rows. It needs `y` and quadratic
            time, is not 0 on clean rows, and may fall as they drift.

        Returns
        -------
        float

        See Also
        --------
        goodness_of_fit : Whether the difference is more than chance.
        """
        inputs, targets = self._prepare_labelled(X, y)
        if n_rows(inputs) < 2:
            raise ValueError("The discrepancy needs at least two rows.")
        if statistic == "mmd":
            return self._training_set.discrepancy(as_rows(X), targets)
        if targets is None:
            raise ValueError('statistic="stein" needs the labels, y.')
        return self._mean_kernel(inputs, targets)

    @validate_params(
        {
            "reference": [tuple, None],
            "n_permutations": [Interval(Integral, 19, None, closed="left")],
        },
        prefer_skip_nested_validation=True,
    )
    def goodness_of_fit(
        self,
        X: Rows,
        y: Rows = None,
        *,
        reference: tuple[Rows, Rows] | None = None,
        n_permutations: int = 999,
    ) -> GoodnessOfFit:
        """Test whether some rows, and their labels, are like the training set.

        The p-values hold however much the model overfits, and whether or not it is
        calibrated. They take the rows for independent draws.

        Parameters
        ----------
        X : array-like
            The rows to test, in the form of the training rows.
        y : array-like of shape (n_rows,), optional
            Their labels. Without them, only the inputs are tested.
        reference : tuple of rows and labels, optional
            Clean rows that the model has never seen, to compare with in place of the
            training set. Both tests then also use the model's probabilities, which
            adds power where it is far better than a simple classifier, as on photos.
        n_permutations : int, default=999
            No p-value is under ``1 / (1 + n_permutations)``.

        Returns
        -------
        GoodnessOfFit
            The p-values, and the `top_k` rows most responsible for each.
        """
        inputs, targets = self._prepare_labelled(X, y)
        clean, X = self._training_set, as_rows(X)
        if reference is not None:
            if len(reference) != 2 or reference[1] is None:
                raise ValueError("reference must be a pair of rows and labels, (X, y).")
            held_out, known = self._prepare(*reference)
            assert known is not None
            rows = as_rows(reference[0])
            clean = Reference(
                self._model, rows, known, self._seed, self._proba_of(held_out)
            )
        needs_proba = targets is not None or reference is not None
        proba = self._proba_of(inputs) if needs_proba else None
        draws = Draws(n_permutations, self._seed + 1, bool(self.verbose))
        fields = clean.test(X, targets, proba, draws)
        labels = None if targets is None else self._model.decode(targets)
        return GoodnessOfFit._from_rows(X, labels, self.top_k, **fields)

    @cached_property
    def _training_set(self) -> Reference:
        return Reference(self._model, self.X_train_, self._targets, self._seed)

    def _prepare_labelled(self, X: Rows, y: Rows) -> tuple[Rows, Array | None]:
        inputs, targets = self._prepare(X, y)
        if targets is None and is_dataset(inputs):
            with suppress(ValueError):  # it may have no labels
                targets = self._model.encode(self._model.labels_in(inputs))
        return inputs, targets

    def _proba_of(self, inputs: Rows) -> Array:
        blocks = self._map(self._model.proba, inputs, size=2**13, title="predict")
        return np.concatenate(list(blocks), dtype=np.float64)

    def _mean_kernel(self, inputs: Rows, targets: Array) -> float:
        n = len(targets)
        rows = self._gradients(inputs, targets, "gradients")
        points = self._kernel.points(*self._coordinates(rows))

        def pairs_with_earlier_rows(positions: Array) -> float:
            own = points.take(slice(positions[0], positions[-1] + 1))
            parts = [np.tril(self._kernel(own, own), -1)]
            earlier = self._against(own, points.take(slice(positions[0])))
            return sum(
                float(part.sum(dtype=np.float64)) for part in chain(parts, earlier)
            )

        sums = self._map(
            pairs_with_earlier_rows, np.arange(n), size=512, title="discrepancy"
        )
        return 2 * sum(sums) / (n * (n - 1))

    def mislabel_scores(self) -> Array:
        """Rank the training rows by how much the model disagrees with their labels.

        The score is ``1 - p(y | x)``. Rows that tie, as all do in a model that has
        memorised them, are told apart by how many of their neighbours disagree.

        Returns
        -------
        ndarray of shape (n_training_rows,)
            Higher is more suspect.
        """
        check_is_fitted(self)
        doubt = other_classes(self._proba, self._targets)
        points = Cloud(self._points.z, self._points.norms)
        return break_ties(doubt, points, self._targets, self._proba.shape[1])


def _rescaled(
    basis: Array | None, units: Array | None
) -> tuple[Array | None, Array | None]:
    """Return a basis for gradients by ``x / units``, and the map to its coordinates."""
    if basis is None or units is None:
        return basis, None
    basis, triangle = np.linalg.qr(basis * units[:, None])
    return basis, triangle.T
