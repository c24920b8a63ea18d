"""Random interleavings of everything a consumer can do, against a simple model."""

import asyncio

import anyio
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from aprefetch import stream

from .helpers import arange, turns, wait_until_clean

LENGTH = 7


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
        self.batches = stream(source, "cpu", depth=depth, transform=transform)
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


TestConsumer = Consumer.TestCase
TestConsumer.settings = settings(max_examples=100, stateful_step_count=20)
