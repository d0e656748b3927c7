"""Drawing labelled boxes on pictures."""

import colorsys
import functools
from collections.abc import Sequence

from PIL import ImageDraw, ImageFont

Colour = tuple[int, int, int]
_GOLDEN_RATIO = 0.618034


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
    left, top, right, bottom = draw.textbbox(position, text, font(), anchor=anchor)
    width, height = draw.im.size
    dx = max(min(0, width - 3 - right), 2 - left)
    dy = max(min(0, height - 3 - bottom), 2 - top)
    draw.rectangle((left + dx - 2, top + dy - 2, right + dx + 2, bottom + dy + 2), fill=background)
    draw.text((position[0] + dx, position[1] + dy), text, ink, font(), anchor=anchor)


def draw_box(draw: ImageDraw.ImageDraw, box: Sequence[float], label: str, colour: Colour) -> None:
    """An (x1, y1, x2, y2) box with its label above."""
    draw.rectangle(tuple(box), outline=colour, width=2)
    draw_tag(draw, (box[0] + 2, box[1] - 1), label, colour, anchor="ld")
