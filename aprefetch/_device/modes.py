"""Carry the settings that PyTorch keeps per thread from the consumer's thread to one of ours."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch

from .._torch_private.tensors import default_device, default_device_set
from .mover import Mover, ThreadSetup

_AUTOCAST_DEVICES = [k for k in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(k)]


class Modes(NamedTuple):
    """One thread's grad mode, inference mode, autocast, default device, GPU and CUDA stream."""

    grad: bool
    inference: bool
    autocasts: tuple[tuple[str, torch.dtype, bool], ...]
    default_device: Any
    set_up: ThreadSetup

    @classmethod
    def current(cls, mover: Mover) -> Self:
        autocasts = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_cache_enabled())
            for kind in _AUTOCAST_DEVICES
            if torch.is_autocast_enabled(kind)
        )
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(grad, inference, autocasts, default_device(), mover.thread_setup())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self.set_up()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))  # first: it sets grad mode
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(default_device_set(self.default_device))
            for kind, dtype, caches in self.autocasts:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=caches))
            yield


@contextlib.contextmanager
def autocast_off() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
