"""The annotation formats, and which of them a folder holds."""

from collections import defaultdict
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.files import children, list_files, read_bytes
from pipeline.data.records import Tally
from pipeline.data.splits import split_of
from pipeline.data.text import read_text
from pipeline.data.xml import MAX_XML_BYTES
from pipeline.tasks.grounding.formats import coco, odvg, voc
from pipeline.tasks.grounding.samples import Annotations

LAYOUTS = {
    "coco": "JSON files with images, annotations and categories, such as train/_annotations.coco.json",
    "mdetr": "the same, with a caption for each image and tokens_positive for each annotation",
    "odvg": "JSON Lines files with filename, and detection or grounding",
    "voc": "a folder of XML files, such as Annotations/",
}
"""In order of preference."""

_JSON = (".json", ".jsonl")
# ODinW keeps Roboflow's own file beside its cleaned one; COCO has keypoint files beside its boxes.
_PREFERRED = ("annotations_without_background", "instances_")


def format_of(path: Path) -> str | None:
    """The format of a file or a folder of XML files, found without parsing it."""
    if path.is_dir():
        # Without its zero bytes, UTF-16 reads like any other encoding.
        contents = (
            read_bytes(file, MAX_XML_BYTES).replace(b"\0", b"") for file in list_files(path, {".xml"})
        )
        return "voc" if any(b"<annotation" in content for content in contents) else None
    if path.suffix.lower() not in _JSON:
        return "voc" if path.suffix.lower() == ".xml" else None
    text = read_text(path)
    if not text.strip() and split_of(path.stem):
        raise InputError(f"{path} is empty; it should hold annotations.")
    if '"filename"' in text and ('"instances"' in text or '"regions"' in text) and '"file_name"' not in text:
        return "odvg"
    if '"tokens_positive' in text and '"caption"' in text:
        return "mdetr"
    named = path.name.lower().endswith(".coco.json")
    return "coco" if named or '"categories"' in text or ('"images"' in text and '"bbox"' in text) else None


def find(root: Path) -> dict[str, list[Path]]:
    """Format -> its annotations: `root` itself, or those in it and in the folders directly under it."""
    found: dict[str, list[Path]] = defaultdict(list)
    for folder in [root, *filter(Path.is_dir, children(root))]:
        here: dict[str, list[Path]] = defaultdict(list)
        for path in [folder, *list_files(folder, _JSON)]:
            if name := format_of(path):
                here[name].append(path)
        for name, paths in here.items():
            found[name] += [path for path in paths if path.name.lower().startswith(_PREFERRED)] or paths
    return {name: found[name] for name in LAYOUTS if name in found}


def read(path: Path, name: str, tally: Tally) -> Annotations:
    if name in ("coco", "mdetr"):
        return coco.read(path, tally, captioned=name == "mdetr")
    return (odvg if name == "odvg" else voc).read(path, tally)


def unrecognised(root: Path, wanted: str) -> InputError:
    layouts = [f"  {name}: {layout}" for name, layout in LAYOUTS.items() if wanted in ("auto", name)]
    heading = f"{root} holds no box annotations (config.data.format={wanted}). Name a folder with:"
    return InputError("\n".join([heading, *layouts]))
