"""skorch callbacks. This module needs the ``torch`` extra."""

from typing import Any, Self

from ._utils.optional import require

require("skorch", extra="torch")

from skorch.callbacks import Callback  # noqa: E402

from ._models.torch.modules import state_dict  # noqa: E402

__all__ = ["RecordCheckpoints"]


class RecordCheckpoints(Callback):
    """Keep a net's weights in memory as it trains, for `skxai.TracInExplainer`.

    Parameters
    ----------
    n_checkpoints : int, default=5
        How many to keep, evenly spaced over the net's `max_epochs`. The last epoch
        is always one of them.

    Attributes
    ----------
    checkpoints_ : list of (dict, float)
        The module's state dicts, on the CPU, each with the mean learning rate since
        the one before.

    Examples
    --------
    >>> import numpy as np, torch
    >>> from skorch import NeuralNetRegressor
    >>> from skxai.callbacks import RecordCheckpoints
    >>> recorder = RecordCheckpoints(3)
    >>> net = NeuralNetRegressor(torch.nn.Linear(1, 1), callbacks=[recorder], verbose=0)
    >>> X = np.linspace(0, 1, 20, dtype=np.float32)[:, None]
    >>> net = net.fit(X, 2 * X)
    >>> [round(rate, 3) for weights, rate in recorder.checkpoints_]
    [0.01, 0.01, 0.01]
    """

    def __init__(self, n_checkpoints: int = 5) -> None:
        self.n_checkpoints = n_checkpoints

    def initialize(self) -> Self:
        self.checkpoints_: list[tuple[dict[str, Any], float]] = []
        self._rates: list[float] = []
        return self

    def on_batch_begin(self, net: Any, training: bool = False, **kwargs: Any) -> None:
        if training:
            self._rates.append(float(net.optimizer_.param_groups[0]["lr"]))

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        if (
            len(net.history) * self.n_checkpoints % max(net.max_epochs, 1)
            < self.n_checkpoints
        ):
            self._record(net)

    def on_train_end(self, net: Any, **kwargs: Any) -> None:
        self._record(net)  # training may have stopped early

    def _record(self, net: Any) -> None:
        if self._rates:
            state = {k: v.to("cpu", copy=True) for k, v in state_dict(net).items()}
            self.checkpoints_.append((state, sum(self._rates) / len(self._rates)))
            self._rates = []
