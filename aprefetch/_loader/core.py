"""What a loader keeps from pass to pass.

Nothing here refers to the `DataLoader` object, so dropping that ends its workers at once.
"""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet, ref

import torch
from torch.utils import data

from .._device.resolve import resolve_device
from .._frameworks import lightning
from .._observe.meter import Meter, ProducerTimes
from .._sources.traits import has_state, has_stock_order, parts_of
from .._sources.turns import read_ahead_by
from .._sync.ballot import Ballot
from .._sync.ranks import place
from .._torch_private.loaders import pytorchs_iterator
from .epochs.history import History
from .epochs.ledger import Delivery
from .epochs.sampling import sampler_attributes
from .making.timing import Costs
from .opening import Purpose
from .passes import LoaderPass, Report
from .routes import Direct, Piped
from .scheduling.equal_steps import EqualSteps
from .scheduling.scaler import Scaler
from .settings import Auto, EpochNote, Extras, Settings
from .workers.crew import Crew
from .workers.memory import MemoryWatch

DEPTH = 4  # of the pipeline; the workers read ahead too
_TAKEN_OVER = (
    "a newer pass has taken over this loader's persistent workers; give each loop its own loader"
)


class Reception(NamedTuple):
    """Who takes a pass's batches from its iterator."""

    awaits: bool = False
    to_gpu: bool = False  # a stream whose CUDA movers alone get them
    delivery: Delivery | None = None  # of that stream
    reads_ahead: bool = False  # of the step


def plain_reception() -> Reception:
    """Lightning fetches one batch ahead if it cannot tell the last by a length."""
    return Reception(reads_ahead=lightning.is_calling(3) or read_ahead_by.get() is not None)


class Core:
    """The options, the history, and the passes that are under way."""

    def __init__(self, extras: Extras, history: History, *, made_sampler: bool) -> None:
        self.extras, self.history, self.made_sampler = extras, history, made_sampler
        self.report, self.meter = Report(), Meter("loader", ProducerTimes("loader"))
        self._passes: WeakSet[LoaderPass] = WeakSet()
        self._routes: WeakSet[Direct | Piped] = WeakSet()
        self._held_back: Any = list
        self._ballot = Ballot()
        self._watched: Costs = {}  # in earlier passes of the persistent workers
        self.memory, self.scaler = MemoryWatch(), Scaler()
        self._crew: Any = lambda: None  # a weak reference to the persistent workers

    def settings(self, loader: Any) -> Settings:
        return Settings.of(loader, self.extras, self.history.drawn_seed)

    def options(self, loader: Any) -> dict[str, Any]:
        """Return those that a rebuilt loader needs, with the seed that "auto" has drawn."""
        is_drawn = self.extras.seed is None and isinstance(loader.num_workers, Auto)
        extras = self.extras._replace(seed=self.history.drawn_seed) if is_drawn else self.extras
        return extras.given()

    def note_epochs(self, loader: Any) -> None:
        """Give a sampler of our own making a `set_epoch`."""
        if self.made_sampler and not hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch = EpochNote()

    def set_epoch(self, loader: Any, epoch: int) -> None:
        self.history.set_epoch(epoch)
        parts = [*parts_of(loader)[1:], *self.settings(loader).samplers()]
        for part in {id(part): part for part in parts}.values():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def crew(self, *, lasting: bool, goes_on: bool) -> Crew:
        """With `goes_on`, return the persistent workers that some iterator holds, if one does."""
        crew: Crew = (self._crew() if lasting and goes_on else None) or Crew(self.memory)
        self._crew = ref(crew) if lasting else self._crew
        return crew

    def begin(self, loader: Any, crew: Crew, by: Reception) -> tuple[LoaderPass, Direct | Piped]:
        self._end([each for each in self._passes if each.crew is crew], RuntimeError(_TAKEN_OVER))
        self.history.draw_seed(self.settings(loader))
        settings = _as_started(self.settings(loader), crew)
        _check(settings)
        earlier = self.costs() if crew.is_running() else {}
        self._watched = {key: n for key, n in earlier.items() if isinstance(key, tuple)}
        if self.history.resume and (saved := self.history.plan(settings).resumes) and saved.workers:
            settings = settings.with_workers(saved.layout["num_workers"])
        extras, device = settings.extras, resolve_device(settings.extras.device)
        is_piped = by.awaits or extras.transform is not None or device.type != "cpu"
        to_gpu = device.type == "cuda" if is_piped else by.to_gpu
        depth = DEPTH if is_piped and _may_read_ahead(settings) else 0
        is_pipe = isinstance(loader.dataset, data.IterDataPipe)
        is_concurrent = settings.num_workers or settings.recipe.concurrency
        needs_states = settings.recipe.iterable and extras.retries
        how = Purpose(
            to_gpu=to_gpu,
            delivery=by.delivery,
            pin=not is_pipe and _pins(settings) and not to_gpu,
            on_demand=not (depth or by.awaits or by.reads_ahead or is_concurrent or needs_states),
            ahead=depth,
            scaler=self.scaler if settings.is_auto else None,
            by_pytorch=partial(_by_pytorch, _as_stock(loader), crew) if is_pipe else None,
        )
        running = LoaderPass(settings, self.history, crew, how)
        route = (
            Piped(running, device, depth, blocking=not by.awaits) if is_piped else Direct(running)
        )
        if extras.equal_steps and place()[1] > 1:
            running.steps = EqualSteps(self._ballot)
        self._passes.add(running)
        self._routes.add(route)
        self.report, self.meter, self._held_back = running.report, route.meter, route.held_back()
        if not by.awaits and self.history.resume is None:  # which waits for a late `set_epoch`
            running.open()
        return running, route

    def costs(self) -> Costs:
        """Samples are watched seldom, so a short pass may have to do with an earlier one's."""
        costs: Costs = dict(self.report.costs.copy())
        return costs if ("fact", "reads") in costs else costs | self._watched

    def held_back(self) -> list[str]:
        return [reason for reason in [self.report.held_back(), *self._held_back()] if reason]

    def close(self) -> None:
        routes = list(self._routes)
        for route in routes:
            route.leave()
        self._end(list(self._passes), None)
        for route in routes:
            route.join()
        if (crew := self._crew()) is not None and not any(map(LoaderPass.is_open, self._passes)):
            crew.stop()

    def _end(self, passes: list[LoaderPass], why: Exception | None) -> None:
        for running in passes:
            running.close(why)
        for running in passes:
            running.wait_until_closed()


