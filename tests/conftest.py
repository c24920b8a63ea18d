import asyncio
import multiprocessing

import pytest
import torch
import uvloop

from .helpers import our_threads, wait_until_clean

try:
    from hypothesis import settings
except ImportError:  # a GPU machine with no network may lack it; the tests that need it skip
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}

# With no GPU, test_on_standin.py runs these in a process of their own.
collect_ignore = [] if torch.cuda.is_available() else ["cuda"]


@pytest.hookimpl(optionalhook=True)
def pytest_asyncio_loop_factories():
    return LOOPS


@pytest.fixture(params=LOOPS)
def run(request):
    """Runs a coroutine on a new loop of each kind."""

    def run(coroutine):
        with asyncio.Runner(loop_factory=LOOPS[request.param]) as runner:
            return runner.run(coroutine)

    return run


@pytest.fixture(autouse=True)
def start_method(request):
    default = multiprocessing.get_start_method()
    if request.node.get_closest_marker("fork"):
        multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(default, force=True)


@pytest.fixture(autouse=True)
def nothing_is_left():
    threads, children = our_threads(), multiprocessing.active_children()
    yield
    wait_until_clean(but=[*threads, *children])
