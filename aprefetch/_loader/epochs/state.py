"""The saved form of a loader's position. Every released version of that must keep loading.

Every state has the same keys, and whatever varies in shape is inside a tuple. So
`torch.distributed.checkpoint`, which fills the keys of a new loader's state, can load any other.
"""

import copy
import json
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from ..making.work import Progress, Snapshot, Work
from . import rngs
from .position import Position
from .released import in_old_order, migrated

FORMAT, VERSION = "aprefetch.DataLoader", 2

_SCALARS: dict[str, Any] = {
    **dict.fromkeys(("epoch", "batch", "digest", "rank", "turn"), int),
    **dict.fromkeys(("finished", "epoch_was_set"), bool),
    **dict.fromkeys(("sampler_epoch", "base_seed"), int | None),
}
_TYPES: dict[int, dict[str, Any]] = {
    1: _SCALARS
    | dict.fromkeys(("ahead", "generators", "draws", "workers"), list)
    | {"global_rng": list | None, "loader": dict},
    2: _SCALARS
    | dict.fromkeys(("drawn", "dealt", "digested_as", "checksum"), int)
    | dict.fromkeys(("ahead", "key", "latest_key", "generators", "draws"), tuple | list)
    | dict.fromkeys(("workers", "sampler", "ranks", "loader"), tuple | list)
    | {"is_told": bool, "global_rng": str | None},
}
_OPAQUE = ("own", "indices", "ranks", "checksum")  # a file format may change the user's types


def encode(position: Position) -> dict[str, Any]:
    fields = position._asdict()
    state: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "digested_as": fields.pop("version"),
    }
    state["loader"] = (dict(fields.pop("layout")),)
    state |= fields | {
        "epoch": position.epoch + position.finished,  # the one at which a user's loop goes on
        "generators": (rngs.plain(position.generators),),
        "draws": tuple(rngs.plain(position.draws)),
        "global_rng": rngs.plain(position.global_rng),
        "workers": tuple(map(_encode_progress, position.workers)),
        "sampler": () if position.sampler is None else (_encode_progress(position.sampler),),
        "ranks": (),
    }
    return state | {"checksum": _checksum(state)}


def decode(state: Any, generators: dict[str, Any], *, is_pipe: bool = False) -> Position:
    """Raise if the state is damaged, or does not fit the loader's and its samplers' generators."""
    version = _checked_version(state)
    for key in state.keys() - _TYPES[version].keys() - {"format", "version"}:
        raise ValueError(f"the state has the unknown key {key!r}")
    for key, kind in _TYPES[version].items():
        value = state.get(key, ...)
        if not isinstance(value, kind) or (type(value) is int and value < 0):
            found = "is missing" if value is ... else f"cannot be {value!r:.60}"
            raise ValueError(f"the state's {key!r} {found}")
    if state["epoch"] < state["finished"]:
        raise ValueError("the state's 'epoch' cannot be 0, since an epoch has 'finished'")
    try:
        position = (
            _version_1(state, in_old_order(generators), is_pipe)
            if version == 1
            else _version_2(state)
        )
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise ValueError(f"the state is damaged: {error}") from error
    _check_generators(position, generators)
    return position


def of_rank(state: Any, rank: int) -> Any:
    """Return a rank's own state, from one that may hold every rank's."""
    ranks = state.get("ranks") if isinstance(state, Mapping) else None
    return ranks[rank - 1] if isinstance(ranks, tuple | list) and 0 < rank <= len(ranks) else state


def _checked_version(state: Any) -> int:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not a {type(state).__name__}")
    if state.get("format") != FORMAT:
        raise ValueError(
            f"the state has the keys {list(state)}; it must come from the state_dict() of an "
            "aprefetch.DataLoader, not of a stream or another loader"
        )
    if type(version := state.get("version")) is not int or version not in _TYPES:
        raise ValueError(
            f"the state has version {version!r}, and this aprefetch reads up to version "
            f"{VERSION}; a newer release may have saved it"
        )
    return version