def _as_started(settings: Settings, crew: Crew) -> Settings:
    """Persistent workers keep PyTorch's settings as they were, and start anew for our own."""

    def essentials(each: Settings) -> tuple[Any, ...]:
        extras = each.extras
        return each.seed, each.is_auto, extras.concurrency, extras.retries, extras.max_bad_samples

    if (started := crew.settings) is None or not crew.is_running():
        return settings
    if essentials(started) != essentials(settings):
        crew.stop()
        return settings
    return replace(started, extras=settings.extras, reported_length=settings.reported_length)


def _may_read_ahead(settings: Settings) -> bool:
    """Tell whether reading early in this process cannot change the order, or lose a sample."""
    recipe = settings.recipe
    if settings.num_workers or recipe.concurrency or settings.extras.force_overlap:
        return True
    if recipe.iterable or settings.seed is not None or not has_stock_order(settings.index_sampler):
        return False
    return not (sampler_attributes(settings, {}).generators() or has_state(recipe.dataset))


def _as_stock(loader: Any) -> Any:
    stock = object.__new__(data.DataLoader)
    vars(stock).update(
        {k: v for k, v in vars(loader).items() if k not in ("_aprefetch", "_iterator")}
    )
    return stock


def _by_pytorch(stock: Any, crew: Crew) -> Any:
    batches = pytorchs_iterator(stock, crew.pytorchs)
    crew.pytorchs = batches if stock.persistent_workers else None
    return batches


def _check(settings: Settings) -> None:
    """Raise what PyTorch's `iter()` raises."""
    if settings.timeout and not (settings.num_workers or settings.recipe.concurrency):
        raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
    if settings.num_workers and settings.prefetch_factor <= 0:
        raise AssertionError(
            "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
        )
    if settings.is_auto and settings.persistent and hasattr(settings.recipe.dataset, "set_epoch"):
        raise ValueError(
            'with num_workers="auto", only workers that were added later would see the dataset\'s '
            "set_epoch; pass persistent_workers=False, or a fixed number"
        )
    is_async_here = settings.recipe.is_async and not settings.num_workers
    if settings.seed is not None and settings.recipe.iterable and is_async_here:
        raise ValueError(
            "seed cannot apply to an async iterable with no workers, which shares the global "
            "generators with the step; use num_workers=1"
        )
    if settings.extras.seed is not None and settings.recipe.concurrency:
        warnings.warn(
            "seed fixes only the shuffle here, because samples are read beside each other and "
            "share the global RNGs; for repeatable augmentation, draw from a generator seeded by "
            "the sample's index",
            RuntimeWarning,
            stacklevel=1,
        )


def _pins(settings: Settings) -> bool:
    if not settings.pin_memory:
        return False
    if settings.pin_memory_device:
        warnings.warn("pin_memory_device is deprecated, and ignored", stacklevel=1)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found that can use it",
            stacklevel=1,
        )
        return False
    return True
