"""Bad samples, dead and stuck workers, interrupts, forks, and what is left afterwards."""

import asyncio
import contextlib
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import threading

import anyio
import pytest

from aprefetch import DataLoader, stream

from ..helpers import PATIENCE, Numbers, script, start_python, values, wait_until_clean
from ..pipeline.test_interrupts import Interrupt, handler_at, interrupt
from .datasets import Augmented, rows

WAYS = [{}, {"num_workers": 2}, {"concurrency": 4}, {"num_workers": 1, "concurrency": 4}]
every_way = pytest.mark.parametrize("way", WAYS, ids=str)
with_workers = pytest.mark.parametrize("way", WAYS[1::2], ids=str)


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Flaky(Augmented):
    """The samples in `failures` raise, or kill their worker, that many times."""

    def __init__(self, length, failures, kills=False):
        super().__init__(length)
        self.left = multiprocessing.RawArray("i", [failures.get(n, 0) for n in range(length)])
        self.kills = kills

    def __getitem__(self, index):
        if self.left[index]:
            self.left[index] -= 1
            if self.kills:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(f"cannot read {index}")
        return index


class FlakyBatches(Flaky):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@every_way
def test_a_flaky_sample_is_read_again_and_reported(way):
    with pytest.warns(RuntimeWarning, match="index 3 .* read again"):
        assert values(DataLoader(Flaky(6, {3: 2}), retries=2, **way)) == list(range(6))
    with pytest.raises(OSError, match="cannot read 3"):
        list(DataLoader(Flaky(6, {3: 2}), retries=1, **way))


@pytest.mark.slow
@every_way
@pytest.mark.parametrize("kind", [Flaky, FlakyBatches])
def test_bad_samples_are_replaced_listed_and_limited(way, kind):
    loader = DataLoader(kind(8, {1: 99, 7: 99}), 3, max_bad_samples=2, **way)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="neighbour") as said:
            assert rows(loader) == [[0, 2, 2], [3, 4, 5], [6, 6]]
        assert len(said) == 2
        assert [(n, type(error)) for n, error in loader.bad_samples] == [(1, OSError), (7, OSError)]
    loader.max_bad_samples = 1
    with pytest.warns(RuntimeWarning), pytest.raises(OSError, match=r"(?s)read 7.*max_bad_samples"):
        list(loader)


def test_a_replacement_comes_from_the_samplers_own_share():
    loader = DataLoader(Flaky(9, {0: 99, 2: 99, 8: 99}), sampler=range(0, 9, 2), max_bad_samples=3)
    with pytest.warns(RuntimeWarning):
        assert values(loader) == [4, 4, 4, 6, 6]


@with_workers
def test_a_dead_worker_is_replaced(way):
    with pytest.warns(RuntimeWarning, match="signal 9.*replaced"):
        got = rows(DataLoader(Flaky(20, {5: 1, 16: 1}, kills=True), 2, retries=2, **way))
    assert got == [[n, n + 1] for n in range(0, 20, 2)]


@with_workers
def test_a_sample_that_always_kills_is_named_or_replaced(way):
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="sample at index 5"):
        list(DataLoader(Flaky(12, {5: 99}, kills=True), 3, retries=1, **way))
    loader = DataLoader(Flaky(9, {4: 99}, kills=True), 3, retries=1, max_bad_samples=1, **way)
    with pytest.warns(RuntimeWarning):
        assert rows(loader) == [[0, 1, 2], [3, 5, 5], [6, 7, 8]]
    assert [index for index, _ in loader.bad_samples] == [4]


@pytest.mark.parametrize("persistent", [False, True])
def test_without_retries_a_death_ends_the_pass_and_the_next_has_new_workers(persistent):
    loader = DataLoader(Flaky(6, {3: 1}, kills=True), num_workers=1, persistent_workers=persistent)
    seen = []
    with pytest.raises(RuntimeError, match=r"exited unexpectedly on signal 9.*index 3"):
        seen.extend(loader)
    assert (values(seen), values(loader)) == ([0, 1, 2], list(range(6)))


