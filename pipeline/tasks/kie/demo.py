"""Generated shop receipts, written in PICK's layout."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from pipeline.data.drawing import font

VERSION = 1  # Raise it when the receipts change.

_WIDTH, _LINE, _EDGE = 260, 19, 12
_SYLLABLES = ("BA", "KO", "RIN", "TEL", "MU", "SA", "DOR", "VI", "LEN", "PA", "QUE", "ZO", "HAN", "GI")
_TRADES = ("BAKERY", "BOOKS", "MARKET", "CAFE", "TOOLS LTD.", "& SONS")
_STREETS = ("ROAD", "STREET", "LANE", "SQUARE")
_GOODS = ("TEA", "RICE", "SOAP", "PENCIL", "BREAD", "NAILS", "MILK, 1L", "CANDLE", "TAPE")


class _Cell(NamedTuple):
    text: str
    anchor: str
    """l, m or r."""
    type: str = "other"


def write_demo(config: Any, folder: Path) -> Path:
    """Writes the demo's data set, and returns its folder."""
    write_receipts(folder, config.data.demo_size)
    return folder


def write_receipts(folder: Path, documents: int) -> None:
    """Writes `documents` receipts for training, and a fifth as many each for validation and test."""
    rng = random.Random(0)
    for name in ("boxes_and_transcripts", "entities", "images"):
        (folder / name).mkdir(parents=True)
    held_out = max(2, documents // 5)
    for split, count in {"train": documents, "val": held_out, "test": held_out}.items():
        names = [f"{split}{number:04d}" for number in range(count)]
        for name in names:
            rows, keys = _receipt(rng)
            page, lines = _print(rows, rng)
            page.save(folder / "images" / f"{name}.png")
            (folder / "boxes_and_transcripts" / f"{name}.tsv").write_text("".join(lines))
            (folder / "entities" / f"{name}.txt").write_text(json.dumps(keys))
        listing = "".join(f"{number},receipt,{name}\n" for number, name in enumerate(names, start=1))
        (folder / f"{split}_samples_list.csv").write_text(listing)


def _receipt(rng: random.Random) -> tuple[list[list[_Cell]], dict[str, str]]:
    """Its rows and keys. Only the label in its row tells the total from the other amounts."""

    def name() -> str:
        return "".join(rng.choices(_SYLLABLES, k=rng.randint(2, 3)))

    def amount(label: str, cents: int, kind: str = "other") -> list[_Cell]:
        return [_Cell(label, "l"), _Cell(f"{cents / 100:.2f}", "r", kind)]

    company = f"{name()} {rng.choice(_TRADES)}"
    address = [
        f"{rng.randint(1, 99)} {name()} {rng.choice(_STREETS)},",
        f"{rng.randint(1000, 9999)} {name()}.",
    ]
    date = rng.choice("/-").join(
        f"{part:02d}" for part in (rng.randint(1, 28), rng.randint(1, 12), rng.randint(2001, 2030))
    )
    prices = [rng.randint(50, 4000) for _ in range(rng.randint(1, 3))]
    tax = sum(prices) // 10
    total = sum(prices) + tax
    paid = (total // 1000 + 1) * 1000

    rows = [[_Cell("WELCOME", "m")]] * (rng.random() < 0.3)
    rows += [[_Cell(company, "m", "company")], *([_Cell(line, "m", "address")] for line in address)]
    details = [
        [
            _Cell(
                f"{rng.choice(('DATE: ', 'ON ', ''))}{date} {rng.randint(8, 21)}:{rng.randint(10, 59)}",
                "l",
                "date",
            )
        ],
        [_Cell(f"NO. {rng.randint(10, 99)}-{rng.randint(1000, 9999)}", "l")],
    ]
    rows += rng.sample(details, 2) + [amount(rng.choice(_GOODS), price) for price in prices]
    rows += [amount("TAX", tax)] * (rng.random() < 0.7) + [
        amount(rng.choice(("TOTAL", "TO PAY")), total, "total")
    ]
    rows += [amount("CASH", paid), amount("CHANGE", paid - total)][: rng.randint(0, 2)]
    return rows, {
        "company": company,
        "date": date,
        "address": " ".join(address),
        "total": f"{total / 100:.2f}",
    }


def _print(rows: list[list[_Cell]], rng: random.Random) -> tuple[Image.Image, list[str]]:
    """The page, and the lines of its box file."""
    page = Image.new("L", (_WIDTH, len(rows) * _LINE + 2 * _EDGE), rng.randint(230, 255))
    draw = ImageDraw.Draw(page)
    lines: list[str] = []
    for row, cells in enumerate(rows):
        for text, anchor, kind in cells:
            x = {"l": _EDGE, "m": _WIDTH // 2, "r": _WIDTH - _EDGE}[anchor]
            place = x + rng.randint(-3, 3), _EDGE + row * _LINE + rng.randint(-1, 1)
            draw.text(place, text, rng.randint(0, 60), font(), anchor=f"{anchor}a")
            left, top, right, bottom = draw.textbbox(place, text, font(), anchor=f"{anchor}a")
            corners = f"{left},{top},{right},{top},{right},{bottom},{left},{bottom}"
            lines.append(f"{len(lines) + 1},{corners},{text},{kind}\n")
    return page, lines
