"""Train from an HTTP store where every sample takes 30 ms, with hundreds of reads in flight.

The example starts the store itself, on loopback.
"""

import argparse
import asyncio
import io

import aiohttp
import numpy as np
import torch
from aiohttp import web
from digits import load_digits, small_cnn, train_step

import aprefetch


class RemoteDigits:
    """An async dataset. The loader enters it once on its own loop: the place to open a client."""

    def __init__(self, url, length):
        self.url, self.length = url, length

    def __len__(self):
        return self.length

    async def __aenter__(self):
        unlimited = aiohttp.TCPConnector(limit=0)  # `concurrency` is the limit
        self.session = aiohttp.ClientSession(self.url, connector=unlimited, raise_for_status=True)

    async def __aexit__(self, *_):
        await self.session.close()

    async def __getitem__(self, index):
        async with self.session.get(f"/{index}") as response:
            return np.load(io.BytesIO(await response.read())), int(response.headers["Label"])


async def start_store(dataset):
    async def get(request):
        await asyncio.sleep(0.03)
        image, label = dataset[int(request.match_info["index"])]
        np.save(file := io.BytesIO(), image.numpy())
        return web.Response(body=file.getvalue(), headers={"Label": str(int(label))})

    app = web.Application()
    app.router.add_get(r"/{index:\d+}", get)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    return runner


def train(url, length, test_set, arguments):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = small_cnn().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    loader = aprefetch.DataLoader(
        RemoteDigits(url, length),
        batch_size=32,
        shuffle=True,
        device=device,
        concurrency=arguments.concurrency,
        retries=3,
    )
    for epoch in range(arguments.epochs):
        for images, labels in loader:
            train_step(model, optimizer, images, labels)
        print(f"epoch {epoch}: {length / loader.stats().elapsed:.0f} samples a second")
    images, labels = next(iter(aprefetch.DataLoader(test_set, len(test_set), device=device)))
    print(f"accuracy: {100 * (model(images).argmax(1) == labels).float().mean():.1f}%")


async def main(arguments):
    train_set, test_set = load_digits()
    store = await start_store(train_set)
    try:
        url = "http://{}:{}".format(*store.addresses[0])
        await asyncio.to_thread(train, url, len(train_set), test_set, arguments)
    finally:
        await store.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--concurrency", type=int, default=200)
    torch.manual_seed(0)
    aprefetch.run(main(parser.parse_args()))
