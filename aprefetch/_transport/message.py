"""What crosses between two processes for one batch. It is plain tuples, which pickle fastest.

A message is `(body, leaves, blocks, hidden)`. `body` is the pickled batch, in which `leaf(i)`
stands for each plain tensor and large array. `blocks` hold their memory, each as bytes or as a
slot's `Place`. `hidden` says that some of it lies where a walk of the batch would not find it.
"""

from typing import Any, TypeAlias

Place: TypeAlias = tuple[int, int, int, int]  # the slot's descriptor, inode and size; bytes used
Block: TypeAlias = bytes | Place
# A block's index, a torch or NumPy dtype, the shape, the strides and the offset. A tensor that has
# its bytes to itself holds them in place of the index.
Leaf: TypeAlias = tuple[int | bytes, Any, tuple[int, ...], tuple[int, ...], int]
Message: TypeAlias = tuple[bytes, list[Leaf], list[Block], bool]


def leaf(index: int) -> Any:
    raise RuntimeError("only a Receiver can unpickle this")
