import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeline.core.errors import InputError
from pipeline.data import images
from pipeline.data.images import image_size, read_image
from pipeline.data.records import Tally

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("RGBA", "png"), ("LA", "png"), ("P", "gif"), ("CMYK", "tif"), ("RGB", "BMP")],
)
def test_every_mode_gives_the_same_rgb(tmp_path, mode, suffix):
    Image.fromarray(GREYS).convert(mode).save(tmp_path / f"a.{suffix}")
    assert (np.asarray(read_image(tmp_path / f"a.{suffix}")) == GREYS[..., None]).all()


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    Image.fromarray(GREYS.astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert (np.asarray(read_image(tmp_path / "a.png")) == GREYS[..., None]).all()


def test_transparent_parts_are_white(tmp_path):
    Image.new("RGBA", (2, 2), (10, 20, 30, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_exif_orientation_is_applied_to_pixels_and_size(tmp_path, suffix, orientation):
    stored = Image.fromarray(GREYS).convert("RGB")
    stored.getexif()[274] = orientation
    upright = ImageOps.exif_transpose(stored)
    stored.save(
        tmp_path / f"a.{suffix}", exif=stored.getexif(), **({} if suffix == "tif" else {"quality": 100})
    )
    assert image_size(tmp_path / f"a.{suffix}") == upright.size
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / f"a.{suffix}"), float), upright, atol=4)


def test_damaged_and_oversized_images_are_refused_by_name(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (tmp_path / "text.jpg").write_text("not an image")
    for name in ("cut.jpg", "text.jpg", "missing.jpg"):
        with pytest.raises(InputError, match=f"{name} cannot be read as an image"):
            read_image(tmp_path / name)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="more than 1,000 pixels"):
        image_size(tmp_path / "whole.jpg")


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_on_the_stored_pixels_turn_as_the_pixels_do(tmp_path, suffix, orientation):
    stored = Image.new("L", (9, 7))
    stored.paste(255, (1, 1, 4, 3))
    stored.getexif()[274] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=stored.getexif())
    frame = images.frame_of_boxes(tmp_path / f"a.{suffix}", "stored", Tally())
    assert frame.size == (9, 7)
    assert (
        tuple(frame.upright_boxes(np.array([[1, 1, 4, 3]]))[0])
        == read_image(tmp_path / f"a.{suffix}").getbbox()
    )


@pytest.mark.parametrize("suffix", [".jfif", ".jpe", ".tga", ".pnm", ".pcx", ".jp2"])
def test_whatever_pillow_reads_is_an_image(tmp_path, suffix):
    Image.new("RGB", (6, 4), "white").save(tmp_path / f"a{suffix}")
    [path] = images.images_to_predict(tmp_path).values()
    assert read_image(path).getpixel((5, 3)) == (255, 255, 255)
    assert not images.IMAGE_SUFFIXES & {".eps", ".h5", ".pdf"}
