"""JPEG files, through workers and `async for`, onto the device, validating in mid-epoch."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import aprefetch

from .gpu import DEVICE, slow_copies, synchronize_all, work_on

Image = pytest.importorskip("PIL.Image")


class Folder:
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        pixels = torch.from_numpy(np.array(Image.open(self.files[index])))
        return pixels.permute(2, 0, 1).roll(int(torch.randint(9, ())), 2), index


@pytest.mark.filterwarnings("ignore:.*pin_memory.*deprecated:DeprecationWarning")
@pytest.mark.parametrize("pin_memory", [False, True])
async def test_training_from_jpeg_files_with_validation_in_mid_epoch(pin_memory, tmp_path):
    noise = np.random.default_rng(0)
    files = [tmp_path / f"{number}.jpg" for number in range(48)]
    for file in files:
        Image.fromarray(noise.integers(256, size=(128, 128, 3), dtype=np.uint8)).save(file)

    def loader(files):
        generator = torch.Generator().manual_seed(0)
        settings = {"num_workers": 2, "pin_memory": pin_memory, "generator": generator}
        return DataLoader(Folder(files), 4, shuffle=True, **settings)

    def step(batch):
        assert [tensor.device for tensor in batch] == [DEVICE] * 2
        work_on(batch[0], 0.005)
        return [tensor.clone() for tensor in batch]

    expected = [[t.clone() for t in batch] for part in (files, files[:8]) for batch in loader(part)]
    slow_copies()
    trained, validated = [], []
    async for batch in aprefetch.stream(loader(files)):
        trained.append(step(batch))
        if len(trained) == 5:
            validated = [step(batch) async for batch in aprefetch.stream(loader(files[:8]))]
    synchronize_all()
    torch.testing.assert_close(trained + validated, expected, check_device=False)
