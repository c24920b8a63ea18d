"""Lightning, Fabric, Accelerate and Hugging Face's Trainer, against the plain loader's run."""

import socket
from functools import partial

import pytest
import torch
from torch.utils import data

import aprefetch

from ..helpers import run_python
from ..loader.datasets import Augmented, rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.filterwarnings("default", "error::RuntimeWarning"),  # they warn of many things
]


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what seed_everything sets is undone
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    from . import runs

    return runs


@pytest.mark.parametrize("limit", [1.0, 3])
def test_lightning(runs, limit):
    plain = runs.fit(data.DataLoader, limit_train_batches=limit)
    assert runs.fit(aprefetch.DataLoader, limit_train_batches=limit) == plain
    assert runs.fit(runs.streamed, limit_train_batches=limit) == plain


@pytest.mark.parametrize("limit", [1.0, 2])
@pytest.mark.parametrize(
    "options", [{"seed": 0, "num_workers": 1, "persistent_workers": True}, {}], ids=["seed", "none"]
)
def test_lightning_resumes_as_if_never_stopped(runs, tmp_path, options, limit):
    make = partial(aprefetch.DataLoader, runs.SAMPLES, 6, shuffle=True, **options)
    runs.check_resumes(make, tmp_path, limit_train_batches=limit)


@pytest.mark.parametrize("limit", [1.0, 2])
@pytest.mark.parametrize("kind", ["Sized", "Unsized"])
def test_lightning_resumes_an_iterable_as_if_never_stopped(runs, tmp_path, kind, limit):
    def make():
        return aprefetch.DataLoader(getattr(runs, kind)(), 2)

    runs.check_resumes(make, tmp_path, limit_train_batches=limit)


def test_lightning_resumes_shards_that_a_hook_gives_their_epochs(runs, tmp_path, monkeypatch):
    def make():
        shards = aprefetch.Shards([runs.SAMPLES[:6], runs.SAMPLES[6:12]], iter, shuffle=5)
        (loader := aprefetch.DataLoader(shards, 4)).set_epoch(0)
        return loader

    def tell(model):
        model.trainer.train_dataloader.set_epoch(model.current_epoch + 1)

    monkeypatch.setattr(runs.Model, "on_train_epoch_end", tell)
    runs.check_resumes(make, tmp_path)


def test_lightning_cannot_save_a_stream_that_it_has_read_ahead(runs, tmp_path):
    def make():
        return aprefetch.stream(aprefetch.DataLoader(runs.Unsized(), 2), "cpu", checkpoint=True)

    with pytest.raises(RuntimeError, match="would skip it"):
        runs.check_resumes(make, tmp_path)


def test_lightning_may_go_on_with_other_data_after_an_epoch(runs, tmp_path):
    first = runs.trainer(max_epochs=1, enable_checkpointing=True, default_root_dir=tmp_path)
    first.fit(runs.Model(), aprefetch.DataLoader(runs.SAMPLES, 6, seed=1))
    other, path = (
        aprefetch.DataLoader(runs.SAMPLES[:4], 2),
        first.checkpoint_callback.best_model_path,
    )
    runs.trainer(max_epochs=2).fit(model := runs.Model(), other, ckpt_path=path)
    assert model.seen == [[0, 1], [2, 3]]


def test_lightning_saves_a_stream_only_if_it_has_a_state(runs, tmp_path):
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path}
    (trainer := runs.trainer(**options)).fit(runs.Model(), runs.streamed(runs.SAMPLES, 4))
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    assert "combined_loader" not in saved["loops"]["fit_loop"]["state_dict"]

    def make():
        loader = aprefetch.DataLoader(runs.SAMPLES, 6, shuffle=True, seed=0, num_workers=1)
        return aprefetch.stream(loader, "cpu", checkpoint=True)

    runs.check_resumes(make, tmp_path)


def test_fabric(runs):
    assert runs.with_fabric(aprefetch.DataLoader) == runs.with_fabric(data.DataLoader)


def test_accelerate(runs):
    plain = runs.with_accelerate(lambda loader: loader)
    assert runs.with_accelerate(aprefetch.adopt) == plain
    with pytest.warns(UserWarning, match="adopt"):
        assert runs.with_accelerate(aprefetch.stream) == plain


def test_a_seed_follows_accelerates_epochs_and_skipping(runs):
    def adopted():
        loader = data.DataLoader(Augmented(12), 2, shuffle=True)
        return aprefetch.adopt(accelerator.prepare(loader), seed=0)

    accelerator = runs.accelerate.Accelerator(cpu=True)
    loader, resumed = adopted(), adopted()
    epochs = [rows(loader) for _ in range(3)]
    resumed.set_epoch(2)
    rest = accelerator.skip_first_batches(resumed, 2)
    assert rows(aprefetch.adopt(rest)) == epochs[2][2:] != epochs[0][2:]
    loader.set_epoch(0)
    assert [rows([next(iter(loader))]) for _ in range(3)] == [epoch[:1] for epoch in epochs]


def test_accelerate_cannot_drop_our_options_in_silence(runs):
    accelerator = runs.accelerate.Accelerator(cpu=True)
    prepared = accelerator.prepare(aprefetch.DataLoader(range(4), transform=torch.neg))
    with pytest.raises(RuntimeError, match=r"without transform.*adopt"):
        next(iter(prepared))
    adopted = aprefetch.adopt(prepared)
    assert rows(adopted) == [[0], [-1], [-2], [-3]]
    with pytest.raises(RuntimeError, match="without transform"):
        next(iter(accelerator.skip_first_batches(adopted, 1)))


def test_lightning_keeps_the_options_of_a_subclass_that_it_rebuilds(runs):
    class Mine(aprefetch.DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)

    predicted = runs.trainer().predict(runs.Model(), Mine(runs.SAMPLES, 22, transform=torch.neg))
    assert torch.equal(predicted[0], -runs.SAMPLES)


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    place = ["--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", 2]
    output = run_python(
        *("-m", "torch.distributed.run", *place, "-m", "tests.frameworks.runs"),
        env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        cwd=tmp_path,
        timeout=380,
    )
    assert output.count("all equal") == 2


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, x, labels):
        self.seen += x.tolist()
        return {"loss": (self.linear(x[:, None])[:, 0] - labels).square().mean()}


def collate(samples):
    return {"x": torch.tensor(samples) / 10, "labels": torch.ones(len(samples))}


@pytest.mark.parametrize("wrap", [aprefetch.adopt, aprefetch.stream])
def test_hugging_faces_trainer(tmp_path, wrap):
    import transformers

    def run(wrap, folder, resume=None):
        class Wrapped(transformers.Trainer):
            def get_train_dataloader(self):
                return wrap(super().get_train_dataloader())

            def get_eval_dataloader(self, *arguments):
                return wrap(super().get_eval_dataloader(*arguments))

        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            dataloader_num_workers=1,
            num_train_epochs=3,
            save_steps=4,
        )
        trainer = Wrapped(net := Net(), arguments, collate, list(range(10)), list(range(5)))
        trainer.train(resume and str(tmp_path / folder / resume))
        return net.seen, trainer.evaluate()["eval_loss"], net.linear.weight.item()

    for resume in (None, "checkpoint-4"):
        assert run(wrap, "ours", resume) == run(lambda loader: loader, "plain", resume)
