"""A signal handler may run at any line of the consumer's path: it may raise, or call back in."""

import contextlib
import itertools
import linecache
import signal
import sys
import warnings

import anyio
import pytest

import aprefetch
from aprefetch import fan_out, stream

from ..helpers import PATIENCE, script, start_python, wait_until_clean

PACKAGE = aprefetch.__path__[0]
LENGTH = 3
pytestmark = pytest.mark.timeout(600)


class Source:
    at = 0

    def __len__(self):
        return LENGTH

    def __iter__(self):
        for self.at in range(1, LENGTH + 1):
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Interrupt(BaseException):
    pass


def interrupt():
    raise Interrupt


@contextlib.contextmanager
def handler_at(line, handler):
    """Call `handler` before this thread's `line`-th line in the package. Yields whether it did."""
    lines, fired = itertools.count(), []

    def trace(frame, event, _):
        if fired or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # CPython looks for signals neither as it leaves a `with` block nor before a `try`.
        if event == "line" and not is_unguarded(frame) and next(lines) == line:
            fired.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            handler()
        return trace

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # a finalizer may be hit
    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(None)
        sys.unraisablehook = hook


def is_unguarded(frame):
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    entered = text.startswith("with ") and frame.f_lasti > first_instruction(frame)
    return entered or text == "try:"


def first_instruction(frame):
    return min(start for start, _, line in frame.f_code.co_lines() if line == frame.f_lineno)


SAVED = {"checkpoint": True, "restart": True}
SHAPES = {
    "thread": lambda: stream(Source(), "cpu", depth=1, **SAVED),
    "transfer": lambda: stream(Source(), "cpu", transform=int, **SAVED),
    "inline": lambda: stream(Source(), "cpu", depth=0, **SAVED),
    "lockstep": lambda: fan_out(Source(), ["cpu"] * 2, mode="broadcast", **SAVED),
}


def read(handle):
    if isinstance(handle, aprefetch.FanOut):
        return (left for left, _ in handle.lockstep())
    return iter(handle)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_an_exception_at_any_line_leaves_no_thread_and_no_stuck_pass(shape):
    for line in itertools.count():
        handle = SHAPES[shape]()
        with contextlib.suppress(Interrupt), handler_at(line, interrupt) as fired:
            next(read(handle))
            list(read(handle))
            handle.close()
        if not fired:
            break
        assert list(read(handle)) == [1, 2, 3], fired
        handle.close()
        wait_until_clean()
    assert line > 300


@pytest.mark.slow
@pytest.mark.parametrize("transform", [None, int])
def test_an_iterator_goes_on_after_an_exception_at_any_line(transform):
    for line in itertools.count():
        with stream(range(9), "cpu", depth=1, transform=transform, timeout=PATIENCE) as batches:
            iterator, seen = iter(batches), []
            with contextlib.suppress(Interrupt), handler_at(line, interrupt) as fired:
                seen.extend(itertools.islice(iterator, 3))
            seen.extend(iterator)
        # As with any iterator, the batch that was being returned may go with the exception.
        assert seen == sorted(set(seen)) and len(seen) >= 8, fired
        if not fired:
            break
    assert line > 100


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_handler_may_save_or_ask_at_any_line(shape):
    def look():
        states.append((len(seen), handle.state_dict()))
        str((handle[0] if shape == "lockstep" else handle).stats())

    for line in itertools.count():
        seen, states = [], []
        with SHAPES[shape]() as handle, handler_at(line, look) as fired:
            seen.extend(read(handle))
        if not fired:
            break
        assert seen == [1, 2, 3], fired
        ((count, state),) = states
        assert state["source"]["at"] in (count, count + 1), fired


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_handler_may_close_at_any_line(shape):
    for line in itertools.count():
        handle, seen = SHAPES[shape](), []
        with (
            contextlib.suppress(anyio.ClosedResourceError),
            warnings.catch_warnings(action="ignore"),
            handler_at(line, handle.close) as fired,
        ):
            seen.extend(read(handle))
            assert seen == [1, 2, 3], fired
        if not fired:
            break
        assert seen == [1, 2, 3][: len(seen)], fired
        wait_until_clean()


@pytest.mark.slow
def test_the_exit_hook_leaves_terminate_alone():
    code = """
    import atexit, ctypes, threading
    atexit.register(lambda: ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev())  # runs after ours
    import aprefetch

    def stuck():
        yield 0
        threading.Event().wait()

    next(iterator := iter(aprefetch.stream(stuck(), "cpu")))
    """
    with start_python(*script(code)) as process:
        process.communicate(timeout=60)
    assert process.returncode == -signal.SIGABRT
