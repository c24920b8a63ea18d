"""Save, restore and seed random number generators."""

import contextlib
import copy
import hashlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..._sync.overlap import announce

SEEDS = "seeds the global generators"
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def global_generators() -> list[Any]:
    return [torch.default_generator, random, np.random]


def generators_in(holders: Iterable[Any]) -> list[Any]:
    """Return the generators among some objects' attributes."""
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [value for value in values if isinstance(value, GENERATORS)]


def states_of(generators: Iterable[Any]) -> list[Any]:
    return [_get(generator) for generator in generators]


def restore(generators: Iterable[Any], states: Iterable[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        else:
            generator.set_state(state)


def check(generators: list[Any], states: Iterable[Any]) -> None:
    """Raise if the states do not fit, and change nothing."""
    stand_ins = {id(random): random.Random(), id(np.random): np.random.RandomState()}
    restore([stand_ins.get(id(each)) or copy.deepcopy(each) for each in generators], states)


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False)


def plain(state: Any) -> Any:
    """Return states as lists and numbers, which `torch.load` takes with its defaults."""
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
    saved = states_of(global_generators())
    try:
        yield
    finally:
        restore(global_generators(), saved)


class Apart:
    """Global generators of some code's own: they are swapped in for each `with`, and out again."""

    def __init__(self, states: list[Any] | None = None) -> None:
        self.states = states  # with None, the code starts from the trainer's
        self._trainers: list[Any] | None = None

    def __enter__(self) -> bool:
        """Return False if the user wants this thread beside the step, so nothing can be swapped."""
        if not announce(SEEDS):
            return False
        self._trainers = states_of(global_generators())
        if self.states is not None:
            restore(global_generators(), self.states)
        return True

    def __exit__(self, *_: object) -> None:
        trainers, self._trainers = self._trainers, None
        if trainers is not None:
            self.states = states_of(global_generators())
            restore(global_generators(), trainers)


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
