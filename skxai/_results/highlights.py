"""Running text whose words are tinted by their attributions, in HTML and in a plot."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from html import escape
from itertools import groupby
from typing import Any, NamedTuple

from .._utils.optional import require
from .drawing import FONT_SIZE, OPPOSES, SUPPORTS, axes
from .fonts import fallback_families
from .markup import NO_MATH, html_text

# Black and white text both stay readable on the strongest tint.
_MAX_OPACITY = 0.65
# In points.
_SIZE, _SPACE, _LINE, _WIDTH, _MARGIN = FONT_SIZE + 2, 4, 17, 500, 8
_LONGEST_PIECE = 40
# Glyphs that snap to pixels can be this much wider than their outlines.
_HINTING = 1.05


class Highlighted(NamedTuple):
    """One text, as pieces with their attributions, and what to say around it."""

    heading: str
    pieces: list[tuple[str, float]]
    note: str

    @property
    def reach(self) -> float:
        """The size of the attribution that gets the strongest tint."""
        return max(abs(value) for _, value in self.pieces)

    def key(self) -> list[tuple[str, float]]:
        """Return pieces that show what the strongest tints stand for."""
        return [
            (f"supports, +{self.reach:.2g}", self.reach),
            ("  ", 0),
            (f"opposes, -{self.reach:.2g}", -self.reach),
        ] * bool(self.reach)

    def tint(self, value: float) -> str:
        """Return a colour with its opacity, as CSS and matplotlib both read it."""
        opacity = _MAX_OPACITY * abs(value) / self.reach
        return f"{SUPPORTS if value > 0 else OPPOSES}{round(255 * opacity):02x}"


def html(texts: Sequence[Highlighted]) -> str:
    """Return paragraphs that neither a browser nor MathJax interprets."""

    def marked(text: Highlighted, pieces: list[tuple[str, float]], style: str) -> str:
        spans = "".join(
            f'<span title="{value:+.3g}" style="background: {text.tint(value)}; '
            f'border-radius: 3px; padding: 1px 0">{escape(piece)}</span>'
            if value
            else escape(piece)
            for piece, value in pieces
        )
        style += "; white-space: pre-wrap; overflow-wrap: anywhere; max-width: 50em"
        return f'<div class="{NO_MATH}" dir="auto" style="{style}">{spans}</div>'

    return "".join(
        marked(text, [(f"{text.heading}   ", 0), *text.key()], "font-size: 85%")
        + marked(text, text.pieces, "line-height: 1.7; margin: 0.3em 0 1.2em")
        + html_text(text.note, "p") * bool(text.note)
        for text in texts
    )


class _Fonts:
    """The user's font, and any installed ones that have the characters it lacks."""

    def __init__(self, characters: set[str]) -> None:
        manager = require("matplotlib.font_manager", extra="plot")
        self.families, self._missing = fallback_families(
            characters, manager.FontProperties()
        )
        font = manager.FontProperties(family=self.families, size=_SIZE * _HINTING)
        measure = require("matplotlib.textpath", extra="plot").text_to_path
        #: The width of some text, in points. Spaces at its ends count too.
        self.width: Callable[[str], float] = cache(
            lambda text: (
                measure.get_text_width_height_descent(f"|{text}|", font, False)[0]
                - measure.get_text_width_height_descent("||", font, False)[0]
            )
        )

    @property
    def are_complete(self) -> bool:
        return not self._missing

    def drawable(self, text: str) -> str:
        """Put boxes for the missing characters, and spaces for the invisible ones."""
        return "".join(
            "□" if c in self._missing else c if c.isprintable() else " " * c.isspace()
            for c in text
        )


class _Placed(NamedTuple):
    x: float
    width: float
    line: int
    text: str
    #: The colour behind it, if any.
    tint: str


def _chunks(pieces: list[tuple[str, float]]) -> Iterator[tuple[str, float]]:
    """Cut pieces wherever a line may end."""
    for piece, value in pieces:
        for chunk in re.findall(rf"\s+|\S{{1,{_LONGEST_PIECE}}}", piece):
            yield chunk, value


