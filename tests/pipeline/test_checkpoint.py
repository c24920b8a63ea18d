"""Epochs, and resuming from where delivery stood."""

import io
import itertools
import json

import pytest
import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from aprefetch import fan_out, stream

from ..helpers import ROOT, Numbers, arange, collect, values

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
LENGTH, EPOCHS = 5, 3


class Rewinds:
    """Its state is live and mutable, and it rewinds when a pass runs out."""

    def __init__(self):
        self.state = {"epoch": 0, "next": [0]}

    def set_epoch(self, epoch):
        self.state["epoch"] = epoch

    def __iter__(self):
        while (number := self.state["next"][0]) < LENGTH:
            self.state["next"][0] += 1
            yield 100 * self.state["epoch"] + number
        self.state["next"][0] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class RewindsOnSetEpoch(Rewinds):
    def set_epoch(self, epoch):
        self.state = {"epoch": epoch, "next": [0]}


class StartsNextEpoch(Rewinds):
    """Loaded with a finished epoch, it goes straight on with the next, as litdata's does."""

    set_epoch = None

    def __iter__(self):
        if self.state["next"][0] == LENGTH:
            self.state = {"epoch": self.state["epoch"] + 1, "next": [0]}
        while (number := self.state["next"][0]) < LENGTH:
            self.state["next"][0] += 1
            yield torch.tensor(100 * self.state["epoch"] + number).numpy()


class SizedStartsNextEpoch(StartsNextEpoch):
    def __len__(self):
        return LENGTH


def stateful_loader(workers, shuffled_by="sampler"):
    data = Numbers(LENGTH)
    if shuffled_by == "sampler":
        order = {"sampler": DistributedSampler(data, num_replicas=1, rank=0)}
    else:
        torch.manual_seed(0)
        order = {"shuffle": True}
    return StatefulDataLoader(data, num_workers=workers, **order)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def history(batches, states=None):
    """Run to the end. `states` gets the state at every point, with the count delivered by then."""
    seen = []

    def save():
        if states is not None:
            states.append((len(seen), saved_and_loaded(batches.state_dict())))

    save()
    for epoch, epoch_batches in batches.epochs(EPOCHS):
        save()
        for batch in epoch_batches:
            seen.append((epoch, int(batch)))
            save()
        save()
    return seen


@pytest.mark.parametrize(
    "make",
    [
        Rewinds,
        RewindsOnSetEpoch,
        StartsNextEpoch,
        SizedStartsNextEpoch,
        lambda: stateful_loader(0),
        lambda: stateful_loader(0, "loader"),
        lambda: stateful_loader(2),
    ],
)
def test_resuming_is_exact_from_every_point(make):
    states, source = [], make()
    whole = history(stream(source, "cpu", checkpoint=True), states)
    assert len(whole) == LENGTH * EPOCHS
    assert whole == history(stream(make(), "cpu", checkpoint=True, depth=0))
    if getattr(source, "num_workers", 0):
        states = [states[i] for i in (0, 3, 6, 7, 8, 10)]  # starting workers is slow
    for delivered, state in states:
        resumed = stream(make(), "cpu", checkpoint=True)
        resumed.load_state_dict(state)
        assert repr(resumed.state_dict()) == repr(state)
        assert history(resumed) == whole[delivered:]


def test_a_state_from_after_an_epoch_resumes_with_the_next():
    batches = stream(Rewinds(), "cpu", checkpoint=True)
    list(batches)
    resumed = stream(Rewinds(), "cpu", checkpoint=True)
    resumed.load_state_dict(batches.state_dict())
    assert [epoch for epoch, _ in resumed.epochs(3)] == [1, 2]


def test_a_state_after_break_ignores_the_read_ahead_and_rewinds_the_same_stream():
    batches = stream(Rewinds(), "cpu", checkpoint=True)
    initial = batches.state_dict()
    assert list(itertools.islice(batches, 2)) == [0, 1]
    batches.load_state_dict(batches.state_dict())
    assert list(batches) == [2, 3, 4]
    batches.load_state_dict(initial)
    assert list(batches) == [0, 1, 2, 3, 4]


async def test_an_async_source_resumes():
    class Source:
        position = 0

        async def __aiter__(self):
            async for number in arange(4):
                if number >= self.position:
                    self.position = number + 1
                    yield number
            self.position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    batches = stream(Source(), "cpu", checkpoint=True)
    states = [batches.state_dict() async for _ in batches] + [batches.state_dict()]
    for state, rest in zip(states, [[1, 2, 3], [2, 3], [3], [], [0, 1, 2, 3]], strict=True):
        resumed = stream(Source(), "cpu", checkpoint=True)
        resumed.load_state_dict(state)
        assert await collect(resumed) == rest


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_before_the_first_batch_restores_the_shuffle(workers):
    def new():
        loader = StatefulDataLoader(range(32), batch_size=16, shuffle=True, num_workers=workers)
        return stream(loader, "cpu", checkpoint=True)

    first, second = new(), new()
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat(list(first)), torch.cat(list(second)))


