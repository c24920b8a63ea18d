"""Bring a map-style loader's sampler to a loaded position, or past it."""

from ..._sources.traits import has_stock_order
from ..making.work import Progress, Snapshot
from ..settings import Settings
from . import order as orders
from . import rngs
from .attributes import Attributes
from .order import Order
from .position import Position


def find_place(
    settings: Settings, position: Position, attributes: Attributes
) -> tuple[Position, Order]:
    order, progress = orders.again(settings, position, attributes), _progress_of(position)
    if position.rank != settings.rank() and any(hasattr(x, "rank") for x in settings.samplers()):
        progress = progress._replace(digest=None)  # of another share
    rest = (position.layout["number of batches"] or 0) - position.batch
    is_shortened = position.batch and not position.dealt and order.length() == rest
    if is_shortened and position.sampler is None:  # the user's code has resumed the sampler
        size = position.layout["batch_size"] or 1
        order.open(Snapshot(position.batch, position.digest, position.batch * size))
    elif not order.go_to(progress):
        raise RuntimeError(
            "the sampler's order is not the one that the state was saved in, so the epoch cannot "
            "be resumed; make the order depend only on set_epoch, pass seed=, or give the sampler "
            "state_dict and load_state_dict"
        )
    digest = order.digest if progress.digest is None else progress.digest
    return position._replace(digest=digest, rank=settings.rank()), order


def leave_behind(
    settings: Settings, before: Position, attributes: Attributes, told: dict[str, int]
) -> None:
    """Leave the sampler as the run that never stopped did, and then as the user has `told` it."""
    is_plain = has_stock_order(settings.index_sampler) and not attributes.generators()
    if is_plain or before.drawn < 0 or before.dealt:
        return
    epoch, progress = settings.sampler_epoch(), _progress_of(before)
    if not before.has_begun():
        if before.sampler is not None:
            with rngs.Apart():
                orders.again(settings, before._replace(draws=()), attributes).follow(before.sampler)
        attributes.restore(before.generators)
    else:
        order = orders.again(settings, before, attributes)
        is_whole = progress.ended or before.batch == before.layout["number of batches"]
        if progress.state and progress.state.batches >= before.drawn and not is_whole:
            order.follow(progress)
        elif order.go_to(progress._replace(digest=None) if not progress.state else progress):
            order.skip(max(before.drawn, before.batch + is_whole))
            if is_whole and order.batches > max(before.drawn, before.batch):  # the next epoch's
                if progress.state and progress.state.batches == before.batch:
                    order.follow(progress._replace(ended=True))
                else:
                    order.go_to(progress)
    attributes.restore(told)
    if epoch is not None and epoch != before.sampler_epoch and epoch != settings.sampler_epoch():
        settings.restore_sampler_epoch(epoch)


def _progress_of(position: Position) -> Progress:
    saved = position.sampler
    if saved is None or saved.is_past:
        return Progress(position.batch, digest=position.digest, start=saved)
    return saved
