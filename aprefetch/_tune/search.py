"""`tune`: choose which settings to measure, within a budget."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from .. import _checks
from .._frameworks import accelerate
from .._loader.epochs.rngs import globals_restored
from .._loader.loader import DataLoader as OurLoader
from .._loader.loader import core_of
from .._observe.machine import free_memory, usable_cores
from .._sources.traits import is_iterable
from .result import Tuning
from .settings import Candidate
from .trial import Measurement, Trial

_NOISE = 0.04  # settings this close to the fastest count as equal to it
_WORTH_DOUBLING = 1.15
_MOST_WORKERS = 64
_PLANNED_TRIALS = 16


def tune(
    loader: DataLoader[Any], step: Callable[[Any], object] | None = None, *, budget: float = 30.0
) -> Tuning:
    """Measure DataLoader settings on copies of `loader`, for at most `budget` seconds.

    `step`, if given, is called on each batch as `stream` would deliver it, so that the workers
    compete with real work. Whatever it does, such as updating a model, is not undone.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a DataLoader, not a {type(loader).__name__}")
    if accelerate.is_prepared(loader):
        raise TypeError("loader has been prepared by Accelerate; tune it before preparing it")
    _checks.sync_function("step", step)
    search = _Search(loader, step, _checks.seconds("budget", budget, zero_ok=False))
    layout = "tune {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with _rng_restored(), warnings.catch_warnings(), _Bar(total=1, bar_format=layout) as bar:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        for settings in search.plan():
            if settings not in search.measured or search.confirming:
                bar.set_postfix_str(f"{settings.num_workers} workers")
                search.measure(settings)
                bar.update(min(search.spent(), 1) - bar.n)
            if search.out_of_time():
                break
        bar.update(1 - bar.n)
    return search.result()


class _Bar(tqdm):  # type: ignore[type-arg]
    """A progress bar with no thread."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the call


class _Search:
    """The settings measured so far, and the choice of the next."""

    def __init__(
        self, loader: DataLoader[Any], step: Callable[[Any], object] | None, budget: float
    ) -> None:
        self.measured: dict[Candidate, list[Trial]] = {}
        self.confirming = False
        self._loader = loader
        self._step = step
        self._budget = budget
        self._given = Candidate.of(loader)
        self._notes: list[str] = []
        if is_iterable(loader.dataset):
            self._notes.append(
                f"num_workers stays {self._given.num_workers}: an IterableDataset that does not "
                "shard itself repeats its data under more workers, and one that does changes its "
                "batches."
            )
        self._end = perf_counter() + budget
        self._deadline = self._end - min(budget / 3, 1.0)  # stuck workers take a while to end
        self._longest = 0.0  # of the trials that worked

    def spent(self) -> float:
        return 1 - (self._end - perf_counter()) / self._budget

    def out_of_time(self) -> bool:
        return perf_counter() + self._longest > self._deadline

    def measure(self, settings: Candidate) -> None:
        started = perf_counter()
        deadline = min(started + max(self._budget / 3, 2 * self._longest), self._deadline)
        measurement = Measurement(self._loader, settings, self._step)
        trial = measurement.run(self._budget / _PLANNED_TRIALS, deadline)
        self.measured.setdefault(settings, []).append(trial)
        if trial.error is None:
            self._longest = max(self._longest, perf_counter() - started)

    def plan(self) -> Iterator[Candidate]:
        """Yield the settings to measure. Each choice looks at the results so far."""
        yield self._given
        if is_iterable(self._loader.dataset):
            yield from self._variations(self._given)
        else:
            yield from self._worker_counts()
        self.confirming = True
        for _ in range(2):
            yield from sorted(filter(self._rate, self.measured), key=self._rate)[:-4:-1]

    def _worker_counts(self) -> Iterator[Candidate]:
        start = self._given.with_workers(usable_cores())
        yield start
        for concurrency in self._concurrencies():  # first, since it changes how many workers help
            yield (more := start._replace(concurrency=concurrency))
            if self._rate(more) < self._rate(start) * _WORTH_DOUBLING:
                break
            start = more

        more = start
        while self._may_double(more) and self.spent() < 0.6:
            fewer, more = more, more.with_workers(more.num_workers * 2)
            yield more
            if self._rate(more) < self._rate(fewer) * _WORTH_DOUBLING:
                break
        fewer = start
        while fewer.num_workers and self._rate(fewer) >= self._top_rate() / _WORTH_DOUBLING:
            fewer = fewer.with_workers(fewer.num_workers // 2)
            yield fewer
        if not self._top_rate():
            yield start.with_workers(0)

        yield from self._variations(self._best([s for s in self.measured if s.num_workers]))
        best = self._best(self.measured)
        if 1 < best.num_workers <= _MOST_WORKERS * 2 // 3:
            yield best.with_workers(best.num_workers * 3 // 2)

    def _concurrencies(self) -> list[int]:
        loader = self._loader
        if not isinstance(loader, OurLoader):
            return []
        least = core_of(loader).settings(loader).recipe.concurrency
        if core_of(loader).settings(loader).seed is not None and not least:
            self._notes.append("concurrency stays off: with it, seed fixes only the shuffle.")
            return []
        if not least:
            self._notes.append("concurrency needs a __getitem__ that is safe to call from threads.")
        return [count for count in (8, 32, 128, 512) if count > least]

    def _best(self, candidates: Collection[Candidate]) -> Candidate:
        """Return the cheapest of the settings that are within noise of the fastest."""
        good_enough = max(map(self._rate, candidates)) * (1 - _NOISE)
        return min(settings for settings in candidates if self._rate(settings) >= good_enough)

    def _variations(self, base: Candidate) -> Iterator[Candidate]:
        changes: list[dict[str, Any]] = []
        if base.num_workers and self._rate(base):
            changes += [{"prefetch_factor": 4 if base.prefetch_factor < 4 else 2}]
            if hasattr(self._loader.dataset, "set_epoch"):
                self._notes.append(
                    "persistent_workers stays as it is: the dataset's set_epoch does not reach "
                    "persistent workers."
                )
            else:
                changes.insert(0, {"persistent_workers": True})
        if torch.cuda.is_available():
            changes.append({"pin_memory": not base.pin_memory})
        for change in changes:
            yield base._replace(**change)
            base = self._better(base, base._replace(**change))

    def _better(self, usual: Candidate, changed: Candidate) -> Candidate:
        return changed if self._rate(changed) > self._rate(usual) * (1 + _NOISE) else usual

    def _may_double(self, settings: Candidate) -> bool:
        if not self._rate(settings) or settings.num_workers * 2 > _MOST_WORKERS:
            return False
        used, free = self.measured[settings][0].memory, free_memory()
        return used is None or 2 * used < free

    def _rate(self, settings: Candidate) -> float:
        trials = self.measured.get(settings, [])
        return statistics.fmean([t.batches_per_second for t in trials if t.error is None] or [0.0])

    def _top_rate(self) -> float:
        return max(map(self._rate, self.measured))

    def result(self) -> Tuning:
        rates = {settings: self._rate(settings) for settings in self.measured}
        best = self._best(rates)
        if not rates[best]:
            best = self._given
            self._notes.append("No trial succeeded, so the loader's own settings stay.")
        baseline = next(filter(None, rates.values()), 1.0)
        trials = [
            replace(self.measured[s][0], batches_per_second=rate, speedup=rate / baseline)
            for s, rate in rates.items()
        ]
        return Tuning(self._loader, trials, list(rates).index(best), self._notes)


@contextlib.contextmanager
def _rng_restored() -> Iterator[None]:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with globals_restored(), torch.random.fork_rng(gpus):
        yield
