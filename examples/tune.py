"""Tune a loader whose samples come from slow storage, then trace the tuned loader."""

import argparse
import itertools
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import aprefetch


class SlowStorage:
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.01)  # plays a read over the network
        return torch.full((3, 64, 64), index % 256, dtype=torch.uint8), index % 10


def step(batch):
    time.sleep(0.008)  # plays a model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=12.0, metavar="SECONDS")
    parser.add_argument("--plot", type=Path, default="tuning.png")
    parser.add_argument("--trace", type=Path, help="write a timeline for Perfetto here")
    arguments = parser.parse_args()

    tuning = aprefetch.tune(DataLoader(SlowStorage(), batch_size=8), step, budget=arguments.budget)
    print(tuning)
    tuning.plot(arguments.plot)
    print(f"wrote {arguments.plot}")

    if arguments.trace:
        batches = aprefetch.stream(tuning.loader(), transform=aprefetch.Normalize(0.5, 0.25))
        with aprefetch.trace(arguments.trace), batches:
            for batch in itertools.islice(batches, 40):
                step(batch)
        print(batches.stats())
