"""Resuming with unusual datasets, samplers and samples."""

import random
from pathlib import Path

import pytest
import torch
from torch.utils import data

import aprefetch


class Listed(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def state_after(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return loader.state_dict()


def test_a_dataset_may_hold_a_generator_that_has_no_state():
    dataset = Listed(range(4))
    dataset.entropy = random.SystemRandom()
    assert list(aprefetch.DataLoader(dataset, None)) == [0, 1, 2, 3]


def test_a_sample_that_cannot_be_digested_is_still_delivered():
    class Closed(dict):
        def __getitem__(self, key):
            raise OSError("the file is closed")

    assert len(list(aprefetch.DataLoader(Listed([Closed(a=1)]), 1, collate_fn=len))) == 1


def test_a_replay_of_other_paths_is_refused():
    def make(names):
        return aprefetch.DataLoader(Listed([Path(name) for name in names]), 1, collate_fn=list)

    resumed = make("cdab")
    resumed.load_state_dict(state_after(make("abcd"), 2))
    with pytest.raises(RuntimeError, match="not those that it gave before"):
        list(resumed)


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(()).item()


def test_a_sampler_that_the_user_resumed_keeps_its_samples_seeds():
    def make(start=0):
        return aprefetch.DataLoader(Noisy(), 2, sampler=range(start, 12), seed=0)

    resumed = make(4)
    resumed.load_state_dict(state_after(make(), 2))
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(make()))[4:])


def test_a_sampler_that_grew_after_the_load_is_not_taken_for_resumed():
    order = list(range(8))
    resumed = aprefetch.DataLoader(range(12), 2, sampler=order)
    resumed.load_state_dict(state_after(aprefetch.DataLoader(range(12), 2, sampler=order), 2))
    order += [8, 9]
    assert torch.cat(list(resumed)).tolist() == [4, 5, 6, 7, 8, 9]


def version_1(loader, **fields):
    state = {"format": "aprefetch.DataLoader", "version": 1, "loader": {"seed": None} | loader}
    state |= dict.fromkeys(("epoch", "batch", "digest", "rank", "turn"), 0)
    state |= dict.fromkeys(("finished", "epoch_was_set"), False)
    state |= dict.fromkeys(("sampler_epoch", "base_seed", "global_rng"))
    return state | {key: [] for key in ("ahead", "generators", "draws", "workers")} | fields


def test_version_1_of_a_datapipe_with_workers_loads():
    def make():
        pipe = data.datapipes.iter.IterableWrapper(range(12)).sharding_filter()
        return aprefetch.DataLoader(pipe, 2, num_workers=2)

    layout = {"kind of dataset": "iterable", "batch_size": 2, "num_workers": 2}
    workers = [{"batches": 3, "state": None, "ended": False}]
    resumed = make()
    resumed.load_state_dict(version_1(layout, batch=3, workers=workers))
    with pytest.warns(RuntimeWarning, match="version 1"):
        assert [b.tolist() for b in resumed] == [b.tolist() for b in make()][3:]


def test_version_1_from_before_the_first_batch_draws_no_second_base_seed():
    def make(kind):
        return kind(range(12), 2, shuffle=True, generator=torch.Generator().manual_seed(1))

    plain = make(data.DataLoader)
    batches = iter(plain)
    layout = {"kind of dataset": "map-style", "batch_size": 2, "num_workers": None}
    generators = [plain.generator.get_state().tolist()] * 2  # the loader's, and its sampler's
    resumed = make(aprefetch.DataLoader)
    resumed.load_state_dict(version_1(layout, base_seed=1, generators=generators))
    assert [b.tolist() for b in resumed] == [b.tolist() for b in batches]
