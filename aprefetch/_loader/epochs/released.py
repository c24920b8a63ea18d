"""Migrate what release 0.2.0 stored: its states, which are version 1, and its pickled loaders."""

import marshal
import pickle
import sys
from typing import Any

from ..making import work
from ..making.work import Progress, Snapshot
from . import position as positions
from . import rngs
from .position import Position

_PACKAGE = __name__.rsplit(".", 2)[0]


def alias_modules(history: Any) -> None:
    """Let pickles find their classes under the names that they had."""
    for old, module in {"history": history, "state": positions, "work": work}.items():
        sys.modules[f"{_PACKAGE}.{old}"] = module


def as_version_1_digested(indices: Any) -> bytes:
    try:
        return marshal.dumps(indices, 2)
    except ValueError:
        return b"?"


def migrated(position: Position, generators: list[str], layout: dict[str, Any]) -> Position:
    """Version 1 lists generators by their place, and has a dataset's state after every batch."""

    def named(states: Any, names: list[str]) -> dict[str, Any]:
        if len(states) < len(names):
            raise ValueError("the state lacks some of this loader's random generators")
        return dict(zip(names, states, strict=False))  # the sampler has yet to make the others

    def progress(old: Any) -> Progress:
        batches, state, ended = old[:3]
        saved = Snapshot(batches, own=pickle.dumps(state)) if state else None
        if state and not batches:  # where the epoch before had left it
            return Progress(0, saved, True, None, is_past=True)
        return Progress(batches, saved, ended or position.finished, None)

    return position._replace(
        generators=named(position.generators, generators),
        draws=[
            named(each[:-3], generators) | named(each[-3:], list(rngs.GLOBALS))
            for each in position.draws
        ],
        global_rng=None if position.global_rng is None else bytes(position.global_rng),
        workers=tuple(map(progress, position.workers)),
        layout=layout,
        version=1,
    )


def in_old_order(generators: dict[str, Any]) -> list[str]:
    """Return the generators' names: the loader's, and then the samplers', outermost first."""
    return sorted(
        generators, key=lambda name: (name[0] == "l", name.partition(".")[0]), reverse=True
    )
