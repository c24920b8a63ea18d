"""Distributed training that resumes in mid-epoch, on any number of ranks. NCCL, or else gloo.

torchrun --nproc-per-node 2 examples/ddp.py --folder runs/digits
"""

import argparse
import os
import signal
from collections import Counter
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


def train(model, optimizer, loader, device, arguments):
    path, step, first_epoch = arguments.folder / "checkpoint.pt", 0, 0
    counts = torch.zeros(len(loader.dataset), dtype=torch.int64, device=device)  # of each sample
    if path.exists():
        checkpoint = torch.load(path, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["loader"])  # rank 0's state serves any number of ranks
        step, first_epoch = checkpoint["step"], checkpoint["loader"]["epoch"]
        counts += checkpoint["counts"].to(device) * (dist.get_rank() == 0)
        print(f"rank {dist.get_rank()} resumes after step {step}")

    for epoch in range(first_epoch, arguments.epochs):
        loader.set_epoch(epoch)
        for images, labels, indices in loader:
            train_step(model, optimizer, images, labels)
            counts += indices.bincount(minlength=len(counts))
            step += 1
            if step % arguments.save_every == 0:
                dist.all_reduce(total := counts.clone())
                parts = {"model": model, "optimizer": optimizer, "loader": loader}
                states = {name: part.state_dict() for name, part in parts.items()}
                if dist.get_rank() == 0:
                    save(states | {"step": step, "counts": total}, path)
            if step == arguments.crash_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    dist.all_reduce(counts)
    if dist.get_rank() == 0:  # DistributedSampler repeats a few, so that the ranks get equal shares
        print(f"samples by how often they were seen: {dict(Counter(counts.tolist()))}")


def train_plainly(model, optimizer, loader, device, arguments):
    for epoch in range(arguments.epochs):
        loader.sampler.set_epoch(epoch)
        for images, labels, _ in loader:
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
    digits, _ = load_digits()
    dataset = [(*digits[index], index) for index in range(len(digits))]
    settings = {"batch_size": 64, "sampler": DistributedSampler(dataset), "num_workers": 1}
    model = DistributedDataParallel(small_cnn().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if arguments.plain:
        train_plainly(model, optimizer, DataLoader(dataset, **settings), device, arguments)
    else:
        loader = aprefetch.DataLoader(dataset, device=device, **settings)
        train(model, optimizer, loader, device, arguments)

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
