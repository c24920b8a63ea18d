"""The saved form of a stream's position. Every released version of it must keep loading."""

import copy
from collections.abc import Mapping
from typing import Any, get_args

from .._sources.bookmark import Bookmark, Phase

VERSION = 3
_KEYS = {
    1: ("version", "epoch", "at", "source"),
    2: ("version", "epoch", "at", "source", "batch", "step"),
    3: ("version", "epoch", "at", "source", "batch", "step", "ahead"),
}


def encode(position: Bookmark, step: int) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "at": position.at,
        "source": copy.deepcopy(position.state),
        "batch": position.batch,
        "step": step,
        "ahead": list(position.ahead),
    }


def decode(state: Any, members: int) -> tuple[Bookmark, int]:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not a {type(state).__name__}")
    version = state.get("version", VERSION)
    if type(version) is not int or version not in _KEYS:
        raise ValueError(
            f"the state has version {version!r}, and this aprefetch reads up to version "
            f"{VERSION}; a newer release may have saved it"
        )
    if set(state) != set(_KEYS[version]):
        raise ValueError(
            f"the state has the keys {list(state)}, not version {version}'s {list(_KEYS[version])}"
            "; it must come from the stream's state_dict(), not the source's"
        )
    state = {"batch": 0, "step": 0, "ahead": []} | dict(state)  # which earlier versions lack
    for key in ("epoch", "batch", "step"):
        if type(state[key]) is not int or state[key] < 0:
            raise ValueError(f"the state's {key} must be a whole number, not {state[key]!r}")
    ahead = state["ahead"]
    if type(ahead) is not list or any(type(count) is not int or count < 0 for count in ahead):
        raise ValueError(f"the state's 'ahead' must be a list of whole numbers, not {ahead!r:.60}")
    if ahead and len(ahead) != members:
        raise ValueError(
            f"the state is from a fan of {len(ahead)} members that stood at different batches, so "
            f"it cannot go on with {members}"
        )
    if (at := state["at"]) not in get_args(Phase):
        raise ValueError(f"the state's 'at' must be one of {get_args(Phase)}, not {at!r}")
    if at != "start" and state["source"] is None:
        raise ValueError("the state is from inside or after a pass, but its 'source' is None")
    source = copy.deepcopy(state["source"])
    return Bookmark(state["epoch"], at, source, state["batch"], True, tuple(ahead)), state["step"]
