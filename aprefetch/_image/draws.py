"""Give a trial generators of its own, since other threads may be drawing from the process's."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_DRAWS = (
    *(torch.rand, torch.randint, torch.randperm, torch.randn, torch.bernoulli, torch.multinomial),
    *(torch.Tensor.uniform_, torch.Tensor.random_, torch.Tensor.normal_, torch.Tensor.bernoulli_),
)


class OwnDraws(TorchFunctionMode):
    """Seeded generators for the known steps, in this thread alone."""

    def __init__(self, seed: int) -> None:
        self._torch, self._python = torch.Generator().manual_seed(seed), random.Random(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = {"generator": self._torch} if func in _DRAWS else {}
        return func(*args, **(kwargs or {}) | own)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        timm = (
            vars(sys.modules["timm.data.transforms"])
            if "timm.data.transforms" in sys.modules
            else {}
        )
        usual = timm.get("random", random)
        try:
            timm["random"] = _RandomByThread(self._python, usual)
            with self:
                yield
        finally:
            timm["random"] = usual

    def states(self) -> tuple[Any, ...]:
        return self._torch.get_state().numpy().tobytes(), self._python.getstate()


class _RandomByThread:
    """Stands for the `random` module, which timm's steps draw from."""

    def __init__(self, own: random.Random, usual: Any) -> None:
        self._own, self._usual, self._thread = own, usual, threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        is_ours = threading.current_thread() is self._thread
        return getattr(self._own if is_ours else self._usual, name)
