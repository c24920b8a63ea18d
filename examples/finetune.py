"""Fine-tune a language model on a text file, by steps. Run it again after a kill, and it goes on.

python examples/finetune.py book.txt --folder runs/book
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aprefetch


def blocks_of(path, tokenizer, length):
    tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < length:
        raise SystemExit(f"{path} has {len(tokens)} tokens, fewer than one block of {length}")
    return tokens[: len(tokens) // length * length].view(-1, length)


def main(arguments):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    blocks = blocks_of(arguments.text, tokenizer, arguments.block)
    loader = aprefetch.DataLoader(blocks, arguments.batch_size, True, num_workers=1, seed=0)
    batches = aprefetch.stream(loader, checkpoint=True)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(batches.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate)

    parts = {"model": model, "optimizer": optimizer, "batches": batches}
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if (path := arguments.folder / "checkpoint.pt").exists():
        checkpoint = torch.load(path, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        print(f"resuming at step {checkpoint['batches']['step']}")

    for step, tokens in batches.steps(arguments.steps):
        torch.manual_seed(step)  # so that dropout is the same after resuming
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if (step + 1) % arguments.save_every == 0:
            partial = path.with_suffix(".partial")  # a kill in mid-write leaves the old file whole
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(path)
        if step == arguments.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)

    for part in (model, tokenizer):
        part.save_pretrained(arguments.folder / "model")
    print(f"saved {arguments.folder / 'model'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints and the model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--block", type=int, default=128, metavar="TOKENS")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="rehearse being killed")
    main(parser.parse_args())
