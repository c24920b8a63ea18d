"""Random interleavings of everything a consumer can do. The model is the plain loop.

Set MODEL_EXAMPLES for a longer search.
"""

import asyncio
import itertools
import os
import random

import anyio
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from aprefetch import fan_out, stream

from ..helpers import arange, turns, wait_until_clean

LENGTH = 7
EXAMPLES = int(os.environ.get("MODEL_EXAMPLES", 100))
pytestmark = [
    pytest.mark.timeout(120 + EXAMPLES),
    pytest.mark.filterwarnings("ignore:an error ended"),
]


class Source:
    def __init__(self, fails):
        self.fails, self.fetched = fails, 0

    def __iter__(self):
        for number in range(LENGTH):
            self.fetched += 1
            yield number
        if self.fails:
            raise KeyError


class AsyncSource:
    def __init__(self, source):
        self.source = source

    async def __aiter__(self):
        for number in self.source:
            async for _ in arange(number % 2):
                await asyncio.sleep(0)
            yield number


class Consumer(RuleBasedStateMachine):
    """`position` is the number due next. A pass is "open", "finished" or "closed"."""

    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.batches = self.iterator = None

    @initialize(
        one_shot=st.booleans(),
        is_async=st.booleans(),
        fails=st.booleans(),
        depth=st.sampled_from([0, 1, 3]),
        transform=st.sampled_from([None, int]),
    )
    def make(self, one_shot, is_async, fails, depth, transform):
        source = AsyncSource(Source(fails)) if is_async else Source(fails)
        if one_shot:
            source = aiter(source) if is_async else iter(source)
        self.batches = stream(source, "cpu", depth=depth, transform=transform, restart=not one_shot)
        self.one_shot, self.fails, self.error_due, self.position = one_shot, fails, fails, 0
        self.new_pass()

    @rule()
    def new_pass(self):
        self.iterator, self.state = aiter(self.batches), "open"
        if not self.one_shot:
            self.position, self.error_due = 0, self.fails

    @precondition(lambda self: self.iterator is not None)
    @rule(cancel_after=st.sampled_from([None, None, None, 1, 2, 3]), times=st.integers(1, 4))
    def wait(self, cancel_after, times):
        async def wait():
            task = asyncio.ensure_future(anext(self.iterator))
            if cancel_after is not None:
                await turns(cancel_after)
                task.cancel()
            await asyncio.wait([task], timeout=30)
            return task

        for _ in range(times):
            if not (task := self.runner.run(wait())).cancelled():
                self.check(task)

    def check(self, task):
        if self.state == "open" and self.position < LENGTH:
            assert task.result() == self.position
            self.position += 1
            return
        expected = anyio.ClosedResourceError if self.state == "closed" else StopAsyncIteration
        if self.state == "open":
            expected = KeyError if self.error_due else expected
            self.state, self.error_due = "finished", False
        with pytest.raises(expected):
            task.result()

    @rule()
    def break_out(self):
        self.iterator = None

    @precondition(lambda self: self.iterator is not None)
    @rule()
    def close_iterator(self):
        self.runner.run(self.iterator.aclose())
        self.state = "closed" if self.state == "open" else self.state

    @precondition(lambda self: not self.one_shot)
    @rule()
    def close_stream(self):
        self.runner.run(self.batches.aclose())
        self.state = "closed" if self.state == "open" else self.state

    def teardown(self):
        if self.batches is not None:
            self.runner.run(self.batches.aclose())
        self.runner.close()
        wait_until_clean()


class Resumable:
    """Yields (epoch, number), and notes whatever is done to it in the middle of a fetch."""

    def __init__(self, rewinds_on_set_epoch):
        self.rewinds_on_set_epoch = rewinds_on_set_epoch
        self.epoch = self.at = self.resume_at = 0
        self.fetching, self.overlaps = False, []

    def touch(self, how):
        self.overlaps += [how] * self.fetching

    def set_epoch(self, epoch):
        self.touch("set_epoch")
        self.epoch = epoch
        if self.rewinds_on_set_epoch:
            self.at = self.resume_at = 0

    def state_dict(self):
        self.touch("state_dict")
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.touch("load_state_dict")
        self.epoch = state["epoch"]
        self.at = self.resume_at = state["at"]

    def batches(self):
        """Yield None in the middle of each fetch, and the batch at its end."""
        self.touch("iter")
        self.at, self.resume_at = self.resume_at, 0
        while self.at < LENGTH:
            batch, self.fetching = (self.epoch, self.at), True
            try:
                yield None
            finally:
                self.fetching = False
            self.at += 1
            yield batch


