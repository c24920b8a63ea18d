"""The saved form of a position. Every released version of it must keep loading."""

import copy
from collections.abc import Mapping
from typing import Any, get_args

from ._runtime.position import Phase, Position

VERSION = 1
_KEYS = ("version", "epoch", "at", "source")


def encode(position: Position) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "at": position.at,
        "source": copy.deepcopy(position.state),
    }


def decode(state: Any) -> Position:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not a {type(state).__name__}")
    if "version" in state and (type(state["version"]) is not int or state["version"] != VERSION):
        raise ValueError(
            f"the state has version {state['version']!r}, and this aprefetch reads version "
            f"{VERSION}; a newer release may have saved it"
        )
    if set(state) != set(_KEYS):
        raise ValueError(
            f"the state has the keys {list(state)}, not {list(_KEYS)}; "
            "it must come from the stream's state_dict(), not the source's"
        )
    epoch, at = state["epoch"], state["at"]
    if type(epoch) is not int or epoch < 0:
        raise ValueError(f"the state's epoch must be a whole number, not {epoch!r}")
    if at not in get_args(Phase):
        raise ValueError(f"the state's 'at' must be one of {get_args(Phase)}, not {at!r}")
    if at != "start" and state["source"] is None:
        raise ValueError(f"the state is from the {at} of a pass, but its 'source' is None")
    return Position(epoch, at, copy.deepcopy(state["source"]))
