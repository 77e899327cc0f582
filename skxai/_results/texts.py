"""The result of explaining predictions by the words of texts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.typing import Array, Rows
from . import bars, highlights
from .base import ROUNDING, QueryResult
from .display import cell, prediction_name
from .markup import html_text

_WORDS_PRINTED = 8
# Of a longer text, only the surroundings of the strongest words are shown.
_WORDS_DRAWN, _WORDS_IN_HTML, _CONTEXT_WORDS = 150, 600, 7


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TextExplanation(QueryResult):
    """The words that some predictions rest on.

    The lists have an array for each text, with an entry for each word in reading order.

    Attributes
    ----------
    tokens : list of ndarray
        The words, as they are written.
    attribution : list of ndarray
        How much more the model outputs with a word than without it. Positive means
        support.
    std_error : list of ndarray
        The sampling error of `attribution`. It is 0 where every subset was tried.
    passage_length : list of ndarray
        1 for a word that was examined alone. In the weaker passages of a long text,
        the number of words that were removed together and share their effect equally.
        0 for a word that the model did not read, because it truncates.
    spans : list of ndarray of shape (n_words, 2)
        Where each word starts and ends in its text.
    texts : list of str
        The texts.
    labels : ndarray of shape (n_texts,)
        The class, or a regressor's value, that is explained.
    class_names : ndarray or None
        The names that the explainer gave to the model's columns.
    intercept : ndarray of shape (n_texts,)
        The surrogate's output with every word removed.
    r2 : ndarray of shape (n_texts,)
        The share of the weighted variance of the outputs that the surrogate explains.
    effective_sample_size : ndarray of shape (n_texts,)
        How many equally weighted samples the weighted ones are worth.
    units : str
        What an attribution is a change in.
    queries : array-like
        The rows that were explained.
    """

    tokens: list[Array]
    attribution: list[Array]
    std_error: list[Array]
    passage_length: list[Array]
    spans: list[Array]
    texts: list[str]
    labels: Array
    class_names: Array | None
    intercept: Array
    r2: Array
    effective_sample_size: Array
    units: str
    queries: Rows
    _text_column: Any

    def _order(self, text: int) -> Array:
        return np.argsort(-abs(self.attribution[text]), kind="stable")

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each word of each text.

        Its columns are ``query`` (pandas index labels, or else positions), the
        ``label`` explained, ``token``, its ``position`` among the text's words,
        ``attribution``, ``std_error`` and ``passage_length``. Each text's largest
        attributions come first.
        """
        orders, names = [self._order(i) for i in range(len(self))], self._query_names()
        query = np.arange(len(self)).repeat([len(order) for order in orders])

        def joined(arrays: list[Array]) -> Array:
            return np.concatenate([*map(np.take, arrays, orders)])

        return require("pandas", extra="plot").DataFrame(
            {
                "query": [names[i] for i in query.tolist()],
                "label": self.labels[query],
                "token": joined(self.tokens),
                "position": np.concatenate(orders),
                "attribution": joined(self.attribution),
                "std_error": joined(self.std_error),
                "passage_length": joined(self.passage_length),
            }
        )

    def _heading(self, text: int) -> str:
        label = prediction_name(self.labels[text], self.units, 24)
        # The class may have been asked for, and not predicted.
        label = "evidence for " * (self.units != "the prediction") + label
        name = cell(self._query_names()[text], 20)
        return f"text {name}: {label} (R² {self.r2[text]:.2f})"

    def _felt(self, text: int) -> Array:
        """Return the attributions, with 0 for those that are rounding errors."""
        values = self.attribution[text]
        return values * (abs(values) > ROUNDING * abs(values).max(initial=0))

    def _note(self, text: int) -> str:
        """Say what a reader could not tell from the colours."""
        lengths = self.passage_length[text]
        notes = {
            "There are no words.": not len(lengths),
            "No word changes the output.": len(lengths) and not self._felt(text).any(),
            f"The model reads only the first {np.count_nonzero(lengths):,} of the "
            f"{len(lengths):,} words.": not lengths.all(),
            f"{(lengths == 1).sum():,} words were examined alone. The others share "
            "their passage's effect.": (lengths > 1).any(),
        }
        return " ".join(note for note, holds in notes.items() if holds)

    def _bars(self, text: int, top: int) -> bars.Bars:
        order = self._order(text)[: min(top, np.count_nonzero(self._felt(text)))]
        return bars.Bars(
            self._heading(text),
            [cell(token, 30) for token in self.tokens[text][order]],
            self.attribution[text][order].tolist(),
            self.std_error[text][order].tolist(),
            self.intercept[text],
            self.intercept[text] + self.attribution[text].sum(),
        )

    def _highlighted(self, i: int, limit: int) -> highlights.Highlighted:
        """Cut a text into words and gaps, with "…" for what is beyond `limit` words."""
        text, spans, values = self.texts[i], self.spans[i], self._felt(i)
        is_shown = np.full(len(spans), len(spans) <= limit)
        for word in self._order(i)[: limit // (2 * _CONTEXT_WORDS + 1)]:
            is_shown[max(0, word - _CONTEXT_WORDS) : word + _CONTEXT_WORDS + 1] = True
        starts, ends = [*spans[:, 0], len(text)], [0, *spans[:, 1]]
        pieces, following = [], 0
        for word in [*np.flatnonzero(is_shown), len(spans)]:
            gap = text[ends[word] : starts[word]] if word == following else " … "
            pieces.append((gap, 0.0))
            if word < len(spans):
                pieces.append((self.tokens[i][word], values[word]))
            following = word + 1
        return highlights.Highlighted(self._heading(i), pieces, self._note(i))

    def plot(
        self,
        queries: int | Sequence[int] | None = None,
        *,
        kind: str = "text",
        top: int = 10,
        ax: Any = None,
    ) -> Any:
        """Draw the texts with their words highlighted, or bars for the strongest.

        Parameters
        ----------
        queries : int or sequence of int, optional
            Positions of the texts to draw. The first five by default.
        kind : {"text", "bar"}, default="text"
            The running text, or of a long one the surroundings of the strongest words;
            or bars with one standard error each way.
        top : int, default=10
            How many words ``kind="bar"`` shows.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure of a fitting size.

        Returns
        -------
        matplotlib.axes.Axes
        """
        chosen, label = self._chosen(queries), f"change in {self.units}"
        if kind == "bar":
            groups = [self._bars(i, top) for i in chosen]
            return bars.draw_bars(groups, self.labels[chosen], self.units, ax)
        if kind != "text":
            raise ValueError(f'kind must be "text" or "bar", not {kind!r}.')
        texts = [self._highlighted(i, _WORDS_DRAWN) for i in chosen]
        return highlights.draw(texts, label, ax)

    def _about(self) -> str:
        return f"Attributions: change in {self.units}"

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        for text in self._chosen(None):
            group = self._bars(text, _WORDS_PRINTED)
            lines = [[group.heading, "attribution"]]
            for name, value, error in zip(*group[1:4], strict=True):
                margin = f" ± {error:.2g}" * (error > ROUNDING * abs(value))
                lines.append([name, f"{value:+.3g}{margin}"])
            yield lines

    def _repr_html_(self) -> str:
        texts = [self._highlighted(i, _WORDS_IN_HTML) for i in self._chosen(None)]
        return f"<div>{html_text(self._title(), 'p')}{highlights.html(texts)}</div>"
