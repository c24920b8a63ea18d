"""What a loader remembers between passes: which epoch comes next, and from where."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._sync.overlap import Trust
from . import rngs
from .settings import Settings
from .state import Position, own_generators
from .trail import Trail


class History:
    """The last pass's trail, a loaded position, and the epoch that the user has set."""

    def __init__(self) -> None:
        self.trail: Trail | None = None
        self.resume: Position | None = None  # loaded, and not yet taken up by a pass
        self.asked_for: int | None = None  # by `set_epoch`, since the last pass began
        self.epoch_was_set = False
        self.lasting_seed: int | None = None  # of the persistent workers, which draw no other
        self.global_rng: Any = None  # stands in for torch's, after a load that did not restore it
        self.bad_samples: list[tuple[Any, BaseException]] = []  # of the last pass
        self.trust: Trust | None = None  # of its concurrent reads in this process
        self.cpu = self.wall = 0.0  # spent making its batches

    def held_back(self) -> list[str]:
        reason = self.trust and self.trust.explain()
        return [reason] if reason else []

    def set_epoch(self, epoch: int) -> None:
        resume, self.asked_for, self.epoch_was_set = self.resume, epoch, True
        if resume is not None and epoch < resume.epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the state that was loaded, which is from epoch "
                f"{resume.epoch}; start your loop at state['epoch']",
                RuntimeWarning,
                stacklevel=3,
            )

    def load(self, position: Position, settings: Settings) -> None:
        rngs.restore(own_generators(settings), position.generators)
        if position.rank != settings.rank():  # whose workers must not share that rank's seeds
            seed = position.base_seed and rngs.mix(position.base_seed, settings.rank()) >> 1
            position = position._replace(base_seed=seed, global_rng=None)
        self.resume, self.trail, self.asked_for = position, None, None
        self.global_rng = position.global_rng
        self.epoch_was_set = position.epoch_was_set
        self.lasting_seed = position.base_seed if settings.persistent else None

    def finish_epoch(self) -> None:
        """Count the loaded epoch as over, though it may have been left early."""
        if (resume := self.resume) is not None and resume.has_begun():
            self.resume = resume._replace(finished=True)
            if self.asked_for == resume.epoch:
                self.asked_for = None

    def next_epoch(self, settings: Settings) -> int:
        """Follow `set_epoch`, on the loader or else on its sampler, and otherwise count passes."""
        if self.asked_for is not None:
            return self.asked_for
        if (last := self.resume) is not None:
            following = last.epoch + last.finished
        elif (trail := self.trail) is not None:
            last, following = trail.origin, trail.origin.epoch + trail.was_read()
        else:
            last, following = Position(sampler_epoch=0), 0
        current = settings.sampler_epoch()
        return following if current is None or current == last.sampler_epoch else current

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
        if (
            self.resume is not None
            and rngs.plain(self.global_rng) == torch.get_rng_state().tolist()
        ):
            self.global_rng = None

    def position(self, settings: Settings) -> Position:
        position = self._position(settings)
        if settings.seed is not None or settings.generator is not None:
            return position
        rng = self.global_rng
        return position._replace(global_rng=torch.get_rng_state().numpy() if rng is None else rng)

    def _position(self, settings: Settings) -> Position:
        trail, resume = self.trail, self.resume
        if resume is not None and self.asked_for in (None, resume.epoch):
            return resume
        if resume is not None and resume.has_begun():
            return resume._replace(finished=True)  # its generators have yet to be advanced
        if trail is not None and self.asked_for is None:
            position = trail.position()
            same = (position.sampler_epoch, trail.sampler_epoch)
            moved_on = settings.sampler_epoch() not in same and trail.was_read()
            if not (moved_on or trail.is_over()):
                if position.has_begun() or settings.seed is not None:
                    return position._replace(draws=list(position.draws))
                return self.origin(settings, position.epoch, position.base_seed)
            if settings.recipe.iterable:  # the dataset's own state may matter to the next epoch
                return position._replace(finished=True)
        return self.origin(settings, self.next_epoch(settings), self.lasting_seed)

    def origin(self, settings: Settings, epoch: int, base_seed: int | None) -> Position:
        """Return the position at the start of an epoch, as things stand."""
        return Position(
            epoch,
            rank=settings.rank(),
            sampler_epoch=settings.sampler_epoch(),
            epoch_was_set=self.epoch_was_set,
            base_seed=base_seed,
            generators=rngs.states_of(own_generators(settings)),
        )
