"""Cut a batch into rows."""

import torch
from torch import Tensor

from .tensors import dress_like, undress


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
