"""Where a source stood after the last batch that was delivered, and how to get back there."""

import copy
import threading
from typing import Any, Literal, NamedTuple, TypeAlias

from torch.utils.data import DataLoader

from .sources import set_epoch

Phase: TypeAlias = Literal["start", "middle", "end"]


class Mark:
    """The source's state after the last batch of one round."""

    __slots__ = ("round", "state")

    def __init__(self, number: int) -> None:
        self.round = number
        self.state: Any = None


class Position(NamedTuple):
    epoch: int = 0
    # At "start" the source has not been read. At "end" `state` belongs to a pass that is over.
    at: Phase = "start"
    state: Any = None

    def for_new_pass(self) -> "Position":
        return self._replace(at="end") if self.at == "middle" else self


def _is_stateful_loader(source: Any) -> bool:
    return isinstance(source, DataLoader) and hasattr(source, "next_iter_state")


class Bookmark:
    """The position at which the current or next pass begins."""

    def __init__(self) -> None:
        self.position = Position()
        self.loaded_epoch = 0
        self.loaded = False  # and no pass has begun since
        self.epoch_was_set = False
        self._initial: list[Any] = []
        self._initial_lock = threading.Lock()

    def initial_state(self, source: Any) -> Any:
        """Return the source's state from before anything here read it."""
        with self._initial_lock:
            if not self._initial:
                if _is_stateful_loader(source):  # it would start workers and draw seeds to answer
                    state = source.next_iter_state
                else:
                    state = source.state_dict()
                self._initial.append(copy.deepcopy(state))
            return self._initial[0]

    def load(self, source: Any, position: Position) -> None:
        if position.state is not None:
            source.load_state_dict(copy.deepcopy(position.state))
        elif _is_stateful_loader(source):
            source.next_iter_state = None
        self.position = position
        self.loaded_epoch = position.epoch
        self.loaded = position.state is not None
        self.epoch_was_set = False

    def prepare(self, source: Any) -> bool:
        """Ready the source for a pass. Return whether it first has an old pass to finish.

        Sources differ on what a state from the end of a pass means. All agree once that pass
        has been run to its end, as it was before the checkpoint.
        """
        if self.position.at == "start" and self.position.state is None:
            self.initial_state(source)
        loaded, self.loaded = self.loaded, False
        if loaded and self.epoch_was_set:  # set_epoch rewinds some sources
            source.load_state_dict(copy.deepcopy(self.position.state))
        return loaded and self.position.at == "end"

    def reapply_epoch(self, source: Any) -> None:
        """Undo what loading the old pass's state did to the source's epoch."""
        if self.epoch_was_set:
            set_epoch(source, self.position.epoch)
