"""The ways to read a dataset with workers. The transport's tests run on each."""

import pytest
import torch
from torch.utils.data import DataLoader, default_convert

import aprefetch

LARGE = 2**16  # float elements


class Filled:
    """Sample `i` is a large tensor full of `i`, and `i`."""

    def __init__(self, length, size=lambda index: LARGE):
        self.sizes = [size(index) for index in range(length)]

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return torch.full((self.sizes[index],), float(index)), index


def through_stream(dataset, device="cpu", **settings):
    return aprefetch.stream(DataLoader(dataset, **{"num_workers": 1} | settings), device)


def by_hand(dataset, collate_fn=None, **settings):
    collate_fn = collate_fn or (default_convert if settings.get("batch_size", 1) is None else None)
    collate_fn = aprefetch.packed(collate_fn)
    return DataLoader(dataset, collate_fn=collate_fn, **{"num_workers": 1} | settings)


def our_loader(dataset, device="cpu", **settings):
    return aprefetch.DataLoader(dataset, device=device, **{"num_workers": 1} | settings)


READERS = [through_stream, by_hand, our_loader]
every_reader = pytest.mark.parametrize("read", READERS)


def is_intact(batch):
    return bool((batch[0] == batch[1][0]).all())
