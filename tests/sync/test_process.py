"""Exit, Ctrl-C, a killed parent and fork, each in a real process."""

import signal

import psutil
import pytest

from ..helpers import PATIENCE, run_python, script, start_python

pytestmark = pytest.mark.slow

STUCK = """
    import asyncio, sys, threading, torch, aprefetch
    inside = threading.Event()

    def blocked():
        yield 0
        inside.set()
        threading.Event().wait()

    def in_torch():
        yield 0
        x = torch.ones(200, 200)
        inside.set()
        while True:
            x @ x

    kept = [iter(aprefetch.stream(source(), "cpu")) for source in (blocked, in_torch)]
    for iterator in kept:
        next(iterator)
        inside.wait()
        inside.clear()
"""


def test_the_process_exits_cleanly_with_sources_stuck_even_inside_torch():
    with start_python(*script(STUCK + "    sys.exit(7)")) as process:
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 7


@pytest.mark.parametrize("wait", ["next(kept[0])", "aprefetch.run(main())"])
def test_one_ctrl_c_ends_the_process(wait):
    main = f"""
    async def main():
        async with aprefetch.stream(blocked(), "cpu") as batches:
            async for _ in batches:
                print(flush=True)
    if "next" in "{wait}":
        print(flush=True)
    {wait}
    """
    default_handler = "    import signal; signal.signal(2, signal.default_int_handler)\n"
    with start_python(*script(default_handler + STUCK + main)) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT
    assert errors.strip().endswith("KeyboardInterrupt")


def test_workers_exit_when_the_parent_is_killed_even_if_stuck():
    code = """
    import multiprocessing, threading, aprefetch
    from tests.helpers import numbers
    loader = numbers(9, workers=2, stuck_from=1)
    iterator = iter(aprefetch.stream(loader, "cpu"))
    next(iterator)
    loader.dataset.stuck.acquire()
    loader.dataset.stuck.acquire()
    print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
    threading.Event().wait()
    """
    with start_python(*script(code)) as process:
        workers = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        assert len(workers) == 2
        process.kill()
        try:
            process.communicate(timeout=PATIENCE)  # the workers hold its pipes until they exit
        except BaseException:
            for worker in workers:
                worker.kill()
            raise


def test_a_forked_child_neither_hangs_nor_disturbs_the_parent():
    code = """
    import gc, os, sys, anyio, aprefetch
    from tests.helpers import numbers, values
    loader = numbers(40, workers=2, multiprocessing_context="fork")  # a fork server has one client
    batches = aprefetch.stream(loader, "cpu", transform=int)
    iterator = iter(batches)
    seen = [next(iterator)]
    if not (child := os.fork()):
        try:
            next(iterator)
        except anyio.ClosedResourceError:
            print("child:", list(batches) == list(range(40)), flush=True)
        del iterator, batches
        gc.collect()
        sys.exit()
    status = os.waitpid(child, 0)[1]
    print("parent:", status, seen + list(iterator) == list(range(40)))
    """
    assert run_python(*script(code)) == "child: True\nparent: 0 True\n"
