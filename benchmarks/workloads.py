"""Datasets and training steps. The data is synthetic; the decoding and the models are real."""

import io
import random

import numpy as np
import torch
from PIL import Image
from torch import nn


class Jpegs:
    def __init__(self, length):
        self.length, self.files = length, []
        noise = np.random.default_rng(0)
        for _ in range(32):
            coarse = Image.fromarray(noise.integers(256, size=(32, 32, 3), dtype=np.uint8))
            coarse.resize((320, 320), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index % 32])).resize((64, 64))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), index % 10


class Sentences:
    """Tokenised sample by sample, with a WordPiece vocabulary trained on the sentences."""

    def __init__(self, length):
        from tokenizers import BertWordPieceTokenizer

        rng = random.Random(0)
        words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(3000)]
        self.texts = [" ".join(rng.choices(words, k=150)) for _ in range(length)]
        self.tokenizer = BertWordPieceTokenizer()
        self.tokenizer.train_from_iterator(self.texts, vocab_size=2000, show_progress=False)
        self.tokenizer.enable_truncation(32)

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return torch.tensor(self.tokenizer.encode(self.texts[index]).ids), index % 10


class Fields:
    """Each sample is a dict of small tensors, which cost nothing to make."""

    def __init__(self, length, fields, shape=(4,)):
        self.length = length
        self.sample = {f"field {n}": torch.rand(shape) for n in range(fields)}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample


def _trainer(model, inputs_and_labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(batch):
        inputs, labels = inputs_and_labels(batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def cnn_step():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return _trainer(model, lambda batch: (batch[0] / 255, batch[1]))


def transformer_step():
    encoder = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(2000, 64), encoder, nn.Flatten(), nn.Linear(32 * 64, 10))
    return _trainer(model, lambda batch: batch)


def mlp_step():
    model = nn.Sequential(nn.Linear(32 * 4, 128), nn.ReLU(), nn.Linear(128, 10))
    labels = torch.arange(32) % 10
    return _trainer(model, lambda batch: (torch.cat(list(batch.values()), dim=1), labels))


def python_step(_):
    total = 0
    for number in range(300_000):
        total += number * number
