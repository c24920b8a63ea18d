"""`packed`: our transport, carried through a PyTorch DataLoader by its collate function.

The worker's collate function returns an `Envelope`, which unpickles as the batch itself. So
PyTorch still runs the workers and their queues, and its consumer never sees the difference.
"""

import multiprocessing
import secrets
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary, finalize

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate, get_worker_info

from .. import _checks
from .._sync import process
from .._torch_private.collate import pin_batch
from .collate import collate_into
from .message import Message
from .receiver import Receiver
from .sender import Sender

_senders: list[tuple[int, Sender]] = []  # this worker's, with its key
_receivers: dict[int, Receiver] = {}  # by the sender's key
_packers: WeakValueDictionary[int, "Packed"] = WeakValueDictionary()
process.child_resets += [_senders.clear, _receivers.clear]


class Packed:
    """A collate function that, in a worker, packs its batch for the trip."""

    def __init__(self, collate_fn: Callable[[Any], Any], *, pins: bool = False) -> None:
        self.__wrapped__ = collate_fn
        self.to_gpu = False  # set while only a CUDA mover gets the batches
        self.pins = pins  # the loader's pinning thread opens the envelopes
        self._key = secrets.randbits(64)
        _packers[self._key] = self

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is None:
            return self.__wrapped__(samples)
        if not _senders:
            process.exit_with_parent()  # or an orphan would wait for ever to flush a full pipe
            _senders.append((secrets.randbits(64), Sender()))
        key, sender = _senders[0]
        batch = collate_into(sender, self.__wrapped__, samples)
        if isinstance(batch, Envelope):  # from a `packed()` further in
            return batch
        # Packed here, where a failure reaches the consumer; in the queue's thread it would hang.
        return Envelope(self._key, key, sender.pid, sender.pack(batch, pins=self.pins))

    def __repr__(self) -> str:
        name = getattr(self.__wrapped__, "__name__", None) or repr(self.__wrapped__)
        return f"aprefetch.packed({'' if self.__wrapped__ is default_collate else name})"


class Envelope:
    """Unpickles as the batch that it holds."""

    def __init__(self, packer: int, sender: int, pid: int, message: Message) -> None:
        self._contents = packer, sender, pid, message

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, self._contents


def _open(packer_key: int, key: int, pid: int, message: Message) -> Any:
    if (receiver := _receivers.get(key)) is None:
        receiver = Receiver(pid)
        for worker in multiprocessing.active_children():  # a dead one sends nothing more
            if worker.pid == pid:
                _receivers[key] = receiver
                finalize(worker, _receivers.pop, key, None)  # it goes with the loader's iterator
    packer = _packers.get(packer_key)
    to_gpu = packer is not None and packer.to_gpu and not message[-1]
    batch = receiver.unpack(message, to_gpu=to_gpu)
    return _AlreadyPinned(batch) if to_gpu and packer is not None and packer.pins else batch


class _AlreadyPinned(TorchFunctionMode):
    """Passes through a loader's pinning thread, which changes some containers, with no copy."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self._batch = batch

    def pin_memory(self) -> Any:
        with self:
            return pin_batch(self._batch)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is Tensor.pin_memory else func(*args, **kwargs or {})


def packed(collate_fn: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """Return a `collate_fn` whose batches cross from a worker in one message and reusable slots.

    `stream` does this by itself; use `packed` for a DataLoader that is read without it. Give the
    result to the loader itself: inside a worker it returns a wrapper, which only the trip to the
    main process opens.
    """
    _checks.sync_function("collate_fn", collate_fn)
    if isinstance(collate_fn, Packed):
        return collate_fn
    return Packed(default_collate if collate_fn is None else collate_fn)
