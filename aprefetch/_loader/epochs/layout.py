"""The settings that give a position its meaning, and whether it holds under others."""

from typing import Any

from torch.utils import data

from ..._sources.traits import exact_signature, has_state, has_stock_order
from ..._sync.ranks import place
from ..settings import Settings, length_of
from . import rngs
from .position import Position
from .sampling import dealer_of, is_batcher, unbatched

_DEALING = ("batch_size", "number of batches", "number of ranks")
_SHARDS = "list of shards, with its settings,"
_OF_THE_EPOCH = ("dataset length", "DistributedSampler", *_DEALING)
_UNSHUFFLED = (data.SequentialSampler, list, tuple, range)


def describe(settings: Settings, generators: int) -> dict[str, Any]:
    """`generators` is a digest of the samplers' own, from before their first use."""
    recipe, dealer = settings.recipe, dealer_of(settings)
    replicas = (getattr(each, "num_replicas", None) for each in settings.samplers())
    is_plainly_batched = is_batcher(settings.index_sampler)
    return {
        "seed": settings.seed,
        "kind of dataset": "iterable" if recipe.iterable else "map-style",
        "dataset length": None if recipe.iterable else length_of(recipe.dataset),
        "batch_size": settings.index_sampler.batch_size if is_plainly_batched else None,
        "number of batches": settings.length(),
        "num_workers": settings.num_workers,
        "number of ranks": next((n for n in replicas if type(n) is int), place()[1]),
        "DistributedSampler": None
        if dealer is None
        else f"shuffle={dealer.shuffle}, seed={dealer.seed}",
        "in_order": settings.in_order,
        "generators": generators,
    } | ({_SHARDS: shards} if (shards := exact_signature(recipe.dataset)) else {})


def serves_every_rank(settings: Settings) -> bool:
    is_plain = dealer_of(settings) is not None
    return is_plain and settings.in_order and not has_state(settings.recipe.dataset)


def fitted(position: Position, settings: Settings, now: dict[str, Any]) -> Position:
    """Return the position as this loader is to take it up, or raise `ValueError`."""
    saved = now | position.layout  # version 1 knows less
    if position.version == 1:
        saved["batch_size"] = saved["batch_size"] or now["batch_size"]
    mid_epoch = position.has_begun() and not position.finished
    if settings.draws_its_seed() and (saved["seed"] is not None or not mid_epoch):
        now = now | {"seed": saved["seed"]}
    elif settings.draws_its_seed():
        now = now | {"seed": 'the one that num_workers="auto" implies'}
    elif now["seed"] is None and saved["seed"] is not None:
        raise ValueError(
            f"the state is from a loader whose seed was {saved['seed']}, not None, so its order "
            'cannot be reproduced; give that seed, or num_workers="auto" if that drew it'
        )
    _same(saved, now, "seed", "kind of dataset")
    is_foreign = position.rank != settings.rank()
    if _SHARDS in position.layout and mid_epoch:
        _same(saved, now, "number of ranks", _SHARDS)
    elif _SHARDS in position.layout and (is_foreign or saved["number of ranks"] != place()[1]):
        position = position._replace(workers=())  # between epochs, such a dataset holds nothing
    if is_foreign:
        _check_other_rank(position, settings, saved, now)
        position = position._replace(sampler=None)
    is_redealt = any(saved[name] != now[name] for name in _DEALING)
    if mid_epoch and is_redealt and _can_deal(position, settings, saved):
        _same(saved, now, "dataset length", "DistributedSampler")
        dealt = position.batch * (saved["batch_size"] or 1) * saved["number of ranks"]
        position = position._replace(dealt=position.dealt + dealt, batch=0, digest=0, drawn=0)
        position = position._replace(layout=now, sampler=None)
    elif mid_epoch:
        if now["number of batches"] == (saved["number of batches"] or 0) - position.batch:
            saved["number of batches"] = now["number of batches"]  # the user has resumed it
        _same(saved, now, *_OF_THE_EPOCH)
    elif position.workers and saved["number of ranks"] != now["number of ranks"]:
        _same(saved, now, "number of ranks")
    if is_foreign:  # whose workers must not share that rank's seeds
        seed = position.base_seed and rngs.mix(position.base_seed, settings.rank()) >> 1
        position = position._replace(base_seed=seed, global_rng=None)
    return position


def _same(saved: dict[str, Any], now: dict[str, Any], *names: str) -> None:
    for name in names:
        if saved.get(name) != now.get(name):
            raise ValueError(
                f"the state is from a loader whose {name} was {saved[name]!r}, not "
                f"{now.get(name)!r}, so its order cannot be reproduced; make the loader as it was"
            )


def _can_deal(position: Position, settings: Settings, saved: dict[str, Any]) -> bool:
    if position.version == 1:  # which does not say how many ranks there were
        return False
    return serves_every_rank(settings) and saved["in_order"] and saved["DistributedSampler"]


def _check_other_rank(
    position: Position, settings: Settings, saved: dict[str, Any], now: dict[str, Any]
) -> None:
    """Another rank's state serves only if it says no more than how far all ranks are."""
    sampler, why = unbatched(settings.index_sampler), None
    mid_epoch = position.has_begun() and not position.finished
    shards = any(type(getattr(each, "rank", None)) is int for each in settings.samplers())
    is_drawn = has_stock_order(sampler) and type(sampler) not in _UNSHUFFLED and not shards
    if position.workers:
        why = "its dataset's position"
    elif position.sampler and not isinstance(sampler, data.DistributedSampler):
        why = "its sampler's state"
    elif saved["generators"] != now["generators"] or (
        is_drawn and settings.extras.seed is None and (mid_epoch or settings.is_auto)
    ):
        why = "the generator that shuffles its samples"
    elif mid_epoch and (position.ahead or not saved["in_order"]):
        why = "the order in which its batches came"
    if why is not None:
        raise ValueError(
            f"the state holds {why}, so it belongs to rank {position.rank}, and this is rank "
            f"{settings.rank()}; save one state for each rank, under a key of its own"
        )
