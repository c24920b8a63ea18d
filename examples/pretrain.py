"""Train a language model from a folder of JSON-lines shards. After a kill, it goes on.

torchrun --nproc-per-node 2 examples/pretrain.py shards/ --folder runs/lm
"""

import argparse
import json
import os
import signal
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import aprefetch


def read(folder, tokenizer, name):
    """Each line of a shard is an object with the key "text"."""
    with open(folder / name, encoding="utf-8-sig") as lines:
        for line in filter(str.strip, lines):
            ids = tokenizer(json.loads(line)["text"], verbose=False).input_ids
            yield [*ids, tokenizer.eos_token_id]


def make_loader(arguments, device):
    # With bare names, a state still loads after the folder has moved.
    names = sorted(file.name for file in arguments.shards.glob("[!.]*.jsonl"))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    documents = aprefetch.Shards(names, partial(read, arguments.shards, tokenizer), shuffle=1000)
    return aprefetch.DataLoader(
        aprefetch.chunk_tokens(documents, arguments.block),
        arguments.batch_size,
        num_workers=arguments.workers,
        drop_last=True,
        device=device,
        retries=2,
        equal_steps=True,
    )


def save(model, optimizer, loader, step, path):
    """Each rank has a position of its own. One file holds all, so a kill cannot part them."""
    dist.all_gather_object(loaders := [None] * dist.get_world_size(), loader.state_dict())
    if dist.get_rank() == 0:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(states | {"loaders": loaders, "step": step}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


def train(model, loader, arguments):
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate)
    rank, step, first_epoch = dist.get_rank(), 0, 0
    if (path := arguments.folder / "checkpoint.pt").exists():
        checkpoint = torch.load(path, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(state := checkpoint["loaders"][rank % len(checkpoint["loaders"])])
        step, first_epoch = checkpoint["step"], state["epoch"]
        print(f"rank {rank} resumes after step {step}")

    for epoch in range(first_epoch, arguments.epochs):
        loader.set_epoch(epoch)
        for tokens in loader:
            torch.manual_seed(step * dist.get_world_size() + rank)  # so that dropout resumes too
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
            if step % arguments.save_every == 0:
                save(model, optimizer, loader, step, path)
            if step == arguments.crash_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    if not step:
        raise SystemExit("some rank has less than one batch; add text, or lower --block")


def main(arguments):
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    loader = make_loader(arguments, device)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
    train(DistributedDataParallel(model), loader, arguments)
    if dist.get_rank() == 0:
        model.save_pretrained(arguments.folder / "model")
        print(f"saved {arguments.folder / 'model'}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path, help='a folder of .jsonl files, with the key "text"')
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints and the model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--block", type=int, default=128, metavar="TOKENS")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="rehearse being killed")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    main(arguments)
