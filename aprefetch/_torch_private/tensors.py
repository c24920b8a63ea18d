"""Pytree's registry, sparse tensors, the default device and the profiler's flag."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import SUPPORTED_NODES

# Looked up for every batch, so not behind a call. The flag is true while the profiler runs.
PROFILER_STATE, PROFILER_FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"


def pytree_parts(value: Any) -> tuple[Sequence[Any], Callable[[Iterable[Any]], Any]] | None:
    """Return a registered pytree type's children, and a function that rebuilds it from others."""
    registration = SUPPORTED_NODES.get(type(value))
    if registration is None:
        return None
    children, context = registration.flatten_fn(value)
    return list(children), lambda replaced: registration.unflatten_fn(replaced, context)


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a sparse COO tensor's arrays; the public accessors refuse an uncoalesced one."""
    if tensor.is_coalesced():
        return [tensor.indices(), tensor.values()]
    return [tensor._indices(), tensor._values()]


def default_device() -> tuple[Any, ...]:
    """Return this thread's default device, in a form for `default_device_set`."""
    return tuple(m for m in _get_current_function_mode_stack() if isinstance(m, DeviceContext))


@contextlib.contextmanager
def default_device_set(default: tuple[Any, ...]) -> Iterator[None]:
    # The public ways also write a process-wide variable, which belongs to the consumer.
    with contextlib.ExitStack() as stack:
        for mode in default:
            TorchFunctionMode.__enter__(mode)
            stack.callback(TorchFunctionMode.__exit__, mode, None, None, None)
        yield


def without_leak(rebuild: Any) -> Any:
    """PyTorch keeps each sparse tensor that it unpickles, for a `torch.load` to check."""
    return _rebuild_and_forget if rebuild is torch._utils._rebuild_sparse_tensor else rebuild


def _rebuild_and_forget(*arguments: Any) -> Any:
    utils: Any = torch._utils
    tensor, kept = utils._rebuild_sparse_tensor(*arguments), utils._sparse_tensors_to_validate
    kept[:] = [each for each in kept if each is not tensor]
    return tensor
