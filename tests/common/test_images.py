import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from recipes.shared.images import image_size, load_image
from recipes.shared.media_paths import find_media

GREYS = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "CMYK", "I;16"])
def test_every_mode_gives_the_same_rgb(tmp_path, mode):
    path = tmp_path / ("picture.tiff" if mode == "CMYK" else "picture.png")
    image = Image.fromarray(GREYS.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(GREYS).convert(mode)
    image.save(path)
    assert np.array_equal(load_image(path, upright=True), np.stack([GREYS] * 3, axis=-1))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("upright", [False, True])
def test_the_header_gives_the_size_of_a_turned_picture(tmp_path, suffix, upright):
    path, exif = tmp_path / f"picture.{suffix}", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREYS).save(path, exif=exif)
    assert image_size(path, upright) == load_image(path, upright).size[::-1]
    assert image_size(path, upright) == ((4, 3) if upright or suffix == "tiff" else (3, 4))


def test_unreadable_files_are_named(tmp_path):
    path = tmp_path / "picture.png"
    Image.effect_noise((64, 64), 50).save(path)
    for content, cause in ((path.read_bytes()[:500], "truncated"), (b"", "empty"), (b"<html>", "not a picture")):
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"picture.png: .*{cause}"):
            load_image(path, upright=False)


def test_paths(tmp_path, monkeypatch):
    path = tmp_path / "my pictures" / "猫.png"
    path.parent.mkdir()
    path.touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("my pictures/猫.png", "my pictures\\猫.png", "~/my pictures/猫.png", str(path)):
        assert find_media(name, [tmp_path / "elsewhere", tmp_path]) == path
    with pytest.raises(UserError, match="is a URL"):
        find_media("https://example.invalid/a.png", [tmp_path])


@pytest.mark.parametrize(
    "pixels", [GREYS.astype(np.int32), GREYS.astype(np.int32) * 257, GREYS / np.float32(255)], ids=["8", "16", "float"]
)
def test_32_bit_pictures(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "picture.tiff")
    assert np.array_equal(load_image(tmp_path / "picture.tiff", upright=True), np.stack([GREYS] * 3, axis=-1))


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - GREYS), (255, GREYS)])
def test_a_drawing_that_lies_in_its_alpha_stays_visible(tmp_path, ink, expected):
    Image.fromarray(np.stack([np.full_like(GREYS, ink)] * 3 + [GREYS], axis=-1)).save(tmp_path / "drawing.png")
    assert (
        np.abs(np.asarray(load_image(tmp_path / "drawing.png", upright=True))[..., 0] - expected.astype(int)).max() <= 1
    )
