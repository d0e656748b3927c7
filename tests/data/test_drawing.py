import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.drawing import draw_boxes

RED, BLUE = (255, 0, 0), (0, 0, 255)


def red_pixels(*boxes):
    picture = Image.new("RGB", (200, 200), "white")
    draw_boxes(ImageDraw.Draw(picture), boxes)
    return (np.asarray(picture)[:48] == RED).all(-1).sum()


def test_a_label_does_not_cover_that_of_a_box_with_the_same_corner():
    first = (20, 50, 60, 90), "toothbrush", RED
    assert red_pixels(first, ((20, 50, 180, 180), "toilet", BLUE)) == red_pixels(first) > 0
