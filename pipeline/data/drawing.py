"""Drawing labelled boxes on pictures."""

import colorsys
import functools
from collections.abc import Sequence

from PIL import ImageDraw, ImageFont

Colour = tuple[int, int, int]
Frame = tuple[float, float, float, float]
_GOLDEN_RATIO = 0.618034
_TAGS_AVOIDED = 100  # More would not fit a picture anyway.


def colour_of(index: int) -> Colour:
    """Colours that differ clearly between neighbouring indices and carry white text."""
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.85, 0.7)
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.cache
def font(size: int = 13) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """DejaVu Sans, which has the accented letters that Pillow's own font lacks."""
    import matplotlib

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)


def draw_tag(
    draw: ImageDraw.ImageDraw,
    position: tuple[float, float],
    text: str,
    background: Colour | str,
    *,
    anchor: str = "la",
    ink: Colour | str = "white",
) -> None:
    """One line of text on a filled rectangle, moved as far as needed to stay inside the picture."""
    text = " ".join(text.split())
    frame, position = _fit_tag(draw, position, text, anchor)
    draw.rectangle(frame, fill=background)
    draw.text(position, text, ink, font(), anchor=anchor)


def draw_boxes(draw: ImageDraw.ImageDraw, boxes: Sequence[tuple[Sequence[float], str, Colour]]) -> None:
    """(x1, y1, x2, y2) boxes, each with its label at the corner where it hides least of the others."""
    for box, _, colour in boxes:
        draw.rectangle(tuple(box), outline=colour, width=2)
    taken: list[Frame] = []
    for (left, top, right, bottom), label, colour in boxes:
        places = [
            ((x, y), side + edge)
            for x, side in ((left + 2, "l"), (right - 2, "r"))
            for y, edge in ((top - 1, "d"), (top + 1, "a"), (bottom + 1, "a"))
        ]
        frames = [_fit_tag(draw, position, " ".join(label.split()), anchor)[0] for position, anchor in places]
        hidden = [sum(_shared_area(frame, other) for other in taken[-_TAGS_AVOIDED:]) for frame in frames]
        best = hidden.index(min(hidden))
        taken.append(frames[best])
        draw_tag(draw, places[best][0], label, colour, anchor=places[best][1])


def _fit_tag(
    draw: ImageDraw.ImageDraw, position: tuple[float, float], text: str, anchor: str
) -> tuple[Frame, tuple[float, float]]:
    left, top, right, bottom = draw.textbbox(position, text, font(), anchor=anchor)
    width, height = draw.im.size
    dx = max(min(0, width - 3 - right), 2 - left)
    dy = max(min(0, height - 3 - bottom), 2 - top)
    frame = left + dx - 2, top + dy - 2, right + dx + 2, bottom + dy + 2
    return frame, (position[0] + dx, position[1] + dy)


def _shared_area(a: Frame, b: Frame) -> float:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