class SyncResumable(Resumable):
    def __iter__(self):
        for batch in self.batches():
            if batch is None:
                os.sched_yield()  # lets the consumer act in mid-fetch
            else:
                yield batch


class AsyncResumable(Resumable):
    async def __aiter__(self):
        batches = self.batches()
        try:
            for batch in batches:
                if batch is None:
                    await turns(2)
                else:
                    yield batch
        finally:
            batches.close()


class Checkpoints(RuleBasedStateMachine):
    """Passes, epochs, saving and loading, over a stream or a fan in lockstep.

    `saved` is what a checkpoint must resume with: an epoch, and the number due next.
    """

    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.handle = self.iterator = None
        self.states = []
        self.epoch, self.saved = 0, (0, 0)

    @initialize(
        kind=st.sampled_from([SyncResumable, AsyncResumable]),
        rewinds=st.booleans(),
        mode=st.sampled_from([None, None, "round_robin", "broadcast"]),
        depth=st.sampled_from([0, 1, 3]),
        transform=st.sampled_from([None, tuple]),
    )
    def make(self, kind, rewinds, mode, depth, transform):
        def new():
            options = {"checkpoint": True, "transform": transform, "restart": True}
            if mode is None:
                return stream(kind(rewinds), "cpu", depth=depth, **options)
            return fan_out(kind(rewinds), ["cpu"] * 2, mode=mode, depth=depth or 2, **options)

        self.new, self.mode, self.handle = new, mode, new()
        self.can_block = kind is SyncResumable

    def begin(self, number, blocking):
        rounds = self.handle if self.mode is None else self.handle.lockstep()
        self.iterator = None
        self.iterator = iter(rounds) if blocking and self.can_block else aiter(rounds)
        due = [(self.epoch, n) for n in range(number, LENGTH)]
        if self.mode == "round_robin":
            self.due = list(itertools.zip_longest(due[::2], due[1::2]))
        else:
            self.due = due if self.mode is None else list(zip(due, due, strict=True))
        self.number, self.counted = number, self.saved[0]
        self.take(1)

    @rule(blocking=st.booleans())
    def new_pass(self, blocking):
        self.begin(0, blocking)

    @rule(epoch=st.integers(1, 2), blocking=st.booleans(), saves=st.booleans())
    def later_epoch(self, epoch, blocking, saves):
        epoch += self.saved[0]
        self.epoch, _ = next(self.handle.epochs(epoch + 1, start=epoch))
        self.saved = epoch, 0
        if saves:
            self.save()
        self.begin(0, blocking)

    @precondition(lambda self: self.iterator is not None)
    @rule(times=st.integers(1, 4))
    def take(self, times):
        async def take():
            return await asyncio.wait_for(anext(self.iterator, None), 30)

        for _ in range(times):
            is_sync = hasattr(self.iterator, "__next__")
            got = next(self.iterator, None) if is_sync else self.runner.run(take())
            assert got == (self.due.pop(0) if self.due else None)
            self.number = min(self.number + 1 + (self.mode == "round_robin"), LENGTH)
            self.saved = (self.counted + 1, 0) if got is None else (self.counted, self.number)

    @rule()
    def break_out(self):
        self.iterator = None

    @rule()
    def save(self):
        self.states.append((self.saved, self.handle.state_dict()))

    @precondition(lambda self: self.states)
    @rule(which=st.integers(0, 3), elsewhere=st.booleans(), blocking=st.booleans())
    def load(self, which, elsewhere, blocking):
        self.saved, state = self.states[-1 - which % len(self.states)]
        if elsewhere:
            self.runner.run(self.handle.aclose())
            self.handle = self.new()
        self.handle.load_state_dict(state)
        self.epoch, _ = next(self.handle.epochs(10**6))
        assert self.epoch == self.saved[0]
        self.begin(self.saved[1], blocking)

    @invariant()
    def nothing_overlaps_a_fetch(self):
        assert self.handle is None or not self.handle.source.overlaps

    def teardown(self):
        if self.handle is not None:
            self.runner.run(self.handle.aclose())
        self.runner.close()
        wait_until_clean()


