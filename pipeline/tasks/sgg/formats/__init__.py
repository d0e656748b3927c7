"""The annotation formats, and which of them a folder is in."""

from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.text import read_text
from pipeline.tasks.sgg.formats import coco, psg, sgdet_annotate, vg150, vrd
from pipeline.tasks.sgg.formats.common import Format

# Those that are recognised by file names come before those that need a look inside.
FORMATS: dict[str, Format] = {
    "vg150": vg150.FORMAT,
    "sgdet_annotate": sgdet_annotate.FORMAT,
    "vrd": vrd.FORMAT,
    "psg": psg.FORMAT,
    "coco": coco.FORMAT,
}
ANNOTATION_SUFFIXES = (".json", ".h5", ".hdf5")
_MARKERS = {
    "predicate_classes": "psg",
    "categories": "coco",
    "boxes_1024": "sgdet_annotate",
    "subject": "vrd",
}


def detect(root: Path, wanted: str = "auto") -> tuple[str, list[Path]] | None:
    """(format, annotation files) of a data folder or of one annotation file; None if it is neither."""
    if root.is_file():
        if root.suffix.lower() not in ANNOTATION_SUFFIXES:
            return None
        name = _format_of_file(root) if wanted == "auto" else wanted
        return (name, [root]) if name else None
    for name in FORMATS if wanted == "auto" else [wanted]:
        if files := FORMATS[name].find_fn(root):
            return name, files
    return None


def with_relations(path: Path) -> dict[Path, str]:
    """Annotation file -> format, for a file or folder of scene graphs. A COCO file of boxes alone is none."""
    name, files = detect(path) or ("", [])
    return {file: name for file in files if name != "coco" or '"rel_annotations"' in read_text(file)}


def unrecognised(root: Path, wanted: str) -> InputError:
    layouts = "".join(
        f"\n  {name}: {entry.layout}" for name, entry in FORMATS.items() if wanted in ("auto", name)
    )
    return InputError(
        f"{root} holds no scene graph annotations (config.data.format={wanted}). Name a folder with:{layouts}"
    )


def _format_of_file(path: Path) -> str | None:
    if path.suffix.lower() != ".json":
        return "vg150"
    text = read_text(path)
    return next((name for marker, name in _MARKERS.items() if f'"{marker}"' in text), None)
