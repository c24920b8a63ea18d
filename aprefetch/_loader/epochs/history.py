"""What a loader remembers between passes: which epoch comes next, and from where."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..settings import EpochNote, Settings
from . import rngs
from .ledger import Ledger
from .plan import Past, Plan, plan
from .position import Position
from .state import own_generators


class History:
    """The last pass's ledger, a loaded position, and the epoch that the user has set.

    Only its own methods change it. Pickled loaders hold one.
    """

    resume: Position | None = None  # loaded, and not yet taken up by a pass
    asked_for: int | None = None  # by `set_epoch`, since the last pass began
    epoch_was_set = False
    lasting_seed: int | None = None  # of a loaded state's persistent workers, until they start
    global_rng: Any = None  # stands in for torch's, after a load that did not restore it
    _ledger: Ledger | None = None
    _workers_seed: int | None = None  # of the persistent workers that run
    _is_told = False

    def set_epoch(self, epoch: int) -> None:
        resume, self.asked_for, self.epoch_was_set = self.resume, epoch, True
        if resume is not None and epoch < resume.epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the state that was loaded, which is from epoch "
                f"{resume.epoch}; start your loop at state['epoch']",
                RuntimeWarning,
                stacklevel=3,
            )

    def expect_epochs(self) -> None:
        """A framework will set them."""
        self._is_told = True

    def forget_loaded(self) -> None:
        self.resume = None

    def load(self, position: Position, settings: Settings) -> None:
        rngs.restore(own_generators(settings), position.generators)
        if position.rank != settings.rank():  # whose workers must not share that rank's seeds
            seed = position.base_seed and rngs.mix(position.base_seed, settings.rank()) >> 1
            position = position._replace(base_seed=seed, global_rng=None)
        self.resume, self._ledger, self.asked_for = position, None, None
        self.global_rng = position.global_rng
        self.epoch_was_set = position.epoch_was_set
        self.lasting_seed = self._workers_seed = position.base_seed if settings.persistent else None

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

    def last_position(self) -> Position | None:
        return None if self._ledger is None else self._ledger.position()

    def begin(self, ledger: Ledger, workers_seed: int | None) -> None:
        self._ledger, self.resume, self.asked_for = ledger, None, None
        if workers_seed is not None:
            self.lasting_seed, self._workers_seed = None, workers_seed

    def for_copy(self, settings: Settings) -> "History":
        """Return what a copy of the loader starts with. A pass that is under way counts as over."""
        copy = History()
        if self._ledger or self.resume or self.asked_for is not None:
            copy.resume = self.position(settings)
            copy.global_rng, copy.epoch_was_set = self.global_rng, self.epoch_was_set
            if self.resume is None:
                copy.finish_epoch()
        return copy

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Draw an epoch's seeds. A restarted process would otherwise repeat its first epoch's."""
        if self.global_rng is None:
            yield
            return
        with rngs.globals_restored():
            rngs.restore([torch.default_generator], [self.global_rng])
            yield
            (self.global_rng,) = rngs.states_of([torch.default_generator])

    def notice_restored_rng(self) -> None:
        if self.resume and rngs.plain(self.global_rng) == torch.get_rng_state().tolist():
            self.global_rng = None

    def position(self, settings: Settings) -> Position:
        position = self._position(settings)
        if settings.seed is not None or settings.generator is not None:
            return position
        rng = self.global_rng
        return position._replace(global_rng=torch.get_rng_state().numpy() if rng is None else rng)

    def _position(self, settings: Settings) -> Position:
        ledger, resume = self._ledger, self.resume
        if resume is not None and self.asked_for in (None, resume.epoch):
            return resume
        if resume is not None and resume.has_begun():
            return resume._replace(finished=True)  # its generators have yet to be advanced
        if ledger is not None and self.asked_for is None:
            position = ledger.position()
            same = (position.sampler_epoch, ledger.sampler_epoch)
            moved_on = settings.sampler_epoch() not in same and ledger.was_read()
            if not (moved_on or ledger.is_over()):
                if position.has_begun() or settings.seed is not None:
                    return position._replace(draws=list(position.draws))
                return self.origin(settings, self.plan(settings), position.base_seed)
            if settings.recipe.iterable:  # the dataset's own state may matter to the next epoch
                return position._replace(finished=True)
        return self.origin(settings, self.plan(settings), self._workers_seed)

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
            generators=rngs.states_of(own_generators(settings)),
        )
