"""TracIn: influence as it built up during training."""

from collections.abc import Sequence
from typing import Any, Self

from .._models import Model
from .._models.capabilities import Checkpoint, HasCheckpoints
from .._models.training import Training
from .._utils.sklearn_private import fit_context
from .._utils.typing import Estimator, Rows
from .engine import Engine
from .network_explainer import NetworkExplainer


class TracInExplainer(NetworkExplainer):
    """Explain a network's predictions by gradient dot products over its training.

    A step on a training row lowers the query's loss by about the learning rate times
    the dot product of their loss gradients. TracIn [1]_ sums that over checkpoints.

    Parameters
    ----------
    estimator : classifier or regressor
        A skorch net, an MLP, `LogisticRegression`, `LinearRegression` or `Ridge`, or
        a Pipeline or search that ends in one. A fitted one is explained as it is. An
        unfitted one is cloned and trained by `fit`.
    checkpoints : sequence, optional
        A skorch module's state dicts, or paths of files that hold them. Each may be
        paired with its learning rate, which is otherwise 1. By default, those kept by
        the net's `skxai.callbacks.RecordCheckpoints`, or else the final weights alone.
    layers : str or sequence of str, optional
        The layers, or modules above them, whose parameters are used. ``"last"`` is
        the linear layer behind the output. By default, all that are trainable.
    target : {"loss", "output"}, default="loss"
        Whether the query's gradient is that of its loss, as in the paper, or of the
        explained class's log-odds or a regressor's prediction.
    index : bool or "auto", default="auto"
        Whether `fit` sketches a net's gradients, so that `explain` scores a shortlist
        and not every row. ``"auto"`` does so from 512 rows on, unless the gradients'
        factors fit in memory. `transform` never uses it.
    top_k : int, default=5
        The number of rows that `explain` finds for, and against, each query.
    n_subsets : int, default=30
        The number of models that `score` trains.
    output_index : int, optional
        Which output or label to explain, of a model with several. `fit` still takes
        the whole `y`.
    memory : str or joblib.Memory, optional
        Caches those models' outputs.
    batch_size : int, optional
        The number of rows handled at once. By default it follows scikit-learn's
        `working_memory`, and a net's own batch size.
    n_jobs : int, optional
        The number of joblib workers.
    random_state : int, RandomState or None, default=0
        Seeds the subsets of `score`.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    estimator_ : estimator
        A copy of the model, as it was at `fit`.
    checkpoints_ : list of (dict, float)
        The weights and learning rates that were read.
    layers_ : list of str
        The layers used.
    units_ : str
        What a score measures.
    X_train_, y_train_ : array-like
        The rows given to `fit`, not copied, and their labels.

    References
    ----------
    .. [1] G. Pruthi, F. Liu, M. Sundararajan and S. Kale, "Estimating Training Data
       Influence by Tracing Gradient Descent", NeurIPS 2020.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.neural_network import MLPClassifier
    >>> from skxai import TracInExplainer
    >>> X, y = load_iris(return_X_y=True)
    >>> net = MLPClassifier(learning_rate_init=0.01, random_state=0).fit(X, y)
    >>> explainer = TracInExplainer(net, top_k=3).fit(X, y)
    >>> explainer.layers_
    ['hidden_1', 'output']
    >>> y[explainer.explain(X[[60]]).indices]
    array([[1, 1, 1]])
    """

    _parameter_constraints = NetworkExplainer._parameter_constraints | {
        "checkpoints": [list, tuple, None],
    }

    def __init__(
        self,
        estimator: Estimator,
        *,
        checkpoints: Sequence[Any] | None = None,
        layers: str | Sequence[str] | None = None,
        target: str = "loss",
        index: bool | str = "auto",
        top_k: int = 5,
        n_subsets: int = 30,
        output_index: int | None = None,
        memory: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.checkpoints = checkpoints
        self.layers = layers
        self.target = target
        self.index = index
        self.top_k = top_k
        self.n_subsets = n_subsets
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @fit_context(prefer_skip_nested_validation=False)
    def fit(self, X: Rows, y: Rows = None) -> Self:
        inputs = self._read_training(X, y)
        self._check_network()
        self.checkpoints_ = self._read_checkpoints()
        self._engine = self._make_engine(inputs)
        return self._end_fit(inputs, self._engine.doubt, self._engine.verifies_rows)

    def _read_checkpoints(self) -> list[Checkpoint]:
        if isinstance(self._model, HasCheckpoints):
            return self._model.read_checkpoints(self.checkpoints)
        if self.checkpoints:
            raise ValueError(
                f"checkpoints are for skorch nets, not {self._model.name}."
            )
        return []

    def _leaf_engine(self, model: Model, training: Training, target: str) -> Engine:
        stages = [(model, 1.0)]
        if isinstance(model, HasCheckpoints) and self.checkpoints_:
            stages = [(model.with_weights(w), rate) for w, rate in self.checkpoints_]
        nets = [(stage, training, rate) for stage, rate in stages]
        return self._network_engine(model, training, target, nets)
