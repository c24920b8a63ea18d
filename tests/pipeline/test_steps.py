"""Training by steps, and the members that a stream takes from its source."""

import asyncio
import itertools
import json

import pytest
from torch.utils import data

from aprefetch import DataLoader, fan_out, stream

from ..helpers import ROOT, Gated, arange, collect, numbers, values


def shuffled(**options):
    sampler = data.DistributedSampler(range(3), 1, 0)
    return stream(DataLoader(range(3), sampler=sampler), "cpu", **options)


def pairs(steps):
    return [(step, int(batch)) for step, batch in steps]


async def test_steps_cross_epochs_and_set_each():
    expected = [n for _, each in shuffled().epochs(3) for n in values(each)]
    assert pairs(shuffled().steps(8)) == list(enumerate(expected[:8]))
    assert pairs(await collect(shuffled().steps(8))) == list(enumerate(expected[:8]))
    assert pairs(itertools.islice(shuffled().steps(), 9)) == list(enumerate(expected))


def test_steps_resume_from_any_state():
    batches = shuffled(checkpoint=True)
    whole = [(pairs([pair]), batches.state_dict()) for pair in batches.steps(8)]
    for done, (_, state) in enumerate(whole, 1):
        (resumed := shuffled(checkpoint=True)).load_state_dict(state)
        assert pairs(resumed.steps(8)) == [pair for (pair,), _ in whole[done:]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 0},
        {"checkpoint": True},
        {"restart": False},
        {"checkpoint": True, "restart": False},
    ],
    ids=str,
)
async def test_a_second_call_goes_on_in_the_same_epoch(options):
    batches, whole = shuffled(**options), pairs(shuffled().steps(9))
    assert [pair for stop in (2, 3, 7) for pair in pairs(batches.steps(stop))] == whole[:7]
    assert pairs(await collect(batches.steps(9))) == whole[7:]
    batches.close()


def test_a_second_call_refuses_to_skip_the_rest_of_a_closed_pass():
    with shuffled() as batches:
        pairs(batches.steps(2))
    with pytest.raises(RuntimeError, match=r"skip the rest.*checkpoint=True"):
        pairs(batches.steps(8))


def test_a_state_of_version_1_has_counted_no_steps():
    old = json.loads((ROOT / "tests/fixtures/state-v1.json").read_text())

    class Holds(list):
        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    (batches := stream(Holds(), "cpu", checkpoint=True)).load_state_dict(old)
    assert batches.state_dict() == old | {"version": 3, "ahead": [], "batch": 0, "step": 0}


async def test_a_source_with_no_more_is_an_error_unless_steps_only_enumerates():
    with pytest.raises(ValueError, match="is empty"):
        list(stream([], "cpu").steps())
    with pytest.raises(ValueError, match=r"step 2.*cannot start again"):
        await collect(stream(arange(2), "cpu").steps(5))
    assert await collect(stream(arange(2), "cpu").steps()) == [(0, 0), (1, 1)]


async def test_a_cancelled_wait_loses_no_step():
    steps = stream(source := Gated(2), "cpu").steps(2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(steps), 0.01)
    source.open(2)
    assert await collect(steps) == [(0, 0), (1, 1)]


def test_epochs_may_have_no_end():
    assert [epoch for epoch, _ in itertools.islice(shuffled().epochs(None, start=5), 2)] == [5, 6]


def test_a_stream_has_its_loaders_attributes_and_a_fans_member_has_none():
    names = ["dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "num_workers"]
    batches, (member,) = stream(loader := numbers(4), "cpu"), fan_out(loader, ["cpu"])
    assert all(getattr(batches, name) is getattr(loader, name) for name in names)
    for lacking in (member, stream([], "cpu")):
        assert not any(hasattr(lacking, name) for name in [*names, "set_epoch"])


def test_set_epoch_ends_the_pass_and_reaches_the_sampler():
    next(iterator := iter(batches := shuffled()))
    batches.set_epoch(4)
    assert batches.sampler.epoch == 4
    with pytest.raises(Exception, match="pass is over"):
        next(iterator)