def _scalars(state: Any) -> Position:
    position = Position(**{key: state[key] for key in _SCALARS}, ahead=tuple(state["ahead"]))
    return position._replace(epoch=position.epoch - position.finished)


def _version_1(state: Any, generators: list[str], is_pipe: bool) -> Position:
    workers = [(each["batches"], each["state"], each["ended"]) for each in state["workers"]]
    position, layout = _scalars(state), dict(state["loader"])
    copies = 1 if is_pipe else max(layout["num_workers"] or 0, 1)  # a DataPipe is followed whole
    count = copies * (layout["kind of dataset"] == "iterable")
    if position.has_begun() and (len(workers) != count or position.turn >= max(count, 1)):
        raise ValueError(f"its 'workers' has {len(workers)} entries, not {count}")
    if any(type(number) is not int for number in (*position.ahead, *(w[0] for w in workers))):
        raise ValueError("its counts of batches are not whole numbers")
    old = {key: copy.deepcopy(state[key]) for key in ("generators", "draws", "global_rng")}
    return migrated(position._replace(workers=tuple(workers), **old), generators, layout)  # type: ignore[arg-type]


def _version_2(state: Any) -> Position:
    if state["checksum"] != _checksum(state):
        raise ValueError("its contents are not those that were saved")
    (generators,), (layout,) = copy.deepcopy(state["generators"]), state["loader"]
    return _scalars(state)._replace(
        **{key: state[key] for key in ("drawn", "dealt", "is_told", "global_rng")},
        key=tuple(state["key"]),
        latest_key=tuple(state["latest_key"]),
        generators=generators,
        draws=copy.deepcopy(list(state["draws"])),
        workers=tuple(map(_decode_progress, state["workers"])),
        sampler=next(map(_decode_progress, state["sampler"]), None),
        layout=dict(layout),
        version=state["digested_as"],
    )


def _encode_progress(progress: Progress) -> dict[str, Any]:
    saved: Any = progress.state
    if saved is not None:
        own = None if saved.own is None else pickle.loads(saved.own)
        saved = rngs.plain(saved._replace(own=None)._asdict()) | {"own": own, "has_own": bool(own)}
    return progress._asdict() | {
        "state": saved,
        "start": None if progress.start is None else _encode_progress(progress.start),
        "works": [
            {"indices": copy.deepcopy(work.indices), "rest": [work.number, *work[2:6]]}
            for work in progress.works
        ],
    }


def _decode_progress(encoded: Any) -> Progress:
    if (saved := encoded["state"]) is not None:
        fields = {key: copy.deepcopy(saved[key]) for key in Snapshot._fields if key != "own"}
        if saved["has_own"] and not (
            saved["own"] and {"dataset", "iterator"} >= saved["own"].keys()
        ):
            raise ValueError("a dataset's or sampler's own state has lost its contents")
        saved = Snapshot(**fields, own=pickle.dumps(saved["own"]) if saved["has_own"] else None)
    return Progress(**encoded)._replace(
        state=saved,
        start=None if encoded["start"] is None else _decode_progress(encoded["start"]),
        works=tuple(Work(w["rest"][0], w["indices"], *w["rest"][1:]) for w in encoded["works"]),
    )


def _checksum(state: Any) -> int:
    def ours(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: ours(part) for key, part in value.items() if key not in _OPAQUE}
        is_nested = isinstance(value, list | tuple) and not {int}.issuperset(map(type, value))
        return [ours(part) for part in value] if is_nested else value

    return zlib.crc32(json.dumps(ours(state), sort_keys=True).encode())


def _check_generators(position: Position, generators: dict[str, Any]) -> None:
    try:
        if ("loader.generator" in generators) != ("loader.generator" in position.generators):
            raise ValueError("only one of the two loaders has a `generator`")
        for states in (position.generators, *position.draws):
            rngs.check(generators | rngs.GLOBALS, states)
        if position.global_rng is not None:
            rngs.check(rngs.GLOBALS, {"torch": position.global_rng})
    except Exception as error:
        raise ValueError(
            "the state's random generators do not fit this loader's `generator` and sampler, so "
            "its order cannot be reproduced; make the loader as it was"
        ) from error
