"""Sources and checks that many tests share."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 30  # seconds; only a failing test waits this long

# Forkserver is the default from Python 3.14. Without this, each worker would import torch anew.
multiprocessing.set_forkserver_preload(["aprefetch", "pytest", "hypothesis"])


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aprefetch")]


def wait_until_clean(but=()):
    while threads := [thread for thread in our_threads() if thread not in but]:
        threads[0].join(PATIENCE)
        assert not threads[0].is_alive(), f"{threads[0].name} was left running"
    assert not [child for child in multiprocessing.active_children() if child not in but]


def slots(pid="self"):
    """Return the address ranges of the shared slots that a process has mapped, by inode."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    mapped = (line.split() for line in lines if "memfd:aprefetch" in line)
    return {row[4]: range(*(int(end, 16) for end in row[0].split("-"))) for row in mapped}


def in_a_slot(tensor):
    return any(tensor.data_ptr() in addresses for addresses in slots().values())


def values(batches):
    return [int(batch) for batch in batches]


def next_despite_stalls(iterator):
    while True:
        try:
            return next(iterator)
        except TimeoutError:
            continue


async def collect(batches):
    return [batch async for batch in batches]


async def arange(count):
    for number in range(count):
        yield number


class Counted:
    """Yields 0, 1, 2, ... as tensors, and lets a test wait until a fetch has begun."""

    def __init__(self, length, size=1):
        self.length, self.size = length, size
        self.fetched = self.passes = 0
        self.threads = set()
        self._changed = threading.Condition()

    def __len__(self):
        return self.length

    def __iter__(self):
        self.passes += 1
        for number in range(self.length):
            self.threads.add(threading.get_ident())
            with self._changed:
                self.fetched += 1
                self._changed.notify_all()
            yield torch.full((self.size,), number)

    def wait_for(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: self.fetched >= count, PATIENCE)


class Gated:
    """Yields one number for each time the test opens the gate."""

    def __init__(self, length):
        self.length = length
        self._gate = threading.Semaphore(0)
        self._arrivals = threading.Semaphore(0)

    def __iter__(self):
        for number in range(self.length):
            self._arrivals.release()
            assert self._gate.acquire(timeout=PATIENCE)
            yield number

    def open(self, times=1):
        self._gate.release(times)

    def wait_until_reached(self, times=1):
        for _ in range(times):
            assert self._arrivals.acquire(timeout=PATIENCE)


class Numbers(Dataset):
    """Sample `i` is `i`. From `stuck_from` on, a sample never comes."""

    def __init__(self, length, stuck_from=None):
        self.length, self.stuck_from = length, stuck_from
        self.stuck = None if stuck_from is None else multiprocessing.Semaphore(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.stuck_from is not None and index >= self.stuck_from:
            self.stuck.release()
            threading.Event().wait()
        return index


def numbers(length, workers=0, stuck_from=None, **settings):
    return DataLoader(Numbers(length, stuck_from), num_workers=workers, **settings)


def refilled(count, size=4):
    buffer = torch.empty(size)
    for number in range(count):
        yield buffer.fill_(number)


async def turns(count=5):
    """Let the other tasks run until they wait."""
    for _ in range(count):
        await asyncio.sleep(0)


def start_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        **{"cwd": ROOT} | options,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(*arguments, timeout=100, **options):
    """Return what a Python process printed, once it has succeeded."""
    with start_python(*arguments, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, output + errors
    return output


def script(source):
    return "-c", textwrap.dedent(source)
