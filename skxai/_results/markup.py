"""Tables as plain text and as HTML."""

from collections.abc import Sequence
from html import escape

Cells = Sequence[str]


def text_table(rows: Sequence[Cells], indent: str = "  ") -> list[str]:
    """Align cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def html_text(text: str, tag: str) -> str:
    """Wrap text in a tag so that neither a browser nor MathJax interprets it."""
    style = "text-align: left; padding-right: 1em"
    style += "; white-space: nowrap" * (len(text) < 30)
    return (
        f'<{tag} class="tex2jax_ignore mathjax_ignore" style="{style}">'
        f"{escape(text)}</{tag}>"
    )


def html_table(rows: Sequence[Cells]) -> str:
    """Return a table whose first row is its header."""
    lines = (
        "".join(html_text(text, "td" if i else "th") for text in row)
        for i, row in enumerate(rows)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
