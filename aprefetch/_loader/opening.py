"""Carry out a pass's plan: draw its seeds, start its workers, and find its place."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from .._sources.traits import has_stock_order
from .._sync.overlap import Trust
from .epochs import order as orders
from .epochs import rngs
from .epochs.history import History
from .epochs.ledger import Delivery, Ledger
from .epochs.order import Order
from .epochs.plan import Plan
from .epochs.position import Position
from .epochs.state import own_generators
from .making.work import Progress
from .scheduling.pooled import PooledIterable, PooledMap
from .scheduling.supply import Delegated, LocalIterable, LocalMap, Supply
from .scheduling.window import Window
from .settings import Settings
from .workers.crew import Crew


class Purpose(NamedTuple):
    """Who reads a pass."""

    to_gpu: bool = False  # only CUDA movers get the batches
    delivery: Delivery | None = None  # of a stream that reads ahead of the trainer
    pin: bool = False
    ahead: int = 0  # batches that the loader's own pipeline may read ahead in this process
    by_pytorch: Callable[[], Iterator[Any]] | None = None  # for a DataPipe


class Opening:
    """One start. The pass owns `supply` as soon as it is set."""

    ledger: Ledger

    def __init__(self, settings: Settings, history: History, crew: Crew, how: Purpose) -> None:
        self.supply = Supply()
        self.window: Window | None = None
        self.trust = Trust("the dataset", forced=settings.extras.force_overlap)
        self.has_started_workers = False
        self._settings, self._history, self._crew, self._how = settings, history, crew, how

    def begin(self) -> None:
        settings, history, crew = self._settings, self._history, self._crew
        history.notice_restored_rng()
        plan = history.plan(settings)
        if plan.resumes is not None:
            self._resume(plan.resumes)
        else:
            self._start_epoch(plan)
        self.ledger.note_own_epoch(settings.sampler_epoch())
        history.begin(self.ledger, crew.base_seed if settings.persistent and crew.pool else None)
        if self.window is not None and settings.num_workers:
            self.window.fill(0)
            self.supply.hand_out()

    def _start_epoch(self, plan: Plan) -> None:
        settings, history, before = self._settings, self._history, plan.follows
        if before is not None and not settings.recipe.iterable and own_generators(settings):
            self._order_of(before).skip(None)  # advances them
        if before is not None and plan.is_empty:
            self.ledger = Ledger(before, before.batch, self._how.delivery)
            return None
        origin = history.origin(settings, plan, None)
        if self._how.by_pytorch is not None:
            return self._delegate(origin)
        seed, batches = self._start(plan, draws := list[Any]())
        origin = origin._replace(base_seed=seed, draws=draws)
        if not settings.recipe.iterable:
            self.ledger = Ledger(origin, settings.length(), self._how.delivery)
            return self._read_map(Order(settings, plan.key, batches))
        fresh = (Progress(),) * max(settings.num_workers, 1)
        last = before or history.last_position()
        outlasts = settings.persistent or (before is not None and not settings.num_workers)
        if last is None or not (outlasts and last.finished and len(last.workers) == len(fresh)):
            return self._read_iterable(origin._replace(workers=fresh), fresh)
        # Copies of the dataset that last go on by themselves. A saved state has to say from where.
        ends = tuple(Progress(state=progress.state) for progress in last.workers)
        return self._read_iterable(origin._replace(workers=ends), ends if before else fresh)

    def _start(self, plan: Plan, draws: list[Any]) -> tuple[int, Iterator[Any]]:
        """Draw and fork in PyTorch's order, and return the base seed and the epoch's batches.

        With new workers it calls `iter()` twice, and persistent ones draw no second base seed.
        """
        settings, history, crew = self._settings, self._history, self._crew
        is_map, batches = not settings.recipe.iterable, iter(list[Any]())
        if settings.seed is not None:
            seed = rngs.mix(settings.seed, *plan.key, settings.rank(), "workers") >> 1
            self._start_workers(seed)
            return seed, orders.seeded(settings, plan.key)
        with history.drawing():
            if is_map and not settings.num_workers:
                batches = orders.as_pytorch_draws(settings, draws)
            if settings.persistent and crew.is_running():
                seed = crew.base_seed
            elif history.lasting_seed is not None:  # which would repeat the first epoch's draws
                seed = history.lasting_seed
                seed = rngs.mix(seed, plan.epoch) >> 1 if plan.epoch else seed
            else:
                if is_map and settings.num_workers:
                    iter(settings.index_sampler)
                seed = rngs.draw_base_seed(settings.generator)
            self._start_workers(seed)
            if is_map and settings.num_workers:
                batches = orders.as_pytorch_draws(settings, draws)
            if history.global_rng is not None:  # the shuffle is drawn with the first index
                batches = chain(list(islice(batches, 1)), batches)
        return seed, batches

    def _start_workers(self, seed: int) -> None:
        if self._settings.num_workers and not self._crew.is_running():
            self.has_started_workers = True
            self._crew.start(self._settings, seed)

    def _resume(self, position: Position) -> None:
        settings = self._settings
        if settings.recipe.iterable:
            if any(each.batches and not (each.state or each.ended) for each in position.workers):
                warnings.warn(
                    f"the dataset has no state of its own, so its first {position.batch} batches "
                    "are read again and skipped, which is right only if it repeats its order",
                    RuntimeWarning,
                    stacklevel=1,
                )
            if self._how.by_pytorch is not None:
                return self._delegate(position)
            self._start_workers(position.base_seed or 0)
            return self._read_iterable(position, position.workers)
        # The same seed would give the epoch's first augmentation once more.
        self._start_workers(
            ((position.base_seed or 0) + position.batch * settings.num_workers) % 2**62
        )
        order = self._order_of(position)
        compares = position.rank == settings.rank()  # another rank has another share
        if order.skip(position.batch) != position.batch or (
            compares and order.digest != position.digest
        ):
            raise RuntimeError(
                "the sampler's order is not the one that the state was saved in, so the epoch "
                "cannot be resumed; make the order depend only on set_epoch, or pass seed="
            )
        origin = position._replace(digest=order.digest, rank=settings.rank())
        self.ledger = Ledger(origin, settings.length(), self._how.delivery)
        order.leave_out(position.ahead, self.ledger.passed)
        return self._read_map(order)

    def _order_of(self, position: Position) -> Order:
        settings, key = self._settings, position.seed_key()
        if settings.seed is None:
            return Order(settings, key, orders.drawn_again(settings, position))
        return Order(settings, key, orders.seeded(settings, key))

    def _read_map(self, order: Order) -> None:
        settings, how, following = self._settings, self._how, None
        if not has_stock_order(settings.index_sampler) and settings.sampler_epoch() is not None:
            order.watch = _own_epoch_noted(settings, self.ledger)
        if settings.num_workers:
            self.supply = PooledMap(settings, self._crew, how.to_gpu, how.pin)
            if settings.extras.overlap_epochs and settings.persistent:
                following = orders.following(settings, self.ledger.origin.seed_key())
        else:
            self.supply = LocalMap(settings, self.trust)

        def size_for(samples: int) -> int:
            if settings.num_workers or settings.recipe.concurrency:
                return max(settings.num_workers, 1) * settings.depth(samples)
            return how.ahead

        self.window = Window(order, self.supply, size_for, following)

    def _read_iterable(self, origin: Position, starts: tuple[Progress, ...]) -> None:
        settings, how = self._settings, self._how
        self.ledger = Ledger(origin, None, how.delivery)
        if not settings.num_workers:
            self.supply = LocalIterable(settings, self.trust, starts[0])
            return
        self.supply = supply = PooledIterable(settings, self._crew, how.to_gpu, how.pin)
        supply.begin(starts, origin.turn)

    def _delegate(self, origin: Position) -> None:
        assert self._how.by_pytorch is not None
        origin = origin._replace(workers=(Progress(origin.batch),))
        self.ledger = Ledger(origin, None, self._how.delivery)
        self.supply = Delegated(self._how.by_pytorch(), origin.batch)


def _own_epoch_noted(settings: Settings, ledger: Ledger) -> Any:
    """Tell a sampler that counts its own epochs from a user who has set the next."""

    @contextlib.contextmanager
    def watch() -> Iterator[None]:
        before = settings.sampler_epoch()
        yield
        if (after := settings.sampler_epoch()) != before:
            ledger.note_own_epoch(after)

    return watch
