"""Workers are watched from the moment they start, however they are started."""

import asyncio
import multiprocessing
import os
import signal
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import aprefetch
from aprefetch import Stalled, stream

from ..helpers import PATIENCE, collect, numbers, script, start_python, values

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")]


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(started, _):
    started.set()
    threading.Event().wait()


@pytest.mark.parametrize("has_pidfd", [True, False])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_worker_that_dies_as_it_starts_is_reported(kind, has_pidfd, monkeypatch):
    if not has_pidfd:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    with pytest.raises(RuntimeError, match="signal 9"):
        list(stream(kind(range(8), num_workers=1, worker_init_fn=die), "cpu"))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_worker_that_hangs_as_it_starts_is_ended(kind):
    started = multiprocessing.Event()
    loader = kind(range(8), num_workers=1, worker_init_fn=partial(hang, started))
    with stream(loader, "cpu", timeout=0.01) as batches:
        with pytest.raises(Stalled):
            next(iterator := iter(batches))
        assert started.wait(PATIENCE)
    assert not multiprocessing.active_children()
    del iterator


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_exit_with_a_killed_parent_under_any_start_method(method):
    code = f"""
    import threading, aprefetch
    from tests.helpers import numbers
    loader = numbers(99, workers=1, multiprocessing_context="{method}")
    print(next(iterator := iter(aprefetch.stream(loader, "cpu"))), flush=True)
    threading.Event().wait()
    """
    with start_python(*script(code)) as process:
        assert process.stdout.readline()
        process.kill()
        process.communicate(timeout=PATIENCE)  # the workers hold its pipes until they exit


@pytest.mark.parametrize(
    "draw", [lambda: torch.empty(10**6).normal_(), lambda: np.random.rand(10**6)]
)
@pytest.mark.fork
async def test_a_worker_does_not_inherit_the_lock_of_another_tasks_random_op(draw):
    async def keep_drawing():
        while True:
            draw()
            await asyncio.sleep(0)

    drawing = asyncio.create_task(keep_drawing())
    for loader in (numbers(2, workers=1), aprefetch.DataLoader(range(2), num_workers=1)) * 2:
        assert values(await collect(stream(loader, "cpu", timeout=PATIENCE))) == [0, 1]
    drawing.cancel()
