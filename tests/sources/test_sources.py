"""The edges of a pass, for each kind of source. The plain loop is the reference."""

import asyncio
import contextvars
import copy
import itertools
import pickle
import sqlite3
import threading

import anyio
import pytest
import torch
from torch.utils.data import DataLoader

from aprefetch import Channel, Stalled, fan_out, stream

from ..helpers import (
    PATIENCE,
    Gated,
    arange,
    collect,
    next_despite_stalls,
    numbers,
    turns,
    values,
    wait_until_clean,
)


def epochs(source, steps):
    return [list(itertools.islice(source, steps)) for _ in range(3)]


class RewindsInIter:
    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 4:
            raise StopIteration
        self.at += 1
        return self.at


class Lasting:
    """Each pass draws on one iterator, as YOLO's and timm's endless loaders do."""

    def __init__(self):
        self.iterator = itertools.count()
        self.read_ahead = threading.Event()

    def __iter__(self):
        for step in range(20):
            if step == 4:
                self.read_ahead.set()
            yield next(self.iterator)


def test_a_source_that_rewinds_starts_again_if_only_its_end_was_kept():
    assert epochs(stream(RewindsInIter(), "cpu"), 4) == epochs(RewindsInIter(), 4)


def test_an_iterator_of_an_unknown_class_is_refused_once_batches_were_lost():
    iterator = iter(batches := stream(source := RewindsInIter(), "cpu"))
    next(iterator)
    wait_until_clean()  # it has been read to its end
    assert source.at == 4
    for _ in range(2):
        with pytest.raises(RuntimeError, match="restart"):
            iter(batches)


@pytest.mark.parametrize("make", [iter, enumerate, lambda each: (n for n in each)])
def test_a_second_stream_skips_nothing_that_the_first_has_read(make):
    source = make(list(range(5)))
    first = stream(source, "cpu")
    next(iterator := iter(first))
    wait_until_clean()
    iterator.close()
    for _ in range(2):  # while the first keeps the batches, and after it has dropped them
        with pytest.raises(RuntimeError, match="restart"):
            list(stream(source, "cpu"))
        first.close()


@pytest.mark.parametrize("options", [{"restart": True}, {"depth": 0}])
def test_restart_calls_iter_for_each_pass(options):
    assert epochs(stream(RewindsInIter(), "cpu", **options), 3) == epochs(RewindsInIter(), 3)


def test_without_restart_nothing_of_a_lasting_iterator_is_lost():
    assert epochs(stream(Lasting(), "cpu", restart=False), 2) == epochs(Lasting(), 2)


@pytest.mark.parametrize("same_stream", [True, False])
def test_losing_batches_of_a_lasting_iterator_is_refused(same_stream):
    batches = stream(source := Lasting(), "cpu")
    for _ in batches:
        assert source.read_ahead.wait(PATIENCE)
        break
    with pytest.raises(RuntimeError, match=r"Lasting.* restart"):
        next(iter(batches if same_stream else stream(source, "cpu")))


async def test_set_epoch_waits_its_turn_behind_an_old_fetch_without_blocking_the_loop():
    class Source(Gated):
        def set_epoch(self, epoch):
            log.append(f"epoch {epoch}")

        def __iter__(self):
            for number in super().__iter__():
                log.append(number)
                yield number

    source, log = Source(2), []
    source.open()
    async with stream(source, "cpu", restart=True) as batches:
        counter = batches.epochs(2)
        next(counter)
        await anext(iterator := aiter(batches))
        source.wait_until_reached(2)
        next(counter)
        assert log == ["epoch 0", 0]
        source.open(3)
        assert await collect(batches) == [0, 1]
    assert log == ["epoch 0", 0, 1, "epoch 1", 0, 1]
    del iterator


class OneBadSample:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return 1 // (index - 1) * 0 + index


def outcomes(source):
    iterator, seen = iter(source), []
    while True:
        try:
            seen.append(int(next(iterator)))
        except ZeroDivisionError:
            seen.append("error")
        except StopIteration:
            return seen


