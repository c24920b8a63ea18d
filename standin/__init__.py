"""Probes into the stand-in CUDA runtime, for a process started by `python -m standin`."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

RUNTIME = "libcudart.so.13"
ACTIVE = "standin-cuda" in os.environ.get("LD_PRELOAD", "")


class Call(NamedTuple):
    name: str  # the CUDA function, or "kernel"
    thread: int  # as threading.get_native_id() gives it
    stream: str  # "cuda:1/0" is the default stream of device 1
    nbytes: int
    detail: str  # a copy's direction ("pinned>device"); whether a wait "sleeps" or "spins"


def races() -> list[str]:
    """Return the races seen since the last call. Synchronise the devices first."""
    return sorted(set(_runtime().standin_races().decode().splitlines()))


def calls_in_forks() -> int:
    """Count the CUDA calls that forked children have made, and failed, since the last call."""
    return _runtime().standin_calls_in_forks()


def contexts() -> list[int]:
    """Return the devices on which this process has made a CUDA context."""
    return [device for device in range(4) if _runtime().standin_has_context(device)]


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Yield a list that holds the block's CUDA calls, from all threads, once the block ends."""
    calls: list[Call] = []
    _runtime().standin_set_tracing(1)
    try:
        yield calls
    finally:
        _runtime().standin_set_tracing(0)
        for line in _runtime().standin_trace().decode().splitlines():
            name, thread, stream, nbytes, detail = line.split("\t")
            calls.append(Call(name, int(thread), stream, int(nbytes), detail))


def kernel(tensor: Any, *, seconds: float = 0.0, writes: bool = False) -> None:
    """Act as a kernel on the current stream that reads (or writes) a dense tensor for a while."""
    import torch

    _runtime().standin_kernel(
        ctypes.c_void_p(torch.cuda.current_stream(tensor.device).cuda_stream),
        tensor.device.index,
        ctypes.c_double(seconds),
        ctypes.c_void_p(tensor.data_ptr()),
        ctypes.c_size_t(tensor.nbytes),
        writes,
    )


def configure(
    *, bandwidth: float = 0.0, memory: int = 8 << 30, registering_fails: bool = False
) -> None:
    """Set host-device bytes per second (0: copies take no time) and each device's memory.

    With `registering_fails`, `cudaHostRegister` fails and leaves its error pending on the thread.
    """
    _runtime().standin_configure(
        ctypes.c_double(bandwidth), ctypes.c_size_t(memory), registering_fails
    )


@functools.cache
def _runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(RUNTIME)
    library.standin_races.restype = library.standin_trace.restype = ctypes.c_char_p
    return library
