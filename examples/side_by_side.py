"""Train one model per device, each with its own learning rate, from one loader."""

import asyncio

import torch
from digits import load_digits, small_cnn, some_devices, train_step
from torch.utils.data import DataLoader

import aprefetch


async def train(batches, learning_rate, epochs=3):
    model = small_cnn().to(batches.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate)
    for _ in range(epochs):
        losses = []
        async for images, labels in batches:
            loss = train_step(model, optimizer, images, labels)
            losses.append(await aprefetch.to_host(loss))  # loss.item() would stall the other tasks
    print(f"{batches.device}, rate {learning_rate:.4f}: loss {torch.stack(losses).mean():.3f}")


async def main():
    torch.manual_seed(0)
    loader = DataLoader(load_digits()[0], batch_size=64, shuffle=True)
    fan = aprefetch.fan_out(loader, some_devices(3), mode="broadcast")
    async with fan, asyncio.TaskGroup() as tasks:
        for index, batches in enumerate(fan):
            tasks.create_task(train(batches, learning_rate=0.01 / 3**index))


if __name__ == "__main__":
    aprefetch.run(main())
