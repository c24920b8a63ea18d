"""Made-up images, files and recipes, and the outcome of running one on another."""

import io
import os
import random
import warnings
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageFile
from timm.data import transforms as timm
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

ROUNDS = int(os.environ.get("IMAGE_ROUNDS", "1"))  # raise it for a longer search
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def size(rng):
    if rng.random() < 0.04:
        return tuple(rng.sample([rng.randint(2000, 5000), rng.randint(1, 60)], 2))
    return tuple(rng.randint(1, rng.choice([3, 20, 120, 400])) for _ in "wh")


def picture(rng, mode="RGB", shape=None):
    width, height = shape or size(rng)
    return Image.frombytes("RGB", (width, height), rng.randbytes(width * height * 3)).convert(mode)


def saved(image, kind="JPEG", **options):
    with mock.patch.object(ImageFile, "MAXBLOCK", 2**22):  # or progressive noise does not fit
        image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def some_file(rng):
    if rng.random() < 0.1:
        return saved(picture(rng, rng.choice(["RGB", "RGBA", "P", "L", "1"])), "PNG")
    options = {"quality": rng.randint(5, 90), "subsampling": rng.randrange(3)}
    extras = {"progressive": True, "restart_marker_blocks": rng.randint(1, 9), "comment": "note"}
    extras |= {"restart_marker_rows": 1, "dpi": (72, 300), "exif": Image.Exif().tobytes()}
    options |= {name: value for name, value in extras.items() if rng.random() < 0.15}
    data = bytearray(saved(picture(rng, rng.choice(["RGB"] * 6 + ["L", "CMYK"])), **options))
    match rng.randrange(8):
        case 0:
            del data[rng.randrange(len(data)) :]
        case 1 | 2:
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(len(data))] = rng.choice([0xFF, 0, rng.randrange(256)])
        case 3:
            data += rng.randbytes(9)
    return bytes(data)


def recipe(rng):
    T = rng.choice([v1, v2])

    def side():
        return rng.choice([rng.randint(1, 70), (rng.randint(1, 90), rng.randint(1, 90))])

    def kind():
        return InterpolationMode(rng.choice(["bilinear", "bicubic"] * 4 + ["nearest", "lanczos"]))

    heads = [
        lambda: T.Resize((rng.randint(1, 90), rng.randint(1, 90)), kind()),
        lambda: T.Resize(rng.randint(1, 40), kind(), max_size=200),
        lambda: T.CenterCrop(side()),
        lambda: T.RandomCrop(side(), rng.choice([None, 4]), rng.random() < 0.7),
        lambda: T.RandomResizedCrop(side(), interpolation=kind()),
        lambda: timm.RandomResizedCropAndInterpolation(side(), interpolation="random"),
        lambda: rng.choice([T.RandomHorizontalFlip, T.RandomVerticalFlip])(),
        lambda: T.ColorJitter(rng.random() * 2, rng.random(), 0.4, rng.choice([0, 0, 0.1])),
        lambda: rng.choice([T.RandomGrayscale(), T.Compose([T.RandomVerticalFlip()])]),
    ]
    normalize = T.Normalize(MEAN, STD, rng.random() < 0.5)
    floats = rng.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16])
    tails = [
        [],
        [v1.ToTensor()],
        [rng.choice([v1.ToTensor, timm.MaybeToTensor, timm.ToTensor])(), normalize],
        [rng.choice([T.PILToTensor, timm.MaybePILToTensor])(), normalize],
        [T.PILToTensor(), T.ConvertImageDtype(floats), normalize, T.RandomHorizontalFlip()],
        [v2.ToImage(), v2.ToDtype(floats, scale=rng.random() < 0.7), v2.Normalize(MEAN, STD)],
    ]
    return T.Compose([rng.choice(heads)() for _ in range(rng.randint(1, 3))] + rng.choice(tails))


def outcome(call, seed=0):
    """Return all that a caller could tell of the result or the error, and of the generators."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    try:
        with warnings.catch_warnings(action="ignore"):
            value = call()
            if isinstance(value, Image.Image):
                seen = value.tobytes(), value.mode, value.size, value.info, type(value)
            else:
                data = value.flatten().clone().view(torch.uint8).numpy().tobytes()
                seen = type(value), value.dtype, value.shape, value.stride(), data
    except Exception as error:
        return type(error)
    return seen, torch.rand(1).item(), random.random(), np.random.rand()
