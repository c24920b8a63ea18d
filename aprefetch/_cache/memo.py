"""One memoized function: its keys, and the checks that it is deterministic."""

import asyncio
import functools
import hashlib
import inspect
import numbers
import os
import pickle
import pkgutil
import threading
import time
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import PurePath
from typing import Any

import numpy as np

from .._sync.rngs import mark
from .._sync.run import run_now
from .arena import Arena
from .encoding import are_alike, decode, encode

_EARLY, _RARELY = 3, 1000  # each process computes its first hits again, and then one in so many
_ROUNDS = 12  # of seeing draws in a call and none beside it, which other threads would not pass
_HUSH = 5.0  # seconds at most, since the function may itself be waiting for another caller
_DRAWS = "it draws from a global random generator"


class Memo:
    """The entries of one call of `memoize`."""

    def __init__(self, arena: Arena, function: Callable[..., Any]) -> None:
        self._arena, self._function, self._token = arena, function, os.urandom(16)
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._pid = self._hits = self._doubts = 0
        self._hushed_until = 0.0
        self._refused: tuple[int, str] | None = None  # the arena's start then, and the evidence

    def memoized(self) -> Callable[..., Any]:
        """Return something that pickles, and is seen to be async if it is."""
        memoized = functools.partial(Memo.call if self._is_async else Memo.call_now, self)
        names = "__module__", "__name__", "__qualname__", "__doc__"
        vars(memoized).update(
            {n: getattr(self._function, n) for n in names if hasattr(self._function, n)}
        )
        return memoized

    def call_now(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_now(functools.partial(self.call, *args, **kwargs))

    async def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self._repeat_refusal()
        if self._pid != os.getpid():  # a worker makes its own early checks
            self._pid, self._hits, self._doubts, self._hushed_until = os.getpid(), 0, 0, 0.0
        words = _worded(args), sorted((name, _worded(value)) for name, value in kwargs.items())
        key = hashlib.sha256(self._token + ascii(words).encode()).digest()
        compute = functools.partial(self._function, *args, **kwargs)
        if (kept := self._arena.get(key)) is not None:
            self._hits += 1
            if self._hits <= _EARLY or not self._hits % _RARELY:
                self._compare(kept, await self._result(compute), f"{args!r:.80} gave two results")
            return decode(kept)
        before, value = mark(), await self._result(compute)
        if mark() != before:
            value = decode(_joined(parts := self._encoded(value)))  # the function may reuse it
            await self._judge_draws(compute, _joined(parts))
        if self._arena.has_room():
            self._arena.put(key, self._encoded(value))
        return value

    async def _result(self, compute: Callable[[], Any]) -> Any:
        value = await compute() if self._is_async else compute()
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError(f"{self._name} returned a coroutine; declare it with `async def`")
        return value

    def _encoded(self, value: Any) -> list[Any]:
        try:
            return encode(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"a Cache cannot keep what {self._name} returned: {error}") from error

    def _compare(self, kept: memoryview, value: Any, evidence: str) -> None:
        again = _joined(self._encoded(value))
        if not (bytes(kept) == bytes(again) or are_alike(decode(kept), decode(again))):
            raise self._refusal(evidence)

    async def _judge_draws(self, compute: Callable[[], Any], first: memoryview) -> None:
        """Something drew during a call. Beside other threads or tasks, see whether it recurs.

        Other callers stand still while the first doubt is judged, or their draws would excuse it.
        """
        if not self._is_async and threading.active_count() == 1:
            raise self._refusal(_DRAWS)
        while time.perf_counter() < self._hushed_until:
            await self._pause(0.002)
        self._repeat_refusal()
        self._doubts += 1
        if self._doubts == 1:
            self._hushed_until = time.perf_counter() + _HUSH
            try:
                await self._look_for_draws(compute, first, 3 * _ROUNDS)
            finally:
                self._hushed_until = 0.0
        elif self._doubts <= 16 or not self._doubts % 100:
            await self._look_for_draws(compute, first, 0)

    async def _look_for_draws(
        self, compute: Callable[[], Any], first: memoryview, patience: int
    ) -> None:
        """`patience` is the number of rounds that others' draws may spoil."""
        rounds = 0
        while rounds < _ROUNDS:
            before, since = mark(), time.perf_counter()
            value = await self._result(compute)
            after, seconds = mark(), time.perf_counter() - since
            self._compare(first, value, _DRAWS)
            if after == before:
                return
            await self._pause(seconds)
            rounds, patience = (rounds + 1, patience) if mark() == after else (0, patience - 1)
            if patience < 0:
                return
        raise self._refusal(_DRAWS)

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds) if self._is_async else time.sleep(seconds)

    def _repeat_refusal(self) -> None:
        if self._refused is not None and self._refused[0] == self._arena.header().start:
            raise self._refusal(self._refused[1])

    def _refusal(self, evidence: str) -> RuntimeError:
        """It stands until `clear`, since a retry could pass by luck and hide it."""
        self._refused, self._hits, self._doubts = (self._arena.header().start, evidence), 0, 0
        return RuntimeError(
            f"{self._name} is not deterministic: {evidence}, and a Cache would freeze its result; "
            "memoize only the part before any augmentation, and clear() it when files change"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy of an object may be changed, so it gets its own entries, unless in a worker."""
        function: Any = self._function
        is_shared = get_spawning_popen() is not None or inspect.isfunction(function)
        if inspect.ismethod(function) and not isinstance(function.__self__, type):
            # By its name, a method would be found in the attribute that now holds this memo.
            function = functools.partial(function.__func__, function.__self__)
        elif inspect.isfunction(function) and _under_decorator(name := _path(function)) is function:
            function = name
        token = self._token if is_shared else os.urandom(16)
        return vars(self) | {"_function": function, "_token": token, "_pid": 0, "_refused": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(name := state["_function"], str):
            self._function = _under_decorator(name)


def _path(function: Any) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _under_decorator(path: str) -> Any:
    """Return the function whose name `@cache.memoize` has taken, if it has."""
    try:
        memo = pkgutil.resolve_name(path).args[0]
    except (ImportError, AttributeError, ValueError, IndexError):
        return None
    return memo._function if isinstance(memo, Memo) else None


def _joined(parts: list[Any]) -> memoryview:
    return memoryview(bytearray().join(parts))


def _worded(value: Any) -> Any:
    """Return what tells arguments apart. `1`, `1.0` and `True` are equal, and may give others."""
    kind = type(value).__module__, type(value).__qualname__
    if isinstance(value, tuple):
        return kind, [*map(_worded, value)]
    if isinstance(value, PurePath):
        return kind, str(value)
    if type(value) in (int, str, bytes, bool):
        return value
    if isinstance(value, numbers.Number | str | bytes | np.bool_):
        return kind, pickle.dumps(value)
    raise TypeError(
        "a memoized function takes numbers, strings, bytes, paths and tuples of them, not "
        f"{value!r:.60}; pass it an index or a name"
    )
