"""Save, restore and seed random number generators."""

import base64
import contextlib
import copy
import hashlib
import pickle
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..._sync.overlap import announce

SEEDS = "seeds the global generators"
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


GLOBALS: dict[str, Any] = {"torch": torch.default_generator, "random": random, "numpy": np.random}


def save(generators: dict[str, Any] = GLOBALS) -> dict[str, Any]:
    return {name: _get(generator) for name, generator in generators.items()}


def load(generators: dict[str, Any], states: dict[str, Any]) -> None:
    """Restore those generators that have a state there."""
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, torch.Generator):
            raw = zlib.decompress(base64.b64decode(state)) if isinstance(state, str) else state
            generator.set_state(torch.frombuffer(bytearray(raw), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        else:
            generator.set_state(state)


def check(generators: dict[str, Any], states: dict[str, Any]) -> None:
    """Raise if the states do not fit, and change nothing."""
    stand_ins = {id(random): random.Random(), id(np.random): np.random.RandomState()}
    load({k: stand_ins.get(id(v)) or copy.deepcopy(v) for k, v in generators.items()}, states)


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Name the global generators that were used between two calls of `save`."""

    def comparable(state: Any) -> Any:
        return pickle.dumps(state) if isinstance(state, dict) else state  # NumPy's has an array

    return [name for name in after if comparable(after[name]) != comparable(before[name])]


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False)


def plain(state: Any) -> Any:
    """Return states as lists and numbers, which `torch.load` takes with its defaults."""
    if isinstance(state, bytes):  # torch's, which is half zeros
        return base64.b64encode(zlib.compress(state, 1)).decode()
    if isinstance(state, np.ndarray):
        return state.tolist()
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        is_flat = {int}.issuperset(map(type, state))
        return list(state) if is_flat else [plain(value) for value in state]
    return state


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    saved = save()
    try:
        yield
    finally:
        load(GLOBALS, saved)


class Apart:
    """Global generators of some code's own: they are swapped in for each `with`, and out again."""

    def __init__(self, states: dict[str, Any] | None = None) -> None:
        self.states = states  # with None, the code starts from the trainer's
        self._trainers: dict[str, Any] | None = None

    def __enter__(self) -> bool:
        """Return False if the user wants this thread beside the step, so nothing can be swapped."""
        if not announce(SEEDS):
            return False
        self._trainers = save()
        if self.states is not None:
            load(GLOBALS, self.states)
        return True

    def __exit__(self, *_: object) -> None:
        trainers, self._trainers = self._trainers, None
        if trainers is not None:
            self.states = save()
            load(GLOBALS, trainers)


def mix(*parts: object) -> int:
    """Return 63 bits that depend on all the parts, the same in every process and release."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def seed_globals(key: int, position: int) -> None:
    """Seed for one sample. `torch.manual_seed` would take twenty times as long."""
    seed = (key + position * 0x9E3779B1) & 0xFFFFFFFF  # torch ignores higher bits
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed ^ 0x5BD1E995)  # under one seed, it would give torch's very bits
    random.seed(key + (position << 64))


def seed_worker(base_seed: int, worker: int) -> None:
    """Seed as PyTorch's workers do."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def draw_base_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
