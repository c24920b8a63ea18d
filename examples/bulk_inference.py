"""Score a dataset on devices of uneven speed: each batch goes to one that has room."""

import asyncio
import copy

import torch
from digits import load_digits, some_devices, trained_cnn
from torch.utils.data import DataLoader

import aprefetch


async def score(batches, model, predictions, handicap):
    model = copy.deepcopy(model).to(batches.device)
    async for rows, images in batches:
        predictions[rows] = await aprefetch.to_host(model(images).argmax(dim=1))
        await asyncio.sleep(handicap)  # plays a slower card
    print(f"{batches.device}, slowed by {handicap} s: {batches.stats().batches} batches")


async def main():
    train_set, test_set = load_digits()
    model = trained_cnn(train_set)
    # Batches finish in any order, so each sample carries its row, which stays on the host.
    loader = DataLoader([(row, image) for row, (image, _) in enumerate(test_set)], batch_size=4)
    predictions = torch.full((len(test_set),), -1)

    fan = aprefetch.fan_out(loader, some_devices(), mode="first_free", keep_on_host=[0])
    async with fan, asyncio.TaskGroup() as tasks:
        for index, batches in enumerate(fan):
            tasks.create_task(score(batches, model, predictions, handicap=0.02 * index))

    labels = torch.stack([label for _, label in test_set])
    print(f"scored {(predictions >= 0).sum()} of {len(labels)}")
    print(f"accuracy: {(predictions == labels).float().mean():.1%}")


if __name__ == "__main__":
    aprefetch.run(main())