def _wrap(
    text: Highlighted, pieces: list[tuple[str, float]], fonts: _Fonts, width: float
) -> list[_Placed]:
    """Set pieces in lines."""
    placed, x, line = [], 0.0, 0
    for chunk, value in _chunks(pieces):
        if chunk.isspace():
            is_break = "\n" in chunk and x > 0
            x, line = (0, line + 1) if is_break else (x + _SPACE, line)
            continue
        size = fonts.width(chunk := fonts.drawable(chunk))
        # Punctuation may hang in the margin, so that it starts no line.
        if x and x + size > width - _MARGIN * (len(chunk) > 1 or chunk.isalnum()):
            x, line = 0, line + 1
        placed.append(_Placed(x, size, line, chunk, text.tint(value) if value else ""))
        x += size
    return _in_reading_order(placed, width)


def _is_leftward(text: str) -> bool | None:
    """Tell whether a text is read from the right, if any of its letters says."""
    directions = map(unicodedata.bidirectional, text)
    return next((d != "L" for d in directions if d in {"L", "R", "AL"}), None)


def _in_reading_order(placed: list[_Placed], width: float) -> list[_Placed]:
    """Mirror a text that is read from the right, and any runs that go against it."""

    def mirrored(run: list[_Placed], start: float, end: float) -> list[_Placed]:
        return [item._replace(x=start + end - item.x - item.width) for item in run]

    is_leftward, ordered = bool(_is_leftward("".join(x.text for x in placed))), []
    for (_, is_against), group in groupby(
        placed, lambda x: (x.line, _is_leftward(x.text) == (not is_leftward))
    ):
        run = list(group)
        end = run[-1].x + run[-1].width
        ordered += mirrored(run, run[0].x, end) if is_against else run
    return mirrored(ordered, 0, width) if is_leftward else ordered


def draw(texts: Sequence[Highlighted], label: str, ax: Any) -> Any:
    """Draw each text under its heading, from the top left of the Axes."""
    own = ["".join([t.heading, *(piece for piece, _ in t.pieces)]) for t in texts]
    fonts = _Fonts(set("".join(own)))
    width = _WIDTH if ax is None else ax.bbox.width * 72 / ax.figure.dpi
    footer = f"Tints show the {label}."
    if not fonts.are_complete:
        footer += " No installed font has the characters shown as □."

    items: list[tuple[float, float, str, dict[str, Any]]] = []
    y = 0.0
    for text in texts:
        items.append((0, y, fonts.drawable(text.heading), {"weight": "bold"}))
        x = 1.2 * fonts.width(fonts.drawable(text.heading)) + _MARGIN
        for piece, value in text.key():
            items.append((x, y, piece, _style(value and text.tint(value), FONT_SIZE)))
            x += fonts.width(piece) * FONT_SIZE / _SIZE + 2
        for pieces, extra in (text.pieces, {}), ([(text.note, 0.0)], {"color": "0.4"}):
            placed = _wrap(text, pieces, fonts, width)
            for x, _, line, chunk, tint in placed:
                items.append((x, y + (line + 1) * _LINE, chunk, _style(tint) | extra))
            y += _LINE * (placed[-1].line + 1 if placed else 0)
        y += 1.6 * _LINE
    items.append((0, y, footer, {"size": FONT_SIZE, "color": "0.4"}))

    ax = axes(ax, (width + 2 * _MARGIN) / 72, (y + _LINE + 2 * _MARGIN) / 72)
    for x, y, chunk, style in items:
        ax.annotate(
            chunk,
            (0, 1),
            (x, -y - _SIZE),
            xycoords="axes fraction",
            textcoords="offset points",
            family=fonts.families,
            parse_math=False,
            usetex=False,
            in_layout=False,
            **{"size": _SIZE} | style,
        )
    ax.set_axis_off()
    return ax


def _style(tint: Any, size: float = _SIZE) -> dict[str, Any]:
    box = {"facecolor": tint, "linewidth": 0, "pad": 1}
    return {"size": size} | ({"bbox": box} if tint else {})
