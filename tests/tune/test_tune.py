"""`tune`. How well it chooses is a benchmark; here, what it keeps and what it survives."""

import multiprocessing
import random
import sys
import threading
import time
from time import perf_counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from aprefetch import tune
from aprefetch._observe.machine import free_memory, usable_cores
from aprefetch._tune.search import _Search
from aprefetch._tune.settings import Candidate
from aprefetch._tune.trial import Measurement, Trial

from ..batches import assert_same
from ..helpers import numbers, our_threads


class Restless:
    """Uses every RNG, and state of its own."""

    def __init__(self):
        self.reads, self.rng = 0, random.Random(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        self.rng.random(), random.random(), np.random.rand(), torch.rand(1)
        time.sleep(0.001)
        return index


@pytest.mark.slow
def test_tune_reports_its_trials_and_leaves_everything_as_it_was(tmp_path):
    def make():
        generator = torch.Generator().manual_seed(0)
        return DataLoader(Restless(), 2, shuffle=True, generator=generator, collate_fn=torch.tensor)

    def state():
        rngs = random.getstate(), np.random.get_state()[1:], torch.get_rng_state().tolist()
        return repr(rngs), dict(vars(loader)), loader.dataset.reads, loader.dataset.rng.getstate()

    loader, steps = make(), []
    before = state()
    tuning = tune(loader, steps.append, budget=6)
    assert state() == before
    assert not our_threads()
    assert not multiprocessing.active_children()

    given = tuning.trials[0]
    assert (given.settings["num_workers"], given.speedup, given.error) == (0, 1, None)
    assert min(given.batches_per_second, given.first_batch, given.busy) > 0
    assert given.memory or sys.platform != "linux"
    assert tuning.trials[1].settings["num_workers"] == usable_cores()
    assert {len(batch) for batch in steps} == {2}
    assert f"num_workers={tuning.best['num_workers']}" in str(tuning)
    assert_same(list(tuning.loader()), list(make()))
    assert DataLoader(loader.dataset, 2, **tuning.best).num_workers == tuning.best["num_workers"]
    tuning.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def chosen(rate_of, loader=None):
    """Run the search against a formula in place of a machine."""
    search = _Search(loader or numbers(9), None, budget=1e6)
    for settings in search.plan():
        trial = Trial(settings=settings._asdict(), batches_per_second=rate_of(settings))
        search.measured.setdefault(settings, [trial])
    return Candidate(**search.result().best)


def test_the_search_follows_the_gains_and_prefers_the_cheapest():
    plain = Candidate(0, 2, False, False)
    cores = usable_cores()
    most = chosen(lambda s: 1 + s.num_workers).num_workers
    assert 32 < most <= max(cores, 64)
    assert chosen(lambda s: min(s.num_workers + 1, 2 * cores + 1)).num_workers == 2 * cores
    assert chosen(lambda s: 100 + s.num_workers / 100) == plain
    assert chosen(lambda s: 1 + s.persistent_workers).persistent_workers
    assert chosen(lambda s: 1 + (s.prefetch_factor > 2)).prefetch_factor == 4


def fails_in_workers(samples):
    if get_worker_info():
        raise OSError("No space left on device")
    return samples


def hangs_in_workers(samples):
    if get_worker_info():
        threading.Event().wait()
    return samples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"collate_fn": fails_in_workers}, "No space left"),
        ({"collate_fn": hangs_in_workers}, "no batch within"),
        ({"collate_fn": lambda s: s, "workers": 1, "multiprocessing_context": "spawn"}, "pickle"),
    ],
)
@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_failed_trial_is_recorded_and_the_search_goes_on(settings, error):
    tuning = tune(numbers(9, **settings), budget=6)
    assert error in next(trial.error for trial in tuning.trials if trial.error)
    assert "failed" in str(tuning)
    assert tuning.best["num_workers"] == 0


def test_an_iterable_dataset_keeps_its_worker_count():
    class Unsharded(IterableDataset):
        def __iter__(self):
            return iter(range(9))

    tuning = tune(DataLoader(Unsharded(), num_workers=1), budget=2)
    assert {trial.settings["num_workers"] for trial in tuning.trials} == {1}
    assert "repeats its data" in str(tuning)


def test_an_error_in_step_is_raised():
    with pytest.raises(ZeroDivisionError):
        tune(numbers(9), lambda batch: 1 // 0)


def test_plot_names_the_extra_it_needs(monkeypatch, tmp_path):
    tuning = tune(numbers(2), budget=0.3)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"aprefetch\[plot\]"):
        tuning.plot(tmp_path / "plot.png")


def test_a_wrong_argument_fails_at_the_call():
    with pytest.raises(TypeError, match="must be a DataLoader"):
        tune([1])
    with pytest.raises(ValueError, match="budget"):
        tune(numbers(1), budget=0)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores to lose one")
@pytest.mark.parametrize(
    "files",
    [
        {"sys/fs/cgroup/cpu.max": "50000 100000"},
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "100000 100000"},
    ],
)
def test_cores_are_limited_by_the_cgroup_and_shared_among_ranks(files, tmp_path, monkeypatch):
    cores = usable_cores(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", "2")
        assert usable_cores(tmp_path) == cores // 2
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1


def test_a_containers_memory_limit_counts_wherever_it_is_set(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    for group, limit in {"job": "1000", "job/step": "max"}.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True)
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("700")
        (folder / "memory.stat").write_text("anon 600\ninactive_file 50\n")
    assert free_memory(tmp_path) == 350


def test_a_trial_reads_nothing_ahead_that_the_plain_loop_would_not():
    class Data(list):
        def __getitem__(self, index):
            log.append(index)
            return index

    log = []
    trial = Measurement(
        DataLoader(Data(range(4))), Candidate(0, 2, False, False), lambda _: log.append("step")
    )
    assert trial.run(0, perf_counter() + 30).error is None
    assert log[:6] == [0, "step", 1, "step", 2, "step"]
