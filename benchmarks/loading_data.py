"""The loading benchmarks' datasets. The data is synthetic."""

import time
from pathlib import Path

import numpy as np
import torch


class Decoded:
    """Images of 224x224 from a memory-mapped file, as uint8 or converted to float32."""

    def __init__(self, folder, length, floats):
        self.path, self.length, self.floats = Path(folder, "images.npy"), length, floats
        if not self.path.exists():
            noise = np.random.default_rng(0)
            np.save(self.path, noise.integers(256, size=(512, 3, 224, 224), dtype=np.uint8))
        self.images = None

    def __len__(self):
        return self.length

    def __getstate__(self):
        return vars(self) | {"images": None}

    def __getitem__(self, index):
        if self.images is None:
            self.images = np.asarray(np.load(self.path, mmap_mode="c"))
        image = torch.from_numpy(self.images[index % 512])
        return image.float() if self.floats else image, index % 10


class Ready:
    """Each sample is a dict of tensors that cost nothing to make, so only the transport counts."""

    def __init__(self, length, fields, size, dtype):
        self.length = length
        self.sample = {f"field {n}": torch.ones(size, dtype=dtype) for n in range(fields)}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample


class Waits:
    """Each sample sleeps for a time, as if it waited for a disk."""

    def __init__(self, length, seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((16,), index)


def workloads(folder):
    """Return each workload's dataset, its batch size, and the batches to time in a round."""
    plenty = 10**8
    return {
        "uint8 images": (Decoded(folder, plenty, floats=False), 64, 200),
        "float32 images": (Decoded(folder, plenty, floats=True), 64, 50),
        "tokens": (Ready(plenty, 3, 512, torch.int64), 32, 1000),
        "32 small fields": (Ready(plenty, 32, 4, torch.float32), 32, 150),
    }


def touch(batch):
    """Read one byte of each page, as any use of the batch would."""
    for part in batch.values() if isinstance(batch, dict) else batch:
        if part.nbytes > 4096:
            np.asarray(part).reshape(-1).view(np.uint8)[::4096].max()
