"""Carry out a pass's plan: draw its seeds, start its workers, and find its place."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from .._sources.traits import has_state, has_stock_order
from .._sync.overlap import Trust
from .._sync.ranks import place
from .epochs import order as orders
from .epochs import rngs
from .epochs.history import History
from .epochs.ledger import Delivery, Ledger
from .epochs.order import Order, Tally
from .epochs.places import find_place, leave_behind
from .epochs.plan import Plan
from .epochs.position import Position
from .epochs.sampling import Sampling
from .making.iterables import NotRepeated
from .making.work import Progress, Start
from .scheduling.pooled import PooledIterable, PooledMap
from .scheduling.scaled import ScaledMap
from .scheduling.scaler import Scaler
from .scheduling.supply import Delegated, LocalIterable, LocalMap, Supply
from .scheduling.window import Window
from .settings import Settings
from .workers.crew import Crew


class Purpose(NamedTuple):
    """Who reads a pass."""

    to_gpu: bool = False  # only CUDA movers get the batches
    delivery: Delivery | None = None  # of a stream that reads ahead of the trainer
    pin: bool = False
    on_demand: bool = False  # each batch is made as its consumer asks for it
    ahead: int = 0  # batches that the loader's own pipeline may read ahead in this process
    scaler: Scaler | None = None  # for `num_workers="auto"`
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
        history.refuse_to_discard(plan.epoch)
        if plan.resumes is not None:
            self._resume(plan.resumes)
        else:
            self._start_epoch(plan)
        self.ledger.note_own_epoch(settings.sampler_epoch())
        self.ledger.progress_now = self.supply.progress_now
        self.ledger.ends_with_others = settings.extras.equal_steps and place()[1] > 1
        history.begin(self.ledger, crew.base_seed if settings.persistent and crew.pool else None)
        if self.window is not None and settings.num_workers:
            self.window.fill(0)
            self.supply.hand_out()

    def _start_epoch(self, plan: Plan) -> None:
        settings, history, before = self._settings, self._history, plan.follows
        told = {} if before is None else history.told(settings)
        if before is not None and not settings.recipe.iterable:
            leave_behind(settings, before, history.attributes(settings), told)
        if before is not None and plan.is_empty:
            return self._stay_at(before, told)
        origin = history.origin(settings, plan, None)
        if self._how.by_pytorch is not None:
            return self._delegate(origin._replace(draws=[rngs.save()]), Progress())
        is_drawn_early = not self._how.on_demand or history.global_rng is not None
        if is_drawn_early and not settings.recipe.iterable:
            origin = origin._replace(sampler=history.samplers_start(settings))
        # Copies of the dataset that last go on by themselves. A saved state has to say from where.
        ends = history.workers_ends(settings) if self._crew.is_running() else ()
        loaded = self._ends_in(before)
        seed, order = self._start(plan, origin := origin._replace(draws=[]))
        fresh = (Progress(is_past=True),) * self._copies()
        origin = origin._replace(base_seed=seed, workers=loaded or ends or fresh)
        self._read(origin, order, loaded or (None,) * len(fresh), told)
        return None

    def _stay_at(self, before: Position, told: dict[str, int]) -> None:
        """Give an empty pass, and leave what was loaded ready for the next."""
        if ends := self._ends_in(before):
            self._start_workers(before.base_seed or 0)
            ends = tuple(each._replace(is_past=False, ended=True) for each in ends)
            self._supply(before._replace(workers=ends, turn=0), ends, told)
        self.ledger = Ledger(before, before.batch, self._how.delivery, Tally())
        self.supply.close()
        self.supply = Supply()

    def _copies(self) -> int:
        """Return how many copies of the dataset have a position to follow."""
        recipe = self._settings.recipe
        return max(self._settings.num_workers, 1) * (recipe.iterable or has_state(recipe.dataset))

    def _ends_in(self, before: Position | None) -> tuple[Progress, ...]:
        settings = self._settings
        if before is None or not (settings.recipe.outlasts and self._copies()):
            return ()
        is_same = before.layout["num_workers"] == settings.num_workers
        return tuple(each.past() for each in before.workers) if is_same else ()

    def _start(self, plan: Plan, origin: Position) -> tuple[int, Order | None]:
        """Draw and fork in PyTorch's order, and return the base seed and the epoch's order.

        With new workers it calls `iter()` twice, and persistent ones draw no second base seed.
        """
        settings, history, crew = self._settings, self._history, self._crew
        is_map, attributes = not settings.recipe.iterable, history.attributes(settings)
        if settings.seed is not None:
            seed = rngs.mix(settings.seed, *plan.key, settings.rank(), "workers") >> 1
            self._start_workers(seed)
            return seed, _opened(orders.again(settings, origin, attributes)) if is_map else None
        sampling, batches = Sampling(settings), iter(list[Any]())
        with history.drawing():
            if is_map and not settings.num_workers:
                batches = orders.as_pytorch_draws(sampling, attributes, origin.draws)
            if settings.persistent and crew.is_running():
                seed = crew.base_seed
            elif history.lasting_seed is not None:
                seed = history.lasting_seed
                if plan.epoch and not self._ends_in(plan.follows):  # which hold their generators
                    seed = rngs.mix(seed, plan.epoch) >> 1  # or the first epoch's draws come again
            elif (drawn := _drawn_before_the_save(plan, settings)) is not None:
                seed = drawn
            else:
                if is_map and settings.num_workers:
                    iter(settings.index_sampler)
                seed = rngs.draw_base_seed(settings.generator)
            self._start_workers(seed)
            if is_map and settings.num_workers:
                batches = orders.as_pytorch_draws(sampling, attributes, origin.draws)
            if history.global_rng is not None:  # the shuffle is drawn with the first index
                batches = chain(list(islice(batches, 1)), batches)
        once = [batches]
        return seed, _opened(
            Order(settings, origin, sampling, lambda _: once.pop())
        ) if is_map else None

    def _start_workers(self, seed: int) -> None:
        if self._settings.num_workers and not self._crew.is_running():
            self.has_started_workers = True
            self._crew.start(self._settings, seed)

    def _resume(self, position: Position) -> None:
        settings, seed = self._settings, position.base_seed or 0
        if any(
            each.digest is None and each.batches and not each.state for each in position.workers
        ):
            warnings.warn(
                f"the dataset's first {position.batch} batches are read again and skipped, and "
                "version 1 has nothing to check them against",
                RuntimeWarning,
                stacklevel=1,
            )
        if self._how.by_pytorch is not None:
            with rngs.Apart(position.draws[0] if position.draws else None):
                return self._delegate(position, position.workers[0])
        if not position.workers:  # the same seed would give the epoch's first augmentation again
            seed = (seed + (position.batch + position.dealt) * settings.num_workers) % 2**62
        self._start_workers(seed)
        order = None
        if not settings.recipe.iterable:
            position, order = find_place(settings, position, self._history.attributes(settings))
        if len(position.workers) != self._copies():  # version 1 ignored a map-style dataset's state
            position = position._replace(workers=(Progress(),) * self._copies())
        layout = self._history.layout(settings) | {
            "number of batches": position.layout["number of batches"]
        }
        return self._read(position._replace(layout=layout), order, position.workers, {})

    def _read(
        self, origin: Position, order: Order | None, starts: tuple[Any, ...], told: dict[str, int]
    ) -> None:
        settings, how = self._settings, self._how
        if order is None:
            self.ledger = Ledger(origin, None, how.delivery, Tally())
            return self._supply(origin, starts, told)
        length = order.length() if origin.dealt else origin.layout["number of batches"]
        self.ledger = Ledger(origin, length, how.delivery, order.tally)
        order.leave_out(origin.ahead, self.ledger.passed)
        order.keep_state(on_demand=how.on_demand)
        if not has_stock_order(settings.index_sampler) and settings.sampler_epoch() is not None:
            order.watch = _own_epoch_noted(settings, self.ledger)
        self._supply(origin, starts, told)
        is_early = settings.extras.overlap_epochs and settings.persistent and not starts
        following = orders.following(settings, origin.seed_key()) if is_early else None

        def size_for(samples: int) -> int:
            if settings.num_workers or settings.recipe.concurrency:
                return max(settings.most_workers(), 1) * settings.depth(samples)
            return how.ahead

        self.window = Window(order, self.supply, size_for, following)
        return None

    def _supply(self, origin: Position, starts: tuple[Any, ...], told: dict[str, int]) -> None:
        settings, how = self._settings, self._how
        if how.scaler is not None:
            self.supply = ScaledMap(settings, self._crew, how.to_gpu, how.pin, how.scaler)
        elif settings.num_workers:
            pooled = PooledIterable if settings.recipe.iterable else PooledMap
            self.supply, told = pooled(settings, self._crew, how.to_gpu, how.pin), {}
        else:
            local = LocalIterable if settings.recipe.iterable else LocalMap
            self.supply = local(settings, self.trust, self._history.first)
        is_seeded = settings.seed is not None and settings.recipe.iterable
        seeds = [(origin.base_seed or 0) + n if is_seeded else None for n in range(len(starts))]
        pairs = zip(starts, seeds, strict=True)
        self.supply.begin([Start(at, told, seed, how.on_demand) for at, seed in pairs], origin)

    def _delegate(self, origin: Position, progress: Progress) -> None:
        assert self._how.by_pytorch is not None
        origin = origin._replace(workers=(progress,))
        self.ledger = Ledger(origin, None, self._how.delivery, Tally())
        self.supply = supply = Delegated(self._how.by_pytorch())
        if not supply.replay(progress):
            raise NotRepeated.after(progress)


def _drawn_before_the_save(plan: Plan, settings: Settings) -> int | None:
    """Return the base seed of a pass that was saved between `iter()` and its first batch."""
    saved = plan.follows
    if saved is None or saved.has_begun() or saved.epoch != plan.epoch:
        return None
    if settings.generator and saved.version > 1:  # version 1 has the generator after the draw
        return None
    return saved.base_seed


def _opened(order: Order) -> Order:
    order.open()
    return order


def _own_epoch_noted(settings: Settings, ledger: Ledger) -> Any:
    """Tell a sampler that counts its own epochs from a user who has set the next."""

    @contextlib.contextmanager
    def watch() -> Iterator[None]:
        before = settings.sampler_epoch()
        yield
        if (after := settings.sampler_epoch()) != before:
            ledger.note_own_epoch(after)

    return watch
