"""Influence for linear and kernel models, in the model's own units."""

from collections.abc import Iterator
from functools import cached_property, partial, reduce

import numpy as np
from scipy import sparse
from scipy.special import log_expit

from .._models import Model
from .._models.links import as_predictions
from .._models.losses import Squared
from .._models.objective import ConvexModel, Objective
from .._models.training import other_rows
from .._utils.blocks import Buffers, check_fits, rows_that_fit, runs, tiles
from .._utils.parallel import with_progress
from .._utils.typing import Array, Matrix, Rows
from .engine import Engine, Measure
from .hessian import apply
from .hinge import HingeRefits
from .iterative import SolverOptions
from .newton import Optimum
from .probes import Iterative
from .removals import Removals
from .rivals import Followed, n_followed
from .solvers import invert

# A fresh sample of the same size gives about 2, and four fifths of the rows 0.2.
# A solver that promises more is held to that, down to `_ROUNDING`.
_MAX_DISTANCE_FROM_OPTIMUM, _ROUNDING = 0.1, 2e-3


class ConvexEngine(Engine):
    """Scores in the model's own units, from one Newton step."""

    def __init__(
        self,
        model: Model,
        convex: ConvexModel,
        targets: Array,
        *,
        target: str,
        leverage: bool,
        options: SolverOptions,
        seed: int,
    ) -> None:
        self._model, self._targets, self._on_loss = model, targets, target == "loss"
        self.convex = convex
        self.forgets_labels = options.damping in ("auto", 0)
        self._invert = inverter = partial(invert, options=options, seed=seed)
        #: Good enough to check the fit, and for left-out outputs.
        self._rough: list[Removals] = []
        is_several = len(convex.objectives) > 1
        self._verbose = options.verbose * is_several
        for objective in with_progress(convex.objectives, "outputs", self._verbose):
            hinge = None
            last = self._rough[-1].inverse.objective if self._rough else None
            if leverage and HingeRefits.can_refit(objective):
                hinge = HingeRefits(objective, inverter)
                inverse = hinge.inverse
            elif not (last and _same_hessian(objective, last)):
                # Least squares' left-out errors are exact, and stay so.
                may_wait = model.is_classifier or not isinstance(
                    objective.loss, Squared
                )
                inverse = inverter(objective, may_wait=may_wait)
            self._rough.append(Removals(objective, inverse, hinge, correct=leverage))
        self._loss = objective.loss
        if convex.link != "votes" and (
            model.is_classifier or not isinstance(self._loss, Squared)
        ):
            self.own_loss = Measure(f"{model.name} loss", convex.training_loss)
        self._check_fit()
        self.caveats = convex.caveats
        if any(part.is_smoothed for part in self._rough):
            self.caveats += ("with the hinge smoothed",)
        quantity = "loss" if self._on_loss else self.convex.units
        self.units = ", ".join([f"change in {quantity}", *self.caveats])
        sizes = [part.objective.coef.size for part in self._rough]
        #: The objectives that divide the queries among them, as each needs only one.
        self._sharing = 1
        if convex.link == "identity" and not self._on_loss:
            self._sharing = len(sizes)
        n_solves = n_followed(objective.coef.shape[1]) if self._on_loss else 1
        self.query_bytes = 8 * n_solves * (sum(sizes) / self._sharing + 8 * max(sizes))

    @cached_property
    def _parts(self) -> list[Removals]:
        """The removals behind scores, which may cost much more than `fit` did."""
        parts = with_progress(self._rough, "outputs", self._verbose)
        return [part.sharpened() for part in parts]

    def prepare(self) -> None:
        columns = min(part.inverse.max_columns for part in self._parts)
        self.max_queries = min(columns * self._sharing, Engine.max_queries)

    def _check_fit(self) -> None:
        first = self._rough[0]
        if first.remainder.max() < 1e-2 and not first.objective.ridge.any():
            raise ValueError(
                f"{self._model.name} has no penalty and enough weights to fit every "
                "row exactly, so no row's influence is defined. Use a penalised "
                "model."
            )
        distance = sum(part.distance for part in self._rough)
        noise = sum(
            part.noise + 1e-10 * np.square(part.objective.outputs).sum()
            for part in self._rough
        )
        is_beyond_tol = distance > max(
            self.convex.distance_tol, _ROUNDING * noise
        ) and any(
            (np.abs(part.objective.gradient()) > self.convex.gradient_tol).any()
            for part in self._rough
        )
        if is_beyond_tol or distance > _MAX_DISTANCE_FROM_OPTIMUM * noise:
            self.doubt = other_rows(
                f"{self._model.name} is not at the optimum of its objective on these "
                "rows",
                "it has not converged (lower tol, raise max_iter), ",
            )
            if self.convex.stopped:
                self.doubt = (
                    f"{self._model.name} is not at the optimum of its objective, so "
                    f"influences will be inexact. {self.convex.stopped} Or else these "
                    "are not its training rows, labels and sample_weight."
                )

    @cached_property
    def _columns(self) -> list[slice]:
        """Where each objective's outputs stand among all of them."""
        width = self._rough[0].objective.coef.shape[1]
        return [slice(i * width, (i + 1) * width) for i in range(len(self._rough))]

    def _forward(self, X: Matrix) -> tuple[list[Matrix], Array]:
        features = [part.objective.features(X) for part in self._rough]
        outputs = [
            x @ part.objective.coef
            for x, part in zip(features, self._rough, strict=True)
        ]
        return features, np.hstack(outputs)

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        features, outputs = self._forward(self._model.numeric(inputs))
        if targets is None:
            targets = self._model.predict(inputs)
        if self._on_loss:
            return targets, self._loss_tiles(
                features, outputs, self.convex.labels(targets)
            )
        return targets, self._output_tiles(
            features, *self.convex.explained(outputs, targets)
        )

    def _output_tiles(
        self, features: list[Matrix], explained: Array, directions: Array
    ) -> Iterator[Array]:
        # Of a model with several objectives, a query depends on few.
        involved, shared = [], self._shared_responses(features[0])
        for part, x, columns in zip(self._parts, features, self._columns, strict=True):
            if len(queries := np.flatnonzero(directions[:, columns].any(axis=1))):
                own = -directions[queries, columns]
                responses = (
                    part.responses(x[queries], own)
                    if shared is None
                    else shared[..., queries] * own.T
                )
                involved.append((part, queries, np.ascontiguousarray(responses)))
        matmul = Buffers().matmul("steps")
        for rows in tiles(len(self._targets), len(explained)):
            if len(involved) == 1 and len(involved[0][1]) == len(explained):
                scores = involved[0][0].steps(involved[0][2], rows, matmul)
            else:
                scores = np.zeros((len(explained), rows.stop - rows.start))
                for part, queries, responses in involved:
                    scores[queries] += part.steps(responses, rows, matmul)
            yield self.convex.through_link(explained[:, None], scores)

    def _shared_responses(self, features: Matrix) -> Array | None:
        """Solve once for several objectives with one Hessian, as a ridge classifier."""
        first, *others = self._parts
        if not others or any(part.inverse is not first.inverse for part in others):
            return None
        return first.responses(features, np.ones((features.shape[0], 1)))

    def _loss_tiles(
        self, features: list[Matrix], outputs: Array, labels: Array
    ) -> Iterator[Array]:
        """Move every output, and evaluate the loss there. Its slope would be cruder."""
        followed = [Followed(outputs[:, own], labels[:, own]) for own in self._columns]
        shared = self._shared_responses(features[0])
        responses = [
            [
                np.ascontiguousarray(part.responses(x, g) if shared is None else shared)
                for g in own.gradients()
            ]
            for part, x, own in zip(self._parts, features, followed, strict=True)
        ]
        for rows in tiles(len(self._targets), followed[0].outputs.size):
            changes = [
                self._loss_change(
                    own.outputs[:, None],
                    np.stack([part.steps(U, rows) for U in solved], axis=2),
                    own.labels[:, None],
                )
                for part, solved, own in zip(
                    self._parts, responses, followed, strict=True
                )
            ]
            yield reduce(np.add, changes)

    def _loss_change(self, outputs: Array, steps: Array, labels: Array) -> Array:
        value = self._loss.value
        return (value(outputs + steps, labels) - value(outputs, labels))[..., 0]

    def outputs(self, inputs: Rows) -> Array:
        return self._forward(self._model.numeric(inputs))[1]

    def respond(self, outputs: Array, method: str) -> Array:
        return self.convex.respond(outputs, method)

    def left_out(self) -> Array:
        return np.hstack([part.left_out for part in self._rough])

    def predictions(self, outputs: Array) -> Array:
        if self.convex.link == "votes" and (codes := self.convex.codes) is not None:
            # Votes hide how clearly a class won or lost each of its pairs.
            wins, losses = log_expit(2 * outputs), log_expit(-2 * outputs)
            return wins @ (codes > 0).T + losses @ (codes < 0).T
        method = "decision_function" if self._model.is_classifier else "predict"
        return as_predictions(self.respond(outputs, method), method)

    def effects(self, inputs: Rows, output: int) -> Array:
        width = self._columns[0].stop
        part = self._parts[output // width]
        features = part.objective.features(self._model.numeric(inputs))
        directions = np.tile(-np.eye(width)[output % width], (features.shape[0], 1))
        return part.steps(part.responses(features, directions), slice(None))

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        X, effects = self._model.numeric(inputs), []
        for part, columns in zip(self._parts, self._columns, strict=True):
            weights = -pooling[columns].transpose(2, 0, 1)
            gradients = apply(part.objective.features(X).T, weights)
            effects.append(part.steps(part.inverse.solve(gradients), slice(None)))
        return np.sum(effects, axis=0)

    def largest_moves(self, inputs: Rows) -> Iterator[tuple[int, Array]]:
        features, outputs = self._forward(self._model.numeric(inputs))
        sizes = sum((part.forces * part.own_step).sum(axis=1) for part in self._parts)
        cells = max(outputs.size, sum(p.objective.coef.size for p in self._parts))
        rows = np.argsort(np.negative(sizes))[: np.clip(2**22 // cells, 1, 48)]
        moves = [
            apply(x, part.parameter_steps(rows))
            for x, part in zip(features, self._parts, strict=True)
        ]
        return zip(rows, np.hstack(moves).transpose(2, 0, 1), strict=True)

    def optima(self) -> list[Optimum]:
        """Return each objective at its fit, from where Newton steps can go on."""
        # A factor of a sparse Hessian is dense, and costs more than it saves.
        return [
            Optimum(
                part.objective,
                part.objective,
                None
                if sparse.issparse(part.objective.design)
                or isinstance(part.inverse, Iterative)
                else part.inverse.solve,
            )
            for part in self._rough
        ]

    def self_influence(self) -> Array:
        outputs = np.hstack([part.objective.all_outputs for part in self._parts])
        steps = np.hstack([p.objective.spread(p.own_step) for p in self._parts])
        return self._scores_of(outputs, steps, self._targets)

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        X, blocks = self._model.numeric(inputs), []
        for run in runs(len(rows), rows_that_fit(self.query_bytes)):
            pairs = zip(self._parts, self._forward(X[run])[0], strict=True)
            blocks.append(np.hstack([p.paired_steps(x, rows[run]) for p, x in pairs]))
        return -np.vstack(blocks)

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        steps = -self.paired_effects(inputs, rows)
        return self._scores_of(self.outputs(inputs), steps, targets)

    def _scores_of(self, outputs: Array, steps: Array, targets: Array) -> Array:
        """Score one removal for each query, by the step that its outputs take."""
        if self._on_loss:
            labels, changes = self.convex.labels(targets), []
            for columns in self._columns:
                own = Followed(outputs[:, columns], labels[:, columns])
                moves = own.moves(steps[:, columns])
                changes.append(self._loss_change(own.outputs, moves, own.labels))
            return np.sum(changes, axis=0)
        explained, directions = self.convex.explained(outputs, targets)
        return self.convex.through_link(explained, -(directions * steps).sum(axis=1))

    def mislabel_scores(self) -> Array:
        left_out = self.left_out()
        if self.convex.codes is None:
            return self._loss.value(left_out, self._targets[:, None])[:, 0]
        return -self.convex.explained(left_out, self._targets)[0]

    def parameter_influence(self, rows: Array) -> Array:
        # As the input's weights, which a kernel model refuses to give.
        objectives, changes = self.convex.objectives, []
        size = sum(own.features.as_weights(own.coef).size for own in objectives)
        check_fits("The result", (len(rows), size), "Ask about fewer rows.")
        for part in self._parts:
            features = part.objective.features
            steps = part.parameter_steps(rows)
            changes += [features.as_weights(-step) for step in steps.swapaxes(0, 1)]
        return np.transpose(changes, (2, 0, 1))

    def perturbation_influence(
        self, inputs: Rows, targets: Array, rows: Array, training: Rows
    ) -> Array:
        X, training = self._model.numeric(inputs), self._model.numeric(training)
        features, outputs = self._forward(X)
        if self._on_loss:
            labels = self.convex.labels(targets)
            directions = -self._loss.gradient(outputs, labels)
        else:
            explained, directions = self.convex.explained(outputs, targets)
            if self.convex.link == "exp":
                directions = directions * np.exp(explained)[:, None]
        result = np.zeros((len(outputs), len(rows), X.shape[1]))
        for part, x, columns in zip(self._parts, features, self._columns, strict=True):
            if part.hinge is not None:
                # A derivative needs the hinge's own curvature, and not its refits'.
                part = Removals(
                    part.objective, self._invert(part.objective), None, correct=False
                )
            objective, direction = part.objective, directions[:, columns]
            responses = part.responses(x, direction)
            ridge = part.inverse.ridge[0].min()
            for j, i in zip(*objective.locate(rows), strict=True):
                # The row's gradient is x ⊗ r(x), so both factors move with x.
                r, reach = (
                    objective.residuals[i],
                    apply(objective.design[[i]], responses),
                )
                curved = objective.curve(reach, np.array([i]))[0]
                vectors = np.tensordot(responses, r, (1, 0)) + objective.coef @ curved
                slope = objective.features.slope(training[[j]], vectors)
                if objective.ridge[0].all():
                    slope += (
                        objective.features.unseen_slope(training[[j]], X)
                        * (direction @ r)
                        / ridge
                    )
                result[:, j] -= slope.T
        return result


def _same_hessian(a: Objective, b: Objective) -> bool:
    return (
        a.design is b.design
        and np.array_equal(a.root, b.root)
        and np.array_equal(a.ridge, b.ridge)
    )