@pytest.mark.parametrize("depth", [0, 4])
@pytest.mark.parametrize("workers", [0, 1])
def test_after_an_error_a_pass_goes_on_unless_asked_to_stop(workers, depth):
    loader = DataLoader(OneBadSample(), num_workers=workers)
    assert outcomes(stream(loader, "cpu", depth=depth)) == outcomes(loader)
    with pytest.warns(RuntimeWarning, match="after_error"):
        assert outcomes(stream(loader, "cpu", depth=depth, after_error="stop")) == [0, "error"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_pass_goes_on_after_an_error_of_the_transform(device):
    batches = stream([1, 0, 1], device, transform=lambda n: 1 // n, after_error="continue")
    assert outcomes(batches) == [1, "error", 1]


def test_depth_0_reads_on_the_consumers_thread_and_the_error_of_a_thread_says_so():
    class Rows:
        database = sqlite3.connect(":memory:")

        def __iter__(self):
            return (row for (row,) in self.database.execute("select 1 union select 2"))

    assert list(stream(Rows(), "cpu", depth=0)) == [1, 2]
    with pytest.raises(sqlite3.ProgrammingError) as caught:
        list(stream(Rows(), "cpu"))
    assert "depth=0" in caught.value.__notes__[0]
    Rows.database.close()


def test_depth_0_draws_from_the_rng_when_the_plain_loop_does():
    def run(wrap):
        torch.manual_seed(0)
        loaders = [wrap(DataLoader(range(8), batch_size=4, shuffle=True)) for _ in range(2)]
        return [torch.cat(pair).tolist() for pair in zip(*loaders, strict=True)]

    assert run(lambda loader: stream(loader, "cpu", depth=0)) == run(lambda loader: loader)


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        (torch.ones(1, 1) @ ONE).dtype,
    )


ONE = torch.ones(1, 1)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_source_sees_the_modes_of_the_first_wait(mode):
    batches = stream(iter(modes, None), "cpu")
    with mode():
        assert next(iter(batches)) == modes()


def test_a_generator_keeps_its_thread_and_context_from_pass_to_pass():
    variable = contextvars.ContextVar("variable")

    def source():
        token = variable.set("set")
        with torch.autocast("cpu"):
            for _ in range(9):
                yield threading.get_ident(), variable.get(), modes()
        variable.reset(token)

    batches = stream(source(), "cpu", depth=1)
    seen = [*itertools.chain(*epochs(batches, 2)), *batches]
    assert len(seen) == 9 and len(set(seen)) == 1


async def test_an_async_generator_keeps_its_task_from_pass_to_pass():
    async def source():
        with anyio.fail_after(PATIENCE):
            async for number in arange(6):
                await turns(1)
                yield number

    batches = stream(source(), "cpu", depth=1)
    assert [await anext(aiter(batches)), *await collect(batches)] == list(range(6))


def test_a_channels_own_collate_may_refill_one_buffer():
    channel, buffer = Channel(6), torch.empty(2)
    for number in range(6):
        channel.put_sync(torch.tensor(float(number)))
    channel.close()
    source = channel.batches(2, collate=lambda rows: torch.stack(rows, out=buffer))
    assert torch.cat(list(stream(source, "cpu"))).tolist() == list(range(6))


async def test_a_stream_is_a_source():
    assert await collect(stream(stream(arange(3), "cpu"), "cpu")) == [0, 1, 2]
    outer = stream(stream(numbers(9, workers=1), "cpu"), "cpu")
    assert await anext(aiter(outer)) == 0
    assert values(await collect(outer)) == list(range(9))
    await asyncio.wait_for(outer.aclose(), PATIENCE)


def test_an_inner_streams_timeout_does_not_end_the_outer_pass():
    source = Gated(2)
    iterator = iter(stream(stream(source, "cpu", timeout=0.01), "cpu"))
    with pytest.raises(Stalled):
        next(iterator)
    source.open(2)
    assert [next_despite_stalls(iterator), next_despite_stalls(iterator)] == [0, 1]


def test_closing_an_outer_stream_calls_off_the_inner_ones_wait():
    channel = Channel(1)
    channel.put_sync(0)
    with stream(channel, "cpu") as inner, stream(inner, "cpu") as outer:
        assert next(iter(outer)) == 0


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_works_or_says_why_not(duplicate):
    batches = stream(range(3), "cpu", depth=2)
    assert list(duplicate(batches)) == list(batches) == list(duplicate(batches)) == [0, 1, 2]
    assert list(duplicate(fan_out(range(2), ["cpu"] * 2)).lockstep()) == [(0, 1)]
    next(iterator := iter(batches))
    for value in (batches, iterator, fan_out([], ["cpu"])[0]):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(value)
    assert list(iterator) == [1, 2]


class HandsOutItsGenerator:
    def __init__(self):
        self.generator = (number for number in range(9))

    def __iter__(self):
        return self.generator


def test_a_generator_that_the_source_keeps_is_not_closed():
    got = epochs(stream(HandsOutItsGenerator(), "cpu", depth=0), 3)
    assert got == epochs(HandsOutItsGenerator(), 3)


def test_each_new_iterator_sees_the_context_of_its_own_pass():
    variable = contextvars.ContextVar("variable")

    class Reads:
        def __iter__(self):
            yield variable.get()

    batches = stream(Reads(), "cpu", restart=False)
    for number in range(3):
        variable.set(number)
        assert list(batches) == [number]


def test_epochs_reach_the_sampler_through_an_inner_stream():
    sampler = torch.utils.data.DistributedSampler(range(9), 1, 0)
    for epoch, batches in stream(stream(DataLoader(range(9), sampler=sampler), "cpu")).epochs(3):
        assert (values(batches), sampler.epoch) == (list(sampler), epoch)


def test_leaving_a_kept_loader_does_not_wait_for_its_supervisor():
    with stream(numbers(30, workers=1), "cpu", restart=False) as batches:
        next(iterator := iter(batches))
        iterator.close()  # would warn that it stopped waiting
        assert values(batches) == list(range(1, 30))


def test_closing_a_member_after_its_pass_leaves_its_next_pass_alone():
    with fan_out(range(4), ["cpu"] * 2, timeout=PATIENCE) as fan:
        assert [list(member) for member in fan] == [[0, 2], [1, 3]]
        ahead = iter(fan[0])
        fan[1].close()
        assert (list(ahead), list(fan[1])) == ([0, 2], [1, 3])


class Resumes:
    """Six batches an epoch. The second of the first epoch fails, if asked to."""

    def __init__(self, fails=False):
        self.fails, self.epoch, self.at, self.start = fails, 0, 0, 0

    def __len__(self):
        return 6

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 6:
            if self.fails and (self.epoch, self.at) == (0, 1):
                raise ValueError
            self.at += 1
            yield self.epoch, self.at

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.epoch, self.start = state["epoch"], state["at"]


def resumed(state, **options):
    batches = stream(Resumes(**options), "cpu", checkpoint=True)
    batches.load_state_dict(state)
    return batches


def test_a_pass_after_closing_counts_its_batches_afresh():
    with stream(Resumes(), "cpu", checkpoint=True, restart=False, depth=0) as batches:
        list(itertools.islice(batches, 4))
    list(itertools.islice(iterator := iter(batches), 2))
    assert list(resumed(batches.state_dict())) == list(iterator) != []


def test_the_error_that_ended_an_epoch_does_not_return_on_resuming():
    batches = stream(Resumes(fails=True), "cpu", checkpoint=True)
    next(counter := batches.epochs(2))
    with pytest.raises(ValueError):
        list(batches)
    next(counter)
    again = resumed(batches.state_dict(), fails=True)
    assert [list(each) for _, each in again.epochs(2)] == [list(batches)]


def test_a_finished_run_stays_finished_though_its_last_epoch_was_cut_short():
    batches = stream(Resumes(), "cpu", checkpoint=True, restart=True)
    for _, each in batches.epochs(2):
        next(iter(each))
    assert list(resumed(batches.state_dict()).epochs(2)) == []


def test_a_kept_iterator_across_set_epoch_warns_that_it_cannot_be_saved():
    with stream(Resumes(), "cpu", checkpoint=True, restart=False) as batches:
        next(iter(batches))
        with pytest.warns(RuntimeWarning, match="cannot reproduce"):
            batches.set_epoch(1)
