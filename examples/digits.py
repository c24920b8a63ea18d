"""The data and the model that the examples share: scikit-learn's 8x8 handwritten digits."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def load_digits():
    """Return a training set and a test set of (1x8x8 image on the 0-1 scale, label)."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return split(TensorDataset(images, torch.tensor(digits.target)))


def split(dataset):
    held_out = max(len(dataset) // 5, 1)
    sizes = [len(dataset) - held_out, held_out]
    return random_split(dataset, sizes, torch.Generator().manual_seed(0))


def small_cnn(channels=1, classes=10, side=8):
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(side // 4),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, classes),
    )


def train_step(model, optimizer, images, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


def trained_cnn(dataset, epochs=4):
    torch.manual_seed(0)
    model = small_cnn()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(epochs):
        for images, labels in DataLoader(dataset, batch_size=64, shuffle=True):
            train_step(model, optimizer, images, labels)
    return model.eval().requires_grad_(False)


def some_devices(count=2):
    """Return every GPU, repeating them, or the CPU, to make at least `count` devices."""
    found = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    return [found[index % len(found)] for index in range(max(count, len(found)))]
