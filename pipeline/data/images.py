"""Images as cameras and editors save them, turned into upright 8-bit RGB."""

import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pipeline.core.errors import InputError
from pipeline.data import evidence
from pipeline.data.files import existing_path, find_path, list_files
from pipeline.data.lookup import FileIndex
from pipeline.data.records import Tally
from pipeline.data.splits import kind_of

# Pillow only writes or recognises these, or hands them to an outside program.
_NOT_READ = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
_FORMAT_OF = {
    suffix: name for suffix, name in Image.registered_extensions().items() if name not in _NOT_READ
} | {".mpo": "JPEG"}
IMAGE_SUFFIXES = frozenset(_FORMAT_OF)
BOX_FRAMES = ("upright", "stored")
MISFIT_REMEDY = (
    "Correct the annotated size. If the boxes were drawn before the EXIF orientation was applied, set "
    "config.data.box_frame=stored; if after, upright."
)
MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 2**30

# A file in one of these is read under any suffix. Some other formats have no signature to tell them by.
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_QUARTER_TURNS = (5, 6, 7, 8)
_SAME_SHAPE = 0.02


class Frame(NamedTuple):
    """The pixels that an image's boxes were drawn on."""

    upright_size: tuple[int, int]
    orientation: int = 1
    """The EXIF orientation that is still to be applied to the boxes."""

    @property
    def size(self) -> tuple[int, int]:
        width, height = self.upright_size
        return (height, width) if self.orientation in _QUARTER_TURNS else (width, height)

    def upright_points(self, points: np.ndarray) -> np.ndarray:
        """[..., 2] points (x, y) of this frame, on the upright image."""
        if self.orientation == 1:
            return points
        mirrored = [self.orientation in (2, 3, 7, 8), self.orientation in (3, 4, 6, 7)]
        points = np.where(mirrored, np.array(self.size, points.dtype) - points, points)
        return points[..., ::-1] if self.orientation in _QUARTER_TURNS else points

    def upright_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """[n, 4] boxes (x1, y1, x2, y2) of this frame, on the upright image."""
        return np.sort(self.upright_points(boxes.reshape(-1, 2, 2)), axis=1).reshape(-1, 4)


class ImageFinder:
    """Finds annotated images under `folder`, or under the folder that `by_split` gives for their split."""

    def __init__(self, folder: Path, by_split: Mapping[str, Path]) -> None:
        self._folder, self._by_split = folder, by_split
        self._indexes: dict[Path, FileIndex] = {}

    def folder_of(self, split: str) -> Path:
        return self._by_split.get(split) or self._by_split.get(kind_of(split), self._folder)

    def find(self, name: str, near: Path, split: str = "") -> Path | None:
        """`near` is the annotation's file."""
        folder = self.folder_of(split)
        if folder not in self._indexes:
            remedy = (
                "Name their folder in config.data.images, or one for each split: train=FOLDER,val=FOLDER."
            )
            self._indexes[folder] = FileIndex(
                list_files(folder, IMAGE_SUFFIXES, recursive=True), folder, remedy
            )
        return self._indexes[folder].find(name, near)


def folders_by_split(root: Path, written: str) -> dict[str, Path]:
    """The folders of a `data.images` such as "train=day,val=night". Empty for any other value."""
    pairs = [[side.strip() for side in entry.partition("=")[::2]] for entry in written.split(",")]
    if not all(name and kind_of(split) in ("train", "val", "test") for split, name in pairs):
        return {}
    return {
        split: find_path(root, name) or existing_path(name, "config.data.images") for split, name in pairs
    }


def images_to_predict(data: Path) -> dict[str, Path]:
    """The image that `--data` names, or those under that folder, by their paths from it."""
    paths = [data] if data.is_file() else list_files(data, IMAGE_SUFFIXES, recursive=True)
    if not paths or paths[0].suffix.lower() not in IMAGE_SUFFIXES:
        raise InputError(f"--data: {data} is not an image or annotations, and holds neither.")
    return {path.relative_to(data if data.is_dir() else data.parent).as_posix(): path for path in paths}


def same_shape(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether two (width, height) can be those of one picture, resized."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= _SAME_SHAPE


def image_size(path: Path) -> tuple[int, int]:
    """(width, height) of the upright image, from its header."""
    return _stored_frame(path).upright_size


def frame_of_boxes(path: Path, box_frame: str, tally: Tally) -> Frame:
    """The frame of the image's boxes, given `data.box_frame`. Images that EXIF turns are counted."""
    frame = _stored_frame(path)
    what = f"Images that EXIF turns, whose boxes are taken as drawn on the {box_frame} pixels"
    tally.add(f"{what} (config.data.box_frame)", path.name, frame.orientation != 1)
    return frame if box_frame == "stored" else Frame(frame.upright_size)


def _stored_frame(path: Path) -> Frame:
    with _opened(path) as image:
        # A PNG's getexif() decodes every pixel unless the header held the tags.
        tagged = image.format != "PNG" or "exif" in image.info
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if tagged else 1
        # Pillow gives a TIFF's size as it is once turned.
        turned = orientation in _QUARTER_TURNS and image.format != "TIFF"
        size = (image.height, image.width) if turned else image.size
        return Frame(size, int(orientation) if orientation in range(1, 9) else 1)


def read_image(path: Path, *, keep_grey: bool = False) -> Image.Image:
    """The upright RGB image. Transparent parts are white; 16-bit values are scaled to 8 bits.

    With `keep_grey`, a grey image keeps its one channel, which is a third of the work to resize.
    """
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = _eight_bit(np.asarray(image) / 257)
        elif image.mode == "F":
            values = np.nan_to_num(np.asarray(image))
            image = _eight_bit(values * 255 if values.max() <= 1 else values)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" or (keep_grey and image.mode == "L") else image.convert("RGB")


def _eight_bit(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    evidence.note_file(path)
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels, the limit. Scale it down.")
    formats = (*_COMMON_FORMATS, _FORMAT_OF.get(path.suffix.lower(), "PNG"))
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that EXIF turns.
        with path.open("rb") as file:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                image = Image.open(file, formats=formats)
            with image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, struct.error) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "its format is unknown" if unknown else getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read as an image ({reason}). Replace or remove it.") from None
