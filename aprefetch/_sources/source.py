"""What a pipeline needs to know of a user's source, and to do with it."""

import contextlib
import copy
import inspect
from collections.abc import AsyncIterator, Iterator, Sized
from typing import Any, NamedTuple

from .._sync.overlap import Trust
from .._sync.threads import Jobs
from .reader import AsyncReader, Reader
from .restart import GOES_ON, restart_of
from .traits import is_collection, is_indexed, is_sync, parts_of
from .turns import Owner


class Reading(NamedTuple):
    """Who reads a source, and how."""

    owner: Owner
    jobs: Jobs
    to_gpu: bool  # only CUDA movers that pin get the batches
    trusts: tuple[Trust, Trust]  # in the source and the transform


class Source:
    """Any iterable or async iterable. Subclasses know more about their kind.

    This package's own sources give theirs through the method `__aprefetch_source__`.
    """

    fresh = False  # it never writes to a batch that it has yielded
    is_shared = False  # others fill it, and several may read it
    lends = False  # it may want a batch back, as it was
    packs = False  # its workers use our transport
    keeps_loaded_state = False  # across `set_epoch`
    starts_next_epoch: bool | None = None  # when loaded with a finished one; None is unknown

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_async = not is_sync(value)
        self.restart = restart_of(value)
        self.is_harmless = is_collection(value)  # it runs none of the user's code in this process
        self.is_one_shot = isinstance(value, AsyncIterator if self.is_async else Iterator)

    def before_pass(self) -> None:
        """Called by the consumer, as it asks for an iterator."""

    def reader(self, reading: Reading) -> Reader:
        return (AsyncReader if self.is_async else Reader)(reading.owner)

    def has_work_in_iter(self) -> bool:
        """Tell whether `iter()` may do anything that the program could notice."""
        is_lazy = inspect.isgeneratorfunction(getattr(type(self.value), "__iter__", None))
        is_plain = is_collection(self.value) or is_indexed(self.value)
        return not (is_lazy or is_plain or (self.is_one_shot and self.restart is GOES_ON))

    def may_own_workers(self) -> bool:
        """Tell whether freeing the object might have to wait for a DataLoader's workers."""
        return isinstance(self.value, Iterator)

    def length(self) -> int | None:
        """Return how many batches an epoch has. An iterator's length may be what is left."""
        if isinstance(self.value, Sized) and not self.is_one_shot:
            with contextlib.suppress(TypeError, NotImplementedError):
                return len(self.value)
        return None

    def parts(self) -> list[Any]:
        """Return the objects that may have `set_epoch`."""
        return parts_of(self.value)

    def advice(self) -> str | None:
        """Return how to make it faster, where only this kind of source can tell."""
        return None

    def caution(self) -> str | None:
        """Return advice that holds whichever stage is the slowest."""
        return None

    def findings(self) -> dict[str, Any]:
        """Return the fields of `Stats` that only this kind of source can fill."""
        return {}

    def save(self) -> Any:
        return copy.deepcopy(self.value.state_dict())

    def save_unread(self) -> Any:
        return self.save()

    def save_and_open(self, reader: Reader) -> Any:
        state = self.save()
        reader.open(self.value)
        return state

    def load(self, state: Any) -> None:
        if state is not None:
            self.value.load_state_dict(copy.deepcopy(state))

    def finish_epoch(self) -> bool:
        """Count the epoch of the state just loaded as over. Return False if it cannot be told."""
        return False

    def has_moved_on(self) -> bool:
        """Tell whether a framework has begun a later epoch than the loaded one, behind our back."""
        return False
