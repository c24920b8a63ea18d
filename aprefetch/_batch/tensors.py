"""Convert, measure and copy single leaves."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private.tensors import coo_parts

SMALL = 64 * 2**10  # tensors under this many bytes are packed together

# Unlike ctypes.memmove, this keeps the GIL, which can take 5 ms to get back beside a busy thread.
short_memmove = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
)(ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0)

_WIDEST = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}  # the itemsizes that torch has, by NumPy kind
_STRIDED = torch.strided
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}


def is_numeric(array: np.ndarray[Any, Any]) -> bool:
    """Tell whether a tensor can hold everything in this array."""
    fits = 0 < array.itemsize <= _WIDEST.get(array.dtype.kind, 0)
    return fits and not hasattr(array, "mask")


def as_tensor(leaf: Any) -> Tensor:
    """Return a leaf as a tensor, sharing an array's memory where torch can."""
    if isinstance(leaf, Tensor):
        return leaf
    array = np.asarray(leaf)
    native = np.dtype(f"{array.dtype.kind}{array.itemsize}")
    if not (
        array.dtype.isnative
        and array.flags.writeable
        and array.flags.aligned
        and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    ):
        array = np.array(array, dtype=native, order="K")
    return tensor_over(array.view(native))


def tensor_over(array: np.ndarray[Any, Any]) -> Tensor:
    """Return a tensor over an array, whose memory lasts as long as the tensor's storage.

    Sending a tensor to another process swaps its storage's memory, under any NumPy view of it.
    """
    tensor = torch.from_numpy(array)
    vars(tensor.untyped_storage())["_aprefetch_owner"] = array
    return tensor


def lasting_empty_like(tensor: Tensor) -> Tensor:
    """Do as `empty_like`, in such memory."""
    memory = torch.empty(
        tensor.nbytes, dtype=torch.uint8, device="cpu"
    )  # aligned, as NumPy's is not
    stride = torch.empty_like(tensor, device="meta").stride()
    storage = tensor_over(memory.numpy()).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, tensor.shape, stride)


def is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor is no more than a dtype, a shape and strides over memory."""
    return (
        type(tensor) is Tensor
        and tensor.layout is _STRIDED
        and not (tensor.requires_grad or tensor.is_nested or tensor.dtype in _QUANTIZED)
    )


def is_dense(tensor: Tensor) -> bool:
    """Tell whether a plain tensor's values are exactly the `nbytes` at its `data_ptr()`."""
    # Lazy conjugation needs a complex dtype. Lazy negation comes from it with a stride of 2.
    if tensor.dtype.is_complex and (tensor.is_conj() or tensor.is_neg()):
        return False
    if tensor.is_contiguous():
        return tensor.nbytes > 8 or not tensor.is_neg()
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def undress(tensor: Tensor) -> Tensor:
    """Return the plain tensor under a subclass that only adds attributes, else the tensor."""
    cls = type(tensor)
    if cls is Tensor or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    return tensor.as_subclass(Tensor)


def dress_like(model: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the inverse of `undress`, holding no reference to the model's memory."""
    cls, state = type(model), dict(vars(model))

    def dress(tensor: Tensor) -> Tensor:
        if type(tensor) is not cls:
            tensor = tensor.as_subclass(cls)
            vars(tensor).update(state)
        return tensor

    return dress


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return ordinary tensors that between them cover all of a tensor's memory."""
    if is_plain(tensor):
        return [tensor]
    tensor = undress(tensor).detach()
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, Tensor) for part in dense_parts(each)]
    if tensor.layout is torch.sparse_coo:
        return coo_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.is_quantized:
        bytes_view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return [bytes_view.set_(tensor.untyped_storage())]
    return [tensor]


def count_bytes(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        if tensor.layout is _STRIDED:
            total += tensor.nbytes
        else:
            total += sum(part.numel() * part.itemsize for part in dense_parts(tensor))
    return total


def host_copy(tensor: Tensor, empty_like: Callable[[Tensor], Tensor] = torch.empty_like) -> Tensor:
    """Copy a plain CPU tensor into dense memory, keeping the order of its dimensions."""
    target = empty_like(tensor)
    if not is_dense(tensor):
        return target.copy_(tensor)
    # copy_ would start a team of OpenMP threads, which then spin on the training step's cores.
    memmove = short_memmove if tensor.nbytes < SMALL else ctypes.memmove
    memmove(target.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return target


def copy_leaf(leaf: Any) -> Any:
    """Copy a tensor or array where it is, keeping its class, attributes and memory format."""
    if isinstance(leaf, np.ndarray):
        return np.array(leaf, order="K")
    bare = undress(leaf)
    if not (bare.is_cpu and is_plain(bare)):
        copied = bare.clone()
    elif bare.is_shared():  # sending that on swaps nothing, so views of it stay valid
        copied = host_copy(bare, lasting_empty_like)
    else:
        copied = host_copy(bare) if bare.nbytes >= SMALL else bare.clone()
    return copied if bare is leaf else dress_like(leaf)(copied)
