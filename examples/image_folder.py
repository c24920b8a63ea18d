"""A dataset over a folder that has one subfolder of images per class."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torchvision import transforms

import aprefetch

SIDE = 32
_JPEGS = {".jpg", ".jpeg"}
_KINDS = {"AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"}


class BadImages(Exception):
    pass


class ImageFolder:
    """Gives (3x32x32 uint8 image, class index). Hidden and non-image files are skipped."""

    def __init__(self, root, plain=False):
        """With `plain`, Pillow and torchvision do all the work. The samples are the same."""
        transform = transforms.Compose(
            [transforms.Resize(SIDE), transforms.CenterCrop(SIDE), transforms.PILToTensor()]
        )
        self.transform = transform if plain else aprefetch.fuse(transform)
        self.open = _open_plainly if plain else aprefetch.open_image
        root = Path(root).expanduser()
        if not root.is_dir():
            raise BadImages(f"{root} is not a folder")
        by_class = {folder.name: _images_in(folder) for folder in sorted(root.iterdir())}
        self.classes = [name for name, paths in by_class.items() if paths]
        if len(self.classes) < 2:
            raise BadImages(
                f"{root} needs at least two subfolders of images, one per class; "
                f"it has {len(self.classes)}"
            )
        self.samples = [
            (path, label) for label, name in enumerate(self.classes) for path in by_class[name]
        ]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        try:
            image = self.open(path) if path.suffix.lower() in _JPEGS else _open_plainly(path)
            if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                image = ImageOps.exif_transpose(image)
            return self.transform(image), label
        except OSError as error:
            raise BadImages(f"cannot read {path}: {error}") from None


def _open_plainly(path):
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):  # convert() would clip 16 bits, not scale them
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright.convert("RGBA" if upright.has_transparency_data else "RGB").convert("RGB")


def _images_in(folder):
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _KINDS}
    return [
        path
        for path in (sorted(folder.rglob("*")) if folder.is_dir() else [])
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder.parent).parts)
    ]
