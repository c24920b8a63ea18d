"""Train a small CNN on handwritten digits, or on your own images, on the GPU if there is one."""

import argparse
import sys

import torch
from digits import load_digits, small_cnn, split, train_step
from image_folder import SIDE, BadImages, ImageFolder
from tqdm import tqdm

import aprefetch


async def main(images_folder, epochs, plain):
    torch.manual_seed(0)
    if images_folder is None:
        (train_set, test_set), model = load_digits(), small_cnn()
        workers, transform = 0, None
    else:
        dataset = ImageFolder(images_folder, plain)
        (train_set, test_set), model = split(dataset), small_cnn(3, len(dataset.classes), SIDE)
        workers, transform = 2, aprefetch.Normalize(0.5, 0.25)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options = {"batch_size": 32, "num_workers": workers, "device": device, "transform": transform}
    train_batches = aprefetch.DataLoader(train_set, shuffle=True, **options)
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with tqdm(total=epochs * len(train_batches), unit="batch") as bar:
        for epoch in range(epochs):
            async for images, labels in train_batches:
                loss = train_step(model, optimizer, images, labels)
                bar.update()
            bar.set_postfix(epoch=epoch + 1, loss=float(await aprefetch.to_host(loss)))

    model.requires_grad_(False)
    right = 0
    async for images, labels in aprefetch.DataLoader(test_set, **options):
        right += (model(images).argmax(dim=1) == labels).sum()
    accuracy = int(await aprefetch.to_host(right)) / len(test_set)
    print(f"test accuracy on {device}: {accuracy:.1%}\n")
    print(f"the last epoch:\n{train_batches.stats()}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", metavar="DIR", help="a folder with a subfolder for each class")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--plain", action="store_true", help="without fuse and open_image")
    parser.add_argument("--save", metavar="FILE", help="where to put the weights")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        model = aprefetch.run(main(arguments.images, arguments.epochs, arguments.plain))
    except BadImages as error:
        sys.exit(str(error).strip().splitlines()[-1])  # a worker puts its traceback first
    if arguments.save:
        torch.save(model.state_dict(), arguments.save)
