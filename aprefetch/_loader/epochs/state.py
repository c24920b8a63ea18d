"""The saved form of a loader's position. Every released version of that must keep loading."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from ..making.work import Progress
from ..settings import Settings, length_of
from . import rngs
from .position import Position

FORMAT, VERSION = "aprefetch.DataLoader", 2


_TYPES: dict[str, Any] = {
    "epoch": int,
    "batch": int,
    "ahead": list,
    "finished": bool,
    "digest": int,
    "rank": int,
    "sampler_epoch": int | None,
    "epoch_was_set": bool,
    "base_seed": int | None,
    "generators": list,
    "draws": list,
    "global_rng": list | None,
    "workers": list,
    "turn": int,
    "loader": dict,
    "key": list,
    "latest_key": list,
    "is_told": bool,
}


def own_generators(settings: Settings) -> list[Any]:
    given = [] if settings.generator is None else [settings.generator]
    return given + rngs.generators_in(settings.samplers())


def _describe(settings: Settings) -> dict[str, Any]:
    """Return the settings without which a position means something else."""
    recipe = settings.recipe
    return {
        "seed": settings.seed,
        "kind of dataset": "iterable" if recipe.iterable else "map-style",
        "dataset length": None if recipe.iterable else length_of(recipe.dataset),
        "batch_size": recipe.batch_size,
        "number of batches": settings.length(),
        "num_workers": settings.num_workers if recipe.iterable else None,
    }


def encode(position: Position, settings: Settings) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **position._asdict()} | {
        "epoch": position.epoch + position.finished,  # the one at which a user's loop goes on
        "ahead": list(position.ahead),
        "key": list(position.key),
        "latest_key": list(position.latest_key),
        "generators": rngs.plain(list(position.generators)),
        "draws": rngs.plain(list(position.draws)),
        "global_rng": rngs.plain(position.global_rng),
        "workers": [copy.deepcopy(progress._asdict()) for progress in position.workers],
        "loader": _describe(settings),
    }


def decode(state: Any, settings: Settings) -> Position:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not a {type(state).__name__}")
    if state.get("format") != FORMAT:
        raise ValueError(
            f"the state has the keys {list(state)}; it must come from the state_dict() of an "
            "aprefetch.DataLoader, not of a stream or another loader"
        )
    if type(version := state.get("version")) is not int or version not in (1, 2):
        raise ValueError(
            f"the state has version {version!r}, and this aprefetch reads version {VERSION}; a "
            "newer release may have saved it"
        )
    state = {"key": [], "latest_key": [], "is_told": False} | dict(state)
    for key in state.keys() - _TYPES.keys() - {"format", "version"}:
        raise ValueError(f"the state has the unknown key {key!r}")
    for key, kind in _TYPES.items():
        value = state.get(key, ...)
        if not isinstance(value, kind) or (type(value) is int and value < 0):
            found = "is missing" if value is ... else f"cannot be {value!r:.60}"
            raise ValueError(f"the state's {key!r} {found}")
    fields: dict[str, Any] = copy.deepcopy({key: state[key] for key in Position._fields})
    if (epoch := fields.pop("epoch") - fields["finished"]) < 0:
        raise ValueError("the state's 'epoch' cannot be 0, since an epoch has 'finished'")
    try:
        workers = tuple(Progress(**progress) for progress in fields["workers"])
    except TypeError:
        raise ValueError("the state's 'workers' is damaged") from None
    position = Position(epoch, **fields)._replace(
        ahead=tuple(fields["ahead"]),
        workers=workers,
        key=tuple(fields["key"]),
        latest_key=tuple(fields["latest_key"]),
    )
    _check_fit(position, state["loader"], settings)
    return position


def _check_fit(position: Position, saved: dict[str, Any], settings: Settings) -> None:
    described = _describe(settings)
    mid_epoch = position.has_begun() and not position.finished
    for name in described if mid_epoch else ("seed", "kind of dataset"):
        if saved.get(name) != described[name]:
            raise ValueError(
                f"the state is from a loader whose {name} was {saved.get(name)!r}, not "
                f"{described[name]!r}, so its order cannot be reproduced; make the loader as it was"
            )
    own = own_generators(settings)
    kinds = [*own, *rngs.global_generators()]
    try:
        rngs.check(own, position.generators)
        if position.global_rng is not None:
            rngs.check([torch.default_generator], [position.global_rng])
        for states in position.draws:
            rngs.check(kinds, states)
    except Exception as error:
        raise ValueError(
            "the state's random generators do not fit this loader's `generator` and sampler, so "
            "its order cannot be reproduced; make the loader as it was"
        ) from error
