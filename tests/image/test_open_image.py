"""`open_image` is `Image.open(file).convert("RGB")`, for any file and any use."""

import copy
import io
import pickle
import random

import numpy as np
import psutil
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageOps
from torchvision import transforms as T
from torchvision.transforms import v2

from aprefetch import fuse, open_image
from aprefetch._image import native

from .pictures import ROUNDS, outcome, picture, saved, some_file

JPEG = saved(picture(random.Random(0), shape=(90, 70)))
needs_libjpeg = pytest.mark.skipif(native.jpeg is None, reason="the decoder is not built")


def pillows(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


@pytest.mark.parametrize("seed", range(4 * ROUNDS))
def test_any_file_under_any_crop(seed, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", seed % 4 == 3)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**6)  # a damaged header may claim any size
    rng = random.Random(seed)
    recipes = [[], [T.RandomResizedCrop(21, (0.001, 1))], [T.RandomCrop(3, pad_if_needed=True)]]
    for number in range(200):
        data, plain = (
            some_file(rng),
            T.Compose(rng.choice(recipes) + [T.PILToTensor()] * (number % 2)),
        )
        ours = outcome(lambda: fuse(plain)(open_image(data)), number)  # noqa: B023
        assert ours == outcome(lambda: plain(pillows(data)), number), number  # noqa: B023


@pytest.mark.parametrize("damage", [b"\xff\xff\0", b"\xff\xff\xff\0", b"\xff\xd3", b"\xff\0" * 4])
def test_damage_where_pillow_ends_a_read(damage):
    whole = saved(picture(random.Random(0), shape=(300, 300)), quality=95)
    fused = fuse(plain := T.Compose([T.CenterCrop(298), T.PILToTensor()]))
    for place in range(ImageFile.MAXBLOCK - 1500, ImageFile.MAXBLOCK, 100):
        data = whole[:place] + damage + whole[place:]
        assert fused(open_image(data)).equal(plain(pillows(data))), place


def drawn_on(image):
    ImageDraw.Draw(image).line((0, 0, 50, 50), "red")
    return image


@pytest.mark.parametrize(
    "use",
    [
        *(drawn_on, copy.copy, copy.deepcopy, ImageOps.exif_transpose, ImageOps.invert),
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: Image.fromarray(np.asarray(image)),
        lambda image: (drawn_on(image.copy()), drawn_on(image.convert("RGB")), image)[-1],
        lambda image: (image.thumbnail((9, 9)), image)[-1],
        lambda image: (image.frombytes(bytes(90 * 70 * 3)), image)[-1],
        lambda image: Image.blend(pillows(JPEG).rotate(9), image, 0.5).convert("L"),
        lambda image: pillows(saved(image)),
        v2.Pad(3, fill={Image.Image: (9, 9, 9), "others": 0}),
    ],
)
def test_it_is_a_pil_image_for_any_use(use):
    assert use(open_image(JPEG)) == use(pillows(JPEG))
    assert pillows(JPEG) == open_image(JPEG) == open_image(JPEG)


def test_it_reads_paths_and_files_at_once_and_keeps_none_open(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(JPEG)
    with path.open("rb") as file:
        images = [open_image(each) for each in (path, str(path), file, bytearray(JPEG))]
    assert str(path) not in [each.path for each in psutil.Process().open_files()]
    path.unlink()
    assert images == [pillows(JPEG)] * 4
    with pytest.raises(TypeError, match="a path, a binary file or bytes"):
        open_image(io.StringIO())


@pytest.mark.parametrize("data", [b"", b"not an image", JPEG[:-900]], ids=len)
def test_an_error_names_the_file(data, tmp_path):
    (path := tmp_path / "broken.jpg").write_bytes(data)
    with pytest.raises(OSError) as caught:
        open_image(path)
    assert "broken.jpg" in str(caught.value)


def test_pillows_pixel_limit_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError):
        open_image(JPEG)


@needs_libjpeg
def test_a_fused_crop_leaves_pillow_nothing_to_decode(monkeypatch):
    fused = fuse(plain := T.Compose([T.CenterCrop(20), T.ToTensor()]))
    expected, image = plain(pillows(JPEG)), open_image(JPEG)
    monkeypatch.delattr(Image.core, "jpeg_decoder")
    assert fused(image).equal(expected)


@needs_libjpeg
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_the_decoder_takes_any_bytes_and_any_region(seed):
    rng, decoded = random.Random(seed), 0
    for _ in range(1500):
        data = bytearray(JPEG if rng.random() < 0.9 else some_file(rng))
        for _ in range(rng.randrange(4) if data else 0):
            data[rng.randrange(min(len(data), rng.choice([640, 9999])))] = rng.randrange(256)
        size = (native.jpeg.inspect(data) or [(90, 70)])[0]
        left, top, width, height = (
            rng.randint(-1, rng.choice([50] * 9 + [2**31 - 1])) for _ in "ltwh"
        )
        if (
            min(left, top, width - 1, height - 1, size[0] - left - width, size[1] - top - height)
            < 0
        ):
            with pytest.raises(ValueError, match="outside the image"):
                native.jpeg.decode(data, size, left, top, width, height)
        elif width * height < 10**6 and (
            found := native.jpeg.decode(data, size, left, top, width, height)
        ):
            decoded += 1
            assert found[1] + (height - 1) * found[2] + width * 4 <= len(found[0])
    assert decoded > 100
