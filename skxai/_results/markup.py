"""Tables as plain text and as HTML."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from io import BytesIO
from typing import Self

import numpy as np

from .._utils.rows import spaced
from .._utils.typing import Array

Cells = Sequence[str]
#: The classes of an element whose dollar signs MathJax is to leave alone.
NO_MATH = "tex2jax_ignore mathjax_ignore"
_PICTURE_PIXELS = 64


class Picture(str):
    """A cell that is empty in plain text, and shows its row in HTML.

    The row is an RGB image, or a sequence of shape (steps, channels), from 0 to 1.
    """

    row: Array

    def __new__(cls, row: Array) -> Self:
        self = super().__new__(cls)
        self.row = row
        return self

    def html(self, size: int = _PICTURE_PIXELS) -> str:
        """Return an element that needs no other file."""
        if self.row.ndim == 2:
            steps = spaced(len(self.row), 4 * size)
            lines = (
                " ".join(
                    f"{x},{y:.3f}" for x, y in enumerate(channel) if np.isfinite(y)
                )
                for channel in self.row[steps].T
            )
            style = (
                'vector-effect="non-scaling-stroke" fill="none" stroke="currentColor"'
            )
            return (
                f'<svg width="{3 * size}" height="{size}" preserveAspectRatio="none" '
                f'viewBox="0 0 {len(steps)} 1">'
                + "".join(f'<polyline points="{line}" {style}/>' for line in lines)
                + "</svg>"
            )
        from PIL import Image  # which scikit-image requires

        image, file = (
            Image.fromarray(np.rint(255 * self.row).astype(np.uint8)),
            BytesIO(),
        )
        image.thumbnail((2 * size, 2 * size))
        image.save(file, "png")
        return (
            f'<img style="height: {size}px; image-rendering: pixelated" alt="the row" '
            f'src="data:image/png;base64,{b64encode(file.getvalue()).decode()}">'
        )


def text_table(rows: Sequence[Cells], indent: str = "  ") -> list[str]:
    """Align cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def html_text(text: str, tag: str) -> str:
    """Wrap text in a tag so that neither a browser nor MathJax interprets it."""
    style = "text-align: left; padding-right: 1em"
    style += "; white-space: nowrap" * (len(text) < 30)
    content = text.html() if isinstance(text, Picture) else escape(text)
    return f'<{tag} class="{NO_MATH}" style="{style}">{content}</{tag}>'


def html_table(rows: Sequence[Cells]) -> str:
    """Return a table whose first row is its header."""
    lines = (
        "".join(html_text(text, "td" if i else "th") for text in row)
        for i, row in enumerate(rows)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
