"""The two common forms of the pasted `data_prefetcher` class, on `aprefetch.DataPrefetcher`."""

import torch
from torch.utils.data import DataLoader, TensorDataset

import aprefetch


def images(dtype):
    """Bytes cross to the GPU, and are cast and normalised there."""
    pixels = torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)
    loader = DataLoader(TensorDataset(pixels, torch.randint(10, (64,))), batch_size=32)
    normalize = aprefetch.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), dtype=dtype)

    prefetcher = aprefetch.DataPrefetcher(loader, transform=normalize)
    inputs, targets = prefetcher.next()
    while inputs is not None:
        print(f"images {tuple(inputs.shape)} {inputs.dtype} and targets on {targets.device}")
        inputs, targets = prefetcher.next()


def split_columns(rows):
    """Part the table's last column from its features, so that it can stay behind."""
    table = torch.stack(rows)
    return table[:, :-1], table[:, -1].long()


def shape_features(batch):
    features, last_column = batch
    return features.reshape(-1, 4, 6).float(), last_column


def table(training):
    """The last column holds labels in training, and sample names at test time."""
    rows = torch.cat([torch.rand(64, 24), torch.arange(64.0).unsqueeze(1)], dim=1).double()
    loader = DataLoader(rows, batch_size=32, collate_fn=split_columns)

    prefetcher = aprefetch.DataPrefetcher(
        loader, transform=shape_features, keep_on_host=[] if training else [-1]
    )
    features, last_column = prefetcher.next()
    while features is not None:
        role = "labels" if training else "names"
        print(f"features {tuple(features.shape)} {features.dtype}, {role} on {last_column.device}")
        features, last_column = prefetcher.next()


if __name__ == "__main__":
    images(torch.float32)
    images(torch.float16)
    table(training=True)
    table(training=False)
