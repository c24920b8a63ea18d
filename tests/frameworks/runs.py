"""Small training runs that record what they saw. As a script, it runs some on each rank."""

import multiprocessing
import tempfile

import accelerate
import lightning
import pytest
import torch
from torch.utils import data

import aprefetch

SAMPLES = torch.arange(22.0)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.validated = [], []

    def training_step(self, batch, _):
        self.seen.append(batch.tolist())
        return (self.weight * batch / 22 - 1).square().mean()

    def validation_step(self, batch, _):
        self.validated.append(batch.tolist())

    def forward(self, batch):
        return self.weight * batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Unsized(data.IterableDataset):
    """Each rank has samples of its own."""

    start = at = 0

    def __iter__(self):
        first = 100 * torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.at, self.start = self.start, 0
        while self.at < 8:
            self.at += 1
            yield (first + self.at) / 8

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Sized(Unsized):
    def __len__(self):
        return 8


def trainer(**options):
    defaults = {"accelerator": "cpu", "max_epochs": 3, "enable_checkpointing": False}
    return lightning.Trainer(**defaults | QUIET | options)


def fit(make, **options):
    """Train, validate and predict. `make` takes a DataLoader's arguments."""
    lightning.seed_everything(0, workers=True, verbose=False)
    model, running = Model(), trainer(**options)
    running.fit(model, make(SAMPLES, 4, shuffle=True, num_workers=1), make(SAMPLES, 5))
    predicted = running.predict(model, make(SAMPLES, 5))
    return model.seen, model.validated, torch.cat(predicted).tolist(), model.weight.item()


def check_resumes(make, folder, **options):
    """Resume from every checkpoint, in mid-epoch and at each epoch's end."""

    def run(path=None, **more):
        lightning.seed_everything(0, verbose=False)
        trainer(**options, **more).fit(model := Model(), make(), ckpt_path=path)
        return model.seen, model.weight.item()

    saves = []

    class Saves(lightning.Callback):
        def on_train_epoch_end(self, running, model):
            running.save_checkpoint(path := f"{folder}/epoch-{running.current_epoch}.ckpt")
            saves.append((len(model.seen), path))

    by_step = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=1
    )
    seen, weight = run(callbacks=[by_step, Saves()], enable_checkpointing=True)
    steps = range(1, len(seen) * 2 // 3 + 1)
    for done, path in [*saves[:-1], *((n, f"{folder}/step={n}.ckpt") for n in steps)]:
        assert run(path) == (seen[done:], weight), path


def with_fabric(make, **options):
    fabric = lightning.Fabric(accelerator="cpu", **options)
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    loader = fabric.setup_dataloaders(make(SAMPLES, 4, shuffle=True, num_workers=1))
    return [[batch.tolist() for batch in loader] for _ in range(3)]


def with_accelerate(wrap):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    accelerate.utils.set_seed(0)
    model = torch.nn.Linear(1, 1)
    loader = data.DataLoader(SAMPLES, 2, shuffle=True, num_workers=1)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 1e-3), loader
    )
    loader, record = wrap(loader), []
    for batches in (loader, wrap(accelerator.skip_first_batches(loader, 2)), loader):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch[:, None]).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            record.append(
                (accelerator.sync_gradients, accelerator.gather_for_metrics(batch).tolist())
            )
    return record, [parameter.tolist() for parameter in model.parameters()]


def streamed(*arguments, **options):
    return aprefetch.stream(data.DataLoader(*arguments, **options), "cpu")


def on_each_rank():
    ddp = {"devices": 2, "strategy": "ddp"}
    plain = fit(data.DataLoader, **ddp)
    assert fit(aprefetch.DataLoader, **ddp) == plain and len(plain[0]) == 9
    folder = [tempfile.mkdtemp(dir=".")]
    torch.distributed.broadcast_object_list(folder)
    check_resumes(lambda: aprefetch.DataLoader(SAMPLES, 4, True, num_workers=1), folder[0], **ddp)
    folder = [tempfile.mkdtemp(dir=".")]
    torch.distributed.broadcast_object_list(folder)
    check_resumes(lambda: aprefetch.DataLoader(Unsized(), 3), folder[0], **ddp)
    assert with_fabric(aprefetch.DataLoader, **ddp) == with_fabric(data.DataLoader, **ddp)
    for source in (data.DataLoader(SAMPLES, 4), list(SAMPLES.split(4))):
        with pytest.raises(RuntimeError, match=r"aprefetch\.DataLoader.*sharded=True"):
            trainer(**ddp).fit(Model(), aprefetch.stream(source, "cpu"))
    trainer(**ddp).fit(model := Model(), aprefetch.stream(source, "cpu", sharded=True))
    assert len(model.seen) == 18

    plain = with_accelerate(lambda loader: loader)
    assert with_accelerate(aprefetch.adopt) == with_accelerate(aprefetch.stream) == plain
    prepared = accelerate.Accelerator(cpu=True).prepare(streamed(SAMPLES, 4))
    with pytest.raises(RuntimeError, match="adopt"):
        list(prepared)
    print("all equal")


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload([__spec__.name])  # or each worker imports Lightning
    on_each_rank()
