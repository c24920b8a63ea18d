"""The four jobs. The data is synthetic; the loaders, the decoding and the training are real."""

import importlib
import os

import numpy as np
import torch
from torch import nn

import aprefetch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
MOST_WORKERS = min(max(CORES - 2, 1), 14)  # the step and the copying need a core each


class LeftOut(Exception):
    """This row cannot run here, which is no failure."""


def require(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise LeftOut(f"{error.name.partition('.')[0]} is not installed") from None


class Repeated:
    """Goes round a pool of samples, for as long a pass as is wanted.

    The pool's tensors should be views of a few: a fork server passes at most 256 storages.
    """

    def __init__(self, pool, load=None):
        self.pool, self.load, self.length = pool, load, len(pool)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.pool[index % len(self.pool)]
        return self.load(sample) if self.load else sample


class Workload:
    normalize = None  # what every contender does to a batch on the device
    collate_fn = None
    autocast = False

    def __init__(self, quick, dataset, *, batch_size, batches, workers):
        self.quick, self.dataset = quick, dataset
        self.batch_size, self.batches = (4, 2) if quick else (batch_size, batches)
        counts = dict.fromkeys(min(count, MOST_WORKERS) for count in workers)
        self.workers = [1] if quick else list(counts)

    def set_length(self, batches):
        self.dataset.length = batches * self.batch_size

    def trainer(self, device):
        """Return a function that trains on a batch and returns the loss, with no synchronising."""
        model = self.model().to(device)
        optimizer = self.optimizer(model.parameters())
        autocast = self.autocast and device.type == "cuda"  # most CPUs emulate half precision
        half = torch.bfloat16
        if autocast and not torch.cuda.is_bf16_supported(including_emulation=False):
            half = torch.float16

        def step(batch):
            optimizer.zero_grad()
            with torch.autocast(device.type, half, enabled=autocast):
                loss = self.loss(model, batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=1e-4)


class Images(Workload):
    autocast = True

    def resnet(self, block, layers):
        resnet = require("torchvision.models.resnet")
        model = resnet.ResNet(getattr(resnet, block), [1] * 4 if self.quick else layers)
        return model.to(memory_format=torch.channels_last)

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=1e-3, momentum=0.9)

    def loss(self, model, batch):
        images = batch[0].contiguous(memory_format=torch.channels_last)
        return nn.functional.cross_entropy(model(images), batch[1])


class Decode:
    def __init__(self, side):
        transforms = require("torchvision.transforms")
        crop, flip = transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()
        self._augment = transforms.Compose([crop, flip, transforms.PILToTensor()])
        self._open = require("PIL.Image").open

    def __call__(self, sample):
        path, label = sample
        with self._open(path) as image:
            return self._augment(image.convert("RGB")), label

    def fuse(self):
        self._augment, self._open = aprefetch.fuse(self._augment), aprefetch.open_image


class Jpegs(Images):
    """The everyday job: JPEG files into ResNet-50."""

    modelled_seconds = 0.05

    def __init__(self, quick, folder):
        pillow, noise = require("PIL.Image"), np.random.default_rng(0)
        pool = [(folder / f"{label}.jpg", label) for label in range(4 if quick else 256)]
        for path, _ in pool:
            coarse = pillow.fromarray(noise.integers(256, size=(75, 100, 3), dtype=np.uint8))
            coarse.resize((500, 375), pillow.BICUBIC).save(path, quality=90)
        dataset = Repeated(pool, Decode(32 if quick else 224))
        super().__init__(quick, dataset, batch_size=128, batches=100, workers=(14, 10))
        self.normalize = aprefetch.Normalize(MEAN, STD, channels_last=True)

    def model(self):
        return self.resnet("Bottleneck", [3, 4, 6, 3])


class Floats(Images):
    """Bound by transport and copies: decoded float32 images into ResNet-18."""

    modelled_seconds = 0.025

    def __init__(self, quick, folder):
        count, side = (4, 32) if quick else (512, 224)
        pool = list(zip(torch.rand(count, 3, side, side) * 255, range(count), strict=True))
        super().__init__(quick, Repeated(pool), batch_size=256, batches=64, workers=(8, 14))
        # timm always normalises, from the 0-255 scale, so for equal work everyone does.
        mean, std = torch.tensor([MEAN, STD]) * 255
        self.normalize = aprefetch.Normalize(mean, std, channels_last=True)

    def model(self):
        return self.resnet("BasicBlock", [2, 2, 2, 2])


class Transformer(nn.Module):
    def __init__(self, words, length, width, layers):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, ids, padding):
        encoded = self.encoder(self.words(ids) + self.positions, src_key_padding_mask=padding)
        return self.head(encoded[:, 0])


class Tokens(Workload):
    """Bound by kernel launches, so that the threads' share of the GIL shows."""

    autocast = True
    modelled_seconds = 0.008
    WORDS, LENGTH = 8000, 128

    def __init__(self, quick, folder):
        ids = torch.randint(self.WORDS, (256, self.LENGTH))
        padding = torch.arange(self.LENGTH) > 64 + torch.arange(256)[:, None] % 64
        pool = [{"ids": ids[n], "padding": padding[n], "label": n % 10} for n in range(256)]
        super().__init__(quick, Repeated(pool), batch_size=32, batches=300, workers=(2, 4))

    def model(self):
        return Transformer(self.WORDS, self.LENGTH, *((16, 1) if self.quick else (256, 4)))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch["ids"], batch["padding"]), batch["label"])


class Fields(Workload):
    """The cost per tensor: 200 small fields into an MLP."""

    modelled_seconds = 0.001
    NAMES = tuple(f"field {number}" for number in range(199))

    def __init__(self, quick, folder):
        table = torch.rand(64, len(self.NAMES), 4)
        pool = [
            dict(zip(self.NAMES, fields, strict=True)) | {"label": number % 10}
            for number, fields in enumerate(table)
        ]
        super().__init__(quick, Repeated(pool), batch_size=64, batches=300, workers=(8, 14))
        # For everyone: a shared-memory file per field would swamp the copies, and can use up the
        # process's descriptors.
        self.collate_fn = aprefetch.packed()

    def model(self):
        layers = [nn.Linear(4 * len(self.NAMES), 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(512, 10))

    def loss(self, model, batch):
        inputs = torch.cat([batch[name] for name in self.NAMES], dim=1)
        return nn.functional.cross_entropy(model(inputs), batch["label"])


WORKLOADS = {"jpeg": Jpegs, "floats": Floats, "tokens": Tokens, "fields": Fields}
