"""Every item whose put has returned is delivered once, dropped or pending."""

import asyncio
import contextlib
import multiprocessing
import random
import threading

import numpy as np
import pytest
import torch

from aprefetch import Channel, Overloaded, fan_out, stream

from ..helpers import PATIENCE, turns, values

FORK = multiprocessing.get_context("fork")


def put_and_stay(sender, numbers, report):
    for number in numbers:
        sender.put_sync(number)
    report.send(None)
    threading.Event().wait()


def collate(items):
    if any(item % 11 == 0 for item in items):
        raise ValueError
    return torch.tensor(items)


class Machine:
    def __init__(self, rng):
        self.rng, self.put, self.got = rng, [], []
        self.channel = Channel(8, overflow=rng.choice(["wait", "drop_oldest", "raise"]))
        self.sender, self.numbers = self.channel.sender(), iter(range(1, 10**6))

    async def attempt(self, awaitable):
        """Run it for a few turns, and cancel it unless it has ended."""
        task = asyncio.ensure_future(awaitable)
        await turns(self.rng.randint(0, 4))
        await asyncio.wait([task], timeout=self.rng.choice([0, 0.01]))
        task.cancel()
        await asyncio.wait([task])
        with contextlib.suppress(asyncio.CancelledError, Overloaded, ValueError):
            return [task.result()]
        return []

    def source(self):
        size = self.rng.randint(1, 3)
        grouped = self.channel.batches(size, max_wait=0, collate=self.rng.choice([None, collate]))
        return self.rng.choice([self.channel, grouped])

    def take(self, batches):
        self.got += [n for batch in batches for n in torch.as_tensor(batch).reshape(-1).tolist()]

    async def puts(self):
        for _ in range(self.rng.randint(1, 6)):
            number, end = next(self.numbers), self.rng.choice([self.channel, self.sender])
            self.put += [number] * len(await self.attempt(end.put(number)))

    async def waits(self):
        self.take(await self.attempt(anext(self.source())))

    async def streams(self):
        options = {"depth": self.rng.randint(0, 4), "transform": self.rng.choice([None, abs])}
        batches = stream(self.source(), "cpu", **options)
        iterator = aiter(batches)
        for _ in range(self.rng.randint(1, 3)):
            self.take(await self.attempt(anext(iterator)))
        await (batches if self.rng.random() < 0.5 else iterator).aclose()

    async def kills_a_sender(self):
        if self.channel.pending <= 5:
            numbers, (hear, report) = [next(self.numbers) for _ in range(2)], FORK.Pipe(False)
            actor = FORK.Process(target=put_and_stay, args=(self.sender, numbers, report))
            actor.start()
            with contextlib.closing(hear), contextlib.closing(report):
                assert hear.poll(PATIENCE)
            actor.kill()
            actor.join()
            self.put += numbers


@pytest.mark.parametrize("number", range(25))
async def test_items_put_equal_items_delivered_dropped_and_pending(number):
    machine = Machine(rng := random.Random(number))
    channel, steps = machine.channel, [machine.puts, machine.waits, machine.streams]
    for _ in range(20):
        await rng.choice([*steps * 4, machine.puts, machine.kills_a_sender])()
        assert len(machine.put) == len(machine.got) + channel.dropped + channel.pending
    channel.close()
    machine.take(list(channel))
    assert len(machine.put) == len(machine.got) + channel.dropped
    assert machine.got == [each for each in machine.put if each in machine.got]


def filled(items):
    channel = Channel(len(items))
    for item in items:
        channel.put_sync(item)
    channel.close()
    return channel


def test_what_is_given_back_has_not_been_transformed():
    channel, ahead = filled([torch.tensor(n) for n in range(6)]), threading.Event()

    def double(item):
        ahead.set() if item == 3 else None
        return item.mul_(2)

    for _ in stream(channel, "cpu", transform=double):
        assert ahead.wait(PATIENCE)
        break
    assert values(channel) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("mode", "rest"), [("round_robin", 2), ("broadcast", 1)])
def test_a_fan_gives_back_what_no_member_has_had(mode, rest):
    channel = filled(range(9))
    for _ in fan_out(channel, ["cpu", "cpu"], mode=mode).lockstep():
        break
    assert list(channel) == list(range(rest, 9))


def test_items_of_another_form_go_in_a_batch_of_their_own():
    items = [{"a": 0}, {"a": 1, "b": 1}, {"a": 2.5}, {"a": torch.ones(2)}]
    batches = [{k: v.tolist() for k, v in batch.items()} for batch in filled(items).batches(4)]
    assert batches == [{"a": [0, 2.5]}, {"a": [1], "b": [1]}, {"a": [[1, 1]]}]


class Transition:
    def __init__(self, observation):
        self.observation = observation


def test_a_put_copies_objects_and_record_arrays():
    channel, buffer, record = Channel(1), torch.zeros(1), np.zeros(1, [("reward", "f4")])
    channel.put_sync((Transition(buffer), record, np.zeros(1)))
    buffer[0] = record["reward"] = 1
    transition, kept, array = next(channel)
    assert transition.observation == kept["reward"] == 0 and type(array) is np.ndarray
