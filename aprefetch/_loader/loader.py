"""`DataLoader`: PyTorch's, on our own workers."""

import contextlib
import warnings
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from .. import _checks
from .._device.resolve import DeviceLike
from .._frameworks import accelerate, lightning
from .._observe.stats import Stats, summarize
from .._pipeline.options import Options
from .._pipeline.stream import stream
from .._sources.source import Source
from .._sources.traits import is_async_dataset, is_async_iterable_dataset, is_iterable
from .._sync.executor import Executor
from .._sync.ranks import gathered, place
from .._sync.threads import Jobs
from .._sync.waiting import wait_for_future
from .._torch_private.dynamo import untraced
from .adapter import OurSource
from .core import DEPTH, Core, Reception, plain_reception
from .epochs.history import History
from .epochs.layout import serves_every_rank
from .epochs.state import encode, of_rank
from .iterator import LoaderIterator
from .settings import Auto, Extras

T_co = TypeVar("T_co", covariant=True)

_DECISIVE = ("transform", "seed", "max_bad_samples", "equal_steps")  # they decide the batches


@untraced
class DataLoader(data.DataLoader[T_co]):
    """A drop-in for PyTorch's DataLoader, which gives the same batches faster.

    It takes PyTorch's arguments, and those below. `num_workers="auto"` finds the number as it runs,
    and implies `seed`.

    Args:
        device: Where batches are delivered. None and "cuda" are resolved as each pass starts.
        transform: Runs on each batch on that device, as `stream`'s does.
        keep_on_host: Top-level keys, field names or positions that stay on the CPU.
        concurrency: Samples being read at once in each worker, or here if there are none. An
            `async def __getitem__` has 64 by default.
        seed: Makes the shuffle and each sample's random draws independent of the workers.
        retries: Times that a failing sample is read again, or a dead or hung worker replaced.
        max_bad_samples: Samples per pass that may fail for good, and be replaced by a neighbour.
        force_overlap: Run the dataset and transform in this process beside the step, even if they
            draw from a global generator or call a collective.
        overlap_epochs: The dataset and sampler do not change between epochs, so persistent workers
            may start on the next one early. It needs `seed`.
        equal_steps: End every rank's pass with the shortest rank's.
    """

    _aprefetch: Core  # the only attribute that we add, so that a subclass's stay its own
    _iterator: Any

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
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
        overlap_epochs: bool = False,
        equal_steps: bool = False,
    ) -> None:
        super().__init__(
            _AsIterable() if is_async_iterable_dataset(dataset) else dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            _as_a_number(num_workers),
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
        extras = Extras(
            *(device, transform, keep_on_host, concurrency, seed, retries, max_bad_samples),
            *(force_overlap, overlap_epochs, equal_steps),
        )
        if (original := lightning.original_of(self)) is not None:  # which knows only some options
            extras = original._aprefetch.extras
        made_sampler = sampler is None and batch_sampler is None and not is_iterable(dataset)
        self._aprefetch = Core(Extras(), History(), made_sampler=made_sampler)
        set_extras(self, **extras._asdict())

    def __getattr__(self, name: str) -> Any:
        if name in Extras._fields and "_aprefetch" in vars(self):
            return getattr(self._aprefetch.extras, name)
        return self.__getattribute__(name)  # which fails again, and says why

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Extras._fields and type(self) is DataLoader:
            set_extras(self, **{name: value})
        else:
            super().__setattr__(name, value)

    @property
    def num_workers(self) -> int:
        """As given, or with "auto" the number at present."""
        count: int = vars(self)["num_workers"]
        is_scaled = isinstance(count, Auto) and "_aprefetch" in vars(self)
        return Auto(self._aprefetch.scaler.staffing.workers) if is_scaled else count

    @num_workers.setter
    def num_workers(self, value: int | Literal["auto"]) -> None:
        count = _as_a_number(value)
        if "_aprefetch" in vars(self):
            self._aprefetch.extras.checked(self.dataset, is_auto=isinstance(count, Auto))
        vars(self)["num_workers"] = count

    @property
    def collate_fn(self) -> Any:
        """As given. Reading it is how we learn that Accelerate is replacing this loader."""
        collate_fn = vars(self)["collate_fn"]
        if "_aprefetch" not in vars(self) or not accelerate.is_rebuilding():
            return collate_fn
        given = self._aprefetch.extras.given()
        decisive = [name for name in _DECISIVE if name in given]
        decisive += ['num_workers="auto"'] * isinstance(self.num_workers, Auto)
        if lost := decisive + ["async reading"] * is_async_dataset(self.dataset):
            return accelerate.Withheld(collate_fn, self._aprefetch.options(self), lost)
        if lost := [name for name in given if name != "device"]:
            warnings.warn(
                f"Accelerate is rebuilding this loader as a stock one, without {', '.join(lost)}; "
                "call aprefetch.adopt, with those options, on the loader that it returns",
                RuntimeWarning,
                stacklevel=2,
            )
        return collate_fn

    @collate_fn.setter
    def collate_fn(self, value: Any) -> None:
        vars(self)["collate_fn"] = value

    @property
    def bad_samples(self) -> list[tuple[Any, BaseException]]:
        """The `(index, error)` of each sample that the current or last pass has replaced."""
        return list(self._aprefetch.report.bad_samples)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if lightning.is_calling(2):
            self._aprefetch.note_epochs(self)
            self._aprefetch.history.expect_epochs()
            if (state := lightning.withheld_state(self)) is not None:
                with contextlib.suppress(ValueError, TypeError):  # it allows other data here
                    self.load_state_dict(state)
                    self._aprefetch.history.finish_epoch()
        is_ours = type(self)._get_iterator is DataLoader._get_iterator
        if self._aprefetch.extras.equal_steps and is_ours:
            return self._begin(plain_reception())  # so that the other ranks learn of a `break`
        return super().__iter__()

    def _get_iterator(self) -> Any:
        return self._new_iterator(goes_on=False).begin(self, plain_reception())

    def __aiter__(self) -> AsyncIterator[Any]:
        if not self._iterates_as_ours():
            return aiter(stream(self, "cpu", depth=0, snapshot=False, sharded=True))
        return self._begin(Reception(awaits=True))

    def __aprefetch_source__(self) -> Source:
        begin = DataLoader._begin if self._iterates_as_ours() else None
        return OurSource(self, self._aprefetch, begin)

    def set_epoch(self, epoch: int) -> None:
        """Set the next pass's epoch, here and on the samplers and dataset that have the method."""
        self._aprefetch.set_epoch(self, _checks.whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered."""
        core = self._aprefetch
        settings, trainer = core.settings(self), lightning.saving_trainer()
        state = encode(core.history.position(settings, lightning.held_batches(trainer, self)))
        if trainer is None or serves_every_rank(settings):
            return state
        return state | {"ranks": tuple(gathered(state)[1:])}  # Lightning keeps only rank 0's

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """End the current pass, and make the next one go on from `state`."""
        core = self._aprefetch
        if is_lightnings := lightning.is_calling(2):
            core.note_epochs(self)
        settings = core.settings(self)
        position = core.history.checked(of_rank(state, place()[0]), settings)
        DataLoader.close(self)
        core.history.forget_loaded()
        if position.epoch_was_set:
            core.set_epoch(self, position.epoch)
        core.history.load(position, settings)
        if is_lightnings and settings.recipe.iterable and lightning.stopped_at_an_epochs_end():
            core.history.finish_epoch()
            if position.epoch_was_set and position.has_begun():  # that epoch's last hook is skipped
                core.set_epoch(self, position.epoch + 1)

    def stats(self) -> Stats:
        """Say how the current or last pass has gone, and what would make it faster."""
        core, source = self._aprefetch, self.__aprefetch_source__()
        return summarize(core.meter, source, Options(depth=DEPTH), core.held_back())

    def close(self) -> None:
        """End the current pass and stop the workers, persistent or not. A later pass is allowed."""
        self._aprefetch.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        DataLoader.close(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await wait_for_future(Executor(Jobs()).submit("clean-up", lambda: DataLoader.close(self)))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same position, and no pass or workers."""
        core = self._aprefetch
        kept = core.extras._asdict(), core.history.for_copy(core.settings(self)), core.made_sampler
        return vars(self) | {"_aprefetch": kept, "_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if is_old := "_aprefetch" not in state:  # as release 0.2.0 pickled it
            given = {name: state[name] for name in Extras._fields if name in state}
            state["_aprefetch"] = given, state.pop("_core"), False
            del state["_stream"], state["_meter"]
        extras, history, made_sampler = state["_aprefetch"]
        core = Core(Extras(**extras), history, made_sampler=made_sampler)
        vars(self).update(state, _aprefetch=core)
        if is_old:
            history.migrate(core.settings(self))

    def _iterates_as_ours(self) -> bool:
        names = ("__iter__", "_get_iterator")
        return all(getattr(type(self), name) is getattr(DataLoader, name) for name in names)

    def _new_iterator(self, *, goes_on: bool) -> LoaderIterator:
        if self.num_workers and not isinstance(self.num_workers, Auto):
            self.check_worker_number_rationality()
        lasting = self.persistent_workers and self.num_workers > 0
        return LoaderIterator(
            self._aprefetch, self._aprefetch.crew(lasting=lasting, goes_on=goes_on)
        )

    def _begin(self, reception: Reception) -> LoaderIterator:
        """Begin a pass that ends when its own iterator goes, though the workers may persist."""
        if self.persistent_workers and self.num_workers and self._iterator is None:
            self._iterator = self._new_iterator(goes_on=False)
        return self._new_iterator(goes_on=True).begin(self, reception)


def core_of(loader: DataLoader[Any]) -> Core:
    return loader._aprefetch


def set_extras(loader: DataLoader[Any], **changes: Any) -> None:
    core = loader._aprefetch
    is_auto = isinstance(loader.num_workers, Auto)
    core.extras = extras = core.extras._replace(**changes).checked(loader.dataset, is_auto=is_auto)
    if type(loader) is DataLoader:  # Lightning rebuilds a loader from its attributes
        vars(loader).update(extras._asdict())
    # A loop that finds `set_epoch` on the sampler may not look on the dataset.
    if (extras.seed is not None or is_auto) and not hasattr(loader.dataset, "set_epoch"):
        core.note_epochs(loader)


def _as_a_number(workers: Any) -> Any:
    if isinstance(workers, str):
        _checks.one_of("num_workers, if it is no number,", workers, ["auto"])
        return Auto(1)
    return workers


class _AsIterable(data.IterableDataset[Any]):
    """Stands in for a dataset with `__aiter__`, so that PyTorch checks the arguments for one."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError
