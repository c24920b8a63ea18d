"""Turn what a user wrote for a device into one that exists."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

DeviceLike: TypeAlias = str | int | torch.device | None
CPU = torch.device("cpu")
_MOST_DEVICES = 256


def check_device(device: DeviceLike, name: str = "device") -> torch.device | None:
    """Refuse what is no device, without asking whether this machine has it."""
    if device is None:
        return None
    hint = "use 'cpu', 'cuda', 'cuda:1', a GPU's index, a torch.device or None"
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        raise TypeError(f"{name}={device!r} is not a device; {hint}")
    try:
        return torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except RuntimeError:
        raise ValueError(f"{name}={device!r} is not a device; {hint}") from None


def resolve_device(device: DeviceLike, name: str = "device") -> torch.device:
    if (parsed := check_device(device, name)) is None:
        return resolve_device("cuda") if torch.cuda.is_available() else CPU
    # torch.device keeps only the low byte of an index, so the text is what counts.
    written = str(device).rpartition(":")[2]
    index = int(written) if written.isdigit() else None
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
    count = backend.device_count()
    if index is not None and index >= count:
        raise ValueError(
            f"{name}={device!r}, but this machine has {count} {parsed.type.upper()} device(s); "
            f"use '{parsed.type}:0' to '{parsed.type}:{count - 1}'"
        )
    if parsed.type == "cuda" and index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return parsed


def resolve_devices(devices: Sequence[DeviceLike] | str) -> list[torch.device]:
    if devices == "all":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [torch.device("cuda", index) for index in range(count)] or [CPU]
    hint = "use a list such as ['cuda:0', 'cuda:1'], or 'all'"
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise TypeError(f"devices={devices!r} is not a list of devices; {hint}")
    if len(devices) > _MOST_DEVICES:
        raise ValueError(
            f"devices has {len(devices)} entries, and a fan takes at most {_MOST_DEVICES}"
        )
    if not devices:
        raise ValueError(f"devices is empty; {hint}")
    return [resolve_device(device, f"devices[{i}]") for i, device in enumerate(devices)]
