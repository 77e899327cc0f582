"""Cross-validating a model, with its unsupervised preprocessing held fixed."""

from contextlib import suppress
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.model_selection import check_cv

from .._models import Model
from .._models.compose.pipeline import ChooseOutput
from .._models.compose.recording import (
    is_cross_fitted,
    is_sampler,
    is_supervised,
)
from .._models.compose.replay import recover
from .._models.copying import nested, replaced
from .._models.refitting import refit
from .._models.training import NotReplayableError, Training
from .._utils.parallel import map_blocks
from .._utils.rows import take
from .._utils.sklearn_private import GroupsConsumerMixin
from .._utils.typing import Array, Rows


def predictions(model: Model, inputs: Rows) -> Array:
    """Return a classifier's (rows, classes) logits, or a regressor's values."""
    return model.logits(inputs) if model.is_classifier else model.predict(inputs)


def held_out_masks(cv: Any, model: Model, targets: Array, seed: int) -> Array:
    """Return (2, folds, rows) masks of the rows to train on, and of those to judge."""
    n = len(targets)
    trained: Array
    judged: Array
    if isinstance(cv, Integral):
        # Dealt out in the order of their labels, so that every fold has some of each.
        order = np.lexsort((np.random.default_rng(seed).permutation(n), targets))
        judged = np.argsort(order) % int(cv) == np.arange(min(int(cv), n))[:, None]
        trained = ~judged
    else:
        if isinstance(cv, GroupsConsumerMixin):
            raise ValueError("cv needs the groups. Pass cv.split(X, y, groups).")
        splitter = check_cv(cv, targets, classifier=model.is_classifier)
        splits = list(splitter.split(np.zeros((n, 1)), targets))
        trained, judged = (
            np.array([np.isin(np.arange(n), rows) for rows in side])
            for side in zip(*splits, strict=True)
        )
        if not judged.any(axis=0).all() or (trained & judged).any():
            raise ValueError(
                f"cv must hold out each of the {n} rows at least once, and not train "
                "on a row while it is held out. Use a splitter such as KFold."
            )
    if model.is_classifier:
        # A model must see every class. A row that is alone in its own is not judged.
        for kept in trained:
            kept |= ~np.isin(targets, targets[kept])
    return np.array([trained, judged])


class Refits:
    """Trains the last step again, and any steps from the first that saw the labels."""

    def __init__(
        self, model: Model, X: Rows, y: Array, weights: Array, seed: int
    ) -> None:
        self._X, self._y, self._weights, self._seed = X, y, weights, seed
        steps, fixed = model.steps, len(model.steps)
        for i in reversed(range(len(steps))):
            if is_sampler(steps[i]) or isinstance(steps[i], ChooseOutput):
                break
            fixed = i if is_supervised(steps[i]) else fixed
        #: The steps that are trained again, and the model without them.
        self.steps, self._model = steps[fixed:], replaced(model, steps=steps[:fixed])
        #: What gives the `inputs` of the part that is trained again.
        self.head = Model(steps[:fixed], model.estimator) if self.steps else model

    @cached_property
    def inputs(self) -> Rows:
        """The user's rows, after the steps that are held fixed."""
        return self.head.prepare(self._X)

    @cached_property
    def _training(self) -> Training:
        return recover(self._model, self._X, self.inputs, self._y, self._weights)

    def unlabelled_inputs(self) -> Rows:
        """Return `inputs` in which no target encoder has put a row's own label."""
        steps = list(nested(self._model.steps))
        if any(map(is_cross_fitted, steps)) and not any(map(is_sampler, steps)):
            with suppress(NotReplayableError):
                return self._training.inputs
        return self.inputs

    def cross_validate(self, masks: Array, n_jobs: int | None, verbose: int) -> Array:
        """Return each row's mean `predictions` by the refits that held it out."""
        model = self._model
        folds = map_blocks(
            partial(self._fold, self._training),
            *masks,
            size=1,
            n_jobs=n_jobs,
            prefer="processes",
            progress="cross-validation" if verbose else None,
        )
        shares = 1 / masks[1].sum(axis=0)
        total = np.zeros(
            (len(shares), len(model.classes) if model.is_classifier else 1)
        )
        for judged, found in zip(masks[1], folds, strict=True):
            total[judged] += shares[judged, None] * found.reshape(len(found), -1)
        return total if model.is_classifier else total[:, 0]

    def _fold(self, training: Training, trained: Array, judged: Array) -> Array:
        kept, asked = trained[0], np.flatnonzero(judged[0])
        if training.sources is not None:
            # A copy of a held-out row, or a blend with one, would give its label away.
            kept = training.sources @ ~kept == 0
        rows = np.flatnonzero(kept)
        twin = refit(
            replaced(self._model, steps=self.steps),
            take(training.inputs, rows),
            training.labels[rows],
            training.weights[rows] if (training.weights != 1).any() else None,
            self._seed,
        )
        found = predictions(twin, twin.prepare(take(self.inputs, asked)))
        if training.sources is not None:
            # A target encoder left a row's label out only in training.
            copies, own, _ = sparse.find(training.sources[:, asked] == 1)
            if len(own):
                inputs = twin.prepare(take(training.inputs, copies))
                found[own] = predictions(twin, inputs)
        return found
