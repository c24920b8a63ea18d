"""`fan_out`: who gets which batch, and that nobody waits for ever."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import torch
import tqdm.asyncio
from hypothesis import given, settings
from hypothesis import strategies as st

import aprefetch
from aprefetch import fan_out
from aprefetch._pipeline import cursor

from ..batches import assert_same
from ..helpers import PATIENCE, Counted, Gated, arange, collect, next_despite_stalls, turns, values

MODES = ["round_robin", "first_free", "broadcast", "split"]
TWO, THREE = ["cpu"] * 2, ["cpu"] * 3


async def shares(fan):
    return await asyncio.gather(*map(collect, fan))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 3, 6], [1, 4], [2, 5]]),
        ({"drop_last": True, "depth": 1}, [[0, 3], [1, 4], [2, 5]]),
        ({"mode": "broadcast"}, [list(range(7))] * 3),
    ],
)
async def test_each_member_gets_its_share_in_every_pass(options, expected):
    source = Counted(7)
    async with fan_out(source, THREE, **options) as fan:
        for _, same_fan in fan.epochs(2):
            assert [values(share) for share in await shares(same_fan)] == expected
    assert source.passes == 2
    assert [len(member) for member in fan] == [len(share) for share in expected]
    assert await shares(fan_out(arange(7), THREE, **options)) == expected


@pytest.mark.parametrize("mode", MODES)
def test_consumers_may_be_threads(mode):
    fan = fan_out(Counted(60, size=3), THREE, mode=mode, depth=1, transform=torch.Tensor.tolist)
    with ThreadPoolExecutor(3) as pool:
        rows = [row for share in pool.map(list, fan) for batch in share for row in batch]
    assert sorted(rows) == sorted(list(range(60)) * (9 if mode == "broadcast" else 3))


async def test_lockstep_pads_or_drops_an_incomplete_round():
    assert await collect(fan_out(range(3), TWO).lockstep()) == [(0, 1), (2, None)]
    dropping = fan_out(range(3), TWO, drop_last=True)
    assert list(dropping.lockstep()) == [(0, 1)]
    assert (len(dropping.lockstep()), dropping[0].stats().dropped) == (1, 1)


@pytest.mark.parametrize("mode", ["broadcast", "split"])
def test_each_member_gets_memory_of_its_own(mode):
    batch = {"x": torch.zeros(2), "scale": torch.tensor(0.0)}
    ((first, second),) = fan_out([batch], TWO, mode=mode, snapshot=False).lockstep()
    for tensor in first.values():
        tensor.add_(1)
    assert not any(tensor.any() for tensor in [*second.values(), *batch.values()])


def test_split_cuts_rows_and_repeats_the_rest():
    def batch(rows):
        return {
            "scale": torch.tensor(2.0),
            "parts": [torch.arange(10).view(5, 2)[rows], {"y": np.arange(5)[rows]}],
            "sparse": torch.eye(5)[rows].to_sparse(),
            "names": list("abcde")[rows],
            "sizes": (7, 8),
            "note": "hello",
        }

    (parts,) = fan_out([batch(slice(5))], THREE, mode="split").lockstep()
    assert_same(parts, tuple(batch(slice(*edges)) for edges in [(0, 2), (2, 4), (4, 5)]))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(4), "y": [torch.ones(3)]}, r"batch\['y'\]\[0\] has 3 rows.* has 4"),
        (torch.ones(1), "1 rows cannot be split over 2 devices; use drop_last"),
        (["a", "b"], "no tensor"),
    ],
)
def test_a_batch_that_cannot_be_split_is_an_error(batch, message):
    with pytest.raises(ValueError, match=message):
        list(fan_out([batch], TWO, mode="split").lockstep())


def test_split_drops_a_short_batch_if_asked():
    fan = fan_out([torch.ones(1), torch.ones(2)], TWO, mode="split", drop_last=True)
    assert len(list(fan.lockstep())) == 1
    assert [member.stats().dropped for member in fan] == [1, 1]


def test_first_free_is_not_held_up_by_a_slow_or_absent_member():
    fan = fan_out(range(50), THREE, mode="first_free")
    slow = iter(fan[0])
    first = next(slow)
    fast = list(fan[1])
    assert len(fast) >= 50 - 5
    assert sorted([first, *fast, *slow]) == list(range(50))
    assert list(fan[1]) == list(range(50))


@pytest.mark.parametrize("make", [list, iter])
def test_a_member_that_leaves_blocks_nobody_and_its_share_is_dropped(make):
    fan = fan_out(make(range(40)), TWO, depth=2)
    assert next(iter(fan[0])) == 0
    assert list(fan[1]) == list(range(1, 40, 2))
    assert (fan[0].stats().batches, fan[0].stats().dropped) == (1, 19)


def test_a_member_closed_before_it_starts_blocks_nobody():
    fan = fan_out(range(40), TWO)
    fan[1].close()
    assert list(fan[0]) == list(range(0, 40, 2))


def test_first_free_reads_a_generator_with_one_thread_though_a_member_is_absent():
    source = Gated(4)
    source.open()
    fan = fan_out(iter(source), TWO, mode="first_free", timeout=0.05)
    assert next(iter(fan[0])) == 0
    source.wait_until_reached(2)
    iterator = iter(fan[0])
    with pytest.raises(TimeoutError):  # and not "generator already executing"
        next(iterator)
    source.open(3)
    assert [next_despite_stalls(iterator) for _ in range(3)] == [1, 2, 3]


def test_rounds_stay_whole_after_a_transforms_error():
    source = iter(torch.tensor([[0, 1], [2, 2], [3, 3]]))
    fan = fan_out(source, TWO, mode="split", transform=lambda part: 6 // int(part))
    with pytest.raises(ZeroDivisionError):
        list(fan.lockstep())
    assert list(fan.lockstep()) == [(3, 3), (2, 2)]


def test_break_from_lockstep_over_a_generator_loses_nothing():
    fan = fan_out(iter(range(20)), TWO, drop_last=True)
    assert [next(iter(fan.lockstep())) for _ in range(10)] == [(n, n + 1) for n in range(0, 20, 2)]


async def test_a_pass_starts_when_every_member_has_done_with_the_one_before():
    source = Counted(4)
    fan = fan_out(source, TWO)
    await collect(fan[0])
    early = asyncio.create_task(collect(fan[0]))
    await turns()
    assert source.passes == 1
    assert values(await collect(fan[1])) == values(await collect(fan[1])) == [1, 3]
    assert values(await early) == [0, 2]


def test_a_progress_bar_does_not_use_up_a_members_pass():
    fan = fan_out(range(4), TWO)
    assert list(tqdm.asyncio.tqdm(fan[0], file=io.StringIO())) == [0, 2]
    assert list(fan[1]) == [1, 3]


async def test_a_source_error_reaches_every_member_after_its_batches():
    fan = fan_out([1, 1, 1, 0], TWO, transform=lambda n: 1 // n)
    first, second = await asyncio.gather(*map(collect, fan), return_exceptions=True)
    assert (first, type(second)) == ([1, 1], ZeroDivisionError)  # a transform's reaches one

    errors = await asyncio.gather(
        *map(collect, fan_out((1 // n for n in (1, 0)), THREE)), return_exceptions=True
    )
    assert type(errors[0]) is ZeroDivisionError
    assert errors[0] is errors[1] is errors[2]

    rounds = iter(fan_out((1 // n for n in (1, 0)), TWO).lockstep())
    assert next(rounds) == (1, None)
    with pytest.raises(ZeroDivisionError):
        next(rounds)


@pytest.mark.parametrize("length", [2, 40])  # held up between passes, or within one
def test_a_wait_for_a_member_that_never_started_warns(length, monkeypatch):
    monkeypatch.setattr(cursor, "ABSENCE_WARNING", 0.05)
    with fan_out(range(length), TWO) as fan, pytest.raises(RuntimeWarning, match=r"for fan\[1\]"):
        list(fan[0]) + list(fan[0])


async def test_closing_the_fan_ends_every_member_and_a_later_pass_is_whole():
    fan = fan_out(range(40), TWO)
    iterator = aiter(fan[0])
    await anext(iterator)
    await fan.aclose()
    with pytest.raises(anyio.ClosedResourceError):
        await anext(iterator)
    assert [len(share) for share in await shares(fan)] == [20, 20]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"devices": []}, ValueError, "devices is empty"),
        ({"devices": "cpu"}, TypeError, "devices='cpu' is not a list"),
        ({"devices": ["cpu", "cuda:99"]}, ValueError, r"devices\[1\]='cuda:99'"),
        ({"mode": "random"}, ValueError, "mode must be one of .*'split', not 'random'"),
        ({"depth": 0}, ValueError, "depth .* at least 1"),
        ({"mode": "first_free", "checkpoint": True}, ValueError, "first_free"),
        ({"dept": 1}, TypeError, "no option 'dept'"),
    ],
)
def test_a_wrong_argument_fails_at_the_call(arguments, error, message):
    with pytest.raises(error, match=message):
        fan_out(**{"source": [], "devices": TWO} | arguments)


def test_all_devices_and_what_belongs_to_the_fan():
    fan = fan_out([], "all")
    assert len(fan) == max(torch.cuda.device_count(), 1)
    with pytest.raises(RuntimeError, match="belongs to the FanOut"):
        fan[0].epochs(1)


async def test_to_host_and_synchronize_on_the_cpu():
    weight = torch.ones(2, requires_grad=True)
    got = await aprefetch.to_host({"loss": (weight * 2).sum(), "name": "a"})
    assert_same(got, {"loss": torch.tensor(4.0), "name": "a"})
    assert await aprefetch.synchronize("cpu") is None


BEHAVIOUR = st.fixed_dictionaries(
    {
        "starts_after": st.integers(0, 30),
        "turns_per_step": st.integers(0, 5),
        "leaves_after": st.one_of(st.none(), st.integers(0, 6)),
    }
)


@settings(max_examples=150)
@given(
    mode=st.sampled_from(MODES),
    members=st.lists(st.lists(BEHAVIOUR, min_size=3, max_size=3), min_size=1, max_size=4),
    length=st.integers(0, 14),
    fails=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "restart": st.just(True),
            "depth": st.integers(1, 3),
            "drop_last": st.booleans(),
            "transform": st.sampled_from([None, torch.clone]),
        }
    ),
)
def test_no_schedule_deadlocks_or_loses_count(mode, members, length, fails, options):
    fetched = []

    class Source:
        def __iter__(self):
            for number in range(length):
                fetched.append(number)
                yield torch.full((4,), number)
            if fails:
                raise KeyError

    async def consume(member, starts_after, turns_per_step, leaves_after):
        await turns(starts_after)
        iterator, seen = aiter(member), []
        try:
            while len(seen) != leaves_after:
                seen.append(int((await anext(iterator))[0]))
                await turns(turns_per_step)
        except (StopAsyncIteration, KeyError) as end:
            assert isinstance(end, KeyError) == fails
        await iterator.aclose()
        return seen

    async def consume_every_epoch(member, behaviours):
        return [await consume(member, **behaviour) for behaviour in behaviours]

    def check_share(index, seen, leaves_after):
        if mode == "first_free":
            assert len(seen) == len(set(seen))
        elif mode == "round_robin":
            stop = length - length % len(members) * options["drop_last"]
            assert seen == list(range(index, stop, len(members)))[:leaves_after]
        else:
            assert seen == list(range(length))[:leaves_after]

    async def main():
        async with asyncio.timeout(PATIENCE):
            fan = fan_out(Source(), ["cpu"] * len(members), mode=mode, **options)
            async with fan:
                first = await asyncio.gather(
                    *(consume(member, **each[0]) for member, each in zip(fan, members, strict=True))
                )
            accounted = sum(m.stats().batches + m.stats().dropped for m in fan)
            assert accounted == len(fetched) * (len(fan) if mode in MODES[2:] else 1)
            assert [m.stats().batches for m in fan] == list(map(len, first))
            if mode == "first_free":
                assert len(set().union(*first)) == sum(map(len, first))
                if fails:  # a member that is too late for a pass gets no error from it
                    return
            async with fan:
                later = await asyncio.gather(*map(consume_every_epoch, fan, members))
        for index, epochs in enumerate(later):
            for seen, behaviour in zip(epochs, members[index], strict=True):
                check_share(index, seen, behaviour["leaves_after"])

    asyncio.run(main())


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("transform", [None, torch.neg])
@pytest.mark.parametrize("devices", [TWO, ["cpu", "meta"]])
def test_a_first_free_member_that_leaves_passes_its_batches_on(length, transform, devices):
    source = Counted(length)
    with fan_out(source, devices, mode="first_free", transform=transform) as fan:
        got = [next(iterator := iter(fan[0]))]
        source.wait_for(3)
        iterator.close()
        got += (rest := list(fan[1]))
        assert fan[0].stats().dropped == 0
    assert len(got) == length
    assert {batch.device for batch in rest} == {fan[1].device}
    if devices == TWO:
        assert sorted(values(got)) == sorted(-n if transform else n for n in range(length))


def test_absurd_options_are_refused():
    with pytest.raises(ValueError, match=r"copy_streams .* from 1 to 32"):
        fan_out([], TWO, copy_streams=10**9)
    with pytest.raises(ValueError, match="at most 256"):
        fan_out([], ["cpu"] * 10**6)
    with pytest.raises(ValueError, match="timeout"):
        fan_out([], TWO, timeout=10**400)
