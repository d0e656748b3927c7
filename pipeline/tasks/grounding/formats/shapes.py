"""The shapes that labelling tools draw, as boxes."""

import math
from collections.abc import Hashable, Sequence

from pipeline.data.boxes import enclosing
from pipeline.tasks.grounding.samples import Box

ENCLOSED = "Shapes read as the box around them"
NO_AREA = "Shapes left out for enclosing nothing, such as points and lines"

Points = Sequence[Sequence[float]]


class Outlines:
    """An image's objects. The parts of one that something hides have the same label and group."""

    def __init__(self) -> None:
        self._points: dict[tuple[int, Hashable], list[Sequence[float]]] = {}

    def add(self, points: Points, label: int, group: Hashable = None) -> None:
        self._points.setdefault((label, object() if group is None else group), []).extend(points)

    def boxes(self) -> list[Box]:
        return [Box(enclosing(points), label) for (label, _), points in self._points.items()]


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Points:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return [(x - across, y - down), (x + across, y + down)]


def around_rectangle(x1: float, y1: float, x2: float, y2: float, degrees: float = 0) -> Points:
    """The rectangle is turned about its centre."""
    if not degrees:
        return [(x1, y1), (x2, y2)]
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = x2 - x1, y2 - y1
    return around_ellipse(
        (x1 + x2) / 2, (y1 + y2) / 2, (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    )
