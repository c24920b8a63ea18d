"""Choose a slot for each large tensor, and let go of those that are no longer needed."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

from .slots import FREE, RETIRED, SENT, Lease, Slot

_SLACK = 1.25  # the pool's bytes, over the most that have been in use at once
_LOOSEST_FIT = 2
_ALIKE = 16  # times; tensors further apart in size are taken for different parts of a batch
_HEADROOM = 1.5
_PATIENCE = 32  # batches for which an idle slot is kept
_PINNED_PATIENCE = 1024  # registering one again takes up to a second per gigabyte


class SlotPool:
    """The slots that one process writes into. Any thread may use it."""

    def __init__(self, make: Callable[[int], Slot]) -> None:
        self.leases: WeakValueDictionary[int, Lease] = WeakValueDictionary()  # by address
        self._make = make
        self._lock = threading.RLock()
        self._out: list[Slot] = []
        self._idle: dict[int, list[tuple[int, Slot]]] = {}  # by size, with the batch each came back
        self._batch = 0
        self._peak = 0

    def take(self, nbytes: int) -> Lease:
        """Lease an idle slot, or else a new one."""
        with self._lock:
            if (slot := self._reuse(nbytes)) is None:
                self._collect()
                slot = self._reuse(nbytes) or self._grow(_round_up(nbytes))
            self.leases[slot.address] = lease = Lease(slot, nbytes)
            self._out.append(slot)
            return lease

    def end_batch(self) -> None:
        if not (self._out or self._idle):
            return
        with self._lock:
            self._batch += 1
            self._collect()
            for size, idle in list(self._idle.items()):
                patience = _PINNED_PATIENCE if idle[0][1].is_pinned() else _PATIENCE
                for _ in range(sum(self._batch - since > patience for since, _ in idle)):
                    self._retire_oldest(size)
                    self._peak = 0

    def _reuse(self, nbytes: int) -> Slot | None:
        fits = [
            size
            for size, idle in self._idle.items()
            if nbytes <= size and (size <= _LOOSEST_FIT * nbytes or idle[-1][1].is_pinned())
        ]
        return self._pop(min(fits), -1) if fits else None  # the latest, which may still be cached

    def _grow(self, size: int) -> Slot:
        slots = [*self._out, *(slot for idle in self._idle.values() for _, slot in idle)]
        pinned = [slot.size for slot in slots if slot.is_pinned()]
        if alike := {each for each in pinned if size / _ALIKE <= each <= size * _ALIKE} - {size}:
            # Sizes vary, and registering is slow: make a slot that the later batches fit too.
            size = max(alike) if max(alike) > size else _round_up(int(size * _HEADROOM))
        in_use = size + sum(slot.size for slot in self._out)
        self._peak = max(self._peak, in_use)
        while in_use + sum(s * len(idle) for s, idle in self._idle.items()) > _SLACK * self._peak:
            self._retire_oldest(min(self._idle, key=lambda s: self._idle[s][0][0]))
        return self._make(size)

    def _collect(self) -> None:
        self._peak = max(self._peak, sum(slot.size for slot in self._out))
        out, self._out = self._out, []
        for slot in out:
            slot.close_descriptor_once_mapped()
            if slot.leased or (state := slot.state) == SENT:
                self._out.append(slot)
            elif state == FREE:
                self._idle.setdefault(slot.size, []).append((self._batch, slot))

    def _retire_oldest(self, size: int) -> None:
        self._pop(size, 0).state = RETIRED  # which tells the receiver to unmap it too

    def _pop(self, size: int, position: int) -> Slot:
        _, slot = self._idle[size].pop(position)
        if not self._idle[size]:
            del self._idle[size]
        return slot


def _round_up(nbytes: int) -> int:
    """Leave up to a sixteenth spare, so that batches of nearly one size share their slots."""
    step = max(1 << max(nbytes.bit_length() - 5, 0), 4096)
    return -(-nbytes // step) * step
