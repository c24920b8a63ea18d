"""The example server's model behind mosec, with the same batch size."""

import mosec
import torch

from examples.digits import load_digits, trained_cnn


class Digits(mosec.Worker):
    def __init__(self):
        super().__init__()
        torch.set_num_threads(1)
        self.model = trained_cnn(load_digits()[0])

    def forward(self, requests):
        images = torch.tensor([request["pixels"] for request in requests]).view(-1, 1, 8, 8) / 16
        confidences, digits = self.model(images).softmax(dim=1).max(dim=1)
        pairs = zip(digits.tolist(), confidences.tolist(), strict=True)
        return [{"digit": digit, "confidence": confidence} for digit, confidence in pairs]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Digits, max_batch_size=32, max_wait_time=1)
    server.run()
