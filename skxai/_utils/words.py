"""Finding the words of a text, and writing the text without some of them."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np

from .optional import is_instance
from .typing import Array

# Thai, Lao, Myanmar, Khmer, Hiragana and Han, which put no spaces between words.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u309f\u3400-\u9fff"
    "\uf900-\ufaff\U00020000-\U0003ffff"
)
_KATAKANA = "\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9f"
_LETTER = f"[^\\W{_UNSPACED}{_KATAKANA}]"
_is_letter = re.compile(_LETTER).match
_APOSTROPHE = "['\u2019]"
_ASCII_WORD = re.compile(r"\w+(?:'[A-Za-z]\w*)*")


def _characters(*categories: str) -> str:
    """Return the ranges of some Unicode categories, which `re` has no names for."""
    ranges = []
    for is_in, run in groupby(
        map(chr, range(0x20000)), lambda c: unicodedata.category(c) in categories
    ):
        if is_in:
            characters = list(run)
            ranges.append(f"{characters[0]}-{characters[-1]}")
    return "".join(ranges)


@cache
def _unicode_word() -> re.Pattern[str]:
    """Match a word, one character of a script without spaces, or one emoji."""
    # `\w` leaves out combining marks, such as the vowels of Indic scripts.
    marks = _characters("Mn", "Mc", "Me") + "\xad\u200c\U000e0020-\U000e01ef"
    rest = f"(?:[{marks}\u200d]|{_APOSTROPHE}(?=[^\\W\\d_]))"
    # The last range holds the emoji that are newer than Python's tables.
    symbol = f"[{_characters('So')}\U0001f300-\U0001faff]"
    emoji = f"{symbol}[{marks}\U0001f3fb-\U0001f3ff]*"
    return re.compile(
        f"{_LETTER}+(?:{rest}+{_LETTER}+)*[{marks}]*"
        f"|[{_KATAKANA}][{_KATAKANA}{marks}]*"
        f"|\\w[{marks}]*"
        "|[\U0001f1e6-\U0001f1ff]{2}"  # a flag
        f"|{emoji}(?:\u200d{emoji})*"
    )


def find_spans(text: str, tokenizer: Any = None) -> Array:
    """Return where each word starts and ends, with shape (words, 2)."""
    spans: Iterable[tuple[int, int]]
    if tokenizer is None:
        tokenizer = _ASCII_WORD if text.isascii() else _unicode_word()
    if isinstance(tokenizer, str | re.Pattern):
        spans = (match.span() for match in re.finditer(tokenizer, text))
    elif is_instance(tokenizer, "transformers.PreTrainedTokenizerBase"):
        options = {"add_special_tokens": False, "verbose": False}
        tokens = tokenizer(text, return_offsets_mapping=True, **options)
        spans = _disjoint(text, tokens["offset_mapping"])
    else:
        spans = _locate(text, tokenizer(text))
    found = np.array(list(spans), np.intp).reshape(-1, 2)
    return found[found[:, 0] < found[:, 1]]


def _disjoint(text: str, offsets: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Trim subword tokens, which may start with a space or share a character."""
    spans, done = [], 0
    for start, end in offsets:
        if length := len(text[max(start, done) : end].lstrip()):
            spans.append((end - length, done := end))
    return spans


def _splits_a_word(text: str, at: int) -> bool:
    return bool(at and _is_letter(text, at - 1) and _is_letter(text, at))


def _locate(text: str, tokens: Iterable[Any]) -> list[tuple[int, int]]:
    """Find a tokenizer's words in the text. It may skip some, and change their case."""
    words = [_lower(word) for token in tokens if (word := str(token).strip())]
    lowered, spans, done = _lower(text), [], 0
    for word, following in pairwise([*words, " "]):
        start = first = lowered.find(word, done)
        if first < 0:
            raise ValueError(
                f"tokenizer gave {word!r}, which does not come next in the text "
                f"{text!r:.60}. It must return pieces of the text, in order: no stems "
                "or n-grams. Pass a transformers tokenizer itself, not its method."
            )
        # A word must not be taken from the inside of a skipped one, as "he" of "the".
        while start >= 0 and (
            (start > done and _splits_a_word(text, start))
            or (
                _splits_a_word(text, end := start + len(word))
                and not lowered.startswith(following, end)
            )
        ):
            start = lowered.find(word, start + 1)
        start = first if start < 0 else start
        spans.append((start, done := start + len(word)))
    return spans


def _lower(text: str) -> str:
    """Lower the case, and keep every character's position."""
    return text.replace("\u0130", "i").lower()  # the one letter that would grow


def words_at(text: str, spans: Array) -> list[str]:
    """Cut the words out of a text."""
    return [text[start:end] for start, end in spans.tolist()]


@dataclass(frozen=True)
class Words:
    """A text as its words, what stands in for each, and what lies between them."""

    words: list[str]
    stand_ins: list[str]
    #: The text before each word, and after the last.
    gaps: list[str]

    @classmethod
    def of(
        cls, text: str, spans: Array, replacement: str | Callable[[str], str] = ""
    ) -> Self:
        """Split a text at its `spans`."""
        words = words_at(text, spans)
        gaps = words_at(text, np.hstack([0, spans.ravel(), len(text)]).reshape(-1, 2))
        stand_ins = [
            replacement(word) if callable(replacement) else replacement
            for word in words
        ]
        for word, stand_in in zip(words, stand_ins, strict=True):
            if not isinstance(stand_in, str):
                raise ValueError(
                    f"replacement must map a word to a string, but gave {stand_in!r} "
                    f"for {word!r}."
                )
        for i in _separators(words, gaps):
            stand_ins[i] = stand_ins[i] or " "
        return cls(words, stand_ins, gaps)

    def __len__(self) -> int:
        return len(self.words)

    def head(self, n: int) -> Self:
        """Return the text up to its word `n`."""
        return type(self)(self.words[:n], self.stand_ins[:n], self.gaps[: n + 1])

    def text(self) -> str:
        """Return the text with every word."""
        return self.gaps[0] + "".join(map(str.__add__, self.words, self.gaps[1:]))

    def writer(self, starts: Array, columns: Array) -> Callable[[Array], list[str]]:
        """Return a function from masks to texts.

        The words from each of `starts` to the next are kept where a mask is true in
        the matching one of `columns`.
        """
        forms = []
        for words in self.words, self.stand_ins:
            pieces = list(map(str.__add__, words, self.gaps[1:]))
            bounds = pairwise([*starts.tolist(), len(self)])
            forms.append(np.array(["".join(pieces[a:b]) for a, b in bounds], object))
        return lambda masks: [
            self.gaps[0] + "".join(row)
            for row in np.where(masks[:, columns], *forms).tolist()
        ]


def _separators(words: list[str], gaps: list[str]) -> list[int]:
    """Find the emoji and the like without which two words would run together."""
    found, candidate = [], None
    for i in range(1, len(words)):
        if gaps[i]:
            candidate = None
        elif not _is_letter(words[i]):
            candidate = i if _is_letter(words[i - 1]) else candidate
        elif candidate:
            found.append(candidate)
            candidate = None
    return found
