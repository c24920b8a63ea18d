"""Turn what a user wrote for a device into one that exists."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

DeviceLike: TypeAlias = str | int | torch.device | None
CPU = torch.device("cpu")


def resolve_device(device: DeviceLike, name: str = "device") -> torch.device:
    if device is None:
        return resolve_device("cuda") if torch.cuda.is_available() else CPU
    hint = "use 'cpu', 'cuda', 'cuda:1', a GPU's index, a torch.device or None"
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        raise TypeError(f"{name}={device!r} is not a device; {hint}")
    try:
        parsed = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except RuntimeError:
        raise ValueError(f"{name}={device!r} is not a device; {hint}") from None
    if parsed.type == "cpu":
        return CPU
    if parsed.type == "meta":
        return parsed

    backend = getattr(torch, parsed.type, None)
    if not (backend and hasattr(backend, "is_available") and backend.is_available()):
        raise ValueError(
            f"{name}={device!r}, but PyTorch finds no {parsed.type.upper()} device here; "
            "use 'cpu', or None to take a GPU only where there is one"
        )
    if parsed.type != "cuda":
        return parsed
    count = torch.cuda.device_count()
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    # torch.device wraps a large index around, so the text is compared too.
    if not 0 <= index < count or (isinstance(device, int) and device != index):
        raise ValueError(
            f"{name}={device!r}, but this machine has {count} CUDA device(s); "
            f"use 'cuda:0' to 'cuda:{count - 1}'"
        )
    return torch.device("cuda", index)


def resolve_devices(devices: Sequence[DeviceLike] | str) -> list[torch.device]:
    if devices == "all":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [torch.device("cuda", index) for index in range(count)] or [CPU]
    hint = "use a list such as ['cuda:0', 'cuda:1'], or 'all'"
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise TypeError(f"devices={devices!r} is not a list of devices; {hint}")
    if not devices:
        raise ValueError(f"devices is empty; {hint}")
    return [resolve_device(device, f"devices[{i}]") for i, device in enumerate(devices)]
