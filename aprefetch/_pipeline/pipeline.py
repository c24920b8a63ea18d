"""A source and its devices, from pass to pass. A `stream` is a pipeline with one member.

Only consumers take the lock here, to choose and begin passes; our own threads never need it. It is
reentrant, because a signal handler may interrupt its holder, and what a handler may call
(`position`, `close`, the statistics) does without it.
"""

import contextlib
import itertools
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any
from weakref import ref

import torch

from .._device.cuda import make_mover
from .._sources import turns
from .._sources.bookmark import Bookmark
from .._sources.source import Source
from .._sources.steward import Steward
from .._sync import process
from .._sync.threads import CLOSE_WAIT, Job, Jobs
from .._sync.waiting import on_a_loop, sleep_until
from .._torch_private.dynamo import untraced
from .barrier import Barrier
from .drivers import ThreadDriver
from .options import Options
from .passes import Joining, Pass

_serial = itertools.count(1)
_inherited: list[Any] = []  # freeing these in a forked child would stop the parent's workers


class Pipeline:
    """What a stream or fan keeps between passes."""

    jobs: Jobs
    barrier: Barrier
    _launched: list[Pass]
    _lock: threading.RLock

    def __init__(self, source: Source, devices: Sequence[torch.device], options: Options) -> None:
        self.source = source
        self.steward = Steward(source, options.restart, options.own_loop)
        self.options = options
        self.movers = [
            make_mover(device, copy_streams=options.copy_streams, pin=options.pin)
            for device in devices
        ]
        for mover in self.movers:
            mover.keeps_arrays = options.keeps_arrays
        self.loaded_epoch = 0
        self.step = 0  # batches that `steps()` has given
        self._make_pass = partial(
            Pass, self.steward, self.movers, options, f"stream {next(_serial)}"
        )
        self._start_afresh()
        self.latest = self._make_pass(self.barrier.changed)  # to have begun; at first, a blank one
        self.latest.close()
        self._moved: tuple[Pass, Bookmark] | None = None  # by `set_epoch` or `load`, after a pass
        process.services.add(self)

    def next_pass(self, members: Sequence[int], holder: ref[Any]) -> Pass | None:
        with self._lock:
            if (following := self.barrier.next_pass(members)) is not None:
                for member in members:
                    following.lanes[member].hold(holder)
            return following

    def start(self, waiting: Pass, how: Joining) -> bool:
        """Make sure that a pass runs. Return False if it must wait for those before it."""
        with self._lock:
            before = self.latest
            if before is not waiting:
                if self.barrier.stragglers(waiting) or not waiting.is_attended():
                    return False
                self.barrier.go_on_to(waiting)
                base = self._position_for_new_pass()
                if not before.can_hand_over():
                    before.close()
                waiting.begin(base, before, self.jobs, how)
                self.latest, self._moved = waiting, None
            if waiting not in self._launched:
                waiting.launch(self.jobs, how)
                self._launched = [waiting] if how.asks else []
            return True

    def read_afresh(self, running: Pass) -> None:
        """Call `iter()` for a pass that took over nothing but the end of the source."""
        with self._lock:
            self._launched = []
            if running.only_the_end_was_kept():
                running.read_afresh(self.jobs)

    def leave(self, member: int) -> None:
        with self._lock:
            self.barrier.leave(member)

    def close(self) -> None:
        self.barrier.end_all()
        self.latest.close()

    def clean_up_jobs(self) -> list[Job]:
        """Return the threads and tasks that are on their way out."""
        if self.latest.is_attended():
            return []
        staying = self.latest.jobs_that_stay()
        return [job for job in self.jobs.alive() if job not in staying]

    def wait_for_source(self) -> None:
        """Let a pass that has ended get out of the source, unless waiting would stall a loop."""

        def is_out() -> bool:
            return not any(o.is_leaving() and o.can_run() for o in turns.owners(self.source.value))

        if not on_a_loop():
            sleep_until(turns.changed, is_out, perf_counter() + CLOSE_WAIT)

    def has_epochs(self) -> bool:
        return bool(self.steward.resumer.epoch_setters())

    def set_epoch(self, epoch: int) -> None:
        self.move_to_epoch(epoch)
        if self.has_epochs():
            self.wait_for_source()
            self.steward.set_epoch(epoch)
            if self.options.checkpoint and self.options.restart is False and self._is_mid_epoch():
                warnings.warn(
                    "restart=False goes on with an iterator from before this set_epoch, which a "
                    "saved state cannot reproduce; count your run with steps() instead of epochs()",
                    RuntimeWarning,
                    stacklevel=3,
                )

    def next_epoch(self) -> int:
        """Return the epoch of a pass that would begin now."""
        return self._position().epoch + self.was_left_early()

    def was_left_early(self) -> bool:
        """Tell whether a new pass would give up an epoch that has not been seen to end."""
        now, latest = self._position(), self.latest
        was_read = self._moved is None and latest.lanes[0].taken and now.epoch == latest.base.epoch
        is_inside = was_read or (now.at in ("middle", "last") and not now.loaded)
        return bool(is_inside and not self._goes_on())

    def move_to_epoch(self, epoch: int) -> None:
        with self._lock:
            self.barrier.end_all()
            position = self._position_for_new_pass()
            if epoch != position.epoch and not self.steward.keeps:
                position = position.for_new_pass()
            self._moved = self.latest, position._replace(epoch=epoch)

    def position(self) -> Bookmark:
        position = self._position(patient=True)
        if position.at == "start" and position.state is None:
            return position._replace(state=self.steward.initial_state())
        return position

    def load(self, position: Bookmark) -> None:
        """Go on from a position. The caller has closed the pipeline, and waited for that."""
        if any(job.thread and not job.done for job in self.jobs.alive()):
            raise RuntimeError("cannot load a state while the last pass is stuck in the source")
        self.steward.load(position)
        self._moved, self.loaded_epoch = (self.latest, position), position.epoch

    def is_loaded(self) -> bool:
        return self._position().loaded

    def abandon(self) -> None:
        """Clean up once no user can reach this pipeline."""
        driver = self.latest.producer.driver if self.latest.begun else None
        self.steward.abandon()
        will_free_it = isinstance(driver, ThreadDriver) and driver.is_alive()
        self.close()
        if driver is not None and not will_free_it and self.steward.is_slow_to_free():
            with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
                self.jobs.spawn("clean-up", self.steward.free_if_abandoned)

    def _position(self, *, patient: bool = False) -> Bookmark:
        latest, moved = self.latest, self._moved
        return moved[1] if moved and moved[0] is latest else latest.position(patient=patient)

    def _is_mid_epoch(self) -> bool:
        return self.latest.can_hand_over() and not self.steward.goes_on_when_reopened()

    def _position_for_new_pass(self) -> Bookmark:
        position = self._position()
        if position.loaded and position.at == "last" and self.source.has_moved_on():
            return position.for_new_pass()._replace(epoch=position.epoch + 1)
        return position if position.loaded or self._goes_on() else position.for_new_pass()

    def _goes_on(self) -> bool:
        return self.latest.can_hand_over() or self.steward.goes_on_when_reopened()

    def _start_afresh(self) -> None:
        self.jobs = Jobs()
        self.barrier = Barrier(self._make_pass, len(self.movers), self.options.mode == "first_free")
        self._launched = []
        self._lock = threading.RLock()

    def abort(self) -> None:
        self.close()

    def in_forked_child(self) -> None:
        _inherited.append((self.latest, self.source.value))
        self._moved = self.latest, self._position()
        for each in (*self.barrier.passes, self.latest):
            each.disown()
        self.steward.in_forked_child()
        self._start_afresh()


@untraced
class Lifetime:
    """Held by everything that a user holds, and by no thread, so its end is the pipeline's."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        pipeline.steward.belongs_to(self)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.pipeline.abandon()
