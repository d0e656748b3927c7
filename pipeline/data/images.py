"""Images as cameras and editors save them, turned into upright 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pipeline.core.errors import InputError
from pipeline.data.files import list_files

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
BOX_FRAMES = ("upright", "stored")
MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 2**30

# Pillow would hand some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_QUARTER_TURNS = (5, 6, 7, 8)
_SAME_SHAPE = 0.02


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
    with _opened(path) as image:
        # A PNG's getexif() decodes every pixel unless the header held the tags. Pillow turns TIFFs itself.
        tagged = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        turned = tagged and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def read_image(path: Path) -> Image.Image:
    """The upright RGB image. Transparent parts are white; 16-bit values are scaled to 8 bits."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = _eight_bit(np.asarray(image) / 257)
        elif image.mode == "F":
            values = np.nan_to_num(np.asarray(image))
            image = _eight_bit(values * 255 if values.max() <= 1 else values)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _eight_bit(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels, the limit. Scale it down.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read as an image ({reason}). Replace or remove it.") from None
