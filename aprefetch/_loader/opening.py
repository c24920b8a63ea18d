"""Start a pass: choose its epoch and order, resume if a state was loaded, and pick its schedule."""

import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from .._sync.overlap import Trust
from . import order as orders
from . import rngs
from .adapter import Purpose
from .free import FreeMap
from .history import History
from .order import Order
from .pool import Pool
from .pooled import PooledIterable, PooledMap
from .schedules import Delegated, LocalIterable, LocalMap, Schedule
from .settings import Settings
from .state import Position, own_generators
from .trail import Trail
from .work import Progress


class Opening:
    """One start. The pass owns `schedule` and `pool` as soon as they are set."""

    def __init__(
        self,
        settings: Settings,
        history: History,
        by_pytorch: Callable[[], Iterator[Any]] | None,
        how: Purpose,
        pin: bool,
        pool: Pool | None,
    ) -> None:
        self.schedule = Schedule()
        self.pool = pool
        self.trail = Trail(Position(), None)
        self.may_be_empty = False  # for no better reason than that it was resumed at its end
        self._settings, self._history, self._by_pytorch = settings, history, by_pytorch
        self._threaded, self._to_gpu, self._delivery = how
        self._pin = pin

    def begin(self) -> None:
        settings, history = self._settings, self._history
        _warn_if_unrepeatable(settings)
        history.notice_restored_rng()
        resume, epoch = history.resume, history.next_epoch(settings)
        if resume is None or epoch < resume.epoch:
            self._afresh(epoch, history.lasting_seed)
        elif not resume.has_begun():
            self._afresh(epoch, resume.base_seed)
        elif history.asked_for is None and settings.sampler_epoch() != resume.sampler_epoch:
            self._after(resume, epoch)  # perhaps to the same number, which passes had counted to
        elif resume.finished and epoch == resume.epoch:  # the user's loop repeats its number
            self._after(resume, None)
        elif epoch > resume.epoch:
            self._after(resume, epoch)
        elif settings.recipe.iterable:
            self._resume_iterable(resume)
        else:
            self._resume_map(resume)
        self.trail.delivery, self.trail.sampler_epoch = self._delivery, settings.sampler_epoch()
        history.trail, history.resume, history.asked_for = self.trail, None, None

    def _afresh(self, epoch: int, base_seed: int | None, starts: tuple[Progress, ...] = ()) -> None:
        settings, draws = self._settings, list[Any]()
        origin = self._history.origin(settings, epoch, base_seed)
        if self._is_delegated():
            return self._delegate(origin)
        if settings.seed is not None:
            base_seed = rngs.mix(settings.seed, epoch, origin.rank, "workers") >> 1
            batches = orders.seeded(settings, epoch, self._threaded)
        else:
            with self._history.drawing():
                batches, base_seed = self._draw_as_pytorch(base_seed, draws)
            if epoch and self.pool is None and base_seed == self._history.lasting_seed:
                base_seed = rngs.mix(base_seed, epoch) >> 1  # or new workers would repeat epoch 0
        origin = origin._replace(base_seed=base_seed, draws=draws)
        if settings.recipe.iterable:
            fresh = (Progress(),) * max(settings.num_workers, 1)
            last = self._history.trail
            if not starts and last is not None and last.ended and self.pool is not None:
                # The workers' copies go on by themselves. A saved state has to say from where.
                ends = _states_only(last.position().workers)
                return self._read_iterable(origin._replace(workers=ends), fresh)
            return self._read_iterable(origin._replace(workers=starts or fresh))
        self.trail = Trail(origin, settings.length())
        return self._read_map(Order(settings, epoch, batches), epoch, base_seed)

    def _draw_as_pytorch(self, seed: int | None, draws: list[Any]) -> tuple[Iterator[Any], int]:
        """With workers it calls `iter()` twice, and persistent ones draw no second base seed."""
        settings = self._settings
        is_map, batches = not settings.recipe.iterable, iter(list[Any]())
        if is_map and not settings.num_workers:
            batches = orders.as_pytorch_draws(settings, draws)
        elif is_map and seed is None:
            iter(settings.index_sampler)
        seed = rngs.draw_base_seed(settings.generator) if seed is None else seed
        if is_map and settings.num_workers:
            batches = orders.as_pytorch_draws(settings, draws)
        if self._history.global_rng is not None:  # the shuffle is drawn with the first index
            batches = chain(list(islice(batches, 1)), batches)
        return batches, seed

    def _after(self, resume: Position, epoch: int | None) -> None:
        """Go on to a later epoch than the loaded one. With None, give no batches."""
        settings, starts = self._settings, tuple[Progress, ...]()
        if not settings.recipe.iterable and own_generators(settings):
            ended = resume._replace(finished=True)
            self._order_of(resume).skip_to(ended, settings, lambda _: None)  # advances them
        if epoch is None:
            self.trail = Trail(resume, resume.batch)
            return
        outlasts = settings.persistent or not settings.num_workers
        if outlasts and resume.finished and len(resume.workers) == max(settings.num_workers, 1):
            starts = _states_only(resume.workers)
        self._afresh(epoch, self._history.lasting_seed, starts)

    def _resume_map(self, resume: Position) -> None:
        settings, order = self._settings, self._order_of(resume)
        self.trail = Trail(resume, settings.length())
        if not order.skip_to(resume, settings, self.trail.passed):
            if self._history.asked_for is not None:  # the user's loop repeats its number
                return None
            return self._afresh(resume.epoch + 1, self._history.lasting_seed)
        self.trail.rebase(order.digest, settings.rank())
        # The same seed would give the epoch's first augmentation once more.
        seed = ((resume.base_seed or 0) + resume.batch * settings.num_workers) % 2**62
        return self._read_map(order, resume.epoch, seed)

    def _resume_iterable(self, resume: Position) -> None:
        if any(each.batches and not (each.state or each.ended) for each in resume.workers):
            warnings.warn(
                f"the dataset has no state of its own, so its first {resume.batch} batches are "
                "read again and skipped, which is right only if it repeats its order; give it "
                "state_dict() and load_state_dict()",
                RuntimeWarning,
                stacklevel=1,
            )
        self.may_be_empty = self._history.asked_for is None
        return self._delegate(resume) if self._is_delegated() else self._read_iterable(resume)

    def _order_of(self, resume: Position) -> Order:
        settings = self._settings
        if settings.seed is None:
            batches = orders.drawn_again(settings, resume, self._threaded)
        else:
            batches = orders.seeded(settings, resume.epoch, self._threaded)
        return Order(settings, resume.epoch, batches)

    def _read_map(self, order: Order, epoch: int, seed: int) -> None:
        settings = self._settings
        if not settings.num_workers:
            self.schedule = LocalMap(settings, order, self._new_trust())
            return
        kind = PooledMap if settings.seed is None else FreeMap
        self.schedule = schedule = kind(settings, self._pool(seed), self._to_gpu, self._pin)
        schedule.begin(order, epoch)

    def _read_iterable(self, origin: Position, starts: tuple[Progress, ...] = ()) -> None:
        settings, self.trail = self._settings, Trail(origin, None)
        if not settings.num_workers:
            self.schedule = LocalIterable(settings, origin.workers[0], self._new_trust())
            return
        pool = self._pool(origin.base_seed or 0)
        self.schedule = schedule = PooledIterable(settings, pool, self._to_gpu, self._pin)
        schedule.begin(starts or origin.workers, origin.turn)

    def _new_trust(self) -> Trust:
        trust = self._history.trust = Trust("the dataset", forced=self._settings.force_overlap)
        return trust

    def _is_delegated(self) -> bool:
        return self._by_pytorch is not None

    def _delegate(self, origin: Position) -> None:
        self.trail = Trail(origin._replace(workers=(Progress(origin.batch),)), None)
        assert self._by_pytorch is not None
        self.schedule = Delegated(self._by_pytorch(), origin.batch)

    def _pool(self, seed: int) -> Pool:
        if self.pool is None:
            self.pool = Pool(self._settings, seed)
            self._history.lasting_seed = seed if self._settings.persistent else None
        return self.pool


def _states_only(workers: tuple[Progress, ...]) -> tuple[Progress, ...]:
    return tuple(Progress(state=progress.state) for progress in workers)


def _warn_if_unrepeatable(settings: Settings) -> None:
    if settings.seed is not None and settings.recipe.concurrency:
        warnings.warn(
            "seed fixes only the shuffle here, because samples are read beside each other and "
            "share the global RNGs; for repeatable augmentation, draw from a generator seeded by "
            "the sample's index",
            RuntimeWarning,
            stacklevel=1,
        )
