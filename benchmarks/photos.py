"""A folder of photographs, the usual recipes, and the peers that have decoders of their own."""

import contextlib
import os
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import io
from torchvision import transforms as T
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TO_FLOATS = [T.ToTensor(), T.Normalize(MEAN, STD)]
TRAINING = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *TO_FLOATS])
VALIDATION = T.Compose([T.Resize(256), T.CenterCrop(224), *TO_FLOATS])
ON_TENSORS = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD, inplace=True),
    ]
)


def files(scratch):
    """Return the JPEGs under `$IMAGES`, or else crops of scikit-learn's two photographs."""
    if folder := os.environ.get("IMAGES"):
        found = sorted(Path(folder).rglob("[!.]*"))
        if found := [str(file) for file in found if file.suffix.lower() in (".jpg", ".jpeg")]:
            return found
        raise SystemExit(f"there is no JPEG under {folder}")
    from sklearn.datasets import load_sample_images

    names = [f"{scratch}/{number}.jpg" for number in range(32)]
    for number, (name, pixels) in enumerate(zip(names, cycle(load_sample_images().images))):
        Image.fromarray(pixels[number : number + 375, 4 * number :][:, :500]).save(name, quality=95)
    return names


def with_pillow(file):
    with Image.open(file) as image:
        return image.convert("RGB")


def as_a_tensor(file):
    return io.decode_image(file, mode="RGB")


class Photos:
    """Goes round the files. `read` gets an index, so that each sample can have its own entry."""

    def __init__(self, files, transform, open_file=with_pillow, length=10**8):
        self.files, self.transform, self.open_file, self.length = (
            files,
            transform,
            open_file,
            length,
        )

    def __len__(self):
        return self.length

    def read(self, index):
        return self.open_file(self.files[index % len(self.files)])

    def __getitem__(self, index):
        return self.transform(self.read(index)), index % 10


@contextlib.contextmanager
def with_dali(dataset, size):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=size, num_threads=2, device_id=None)
    def pipeline():
        data, labels = fn.readers.file(files=dataset.files)
        images = fn.resize(fn.decoders.image_random_crop(data), size=(224, 224))
        scaled = {"mean": [255 * x for x in MEAN], "std": [255 * x for x in STD]}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **scaled), labels

    running = pipeline()
    yield ([np.asarray(part.as_tensor()) for part in running.run()] for _ in range(10**8))


def _spdl_batch(names):
    import spdl.io

    frames = []
    for name in names:
        packets = spdl.io.demux_image(name)
        shape = torch.empty(3, packets.height, packets.width, device="meta")
        top, left, height, width = T.RandomResizedCrop.get_params(shape, (0.08, 1), (3 / 4, 4 / 3))
        steps = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear"
        steps += ",hflip" * bool(torch.rand(()) < 0.5) + ",format=rgb24"
        frames.append(spdl.io.decode_packets(packets, filter_desc=steps))
    images = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
    images = images.to(torch.float32, memory_format=torch.contiguous_format)
    mean, std = (255 * torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    return images.sub_(mean).div_(std), torch.zeros(len(names))


@contextlib.contextmanager
def with_spdl_io(dataset, size, threads):
    """It needs FFmpeg's libraries."""
    from spdl.pipeline import PipelineBuilder

    names = iter(partial(lambda names: list(islice(names, size)), cycle(dataset.files)), None)
    builder = PipelineBuilder().add_source(names)
    builder.pipe(_spdl_batch, concurrency=threads, output_order="input")
    pipeline = builder.add_sink(4).build(num_threads=threads)
    with pipeline.auto_stop():
        yield pipeline
