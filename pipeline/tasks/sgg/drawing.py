"""A picture of a scene: its boxes on the left, its graph on the right."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.drawing import Colour, colour_of, draw_boxes, draw_tag
from pipeline.data.images import read_image
from pipeline.tasks.sgg.examples import Example
from pipeline.tasks.sgg.scenes import Scene, Vocabulary

_SIDE = 560
_MOST_TRIPLETS = 12
_MOST_BOXES = 20
_GRAPH_RADIUS = 0.39 * _SIDE
_NODE_CLEARANCE = 26
_BEND = 22
_LABEL_PLACES = sorted(range(3, 18), key=lambda point: abs(point - 10))
"""The points of a curve that may take its label, from the middle outwards."""

Edge = tuple[int, int, str]


def draw_fn(example: Example, record: Mapping[str, Any] | None, *, vocabulary: Vocabulary) -> Image.Image:
    """Draws a record of `predict_fn`, or without one the annotations."""
    scene = example.scene
    if record is None:
        boxes, names = scene.boxes.tolist(), [vocabulary.classes[label] for label in scene.labels]
        edges = [
            (s, o, vocabulary.predicates[p])
            for s, o, p in dict.fromkeys(map(tuple, scene.relations.tolist()))
        ]
        title = f"{min(len(edges), _MOST_TRIPLETS)} of {len(edges)} annotated relations"
    else:
        boxes, names = ([entry[key] for entry in record["objects"]] for key in ("box", "name"))
        edges = [
            (
                entry["subject"]["index"],
                entry["object"]["index"],
                f"{entry['predicate']} {entry['score']:.2f}",
            )
            for entry in record["triplets"]
        ]
        title = f"the {min(len(edges), _MOST_TRIPLETS)} best triplets"
    edges = edges[:_MOST_TRIPLETS]
    nodes = _in_walking_order(edges)
    labels = [f"{index} {name}" for index, name in enumerate(names)]

    photo = _background(scene)
    draw = ImageDraw.Draw(photo)
    zoom = _SIDE / max(scene.width, scene.height)
    shown = range(len(boxes)) if len(boxes) <= _MOST_BOXES else nodes
    draw_boxes(
        draw, [((np.add(boxes[i], (0, 0, 1, 1)) * zoom).tolist(), labels[i], colour_of(i)) for i in shown]
    )
    picture = Image.new("RGB", (photo.width + _SIDE, _SIDE), "white")
    picture.paste(photo, (0, (_SIDE - photo.height) // 2))
    picture.paste(_graph(nodes, labels, edges, title), (photo.width, 0))
    return picture


def _in_walking_order(edges: Sequence[Edge]) -> list[int]:
    """The edges' ends, depth first, so that on a circle few arrows cross."""
    visited: dict[int, None] = {}

    def visit(node: int) -> None:
        if node not in visited:
            visited[node] = None
            for subject, target, _ in edges:
                if node in (subject, target):
                    visit(target if node == subject else subject)

    for subject, _, _ in edges:
        visit(subject)
    return list(visited)


def _background(scene: Scene) -> Image.Image:
    long_side = max(scene.width, scene.height)
    width, height = (max(1, round(side * _SIDE / long_side)) for side in (scene.width, scene.height))
    if scene.image is None:
        return Image.new("RGB", (width, height), "whitesmoke")
    return read_image(scene.image).resize((width, height))


def _graph(nodes: Sequence[int], labels: Sequence[str], edges: Sequence[Edge], title: str) -> Image.Image:
    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    draw = ImageDraw.Draw(picture)
    angles = np.linspace(0, 2 * np.pi, len(nodes), endpoint=False) - np.pi / 2
    circle = _SIDE / 2 + _GRAPH_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])
    places = dict(zip(nodes, circle, strict=True))
    by_pair: dict[tuple[int, int], list[str]] = defaultdict(list)
    for subject, target, text in edges:
        by_pair[subject, target].append(text)

    curves = {pair: _curve(places[pair[0]], places[pair[1]]) for pair in by_pair}
    arrows = [(curve, colour_of(subject)) for (subject, target), curve in curves.items() if subject != target]
    for curve, colour in arrows:
        draw.line(curve.ravel().tolist(), fill=colour, width=2)
    taken = list(circle)
    for pair, texts in by_pair.items():
        # Each label goes where its arrow is farthest from the other labels, which are wider than high.
        choices = curves[pair][_LABEL_PLACES]
        room = abs((choices[:, None] - np.array(taken)) / (5, 1)).max(2).min(1)
        taken.append(choices[room.clip(max=24).argmax()])
        draw_tag(draw, tuple(taken[-1]), ", ".join(texts), "white", anchor="mm", ink=colour_of(pair[0]))
    for node, place in places.items():
        draw_tag(draw, tuple(place), labels[node], colour_of(node), anchor="mm")
    for curve, colour in arrows:  # The heads come last, so that no label hides a relation's direction.
        _draw_head(draw, curve, colour)
    draw_tag(draw, (8, 6), title, "white", ink="dimgray")
    return picture


def _curve(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """[21, 2]: the points of an arrow, bent so that it misses the one going back."""
    length = np.linalg.norm(end - start)
    if length == 0:
        return np.tile(np.add(start, (0, _NODE_CLEARANCE)), (21, 1))
    along = (end - start) / length
    clearance = min(_NODE_CLEARANCE / length, 0.3)
    t = np.linspace(clearance, 1 - clearance, 21)[:, None]
    return start + t * (end - start) + 4 * t * (1 - t) * _BEND * np.array([along[1], -along[0]])


def _draw_head(draw: ImageDraw.ImageDraw, curve: np.ndarray, colour: Colour) -> None:
    back = (curve[-2] - curve[-1]) / np.linalg.norm(curve[-2] - curve[-1])
    across = np.array([back[1], -back[0]])
    head = [curve[-1] - 2 * back, curve[-1] + 11 * back + 5 * across, curve[-1] + 11 * back - 5 * across]
    draw.polygon(np.ravel(head).tolist(), fill=colour)
