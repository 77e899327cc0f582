"""Attributions to the words of a text, from sentences down to words if it is long."""

import re
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from .._utils.typing import Array
from .._utils.words import Words
from .masks import balanced_masks, block_size
from .regression import LinearFit, effective_size, fit_masks
from .weighting import cosine_distances

_SAMPLES, _SAMPLES_IF_LONG = 512, 2048
# The most features in one regression, by default and at any budget.
_USUAL_FEATURES, _MAX_FEATURES = 500, 1000
# The fewest samples that can find a passage, and then its words.
_LEAST_SAMPLES = 128
# Every model is taken to read so many words.
_ALWAYS_READ = 16
# Longer sentences are cut up.
_SENTENCE_WORDS = 32
# The parts into which a passage of several sentences is cut.
_N_PARTS = 16
# The groups in which the rest of a text is varied while some passages are examined.
_N_CONTEXT_GROUPS = 4
_SENTENCE_END = re.compile("[.!?\u2026\u061f]\\S*\\s|[\n\u0964\u3002\uff01\uff1f]")

#: Gives the model's outputs for the texts that a function writes from some masks.
Ask = Callable[[Callable[[Array], list[str]], Array], Array]
#: Gives the samples' weights, from their distances and their outputs.
Weigh = Callable[[Array, Array], Array]


