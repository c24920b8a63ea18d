"""Cut a batch into rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import dress_like, undress
from .tree import Flat, Node, Opaque, Spec, build


class Cutter:
    """Walks a batch once, and builds one like it for each pick of rows."""

    def __init__(
        self,
        flat: Flat,
        rows: int,
        picks: Sequence[int | slice],
        cut_tensor: Callable[[Tensor], list[Any]],
        cut_sequence: Callable[[Node, str], list[Any] | None],
    ) -> None:
        self._leaves = flat.leaves
        self._rows = rows
        self._picks = picks
        self._cut_tensor = cut_tensor
        self._cut_sequence = cut_sequence
        self._pieces: dict[int, list[Any]] = {}
        self.found_rows = False

    def cut_object(self, value: Any, path: str, expected: str) -> list[Any]:
        if isinstance(value, np.ndarray) and value.shape[:1] == (self._rows,):  # names, say
            self.found_rows = True
            return [value[pick] for pick in self._picks]
        return [value] * len(self._picks)

    def cut(self, spec: Spec, path: str, expected: str) -> list[Any]:
        if isinstance(spec, int):
            tensor = self._leaves[spec]
            if tensor.dim():
                check_rows(tensor.size(0), self._rows, path, expected)
                self.found_rows = True
            if spec not in self._pieces:
                self._pieces[spec] = self._cut_tensor(tensor)
            return self._pieces[spec]
        if isinstance(spec, Opaque):
            return self.cut_object(spec.value, path, expected)
        if (pieces := self._cut_sequence(spec, path)) is not None:
            self.found_rows = True
            return pieces
        whole = build(spec, self._leaves) if spec.moves_itself else None
        batch_size = getattr(whole, "batch_size", None)
        if whole is not None and isinstance(batch_size, torch.Size) and batch_size:  # a TensorDict
            check_rows(batch_size[0], self._rows, path, expected)
            self.found_rows = True
            return [whole[p].clone() if isinstance(p, int) else whole[p] for p in self._picks]
        columns = [
            self.cut(child, path + spec.step(position), expected)
            for position, child in enumerate(spec.children)
        ]
        return [spec.build([column[i] for column in columns]) for i in range(len(self._picks))]


def is_flat_sequence(node: Node) -> bool:
    return node.keys is None and all(isinstance(child, Opaque) for child in node.children)


def check_rows(found: int, rows: int, path: str, expected: str) -> None:
    if found != rows:
        raise ValueError(f"{path} has {found} rows, but {expected}")


def rows_of(tensor: Tensor, pick: int | slice) -> Tensor:
    bare = undress(tensor)
    if bare is not tensor and vars(tensor):  # its own indexing knows which metadata is whose
        own = tensor[pick]
        if type(own) is type(tensor) and vars(own).keys() >= vars(tensor).keys():
            return own
    if isinstance(pick, int):
        rows = bare[pick]
    elif bare.is_nested:
        rows = torch.nested.as_nested_tensor(list(bare.unbind()[pick]), layout=bare.layout)
    elif bare.layout is torch.strided:
        rows = bare[pick]
    else:
        rows = bare.to_sparse_coo().narrow_copy(0, pick.start, pick.stop - pick.start)
        rows = rows if bare.is_sparse else rows.to_sparse(layout=bare.layout)
    return rows if bare is tensor else dress_like(tensor)(rows)
