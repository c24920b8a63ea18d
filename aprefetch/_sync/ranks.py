"""This process's place among the ranks of a distributed job."""

from typing import Any

import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """Return the rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def gathered(value: Any) -> list[Any]:
    """Return every rank's value. All ranks must call this."""
    values = [value] * place()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