def count_read(words: Words, call: Callable[[list[str]], Array]) -> int:
    """Count the words that a model reads before it truncates the text.

    Removing earlier words would pull the others into its view, and so give them
    credit for a prediction in which they had no part.
    """
    if (n := len(words)) <= _ALWAYS_READ:
        return n
    text, half = words.text(), words.head(n // 2).text()
    swapped = f"{text[len(half) :]} {half}"
    outputs = call([text, words.head(n - 1).text(), swapped])
    _, ignores_last, ignores_order = np.isclose(outputs, outputs[0], atol=1e-6)
    # A model that ignores order, such as a bag of words, may just not know the last.
    if not ignores_last or ignores_order:
        return n

    def output_of(k: int) -> float:
        return float(call([words.head(k).text()])[0])

    # Asked alone, texts that the model cannot tell apart are mostly equal to the bit.
    whole, again = output_of(n), output_of(n - 1)
    noise = 4 * abs(whole - again) if whole != again else 0
    k = bisect_left(
        range(n), True, key=lambda k: bool(np.isclose(output_of(k), whole, 0, noise))
    )
    # Words that an n-gram model or a tree has no use for look unread too. But only a
    # model that truncates is blind to the start once enough of them stand before it.
    start = words.head(k).text()
    rest = f"{text[len(start) :]} "
    filler = rest * (1 + 5 * len(text) // (4 * len(rest)))
    without, pushed_out = call([filler, filler + start])
    return k if k and np.isclose(without, pushed_out, atol=1e-6) else n


class WordEffects:
    """Regressions on the passages of one text, which are cut ever finer.

    A *passage* is a run of words that are removed together, and share their effect
    equally. In all but long texts, each word is one from the start.
    """

    def __init__(self, words: Words, ask: Ask, weigh: Weigh, seed: int) -> None:
        self._words, self._ask, self._weigh = words, ask, weigh
        self._rng = np.random.default_rng(seed)
        self._varies = np.array([*map(str.__ne__, words.words, words.stand_ins)], bool)
        #: The position of each passage's first word.
        self._starts = np.arange(len(words))
        self.attribution, self.std_error = np.zeros((2, len(words)))
        self.effective_sample_size = 0.0

    @property
    def lengths(self) -> Array:
        """The number of words in each passage."""
        return np.diff(self._starts, append=len(self._words))

    def fit(self, budget: int | None) -> LinearFit:
        """Spend at most `budget` samples, and return the fit to the whole text."""
        n = len(self._words)
        if budget is None and n <= _USUAL_FEATURES:
            budget = _paired(n)
        budget = budget or _SAMPLES_IF_LONG
        if n <= _MAX_FEATURES and min(2**n, block_size(n)) <= budget:
            return self._regress(np.ones(n, bool), budget)
        if budget < _LEAST_SAMPLES:
            raise ValueError(
                f"n_samples={budget} is too few for a text of {n} words. Use at least "
                f'{_LEAST_SAMPLES}, or "auto".'
            )
        sentences = _sentence_starts(self._words)
        self._starts = _at_most(sentences, _n_features(budget // 2))
        first = min(budget // 2, _paired(len(self._starts)))
        whole = self._regress(np.ones(len(self._starts), bool), first)
        size = min(_SAMPLES, (budget - first) // 2)  # for sentences, then for words
        room = _n_features(size) - _N_CONTEXT_GROUPS
        for left in reversed(range((budget - first) // size)):
            if len(self._starts) < n:
                chosen = self._cut_strongest(sentences, room, is_last=not left)
                self._regress(chosen, size)
        return whole

    def _cut_strongest(self, sentences: Array, room: int, *, is_last: bool) -> Array:
        """Cut passages into at most `room` parts in all, and mask the new passages."""
        lengths, new = self.lengths, np.empty(0, np.intp)
        # By chance alone, a passage's effect grows with the root of its length.
        strength = abs(np.add.reduceat(self.attribution, self._starts)) / lengths**0.5
        order = np.argsort(-_rounded(strength), kind="stable")
        order = order[lengths[order] > 1]
        if is_last and (is_short := lengths[order] <= _SENTENCE_WORDS).any():
            order = order[is_short]  # or no round would reach any words
        for i in order:
            start, end = self._starts[i], self._starts[i] + lengths[i]
            parts = _at_most(
                sentences[slice(*sentences.searchsorted([start, end]))], _N_PARTS
            )
            if lengths[i] <= _SENTENCE_WORDS or len(parts) < 2:
                parts = np.arange(start, end)
            if len(new) and len(new) + len(parts) > room:
                break
            new = np.append(new, _at_most(parts, room))
        self._starts = np.union1d(self._starts, new)
        return np.isin(self._starts, new)

    def _regress(self, chosen: Array, budget: int) -> LinearFit:
        """Measure the effects of some passages.

        The others are varied too, in a few groups, so that every effect is measured
        with about half of the text removed.
        """
        lengths = self.lengths
        n_varied = np.bincount(
            np.arange(len(lengths)).repeat(lengths), self._varies, len(lengths)
        )
        groups = np.where(
            chosen, np.cumsum(chosen), -(np.cumsum(~chosen) % _N_CONTEXT_GROUPS)
        )
        groups = np.unique(groups, return_inverse=True)[1]
        masks = balanced_masks(np.bincount(groups, n_varied) > 0, budget, self._rng)
        outputs = self._ask(self._words.writer(self._starts, groups), masks)
        distances = cosine_distances(masks, np.bincount(groups, lengths))
        weights = self._weigh(distances, outputs)
        fit = fit_masks(masks, outputs[:, None], weights)

        self.effective_sample_size += float(effective_size(weights))
        is_new = chosen.repeat(lengths) & self._varies
        for own, found in (self.attribution, fit.coef), (self.std_error, fit.std_error):
            shares = found[groups, 0] / np.maximum(n_varied, 1)
            own[is_new] = shares.repeat(lengths)[is_new]
        return fit


def _rounded(values: Array) -> Array:
    """Keep rounding errors, which depend on the batch size, from settling ties."""
    return np.round(values / (values.max() or 1), 5)


def _paired(n_features: int) -> int:
    """Return the usual budget, or enough for a block of masks and its complement."""
    return max(_SAMPLES, 2 * block_size(n_features))


def _n_features(budget: int) -> int:
    """Count the features whose block of masks and its complement fit the budget."""
    most = min(budget // 2, _MAX_FEATURES)
    return next(n for n in range(most, 0, -1) if 2 * block_size(n) <= budget)


def _at_most(starts: Array, n: int) -> Array:
    """Join neighbouring passages until `n` are left."""
    n = min(n, len(starts))
    return starts[np.arange(n) * len(starts) // n]


def _sentence_starts(words: Words) -> Array:
    """Return the position of each sentence's first word. Long ones are cut evenly."""
    # A tokenizer may count punctuation as words.
    ends = [
        i
        for i in range(1, len(words))
        if _SENTENCE_END.search(words.words[i - 1][-1] + words.gaps[i])
    ]
    return np.concatenate(
        [
            _at_most(np.arange(start, end), -(-(end - start) // _SENTENCE_WORDS))
            for start, end in pairwise([0, *ends, len(words)])
        ]
    )
