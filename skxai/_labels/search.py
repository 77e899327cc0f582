"""Getting predictions that never saw the labels, and judging the labels by them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from .._models import Model
from .._models.capabilities import HasClosedForm, HasLayers
from .._utils.blocks import check_fits
from .._utils.threads import one_blas_thread
from .._utils.typing import Array, Matrix, Rows
from .classes import class_posterior
from .forest import class_views, smoothed, table_at
from .posterior import Posterior
from .refits import Refits, held_out_masks, predictions
from .values import value_posterior

_FOLDS = 3
# Predictions with less skill than this may be too weak to show wrong labels.
_WEAK = 0.3
# In median errors, which is 7 standard deviations of normal noise.
_FAR = 10
_MOST_BLAMED = 0.25
_LEFT_OUT = "the model's outputs without each row"
_OWN = "the model's own outputs"


@dataclass
class LabelSearch:
    """A model with its training rows, in which to look for wrong labels."""

    model: Model
    X: Rows
    y: Array
    weights: Array
    seed: int
    n_jobs: int | None
    verbose: int

    def run(
        self, left_out: Callable[[], list[Array]], cv: Any
    ) -> tuple[Posterior, str]:
        """Return the posterior, and say what it rests on.

        `left_out` gives any views of the outputs without each row, had without refits.
        """
        if self.model.is_classifier:
            shape = 12, len(self.y), len(self.model.classes)
            check_fits("Judging the labels", shape, "Pass fit fewer rows.")
        is_spared = (cv is None or isinstance(cv, str)) and not self._refits.steps
        if not (is_spared and (views := left_out())):
            found, source = self._from_scratch(cv)
        else:
            found, source = self._judge(views), _LEFT_OUT
            is_doubted = self._is_overconfident(views[0]) or self._is_underfit(found)
            if is_doubted and (forest := self._forest(self._table)):
                found, source = self._judge(views + forest), f"{_LEFT_OUT} and a forest"
        is_far = self._distorting(found)
        if is_far is not None and (views := self._cross_validate(cv, without=is_far)):
            return self._judge(views), "cross-validation without the farthest labels"
        return found, source

    @cached_property
    def _refits(self) -> Refits:
        return Refits(self.model, self.X, self.y, self.weights, self.seed)

    @cached_property
    def _targets(self) -> Array:
        return self.model.encode(self.y)

    @cached_property
    def _table(self) -> Matrix | None:
        return table_at(self._refits.head, self._refits.unlabelled_inputs(), "input")

    def _judge(self, views: Sequence[Array]) -> Posterior:
        if not all((view < np.inf).all() for view in views):
            raise ValueError(f"The output of {self.model.name} holds NaN or infinity.")
        with one_blas_thread():
            if self.model.is_classifier:
                return class_posterior(views, self._targets)
            table = np.column_stack(views) if self._table is None else self._table
            return value_posterior(
                views,
                self._targets,
                lambda values, rows: smoothed(table, values, rows, self.seed),
            )

    def _forest(self, table: Matrix | None) -> list[Array]:
        if table is None:
            return []
        if not self.model.is_classifier:
            return [smoothed(table, self._targets, 2, self.seed)]
        return class_views(table, self._targets, len(self.model.classes), self.seed)

    def _cross_validate(self, cv: Any, without: Array | None = None) -> list[Array]:
        """Cross-validate. Unless the user asked for that, it is allowed to fail."""
        if cv is None:
            return []
        is_auto = isinstance(cv, str)
        masks = held_out_masks(
            _FOLDS if is_auto else cv, self.model, self._targets, self.seed
        )
        if without is not None:
            masks[0] &= ~without
        try:
            return [self._refits.cross_validate(masks, self.n_jobs, self.verbose)]
        except (ValueError, TypeError, RuntimeError, NotImplementedError):
            if is_auto:
                return []
            raise

    def _from_scratch(self, cv: Any) -> tuple[Posterior, str]:
        """Judge by refits and a forest, unless what the model learned shows more.

        That may have memorised the labels, which hides wrong ones but invents none.
        """
        refits, forest = self._cross_validate(cv), self._forest(self._table)
        names = ["cross-validation"] * len(refits) + ["a forest"] * bool(forest)
        options = []
        if names:
            options.append((self._judge(refits + forest), " and ".join(names)))
        is_weak = not options or options[0][0].skill < _WEAK
        if refits and not is_weak:
            return options[0]

        # Refits of a fine-tuned net are weak, as they start without its pretraining.
        inputs = self.model.prepare(self.X)
        if isinstance(self.model, HasLayers) and (
            hidden := self._forest(table_at(self.model, inputs, "last"))
        ):
            options.append((self._judge(hidden), "a forest on the last layer"))
        options.append((self._judge([predictions(self.model, inputs)]), _OWN))
        if is_weak and not refits and options[-1][0].skill > 0.95:
            warnings.warn(
                f"{self.model.name} fits nearly every label and was not trained again, "
                "so wrong labels that it has memorised may be missed. Explain an "
                "earlier checkpoint, or a linear model on a pretrained net's features.",
                stacklevel=5,
            )
        best = options[0]
        for found, source in options[1:]:
            if found.skill > best[0].skill and (
                found.expected_finds > best[0].expected_finds
            ):
                best = found, source
        return best

    def _is_overconfident(self, logits: Array) -> bool:
        """Tell whether it errs far more than it expects to, as naive Bayes does.

        Its own confident mistakes would then pass for wrong labels.
        """
        if isinstance(self.model, HasClosedForm) or not self.model.is_classifier:
            return self.model.is_classifier
        expected = (1 - softmax(logits, axis=1).max(axis=1)).sum()
        return (logits.argmax(axis=1) != self._targets).sum() > 1.5 * expected + 3

    def _is_underfit(self, found: Posterior) -> bool:
        """Tell whether it blames so much of one class that the fault may be its own.

        A stiff linear model can lose a class that lies between two others.
        """
        if not self.model.is_classifier:
            return False
        counts = np.bincount(self._targets)
        blamed = np.bincount(self._targets, found.probabilities)
        # Even noise fills a rare class too, in proportion to the rows outside it.
        outside = len(self._targets) - counts
        even = (
            outside * (blamed.sum() - blamed) / np.maximum(outside.sum() - outside, 1)
        )
        return bool((blamed > np.maximum(_MOST_BLAMED * counts, 2 * even) + 3).any())

    def _distorting(self, found: Posterior) -> Array | None:
        """Mask a regressor's far-off labels, if they outweigh all of the others."""
        if self.model.is_classifier:
            return None
        errors = abs(self._targets - found.suggested)
        is_far = (errors > _FAR * np.median(errors)) | (found.probabilities > 0.5)
        is_bent = np.square(errors[is_far]).sum() > np.square(errors[~is_far]).sum()
        return is_far if is_bent else None
