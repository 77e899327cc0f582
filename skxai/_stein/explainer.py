"""The Stein-kernel explainer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._base import ExampleExplainer
from .._kernels import KERNELS, Cloud
from .._models.capabilities import alternative
from .._models.features import gradient_source
from .._models.gradients import Gradients, GradientSource
from .._models.gradients.source import TableSource
from .._models.links import other_classes
from .._models.units import SCALE_OPTIONS, feature_units
from .._results import GoodnessOfFit
from .._utils.blocks import rows_that_fit
from .._utils.rows import as_rows, is_dataset, n_rows, not_empty, take
from .._utils.sklearn_private import Interval, StrOptions, fit_context, validate_params
from .._utils.typing import Array, Estimator, Rows
from .drift import Draws, Reference
from .index import SteinIndex
from .neighbors import break_ties

_BLOCK_ROWS = 512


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
    gradient : {"auto", "steps"}, default="auto"
        ``"auto"`` reads the gradient from a support vector machine's kernel and from
        the leaves of trees, through any wrappers. ``"steps"`` estimates theirs from
        predictions, which is far slower, as both do for a model of another kind.
        Linear models and nets are always differentiated exactly.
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
        Seeds the estimate of a gradient that has no closed form, such as a forest's,
        and the permutation tests.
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
        "gradient": [StrOptions({"auto", "steps"})],
    }
    _added_in_format = {2: {"scale": False, "scale_": None, "gradient": "steps"}}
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
        gradient: str = "auto",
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
        self.gradient = gradient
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
        for name in "_training_set", "_saved_gradients", "_inputs":
            self.__dict__.pop(name, None)
        inputs = self._read_training(X, y)
        source, rows = self._differentiate_training_rows(inputs)
        self.scale_ = feature_units(
            rows.features, inputs, self._model, self.layer, self.scale, self.gamma
        )
        self._index = self._make_index(source, rows, inputs, self.gamma)
        self.gamma_, self.units_ = self._index.kernel.gamma, "Stein kernel"
        return self._end_fit(inputs)

    def _check_model(self) -> None:
        if not self._model.is_classifier:
            raise ValueError(
                f"KSDExplainer needs a classifier, but {self._model.name} is not one. "
                f"{alternative(self._model)}"
            )
        super()._check_model()

    def _differentiate_training_rows(
        self, inputs: Rows
    ) -> tuple[GradientSource, Gradients]:
        params, targets = self._fitted_params, self._model.encode(self.y_train_)
        by_steps = params["gradient"] == "steps"
        source = gradient_source(
            self._model, inputs, params["layer"], self._seed, by_steps=by_steps
        )
        if not isinstance(source, TableSource):
            return source, self._gradients(source, inputs, targets, "fit")
        saved = getattr(self, "_saved_gradients", None)
        rows = saved and source.restore(inputs, targets, *saved)
        rows = rows or self._gradients(source, inputs, targets, "fit")
        self._saved_gradients = rows.slopes, rows.proba
        return source, rows

    def _make_index(
        self, source: GradientSource, rows: Gradients, inputs: Rows, gamma: float | str
    ) -> SteinIndex:
        def as_queries(positions: Array) -> Gradients:
            return self._differentiate(source, take(inputs, positions), None)

        kernel = self._fitted_params["kernel"]
        return SteinIndex(source, rows, kernel, gamma, self.scale_, as_queries)

    @cached_property
    def _index(self) -> SteinIndex:
        """Made by `fit`, or else from what was loaded."""
        found = self._differentiate_training_rows(self._inputs)
        return self._make_index(*found, self._inputs, self.gamma_)

    def _rebuild(self) -> None:
        self._inputs = self._reopen()
        # With the gradients at hand, what is left is quick and can wait for a query.
        if not hasattr(self, "_saved_gradients"):
            self._index  # noqa: B018

    def _dump(self) -> dict[str, Any]:
        saved = vars(self).keys() & {"_saved_gradients"}
        return super()._dump() | {name: getattr(self, name) for name in saved}

    def _gradients(
        self, source: GradientSource, inputs: Rows, targets: Array, title: str
    ) -> Gradients:
        size = source.rows_per_call if isinstance(source, TableSource) else _BLOCK_ROWS

        def compute() -> Gradients:
            return Gradients.join(
                self._map(source, inputs, targets, size=size, title=title)
            )

        return self._cached(compute, type(source).__name__, inputs, targets)

    def _differentiate(
        self, source: GradientSource, inputs: Rows, targets: Array | None
    ) -> Gradients:
        compute = partial(source, inputs, targets)
        return self._cached(compute, type(source).__name__, inputs, targets)

    @property
    def _block_size(self) -> int:
        row_bytes = 0 if self._index.space.is_sparse else 64 * self._index.width
        return min(_BLOCK_ROWS, rows_that_fit(row_bytes))

    def _score_tiles(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        index = self._index
        rows = self._differentiate(index.source, inputs, targets)
        return rows.targets, index.against(index.embed(rows), index.points)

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
        totals = np.einsum("qk,qkc->qc", supports, self._index.proba[found["indices"]])
        counts = supports.sum(axis=1, keepdims=True)
        baseline = self._index.proba.mean(axis=0)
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
        X, targets = self._check_batch(X, y)
        if n_rows(X) < 2:
            raise ValueError("The discrepancy needs at least two rows.")
        if statistic == "mmd":
            return self._training_set.discrepancy(X, targets)
        if targets is None:
            raise ValueError('statistic="stein" needs the labels, y.')
        return self._mean_kernel(self._model.prepare(X), targets)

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
        X, targets = self._check_batch(X, y)
        if reference is None:
            clean = self._training_set
        elif len(reference) != 2 or reference[1] is None:
            raise ValueError("reference must be a pair of rows and labels, (X, y).")
        else:
            rows, known = self._check_batch(*reference)
            assert known is not None
            clean = Reference(
                self._model, rows, known, self._seed, self._proba_of(rows)
            )
        # Otherwise the model is not called, so it need not accept the rows.
        needs_proba = targets is not None or reference is not None
        proba = self._proba_of(X) if needs_proba else None
        draws = Draws(n_permutations, self._seed + 1, bool(self.verbose))
        fields = clean.test(X, targets, proba, draws)
        labels = None if targets is None else self._model.decode(targets)
        return GoodnessOfFit._from_rows(X, labels, self.top_k, **fields)

    @cached_property
    def _training_set(self) -> Reference:
        targets = self._model.encode(self.y_train_)
        return Reference(self._model, self.X_train_, targets, self._seed)

    def _check_batch(self, X: Rows, y: Rows) -> tuple[Rows, Array | None]:
        """Return checked raw rows, and the targets that they were given or carry."""
        check_is_fitted(self)
        self._check_columns(X := not_empty(as_rows(X)), reset=False)
        if y is None and is_dataset(X):
            with suppress(ValueError):  # it may have no labels
                y = self._model.labels_in(X)
        return X, None if y is None else self._encode(y, X)

    def _proba_of(self, X: Rows) -> Array:
        inputs = self._model.prepare(X)
        blocks = self._map(self._model.proba, inputs, size=2**13, title="predict")
        return np.concatenate(list(blocks), dtype=np.float64)

    def _mean_kernel(self, inputs: Rows, targets: Array) -> float:
        index, n = self._index, len(targets)
        points = index.embed(
            self._gradients(index.source, inputs, targets, "gradients")
        )
        pairs = partial(index.sum_with_earlier, points)
        sums = self._map(pairs, np.arange(n), size=_BLOCK_ROWS, title="discrepancy")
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
        index = self._index
        doubt = other_classes(index.proba, index.targets)
        points = Cloud(index.points.z, index.points.norms)
        return break_ties(doubt, points, index.targets, index.proba.shape[1])