@pytest.mark.fork
def test_a_timeout_loses_no_batch():
    class Late(Augmented):
        gate = multiprocessing.Event()

        def __getitem__(self, index):
            return self.gate.wait(PATIENCE) and index

    batches, seen = iter(DataLoader(Late(3), num_workers=1, timeout=0.05)), []
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.05 seconds"):
        next(batches)
    Late.gate.set()
    while len(seen) < 3:
        with contextlib.suppress(RuntimeError):
            seen.append(next(batches))
    assert values(seen) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"transform": int}, {"seed": 0}], ids=str)
@pytest.mark.parametrize("how", ["break", "error", "dropped loader"])
def test_nothing_is_left_however_the_loop_ends(how, options):
    dataset = Numbers(99, stuck_from=1 if how == "break" else None)
    loader = DataLoader(dataset, num_workers=2, persistent_workers=how[0] == "d", **options)
    with pytest.raises(ZeroDivisionError) if how == "error" else contextlib.nullcontext():
        for _ in loader:
            assert 1 / (how != "error")
            break
    if how == "dropped loader":
        del loader
    wait_until_clean()


async def test_a_cancelled_wait_loses_nothing_and_stuck_persistent_workers_are_replaced():
    dataset = Numbers(9, stuck_from=2)
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    iterator, seen = aiter(loader), []
    while len(seen) < 2:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.001):
                seen.append(await anext(iterator))
    while not loader._aprefetch.meter.producer.fetch.since:  # of the stuck batch
        await asyncio.sleep(0)
    await iterator.aclose()
    assert (values(seen), multiprocessing.active_children()) == ([0, 1], [])
    dataset.stuck_from = None
    async with loader:
        assert values([batch async for batch in loader]) == list(range(9))


def test_a_newer_pass_takes_over_persistent_workers():
    with DataLoader(range(4), num_workers=1, persistent_workers=True) as loader:
        next(older := iter(stream(loader, "cpu", depth=0)))
        assert values(loader) == [0, 1, 2, 3]
        with pytest.raises(RuntimeError, match="taken over"):
            next(older)


def test_another_thread_may_close_a_pass_that_is_waiting():
    loader = DataLoader(dataset := Numbers(3, stuck_from=0), num_workers=1)
    closer = threading.Thread(
        target=lambda: dataset.stuck.acquire(timeout=PATIENCE) and loader.close()
    )
    batches = iter(loader)
    closer.start()
    with pytest.raises(anyio.ClosedResourceError):
        next(batches)
    closer.join()


def test_an_exception_at_any_line_of_a_wait_never_gives_wrong_batches():
    with DataLoader(range(5), num_workers=1, persistent_workers=True, timeout=PATIENCE) as loader:
        for line in itertools.count(0, 3):
            iterator, seen = iter(loader), []
            with contextlib.suppress(Interrupt), handler_at(line, interrupt) as fired:
                seen.append(next(iterator))
            try:
                seen.extend(iterator)
                assert len(seen) >= 4, fired
            except RuntimeError as error:
                assert "interrupted" in str(error), fired
            assert values(seen) == sorted(set(values(seen))), fired
            assert values(loader) == [0, 1, 2, 3, 4], fired
            if not fired:
                break


@pytest.mark.fork
def test_a_forked_child_leaves_the_parents_pass_alone():
    loader = DataLoader(range(9), num_workers=1, persistent_workers=True)
    next(iterator := iter(loader))
    if not (child := os.fork()):
        try:
            with pytest.raises(anyio.ClosedResourceError):
                next(iterator)
            del iterator
            assert values(loader) == list(range(9))
            loader.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], values(iterator)) == (0, list(range(1, 9)))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_stuck_worker_outlives_its_parent(how):
    code = """
    import aprefetch, multiprocessing, signal
    from tests.helpers import Numbers
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for batch in aprefetch.DataLoader(Numbers(9, stuck_from=2), num_workers=2):
        print(len(multiprocessing.active_children()), flush=True)
    """
    with start_python(*script(code)) as process:
        workers = int(process.stdout.readline())
        process.send_signal(how)
        process.communicate(timeout=PATIENCE)  # which waits for the workers' ends of the pipes too
    assert workers == 2


