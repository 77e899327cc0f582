"""Text that keeps its place in a layout. Importing this module loads matplotlib."""

from typing import Any

from matplotlib.text import Text

_MAX_GROWTH = 1.5


class ScaledText(Text):
    """Text that shrinks and grows with its Axes, so that neighbours never overlap.

    It has its nominal size where one data unit measures `inches` across and down, or
    everywhere if that is None. It is never wider than `room` units.
    """

    def __init__(
        self, *args: Any, inches: tuple[float, float] | None, room: float, **style: Any
    ) -> None:
        super().__init__(*args, in_layout=False, **style)
        self._inches, self._room, self._nominal = inches, room, float(style["size"])

    def draw(self, renderer: Any) -> None:
        """Choose the size, now that the Axes have theirs, and draw."""
        origin, corner = self.get_transform().transform([(0, 0), (1, 1)])
        unit = abs(corner - origin)
        scale = 1
        if self._inches is not None:
            scale = (unit / self._inches).min() / renderer.points_to_pixels(72)
        self.set_fontsize(size := self._nominal * min(scale, _MAX_GROWTH))
        # Small glyphs snap to pixels, so their width does not follow from their size.
        while (
            size > 1 and self.get_window_extent(renderer).width > self._room * unit[0]
        ):
            self.set_fontsize(size := 0.9 * size)
        super().draw(renderer)
