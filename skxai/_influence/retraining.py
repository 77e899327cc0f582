"""What a model would say of some queries, had it been trained without some rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._models import Model
from .._models.objective import ConvexModel
from .._models.refitting import refit
from .._utils.blocks import join_blocks
from .._utils.rows import n_rows, spaced, take
from .._utils.typing import Array, Matrix, Rows
from .engine import Engine
from .newton import Optimum

_PROBE_ROWS, _TRIES = 256, 6
# How far two models' responses may differ, as a share of their spread. Trees that grew
# from the same rows under another rounding differ by up to about a tenth.
_SAME, _ALIKE = 1e-3, 0.2


class Retrained(ABC):
    """A model on the rows that are left, and the queries that it is asked."""

    @property
    @abstractmethod
    def caveats(self) -> tuple[str, ...]:
        """How it is retrained, in words for a result's units."""

    @abstractmethod
    def without(self, removed: Array) -> Self:
        """Return the model on all the training rows outside the mask `removed`."""

    def baseline(self, n_rows: int) -> Self:
        """Retrain on all rows, so that a new seed or a solver's slack is no effect."""
        return self.without(np.zeros(n_rows, dtype=bool))

    @abstractmethod
    def respond(self, method: str) -> Array:
        """Return the columns that the estimator's `method` gives the queries."""

    @abstractmethod
    def support(self, winner: int, rival: int) -> Array:
        """Score the training rows by how they favour a class, for the one query."""


@dataclass(frozen=True)
class TrainingSet:
    """A fitted model, and the raw rows that it was trained on."""

    model: Model
    X: Rows
    y: Array
    weights: Array | None
    #: What a refit copies from the model, in words.
    held: tuple[str, ...]
    #: Makes the engine of a model like this one, given its rows, labels and weights.
    make_engine: Callable[[Model, Rows, Array, Array | None], Engine]

    def take(self, rows: Array) -> tuple[Rows, Array, Array | None]:
        """Return some of the rows, labels and weights."""
        weights = None if self.weights is None else self.weights[rows]
        return take(self.X, rows), self.y[rows], weights

    def keeping_classes(self, removed: Array) -> Array:
        """Spare one row of each class that would vanish, so that it can be refitted."""
        if not self.model.is_classifier:
            return removed
        targets, removed = self.model.encode(self.y), removed.copy()
        counts = (
            np.ones(len(targets), bool) if self.weights is None else self.weights > 0
        )
        for lost in np.setdiff1d(targets[counts], targets[counts & ~removed]):
            removed[np.argmax(counts & (targets == lost))] = False
        return removed


@dataclass(frozen=True)
class Refit(Retrained):
    """The whole model trained again, with its preprocessing."""

    training: TrainingSet
    queries: Rows
    seed: int
    model: Model
    #: The queries as its last step gets them, and the rows that it was trained on.
    inputs: Rows
    kept: Array
    engine: Engine | None = None

    @property
    def caveats(self) -> tuple[str, ...]:
        return "by refits", *self.training.held

    def without(self, removed: Array) -> Self:
        kept = np.flatnonzero(~removed)
        job = self.training.model, *self.training.take(kept), self.seed
        try:
            model = refit(*job)
            inputs = model.prepare(self.queries)
        except (ValueError, RuntimeError):
            if not self.training.model.steps:
                raise
            # A net has a fixed width, and an encoder may refuse a category it lost.
            model = refit(*job, relearn=False)
            inputs = model.prepare(self.queries)
        return replace(self, model=model, inputs=inputs, kept=kept, engine=None)

    def respond(self, method: str) -> Array:
        return self.model.respond(self.inputs, method).astype(np.float64)

    def baseline(self, n_rows: int) -> Self:
        return self.prove()[0]

    def prove(self) -> tuple[Self, bool]:
        """Refuse a model that a refit on all rows does not give back.

        Return that refit, and whether the seed that it was given made a difference.
        """
        nothing = np.zeros(len(self.training.y), dtype=bool)
        twins: list[Self] = []
        samples: list[Array] = []
        own = self._sample(self)
        spread = (
            np.linalg.norm(own - own.mean(axis=0)) + 1e-9 * np.linalg.norm(own) or 1
        )
        distance: Any = np.inf
        noise: Any = 0.0
        for seed in range(self.seed, self.seed + _TRIES):
            twin = replace(self, seed=seed).without(nothing)
            found = self._sample(twin)
            distance = min(distance, np.linalg.norm(found - own) / spread)
            noise = max([noise, *(np.linalg.norm(found - s) / spread for s in samples)])
            twins.append(twin)
            samples.append(found)
            if distance < (max(_ALIKE, 1.5 * noise) if len(twins) > 1 else _SAME):
                return twins[0], bool(noise > _SAME)
            if len(twins) > 1 and noise < _SAME:
                break
        raise ValueError(
            f"Trained again on the same rows, {self.model.name} predicts otherwise, so "
            "a refit says nothing of this model. It may be pretrained, have been "
            "trained in several calls or with further arguments, or have lost its "
            "settings in a file. Give them back with set_params, or explain "
            "clone(model), which fit trains."
        )

    def _sample(self, other: Self) -> Array:
        """Return a model's responses to some training rows and queries."""
        model, method = other.model, self.model.methods[-1]
        return np.vstack(
            [
                model.respond(
                    model.prepare(take(X, spaced(n_rows(X), _PROBE_ROWS))), method
                )
                for X in (self.training.X, self.queries)
            ]
        )

    def support(self, winner: int, rival: int) -> Array:
        engine = self.engine or self.training.make_engine(
            self.model, *self.training.take(self.kept)
        )

        def scores(target: int) -> Array:
            tiles = engine.scores(self.inputs, np.array([target]))[1]
            return join_blocks(tiles, len(self.kept), axis=1)[0]

        support = np.zeros(len(self.training.y))
        support[self.kept] = scores(winner)
        if len(self.model.classes) > 2:
            support[self.kept] -= scores(rival)
        return support


@dataclass(frozen=True)
class NewtonSteps(Retrained):
    """A smooth convex model at its new optimum, with its features held fixed."""

    convex: ConvexModel
    optima: list[Optimum]
    #: The queries' features, for each objective.
    features: list[Matrix]
    #: Whether that is all that a refit would change.
    is_exact: bool

    @property
    def caveats(self) -> tuple[str, ...]:
        fixed = ["with the preprocessing and settings held fixed"] * (not self.is_exact)
        return "by Newton steps", *fixed

    def without(self, removed: Array) -> Self:
        return replace(self, optima=[own.without(removed) for own in self.optima])

    def _outputs(self) -> Array:
        pairs = zip(self.features, self.optima, strict=True)
        return np.hstack([features @ own.reduced.coef for features, own in pairs])

    def respond(self, method: str) -> Array:
        return self.convex.respond(self._outputs(), method)

    def support(self, winner: int, rival: int) -> Array:
        outputs = self._outputs().repeat(2, axis=0)
        up, down = self.convex.explained(outputs, np.array([winner, rival]))[1]
        directions = np.split(up - down, len(self.optima))
        each = map(Optimum.support, self.optima, self.features, directions)
        return np.sum(list(each), axis=0)


def cheapest_exact(refit: Refit, newton: NewtonSteps | None) -> Retrained:
    """Choose Newton steps where they arrive at the refit."""
    return newton if newton is not None and newton.is_exact else refit
