"""Finding fonts for characters that the default one lacks, such as Chinese."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._utils.optional import require


def fallback_families(
    characters: Iterable[str], font: Any
) -> tuple[list[str], set[str]]:
    """Return the families of `font` and of any installed fonts that fill its gaps.

    Also return the characters that none of them has.
    """
    manager = require("matplotlib.font_manager", extra="plot")

    def lacking(file: str, wanted: Iterable[str]) -> set[str]:
        glyphs = manager.get_font(file)
        return {c for c in wanted if not glyphs.get_char_index(ord(c))}

    families = list(font.get_family())
    missing = lacking(manager.findfont(font), filter(str.isprintable, characters))
    for entry in manager.fontManager.ttflist:
        # The font of last resort has a box for every character.
        is_plain = entry.weight == 400 and entry.style == entry.stretch == "normal"
        if not missing or not is_plain or "Resort" in entry.name:
            continue
        with suppress(OSError):  # the list of fonts is a cache
            if (rest := lacking(entry.fname, missing)) != missing:
                families.append(entry.name)
                missing = rest
    return families, missing


def with_fallback_fonts(ax: Any) -> Any:
    """Let each text in `ax` use installed fonts for what its own lacks. Return `ax`."""
    legend = ax.get_legend()
    texts = [*ax.texts, *ax.get_yticklabels(), ax.xaxis.label, ax.title]
    for text in texts + (legend.get_texts() if legend else []):
        if not (words := text.get_text()).isascii():
            families, _ = fallback_families(words, text.get_fontproperties())
            if families != text.get_family():
                # Only their plain faces are known to have the characters.
                text.set(family=families, weight="normal", style="normal")
    return ax
