"""What a loader remembers between passes: which epoch comes next, and from where."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from ..._sources.traits import has_state
from ..making.makers import dataset_attributes
from ..making.resumable import Stateful
from ..making.work import Progress, Snapshot
from ..settings import EpochNote, Settings
from . import released, rngs
from .attributes import Attributes, is_epoch
from .layout import describe, fitted
from .ledger import Ledger
from .plan import Past, Plan, plan
from .position import Position
from .sampling import sampler_attributes, unbatched
from .state import VERSION, decode

_TORCH = {"torch": rngs.GLOBALS["torch"]}
_READ_AHEAD = (
    "a stream or fan has read ahead of you in this loader, so its state would skip batches; make "
    "the outermost one with checkpoint=True, and save that one's state_dict()"
)


class History:
    """The last pass's ledger, a loaded position, and the epoch that the user has set.

    Only its own methods change it. Pickled loaders hold one.
    """

    resume: Position | None = None  # loaded, and not yet taken up by a pass
    asked_for: int | None = None  # by `set_epoch`, since the last pass began
    epoch_was_set = False
    lasting_seed: int | None = None  # of a loaded state's persistent workers, until they start
    global_rng: Any = None  # stands in for torch's, after a load that did not restore it
    drawn_seed: int | None = None  # which `num_workers="auto"` implies
    _ledger: Ledger | None = None
    _older: Ledger | None = None  # a pass that was open when that one began
    _workers_seed: int | None = None  # of the persistent workers that run
    _is_told = False
    _has_run = 0  # 1 if some pass has been read before the last, perhaps in another process
    _as_loaded: Any = None  # the counters, just after the load

    @property
    def first(self) -> dict[str, int]:
        """What the samplers and the dataset held when they were first seen."""
        first: dict[str, int] = vars(self).setdefault("_first", {})
        return first

    def attributes(self, settings: Settings) -> Attributes:
        attributes = sampler_attributes(settings, self.first)
        if "generators" not in self.first:
            own = {k: v for k, v in attributes.generators().items() if k != "loader.generator"}
            self.first["generators"] = rngs.mix(rngs.plain(rngs.save(own))) if own else 0
        return attributes

    def layout(self, settings: Settings) -> dict[str, Any]:
        self.attributes(settings)
        return describe(settings, self.first["generators"])

    def set_epoch(self, epoch: int) -> None:
        self.refuse_to_discard(epoch)
        self.asked_for, self.epoch_was_set = epoch, True

    def refuse_to_discard(self, epoch: int) -> None:
        if self.resume is not None and epoch < self.resume.epoch and not self._is_told:
            raise ValueError(
                f"set_epoch({epoch}) would discard the state that was loaded, which is from epoch "
                f"{self.resume.epoch}; start your loop at state['epoch']"
            )

    def draw_seed(self, settings: Settings) -> None:
        """Draw the one that "auto" implies, once, as PyTorch draws its base seed."""
        if settings.draws_its_seed() and self.drawn_seed is None:
            self.notice_restored_rng()
            with self.drawing():
                self.drawn_seed = rngs.draw_base_seed(settings.generator)
            if self.resume is not None:
                layout = self.resume.layout | {"seed": self.drawn_seed}
                self.resume = self.resume._replace(layout=layout)

    def has_run(self) -> bool:
        """Tell whether a pass came before the last one to begin."""
        return bool(self._has_run)

    def expect_epochs(self) -> None:
        """A framework will set them."""
        self._is_told = True

    def forget_loaded(self) -> None:
        self.resume = None

    def checked(self, state: Any, settings: Settings) -> Position:
        """Return the position that a state means for this loader, and change nothing."""
        is_pipe = isinstance(settings.recipe.dataset, IterDataPipe)
        position = decode(state, self.attributes(settings).generators(), is_pipe=is_pipe)
        return fitted(position, settings, self.layout(settings))

    def load(self, position: Position, settings: Settings) -> None:
        samplers, dataset = self.attributes(settings), self._local_dataset(settings)
        samplers.restore(position.generators)
        if position.sampler_epoch is not None:
            settings.restore_sampler_epoch(position.sampler_epoch)
        for progress in position.workers if not position.layout["num_workers"] else ():
            progress = progress if progress.is_past else progress.start or progress
            dataset.restore((progress.state and progress.state.attributes) or {})
        self._as_loaded = samplers.counters() | dataset.counters()
        self.resume, self._ledger, self._older, self.asked_for = position, None, None, None
        self._has_run |= bool(position.epoch or position.has_begun())
        self.global_rng = position.global_rng
        self.drawn_seed = position.layout.get("seed") if settings.draws_its_seed() else None
        self.epoch_was_set = position.epoch_was_set
        self.lasting_seed = self._workers_seed = position.base_seed if settings.persistent else None

    def told(self, settings: Settings) -> dict[str, int]:
        """Return the counters that the user has set since the load, as `set_epoch` does."""
        now = self.attributes(settings).counters() | self._local_dataset(settings).counters()
        before = self._as_loaded or now
        is_asked = self.asked_for is not None
        return {
            key: value
            for key, value in now.items()
            if value != before.get(key) or (is_asked and is_epoch(key))
        }

    def migrate(self, settings: Settings) -> None:
        """Bring up to date one that release 0.2.0 pickled."""
        if self.resume is not None:
            names = released.in_old_order(self.attributes(settings).generators())
            self.resume = released.migrated(self.resume, names, self.layout(settings))
            self.global_rng = None if self.global_rng is None else bytes(self.global_rng)

    def finish_epoch(self) -> None:
        """Count the loaded epoch as over, though it may have been left early."""
        if (resume := self.resume) is not None and resume.has_begun():
            self.resume = resume._replace(finished=True)
            if self.asked_for == resume.epoch:
                self.asked_for = None

    def plan(self, settings: Settings) -> Plan:
        ledger = self._ledger
        notes = (each for each in settings.epoch_holders() if type(each) is EpochNote)
        is_told = self._is_told or self.epoch_was_set or any(note.was_called for note in notes)
        last, was_read = (ledger.position(), ledger.was_read()) if ledger else (None, False)
        past = Past(self.resume, last, was_read, self.asked_for, is_told)
        return plan(past, settings.sampler_epoch())

    def begin(self, ledger: Ledger, workers_seed: int | None) -> None:
        self._has_run |= self._ledger is not None and self._ledger.was_read()
        older = self._followed()
        self._older = older if older is not None and not older.is_closed else None
        self._ledger, self.resume, self.asked_for = ledger, None, None
        if workers_seed is not None:
            self.lasting_seed, self._workers_seed = None, workers_seed

    def for_copy(self, settings: Settings) -> "History":
        """Return what a copy of the loader starts with. A pass that is under way counts as over."""
        copy = History()
        copy.drawn_seed = self.drawn_seed
        if self._ledger or self.resume or self.asked_for is not None:
            copy.resume = self.position(settings, 0)
            copy.global_rng, copy.epoch_was_set = self.global_rng, self.epoch_was_set
            if self.resume is None:  # the copy's sampler and dataset are where ours are
                copy.resume = copy.resume._replace(sampler=None, workers=(), drawn=-1)
                copy.finish_epoch()
        return copy

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Draw an epoch's seeds. A restarted process would otherwise repeat its first epoch's."""
        if self.global_rng is None:
            yield
            return
        with rngs.globals_restored():
            rngs.load(_TORCH, {"torch": self.global_rng})
            yield
            self.global_rng = rngs.save(_TORCH)["torch"]

    def notice_restored_rng(self) -> None:
        if self.resume and rngs.plain(self.global_rng) == rngs.plain(rngs.save(_TORCH)["torch"]):
            self.global_rng = None

    def position(self, settings: Settings, lag: int | None = None) -> Position:
        """Return where the consumer stands, or where we stood `lag` batches ago."""
        ledger, resume = self._followed(), self.resume
        if resume is not None and self.asked_for in (None, resume.epoch):
            return resume
        if resume is not None:  # its samplers and dataset have yet to be brought past it
            later = self.plan(settings)
            moved = resume._replace(epoch=later.epoch, key=later.key, is_told=later.is_told)
            moved = moved._replace(sampler_epoch=settings.sampler_epoch(), epoch_was_set=True)
            return resume._replace(finished=True) if resume.has_begun() else moved
        if ledger is not None and self.asked_for is None and self._is_current(ledger, settings):
            if lag is None and ledger.is_ahead_of_its_consumer():
                raise RuntimeError(_READ_AHEAD)
            if lag or not ledger.is_over():
                return self._within(ledger, settings, lag)
        planned = self.plan(settings)
        origin = self.origin(settings, planned, self._workers_seed)
        return origin._replace(
            sampler=self.samplers_start(settings),
            workers=self._ends(settings),
            global_rng=self._global_rng(settings),
        )

    def origin(self, settings: Settings, planned: Plan, base_seed: int | None) -> Position:
        """Return the position at the start of an epoch, as things stand."""
        return Position(
            planned.epoch,
            key=planned.key,
            is_told=planned.is_told,
            rank=settings.rank(),
            sampler_epoch=settings.sampler_epoch(),
            epoch_was_set=self.epoch_was_set,
            base_seed=base_seed,
            generators=self.attributes(settings).save(),
            layout=self.layout(settings),
            version=VERSION,
        )

    def samplers_start(self, settings: Settings) -> Progress | None:
        """Return the sampler's own state, as the last pass has left it."""
        own = Stateful(unbatched(settings.index_sampler)).save()
        return None if own is None else self._past(Snapshot(own=own))

    def workers_ends(self, settings: Settings) -> tuple[Progress, ...]:
        """Return where the last pass left the datasets of persistent workers."""
        if self._ledger is None or not settings.persistent:
            return ()
        last = self._ledger.position(0)
        is_same = last.layout["num_workers"] == settings.num_workers
        return tuple(each.past() for each in last.workers) if is_same else ()

    def _ends(self, settings: Settings) -> tuple[Progress, ...]:
        dataset = settings.recipe.dataset
        if settings.num_workers or not (settings.recipe.iterable or has_state(dataset)):
            return self.workers_ends(settings)
        own, attributes = Stateful(dataset).save(), self._local_dataset(settings).save()
        return (self._past(Snapshot(own=own, attributes=attributes)),) if own or attributes else ()

    def _past(self, saved: Snapshot) -> Progress:
        ledger = self._ledger
        given, ended = (
            (1, ledger.ran_out()) if ledger and ledger.was_read() else (self._has_run, False)
        )
        return Progress(given, saved._replace(batches=given), ended, is_past=True)

    def _within(self, ledger: Ledger, settings: Settings, lag: int | None) -> Position:
        position = ledger.position(lag, exact=True)
        position = position._replace(
            draws=list(position.draws), global_rng=self._global_rng(settings)
        )
        if self._ledger is not None and ledger is not self._ledger:
            position = position._replace(latest_key=self._ledger.origin.seed_key())
        if position.has_begun() or settings.num_workers or ledger.was_read():
            return position
        ends = self._ends(settings)
        if ends and ends[0].state and (start := position.workers[0].start) and start.state:
            saved = ends[0].state._replace(attributes=start.state.attributes)  # before `iter()`
            ends = (ends[0]._replace(state=saved),)
        sampler = position.sampler or self.samplers_start(settings)
        return position._replace(sampler=sampler, workers=ends)

    def _followed(self) -> Ledger | None:
        """Return the pass that gave the last batch, or one that a finished peek interrupted."""
        older, newer = self._older, self._ledger
        if older is None or newer is None:
            return newer
        is_peek = newer.is_closed and not older.is_closed and newer.given <= older.given
        return older if is_peek or older.given_at > newer.given_at > 0 else newer

    def _is_current(self, ledger: Ledger, settings: Settings) -> bool:
        """Tell whether the next pass is not yet in sight."""
        if not ledger.was_read():
            return not ledger.is_closed or ledger.origin.has_begun()
        return settings.sampler_epoch() in (ledger.origin.sampler_epoch, ledger.sampler_epoch)

    def _global_rng(self, settings: Settings) -> Any:
        if settings.seed is not None or settings.generator is not None:
            return None
        return rngs.save(_TORCH)["torch"] if self.global_rng is None else self.global_rng

    def _local_dataset(self, settings: Settings) -> Attributes:
        return dataset_attributes(settings.recipe, self.first)


released.alias_modules(sys.modules[__name__])