def test_the_state_that_was_loaded_last_wins():
    batches = stream(stateful_loader(0), "cpu", checkpoint=True)
    start = batches.state_dict()
    next(iter(batches))
    batches.load_state_dict(batches.state_dict())
    batches.load_state_dict(start)
    assert len(list(batches)) == LENGTH


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_released_format_loads(version):
    state = json.loads((ROOT / f"tests/fixtures/state-v{version}.json").read_text())
    batches = stream(Rewinds(), "cpu", checkpoint=True)
    batches.load_state_dict(state)
    assert history(batches) == [(1, 103), (1, 104)] + [(2, 200 + n) for n in range(5)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "version 4"),
        ({"ahead": [-1]}, "ahead"),
        ({"ahead": [0, 1]}, "a fan of 2"),
        ({"epoch": -1}, "epoch"),
        ({"epoch": "1"}, "epoch"),
        ({"at": "somewhere"}, "'at'"),
        ({"source": None}, "'source' is None"),
        ({"extra": 1}, "keys"),
    ],
)
def test_a_wrong_state_is_refused_before_anything_changes(change, message):
    batches = stream(Rewinds(), "cpu", checkpoint=True)
    iterator = iter(batches)
    next(iterator)
    with pytest.raises(ValueError, match=message):
        batches.load_state_dict(batches.state_dict() | change)
    with pytest.raises(ValueError, match="not the source's"):
        batches.load_state_dict(Rewinds().state_dict())
    with pytest.raises(TypeError, match="not a list"):
        batches.load_state_dict([])
    assert list(iterator) == [1, 2, 3, 4]


def test_state_needs_checkpoint():
    with pytest.raises(RuntimeError, match="checkpoint=True"):
        stream(Rewinds(), "cpu").state_dict()
    assert not hasattr(stream(Rewinds(), "cpu"), "state_dict")
    assert not isinstance(stream(Rewinds(), "cpu"), Stateful)
    assert isinstance(stream(Rewinds(), "cpu", checkpoint=True), Stateful)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_batch_whose_transform_failed_does_not_count_as_delivered(device):
    batches = stream(
        Rewinds(), device, checkpoint=True, transform=lambda n: 1 // (2 - n), after_error="stop"
    )
    with pytest.raises(ZeroDivisionError):
        list(batches)
    assert batches.state_dict()["source"]["next"] == [2]


def test_epochs_sets_the_epoch_wherever_it_can():
    class Data(Numbers):
        def set_epoch(self, epoch):
            self.epoch = epoch

    data = Data(4)
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    batches = stream(DataLoader(data, batch_sampler=BatchSampler(sampler, 1, False)), "cpu")
    seen = [(epoch, data.epoch, sampler.epoch, s) for epoch, s in batches.epochs(4, start=2)]
    assert seen == [(2, 2, 2, batches), (3, 3, 3, batches)]
    with pytest.raises(ValueError, match="start"):
        batches.epochs(3, start=-1)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("mode", ["round_robin", "broadcast"])
def test_a_fans_checkpoint_is_exact_under_lockstep(mode, drop_last):
    def rounds(state=None):
        fan = fan_out(Rewinds(), ["cpu"] * 2, mode=mode, drop_last=drop_last, checkpoint=True)
        if state:
            fan.load_state_dict(state)
        return [(row, fan.state_dict()) for _ in fan.epochs(2) for row in fan.lockstep()]

    whole = rounds()
    for index, (_, state) in enumerate(whole):
        assert rounds(state) == whole[index + 1 :]


def test_a_fans_checkpoint_never_skips_a_slow_or_absent_members_batch():
    fan = fan_out(Rewinds(), ["cpu"] * 2, checkpoint=True)
    slow = iter(fan[1])
    assert next(slow) == 1
    assert values(fan[0]) == [0, 2, 4]
    states = [fan.state_dict()]
    slow.close()
    for state in [*states, fan.state_dict()]:
        resumed = fan_out(Rewinds(), ["cpu"] * 2, checkpoint=True)
        resumed.load_state_dict(state)
        assert list(resumed.lockstep()) == [(None, 3)]


@pytest.mark.parametrize("mode", ["round_robin", "broadcast"])
@pytest.mark.parametrize("counts", [(0, 2), (2, 0), (1, 2), (2, 2)])
def test_no_member_repeats_or_skips_a_batch_however_often_its_fan_resumes(mode, counts):
    def new_fan():
        return fan_out(Rewinds(), ["cpu"] * 2, mode=mode, checkpoint=True)

    fan, got = new_fan(), [[], []]
    for takes in (counts, (0, 0), (1, 0), (9, 9)):
        iterators = list(map(iter, fan))
        for member, count in enumerate(takes):
            got[member] += itertools.islice(iterators[member], count)
        state = fan.state_dict()
        fan.close()
        (fan := new_fan()).load_state_dict(state)
    assert got == ([[0, 2, 4], [1, 3]] if mode == "round_robin" else [[0, 1, 2, 3, 4]] * 2)
