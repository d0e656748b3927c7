"""Made-up receipts with line items, in the schema of CORD-r and EC-FUNSD."""

import json
import random

from tests.tasks.kie.harness import tiny_config

GOODS = ("TEA", "RICE", "SOAP", "BREAD", "MILK")
LINKED = {"model__link_dim": 8, "model__neighbour_layers": 1, "data__deskew": True, "monitor__metric": "f1"}


def linked_config(root, **changes):
    return tiny_config(root, **LINKED | changes)


def page_of(segments, by_character=False):
    """`segments` are (left, row, parts). A part is (text, None or (label, a name for the entity))."""
    document, entities, count = [], {}, 0
    for left, row, parts in segments:
        text, words = " ".join(part for part, _ in parts), []
        for index, (part, entity) in enumerate(parts):
            spelled = list(part + " " * (index + 1 < len(parts))) if by_character else part.split()
            ids = list(range(count, count := count + len(spelled)))
            words += [{"id": key, "text": word} for key, word in zip(ids, spelled, strict=True)]
            if entity:
                entities.setdefault(entity, []).extend(ids)
        box = [left, 20 * row, left + 8 * len(text), 20 * row + 15]
        document.append({"id": len(document), "text": text, "box": box, "words": words})
    labels = [{"label": label, "word_idx": ids} for (label, _), ids in entities.items()]
    return {"uid": "page", "document": document, "label_entities": labels}


def receipt(rng):
    """A count shares a box with its name, and a price stands between a name's two lines."""
    segments, row = [(60, 0, [("WELCOME", None)])], 1
    for item in range(rng.randint(1, 3)):
        name = "name", item
        segments.append((0, row, [(str(rng.randint(1, 9)), ("count", item)), (rng.choice(GOODS), name)]))
        segments.append((150, row, [(f"{rng.randint(1, 99)}.00", ("price", item))]))
        if rng.random() < 0.5:
            segments.append((16, row := row + 1, [("LARGE", name)]))
        row += 1
    return [*segments, (0, row, [("TOTAL", ("total", 0))]), (150, row, [("99.00", ("total", 0))])]


def write_pages(root, train, val=2, by_character=False):
    rng = random.Random(0)
    (root / "jsons").mkdir(parents=True)
    for split, count in {"train": train, "val": val}.items():
        names = [f"{split}{number}" for number in range(count)]
        for name in names:
            (root / f"jsons/{name}.json").write_text(json.dumps(page_of(receipt(rng), by_character)))
        lines = (f"images/{name}.png jsons/{name}.json" if by_character else f"{name}.json" for name in names)
        (root / f"data.{split}.txt").write_text("\n".join(lines))
    return root


def change_page(path, change):
    page = json.loads(path.read_text())
    change(page)
    path.write_text(json.dumps(page))
