"""Distributed training that resumes in mid-epoch. NCCL on GPUs, gloo otherwise.

torchrun --nproc-per-node 2 examples/ddp.py --folder runs/digits
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from digits import load_digits, small_cnn, train_step
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import aprefetch


def save(checkpoint, path):
    """Replace the file in one step, so that a crash leaves the old one whole."""
    torch.save(checkpoint, partial := path.with_suffix(".partial"))
    partial.replace(path)


def train(model, optimizer, loader, arguments):
    path, step, first_epoch = arguments.folder / "checkpoint.pt", 0, 0
    if path.exists():
        checkpoint = torch.load(path, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["loader"])  # rank 0's state serves every rank
        step, first_epoch = checkpoint["step"], checkpoint["loader"]["epoch"]
        print(f"rank {dist.get_rank()} resumes after step {step}")

    for epoch in range(first_epoch, arguments.epochs):
        loader.set_epoch(epoch)
        for images, labels in loader:
            train_step(model, optimizer, images, labels)
            step += 1
            if step % arguments.save_every == 0 and dist.get_rank() == 0:
                parts = {"model": model, "optimizer": optimizer, "loader": loader}
                save(
                    {name: part.state_dict() for name, part in parts.items()} | {"step": step}, path
                )
            if step == arguments.crash_at:
                os.kill(os.getpid(), signal.SIGKILL)


def train_plainly(model, optimizer, loader, device, arguments):
    for epoch in range(arguments.epochs):
        loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            train_step(model, optimizer, images.to(device), labels.to(device))


def main(arguments):
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    dist.init_process_group("nccl" if on_gpus else "gloo")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    dataset, _ = load_digits()
    settings = {"batch_size": 64, "sampler": DistributedSampler(dataset), "num_workers": 1}
    model = DistributedDataParallel(small_cnn().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if arguments.plain:
        train_plainly(model, optimizer, DataLoader(dataset, **settings), device, arguments)
    else:
        train(model, optimizer, aprefetch.DataLoader(dataset, device=device, **settings), arguments)

    if dist.get_rank() == 0:
        save(model.module.state_dict(), arguments.folder / "weights.pt")
        print(f"saved {arguments.folder / 'weights.pt'}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints and weights")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="rehearse being killed")
    parser.add_argument("--plain", action="store_true", help="the same run without aprefetch")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    main(arguments)
