"""`DataLoader`: PyTorch's, on our own workers."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch.utils import data

from .. import _checks
from .._device.resolve import DeviceLike, check_device, resolve_device
from .._observe.meter import Meter, ProducerTimes
from .._observe.stats import Stats, summarize
from .._pipeline.iterators import AsyncBatchIterator
from .._pipeline.options import Options
from .._pipeline.pipeline import Lifetime, Pipeline
from .._pipeline.stream import Stream
from .._sources.adapt import adapt
from .._sources.frameworks import state_withheld_by_lightning, warn_if_being_rebuilt
from .._sources.source import Source
from .._sources.traits import is_async_dataset, is_async_iterable_dataset, is_iterable, parts_of
from .._sync.executor import Executor
from .._sync.threads import Jobs
from .._sync.waiting import wait_for_future
from .adapter import CoreSource, Purpose
from .core import Core
from .history import History
from .settings import EpochNote, Settings
from .state import decode, encode

T_co = TypeVar("T_co", covariant=True)
_MOST_AT_ONCE = 4096
_DEPTH = 4  # the workers read ahead too


class DataLoader(data.DataLoader[T_co]):
    """A drop-in for PyTorch's DataLoader, which gives the same batches faster.

    It takes PyTorch's arguments, and these:

    Args:
        device: Where batches are delivered. None and "cuda" are resolved as each pass starts.
        transform: Runs on each batch on that device, as `stream`'s does.
        keep_on_host: Top-level keys, field names or positions that stay on the CPU.
        concurrency: Samples being read at once in each worker, or here if there are none. An
            `async def __getitem__` has 64 by default.
        seed: Makes the shuffle and each sample's random draws independent of the workers.
        retries: Times that a failing sample is read again, or a dead worker replaced.
        max_bad_samples: Samples per pass that may fail for good, and be replaced by a neighbour.
        force_overlap: Run the dataset and transform in this process beside the step, even if they
            draw from a global generator or call a collective.
    """

    _implied: Collection[str] = ()  # options that a wrapper around us would honour anyway
    _stream: Stream[Any] | None  # of the latest pass, if it went through a pipeline

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: DeviceLike = "cpu",
        transform: Callable[[Any], Any] | None = None,
        keep_on_host: Collection[str | int] = (),
        concurrency: int | None = None,
        seed: int | None = None,
        retries: int = 0,
        max_bad_samples: int = 0,
        force_overlap: bool = False,
    ) -> None:
        super().__init__(
            _AsIterable() if is_async_iterable_dataset(dataset) else dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if isinstance(self.dataset, _AsIterable):
            vars(self)["dataset"] = dataset
        if sampler is None and batch_sampler is None and not is_iterable(dataset):
            self.sampler.set_epoch = EpochNote()  # type: ignore[attr-defined]
        check_device(device)
        _checks.sync_function("transform", transform)
        # Lightning rebuilds a loader from the attributes that are named as its arguments are.
        self.device, self.transform = device, transform
        self.keep_on_host = _checks.keys("keep_on_host", keep_on_host)
        self.concurrency = _checks.whole_number_or_none(
            "concurrency", concurrency, 1, _MOST_AT_ONCE
        )
        self.seed = _checks.whole_number_or_none("seed", seed, 0)
        _checks.flag("force_overlap", force_overlap)
        self.force_overlap = force_overlap
        self.retries = _checks.whole_number("retries", retries, 0)
        self.max_bad_samples = _checks.whole_number("max_bad_samples", max_bad_samples, 0)
        if is_iterable(self.dataset):
            given = {"concurrency": concurrency, "seed": seed}
            given |= {"retries": retries or None, "max_bad_samples": max_bad_samples or None}
            for name in (name for name, value in given.items() if value is not None):
                raise ValueError(
                    f"{name} needs a map-style dataset, whose samples can be asked for by index, "
                    f"and {type(self.dataset).__name__} is iterable"
                )
        self._core = Core(History())
        self._stream = None
        self._meter = _new_meter()

    @property
    def worker_init_fn(self) -> Any:
        """As given. Reading it is how we learn that Accelerate is replacing this loader."""
        changed: dict[str, Any] = {"device": self.device != "cpu", "transform": self.transform}
        changed |= {"seed": self.seed is not None, "concurrency": self.concurrency}
        changed |= {"retries": self.retries, "max_bad_samples": self.max_bad_samples}
        changed |= {"async reading": is_async_dataset(self.dataset)}
        warn_if_being_rebuilt(
            [name for name in changed if changed[name] and name not in self._implied]
        )
        return vars(self)["worker_init_fn"]

    @worker_init_fn.setter
    def worker_init_fn(self, value: Any) -> None:
        vars(self)["worker_init_fn"] = value

    @property
    def bad_samples(self) -> list[tuple[Any, BaseException]]:
        """The `(index, error)` of each sample that the current or last pass has replaced."""
        return list(self._core.history.bad_samples)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if (state := state_withheld_by_lightning(self)) is not None:
            with contextlib.suppress(ValueError, TypeError):  # Lightning allows other data here
                self.load_state_dict(state)
                self._core.history.finish_epoch()
        if self._needs_pipeline():
            # With no workers, `seed` can keep its promise only on the caller's thread.
            inline = self.seed is not None and not self.num_workers
            return self._new_stream(0 if inline else _DEPTH).__iter__()
        self._stream, self._meter = None, _new_meter()
        return self._refreshed().open(Purpose(), self._meter)

    def __aiter__(self) -> AsyncBatchIterator[Any]:
        return aiter(self._new_stream(_DEPTH))

    def set_epoch(self, epoch: int) -> None:
        """Set the next pass's epoch, here and on the samplers and dataset that have the method."""
        epoch, core = _checks.whole_number("epoch", epoch, 0), self._refreshed()
        if self._stream is None:
            return core.set_epoch(epoch)
        self._pipeline.wait_for_source()
        return self._pipeline.steward.set_epoch(epoch)  # after a fetch that is still running

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered."""
        core = self._refreshed()
        return encode(core.history.position(core.settings), core.settings)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """End the current pass, and make the next one go on from `state`."""
        core = self._refreshed()
        position = decode(state, core.settings)
        self.close()
        if position.epoch_was_set:
            core.history.resume = None
            core.set_epoch(position.epoch)
        if position.sampler_epoch is not None:
            for sampler in core.settings.samplers():
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(position.sampler_epoch)
        core.history.load(position, core.settings)

    def stats(self) -> Stats:
        """Say how the current or last pass has gone, and what would make it faster."""
        meter, held = self._meter, self._core.history.held_back()
        if self._stream is not None:
            meter, held = (
                self._pipeline.latest.lanes[0].meter,
                held + self._pipeline.latest.held_back(),
            )
        return summarize(meter, self.__aprefetch_source__(), Options(depth=_DEPTH), held)

    def close(self) -> None:
        """End the current pass and stop the workers, persistent or not. A later pass is allowed."""
        if self._stream is not None:
            self._stream.close()
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._stream is not None:
            await self._stream.aclose()
        await wait_for_future(Executor(Jobs()).submit("clean-up", self._core.close))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same position, and no pass or workers."""
        history, core = History(), self._refreshed()
        if core.history.trail or core.history.resume or core.history.asked_for is not None:
            history.resume = core.history.position(core.settings)
            history.global_rng = core.history.global_rng
            history.epoch_was_set = core.history.epoch_was_set
            if core.history.resume is None:
                history.finish_epoch()
        return vars(self) | {
            "_core": history,
            "_stream": None,
            "_meter": None,
            "_pipeline": None,
            "_iterator": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.force_overlap = False  # if it was pickled without
        vars(self).update(state, _core=Core(state["_core"]), _meter=_new_meter())

    def _refreshed(self) -> Core:
        core = self._core
        core.settings = Settings.of(self)
        parts = [*parts_of(self)[1:], *core.settings.samplers()]
        core.parts = list({id(part): part for part in parts}.values())
        if isinstance(self.dataset, data.IterDataPipe) and core.by_pytorch is None:
            plain = object.__new__(data.DataLoader)
            vars(plain).update(
                {k: v for k, v in vars(self).items() if k not in ("_core", "_stream")}
            )
            core.by_pytorch = partial(iter, plain)
        return core

    def _needs_pipeline(self) -> bool:
        return self.transform is not None or resolve_device(self.device).type != "cpu"

    def _new_stream(self, depth: int) -> Stream[Any]:
        options = Options(
            depth=depth,
            transform=self.transform,
            keep_on_host=self.keep_on_host,
            restart=True,
            after_error="continue",
            keeps_arrays=True,
            force_overlap=self.force_overlap,
            sharded=True,
        )
        core = self._refreshed()
        self._pipeline = pipeline = Pipeline(
            adapt(core, pack=True), [resolve_device(self.device)], options
        )
        self._stream = stream = Stream[Any](Lifetime(pipeline))
        return stream

    def __aprefetch_source__(self) -> Source:
        fresh = self.transform is None
        return CoreSource(self, DataLoader._refreshed, DataLoader._open, fresh=fresh)

    def _open(self, how: Purpose) -> Any:
        if self._needs_pipeline():
            return iter(self._new_stream(_DEPTH))
        self._stream, self._meter = None, _new_meter()
        return self._refreshed().open(how, self._meter)


class _AsIterable(data.IterableDataset[Any]):
    """Stands in for a dataset with `__aiter__`, so that PyTorch checks the arguments for one."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


def _new_meter() -> Meter:
    return Meter("loader", ProducerTimes("loader"))
