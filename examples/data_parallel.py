"""Train one model on several devices, each taking some rows of every batch."""

import copy

import torch
from digits import load_digits, small_cnn, some_devices, train_step
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import aprefetch


async def train_split(model, loader):
    async with aprefetch.fan_out(loader, some_devices(), mode="split") as fan:
        replicas = [copy.deepcopy(model).to(batches.device) for batches in fan]
        optimizers = [torch.optim.SGD(replica.parameters(), lr=0.1) for replica in replicas]
        async for parts in fan.lockstep():
            rows = sum(len(labels) for _, labels in parts)  # the parts may differ by a row
            for replica, (images, labels) in zip(replicas, parts, strict=True):
                replica.zero_grad()
                (cross_entropy(replica(images), labels, reduction="sum") / rows).backward()
            for copies in zip(*(replica.parameters() for replica in replicas), strict=True):
                total = sum(each.grad.to(fan[0].device) for each in copies)
                for each in copies:
                    each.grad.copy_(total)
            for optimizer in optimizers:
                optimizer.step()
    return replicas[0].cpu()


def train_whole(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for images, labels in loader:
        train_step(model, optimizer, images, labels)
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    loader, model = DataLoader(load_digits()[0], batch_size=63), small_cnn()
    split, whole = aprefetch.run(train_split(model, loader)), train_whole(model, loader)
    pairs = zip(split.parameters(), whole.parameters(), strict=True)
    difference = max((a - b).abs().max() for a, b in pairs)
    print(f"largest difference from single-device training: {difference:.1e}")