class Members(RuleBasedStateMachine):
    """Passes of a fan whose members stop at different points. `rounds` is each one's next."""

    fan = None

    @initialize(one_shot=st.booleans(), broadcast=st.booleans(), transform=st.booleans())
    def make(self, one_shot, broadcast, transform):
        self.one_shot, self.broadcast, self.rounds = one_shot, broadcast, [0, 0]
        self.fan = fan_out(
            itertools.count() if one_shot else range(10**6),
            ["cpu"] * 2,
            mode="broadcast" if broadcast else "round_robin",
            transform=int if transform else None,
            depth=100,  # so that neither holds the other up
            timeout=30,
        )

    def due(self, member):
        number = self.rounds[member]
        self.rounds[member] += 1
        return number if self.broadcast else 2 * number + member

    @rule(order=st.lists(st.integers(0, 1), max_size=4), closes=st.booleans())
    def apart(self, order, closes):
        self.rounds = self.rounds if self.one_shot else [0, 0]
        iterators = [iter(member) for member in self.fan]
        for member in order:
            assert next(iterators[member]) == self.due(member)
        for iterator in iterators if closes else ():
            iterator.close()

    @rule(times=st.integers(1, 3))
    def together(self, times):
        self.rounds = [max(self.rounds) * self.one_shot] * 2
        for batches in itertools.islice(self.fan.lockstep(), times):
            assert batches == (self.due(0), self.due(1))

    def teardown(self):
        if self.fan is not None:
            self.fan.close()
        wait_until_clean()


DRAWS = {
    "torch": lambda: torch.rand(1).item(),
    "numpy": np.random.rand,
    "random": random.random,
}


class Drawing:
    """A source and a transform. Each draws in some of its calls, and notes what it got."""

    def __init__(self, kind, source_from, transform_from):
        self.draw, self.starts = DRAWS[kind], (source_from, transform_from)

    def __iter__(self):
        for number in range(LENGTH):
            yield number, number >= self.starts[0] and self.draw()

    def transform(self, batch):
        return *batch, batch[0] >= self.starts[1] and self.draw()


class Draws(RuleBasedStateMachine):
    """Whatever the consumer does, it and the batches get the plain loop's random numbers."""

    handle = None

    @initialize(
        kind=st.sampled_from(list(DRAWS)),
        starts=st.tuples(*[st.sampled_from([0, 0, 3, LENGTH])] * 2),
        mode=st.sampled_from([None, None, "round_robin"]),
        one_shot=st.booleans(),
        depth=st.sampled_from([1, 3]),
    )
    def make(self, kind, starts, mode, one_shot, depth):
        if kind != "torch":  # only torch's draws can be held once reading ahead has begun
            starts = [0 if start < LENGTH else start for start in starts]
        self.code = code = Drawing(kind, *starts)
        options = {"depth": depth, "transform": code.transform, "restart": not one_shot}
        source = iter(code) if one_shot else code
        if mode is None:
            self.handle = self.rounds = stream(source, "cpu", **options)
        else:
            self.handle = fan_out(source, ["cpu"] * 2, **options)
            self.rounds = self.handle.lockstep()
        self.runner, self.mode = asyncio.Runner(), mode
        self.plain_source = iter(code) if one_shot else code
        self.new_pass(blocking=True)

    @rule(blocking=st.booleans())
    def new_pass(self, blocking):
        self.iterator = None
        self.iterator = iter(self.rounds) if blocking else aiter(self.rounds)
        plain = map(self.code.transform, self.plain_source)
        self.plain = plain if self.mode is None else itertools.zip_longest(plain, plain)

    @rule(times=st.integers(1, 4), seed=st.integers(0, 9))
    def step(self, times, seed):
        async def take():
            return await asyncio.wait_for(anext(self.iterator, None), 30)

        def ours():
            is_sync = hasattr(self.iterator, "__next__")
            return next(self.iterator, None) if is_sync else self.runner.run(take())

        runs = []
        for get in (ours, lambda: next(self.plain, None)):
            torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
            runs.append([(get(), os.sched_yield(), self.code.draw()) for _ in range(times)])
        assert runs[0] == runs[1]

    def teardown(self):
        if self.handle is not None:
            self.handle.close()
            self.runner.close()
        wait_until_clean()


TestConsumer, TestCheckpoints, TestMembers, TestDraws = (
    Consumer.TestCase,
    Checkpoints.TestCase,
    Members.TestCase,
    Draws.TestCase,
)
for case in (TestConsumer, TestCheckpoints, TestMembers, TestDraws):
    case.settings = settings(max_examples=EXAMPLES, stateful_step_count=20)
del case