def test_neighbours_that_both_kill_are_each_blamed_once():
    dataset = Flaky(4, {1: 99, 2: 99}, kills=True)
    loader = DataLoader(dataset, 4, num_workers=1, retries=1, max_bad_samples=2)
    with pytest.warns(RuntimeWarning):
        assert rows(loader) == [[0, 3, 3, 3]]
    assert [index for index, _ in loader.bad_samples] == [1, 2]


class Sized(Flaky):
    def __getitems__(self, indices):
        return [self[index] * 10 + len(indices) for index in indices]


def test_a_batch_read_as_one_is_split_only_to_name_a_killer():
    with pytest.warns(RuntimeWarning, match="replaced"):
        assert rows(DataLoader(Sized(2, {1: 1}, kills=True), 2, num_workers=1, retries=1)) == [
            [2, 12]
        ]
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="sample at index 1"):
        list(DataLoader(Sized(2, {1: 99}, kills=True), 2, num_workers=1, retries=1))


def test_too_many_bad_samples_in_one_batch_name_the_limit():
    loader = DataLoader(Flaky(4, {0: 99, 2: 99}), 4, max_bad_samples=1)
    with pytest.warns(RuntimeWarning), pytest.raises(OSError, match="max_bad_samples=1"):
        list(loader)
    assert len(loader.bad_samples) == 1


def test_a_finished_pass_leaves_no_socket_to_the_collector():
    def sockets():
        wait_until_clean()
        return sum(type(each) is socket.socket for each in gc.get_objects())

    loader = DataLoader(range(4), num_workers=1)
    assert values(loader) == [0, 1, 2, 3]
    before = sockets()
    for _ in range(3):
        list(loader)
    assert sockets() == before


def test_a_batch_asked_of_a_worker_known_to_be_dead_is_made_by_its_successor():
    dataset = Flaky(8, {1: 1}, kills=True)
    batches = iter(DataLoader(dataset, None, num_workers=2, retries=1, timeout=PATIENCE))
    living, dying = batches._crew.pool._workers.values()
    dying.process.join(PATIENCE)
    assert multiprocessing.connection.wait([living.link.socket], PATIENCE)
    with pytest.warns(RuntimeWarning, match="was replaced"):
        assert list(batches) == list(range(8))


class SecondWaits(Augmented):
    def __init__(self):
        super().__init__(2)
        self.go = multiprocessing.Event()

    def __getitem__(self, index):
        if index:
            self.go.wait(PATIENCE)
        return index


@pytest.mark.filterwarnings("ignore:seed fixes only")
def test_early_batches_that_were_called_off_are_made_again():
    dataset = SecondWaits()
    options = {"persistent_workers": True, "overlap_epochs": True, "seed": 0, "concurrency": 8}
    with DataLoader(dataset, None, num_workers=1, **options) as loader:
        batches = iter(loader)
        assert next(batches) == 0
        assert batches._crew.early
        batches = iter(loader)
        assert next(batches) == 0
        pool = batches._crew.pool
        while min(pool._workers[0].tasks, default=3) < 3:  # until the first pass's are answered
            pool.poll(PATIENCE)
        dataset.go.set()
        assert list(batches) == [1]


def kill_this_worker(samples):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_while_collating_is_blamed_on_no_sample():
    loader = DataLoader(range(4), 2, num_workers=1, collate_fn=kill_this_worker)
    with pytest.raises(RuntimeError, match="while making the batch of the indices"):
        list(loader)
