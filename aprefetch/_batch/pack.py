"""Lay small tensors out in one flat buffer per dtype, and cut such buffers up again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .tensors import short_memmove

# cuBLAS and Inductor choose other kernels for less aligned inputs, which would change results.
_ALIGNMENT = 16

Buffers = dict[torch.dtype, Tensor]


class _Block(NamedTuple):
    """One tensor, or several that lie end to end along dimension 0 and are cut in one call."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    members: list[int]
    rows: list[int]  # of each member; empty for a lone tensor


class Packing:
    """Where each of some dense plain tensors, known by their indices, lies in the buffers."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        groups: dict[Any, list[int]] = {}
        for index, tensor in tensors.items():
            nbytes = tensor.nbytes
            stackable = nbytes and not nbytes % _ALIGNMENT and tensor.is_contiguous()
            if stackable and (shape := tuple(tensor.shape)):
                groups.setdefault((tensor.dtype, shape[1:], tensor.stride()), []).append(index)
            else:
                groups[index] = [index]

        self.sizes: dict[torch.dtype, int] = {}
        self._blocks: list[_Block] = []
        for members in groups.values():
            first = tensors[members[0]]
            dtype, shape, size, rows = first.dtype, tuple(first.shape), first.numel(), []
            if len(members) > 1:
                rows = [tensors[index].shape[0] for index in members]
                size = size // shape[0] * sum(rows)
                shape = (sum(rows), *shape[1:])
            # A dimension of size 1 may have any stride, so that of the rows is worked out.
            stride = (size // shape[0], *first.stride()[1:]) if rows else first.stride()
            offset = self.sizes.get(dtype, 0)
            self._blocks.append(_Block(dtype, offset, shape, stride, members, rows))
            self.sizes[dtype] = offset + size + -size % (_ALIGNMENT // dtype.itemsize)

    def allocate(self, device: torch.device | str = "cpu", *, pin: bool = False) -> Buffers:
        return {
            dtype: torch.empty(size, dtype=dtype, device=device, pin_memory=pin)
            for dtype, size in self.sizes.items()
        }

    def fill(self, buffers: Buffers, tensors: Mapping[int, Tensor]) -> None:
        """Copy CPU tensors into CPU buffers."""
        for block in self._blocks:
            address = buffers[block.dtype].data_ptr() + block.offset * block.dtype.itemsize
            for index in block.members:
                tensor = tensors[index]
                nbytes = tensor.nbytes
                short_memmove(address, tensor.data_ptr(), nbytes)
                address += nbytes

    def unpack(self, buffers: Buffers) -> dict[int, Tensor]:
        """Return the tensors in the buffers.

        They share storage but not a version counter, so changing one in place cannot break
        `backward()` through another.
        """
        tensors: dict[int, Tensor] = {}
        for block in self._blocks:
            view = buffers[block.dtype].as_strided(block.shape, block.stride, block.offset)
            pieces = view.unsafe_split_with_sizes(block.rows) if block.rows else [view.data]
            tensors.update(zip(block.members, pieces, strict=True))
        return tensors
