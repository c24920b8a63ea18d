"""The states of the global random generators, which all threads share."""

import contextlib
import ctypes
import functools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._torch_private.dispatch import DRAWS

NUMPY_DRAWS = "draws from NumPy's global generator"
RANDOM_DRAWS = "draws from the global generator of `random`"

_patching = threading.RLock()
_listeners: set[object] = set()


def fingerprints() -> dict[str, object]:
    """Return a value for each generator that any use of it changes, by the words for that use."""
    return {
        DRAWS: torch.default_generator.get_state().numpy().tobytes(),
        NUMPY_DRAWS: _comparable(np.random.get_state(legacy=False)),
        RANDOM_DRAWS: random.getstate(),
    }


def mark() -> object:
    """Return a value that draws change, at a tenth of the cost. It misses NumPy's spare normal."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_usual = type(bits) is np.random.MT19937  # whose state is 624 words and a position
    numpys = ctypes.string_at(bits.ctypes.state_address, 2500) if is_usual else repr(bits.state)
    return numpys, random.getstate(), torch.default_generator.get_state().numpy().tobytes()


@contextlib.contextmanager
def hearing_restores(hear: Callable[[str], object]) -> Iterator[None]:
    """Have `hear` called before a state is put back, which leaves no trace in the fingerprints."""
    token, setters = (
        object(),
        ((random, "setstate", RANDOM_DRAWS), (np.random, "set_state", NUMPY_DRAWS)),
    )
    with _patching:
        for module, name, use in () if _listeners else setters:
            setattr(module, name, _heard(getattr(module, name), functools.partial(hear, use)))
        _listeners.add(token)
    try:
        yield
    finally:
        with _patching:
            _listeners.discard(token)
            for module, name, _ in () if _listeners else setters:
                setattr(module, name, getattr(setter := getattr(module, name), "plain", setter))


def reset_in_forked_child() -> None:
    global _patching
    _patching = threading.RLock()


def _heard(setter: Callable[..., None], hear: Callable[[], object]) -> Callable[..., None]:
    def heard(*args: Any, **kwargs: Any) -> None:
        hear()
        setter(*args, **kwargs)

    vars(heard)["plain"] = setter
    return heard


def used_since(before: dict[str, object]) -> list[str]:
    return [use for use, state in fingerprints().items() if state != before[use]]


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
