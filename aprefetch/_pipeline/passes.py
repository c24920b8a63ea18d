"""One pass: its lanes, its threads, and how far it has got. A pass is never used again.

A consumer may leave from a finalizer or a signal handler, or be interrupted while it starts the
pass or leaves it. So nothing here takes a lock, and `launch`, `leave` and `close` can be repeated
to finish what an earlier call began.
"""

from collections.abc import Sequence
from time import perf_counter

from .._device.modes import Modes
from .._device.mover import Mover
from .._sources.position import Position
from .._sources.source import Source
from .._sync.threads import Job, Jobs
from .._sync.waiting import Condition, running_loop, sleep_until
from .audience import Audience
from .drivers import InlineDriver, ThreadDriver
from .lane import DROPPED, FINISHED, KEPT, Lane, Mark, State
from .options import Options
from .producer import Producer
from .task_drivers import OwnLoopDriver, TaskDriver
from .transfer import Transfer

_WAIT_FOR_END = 0.1  # seconds that a checkpoint waits to learn whether its batch was the last


class Pass:
    """One `for` over a stream, or one for each member of a fan."""

    producer: Producer  # once it has begun

    def __init__(
        self, source: Source, movers: Sequence[Mover], options: Options, name: str, left: Condition
    ) -> None:
        self.audience = Audience(movers, options, name, left)
        self.lanes = self.audience.lanes
        self.base = Position()  # where it began
        self.begun = False
        self.resumed = False  # it goes on with the last pass's producer
        self._source = source
        self._options = options
        self._transfer_jobs: dict[Lane, Job] = {}

    def is_attended(self) -> bool:
        return any(lane.is_attended() for lane in self.lanes)

    def begin(self, base: Position, before: "Pass", jobs: Jobs, *, inline: bool) -> None:
        """Get a producer, and with the last pass's its queues. Nothing runs yet."""
        self.base, self.resumed = base, before.can_hand_over()
        if self.resumed:
            self.producer = before.producer
        else:
            self.producer = Producer(self._source, self._options, base, self.audience, jobs)
        inline = inline and not isinstance(self.producer.driver, ThreadDriver)
        self.audience.begin(before.audience if self.resumed else None, inline=inline)
        self.begun = True

    def launch(self, jobs: Jobs, *, inline: bool) -> None:
        """Start the threads. This runs at the first wait, whose modes the source is to see."""
        producer = self.producer
        producer.serve(self.audience)
        for lane, has_thread in zip(self.lanes, self.audience.transfers, strict=True):
            if has_thread and lane.is_attended() and lane not in self._transfer_jobs:
                transfer = Transfer(lane, self._options, producer.tidy)
                name = f"transfer to {lane.mover.device}"
                self._transfer_jobs[lane] = jobs.spawn(name, transfer.run)
        if not producer.is_done():
            producer.driver = self._driver(jobs, inline)
            producer.driver.start()
        producer.settle()

    def only_the_end_was_kept(self) -> bool:
        nothing_came = not any(
            lane.taken or lane.skipped or lane.queue.held() for lane in self.lanes
        )
        return self.resumed and nothing_came and self.producer.error is None

    def read_afresh(self, jobs: Jobs) -> None:
        """Replace the producer that was taken over, which had nothing left."""
        base = self.position_after_end()._replace(epoch=self.base.epoch)
        for lane in self.lanes:
            lane.queue.forget_rounds()
        producer = Producer(self._source, self._options, base, self.audience, jobs)
        self.base, self.producer, self.resumed = base, producer, False

    def can_hand_over(self) -> bool:
        return self.begun and self.producer.keeps()

    def leave(self, lanes: Sequence[Lane], state: State | None = None) -> None:
        self.audience.leave(lanes, state or (KEPT if self._source.keeps else DROPPED))
        if self.begun and self.producer.audience is self.audience:
            self.producer.settle()

    def close(self) -> None:
        """End the pass for everyone, and keep nothing."""
        self.audience.leave(self.lanes, DROPPED)
        if self.begun:
            self.producer.stop()

    def disown(self) -> None:
        """End a forked child's copy of the pass, without a sign to the parent's threads."""
        self.begun = False
        self.audience.disown()

    def jobs_that_stay(self) -> list[Job | None]:
        """Return the thread or task that is parked for the next pass."""
        driver = self.producer.driver if self.can_hand_over() else None
        own = [driver.job] if isinstance(driver, ThreadDriver | TaskDriver) else []
        return [*own, *self.producer.reader.jobs()] if driver else []

    def position(self, *, patient: bool = False) -> Position:
        """Return the position up to which every batch has been delivered."""
        if not self.begun:
            return self.base
        if self.producer.exhausted and all(lane.state is FINISHED for lane in self.lanes):
            return self.position_after_end()
        owed = [lane for lane in self.lanes if lane.is_owed() or not self.producer.exhausted]
        lasts = [lane.last or (-1, []) for lane in owed or self.lanes]
        _, marks = (min if owed else max)(lasts, key=lambda last: last[0])
        if not marks:
            return self.base
        mark = marks[-1]
        at = "last" if self._is_last(mark, patient) else "middle"
        return Position(self.base.epoch, at, mark.state, mark.batch)  # type: ignore[arg-type]

    def position_after_end(self) -> Position:
        base, last = self.base, self.producer.last_mark
        if last is not None:
            return Position(base.epoch + 1, "end", last.state)
        unread = base.loaded and base.at == "last"
        at = "end" if base.at in ("middle", "last") else base.at
        return Position(base.epoch + 1, at, base.state, loaded=unread)

    def _is_last(self, mark: Mark, patient: bool) -> bool:
        # Loaded with this state, some sources would go straight on with their next epoch.
        producer = self.producer
        if self._source.starts_next_epoch is False or producer.last_mark is not mark:
            return False
        if (length := self._source.length()) is not None and mark.batch < length:
            return producer.exhausted

        def knows() -> bool:
            return producer.last_mark is not mark or not producer.is_wanted()

        if patient and self._options.depth and isinstance(producer.driver, ThreadDriver):
            sleep_until(self.lanes[-1].queue.arrival, knows, perf_counter() + _WAIT_FOR_END)
        return (producer.exhausted or mark.batch == length) and producer.last_mark is mark

    def _driver(self, jobs: Jobs, inline: bool) -> ThreadDriver | TaskDriver | InlineDriver:
        producer, old = self.producer, self.producer.driver
        if inline and not isinstance(old, ThreadDriver):
            return old if isinstance(old, InlineDriver) else InlineDriver(producer)
        movers = [lane.mover for lane in self.lanes]
        modes = Modes.current(max(movers, key=lambda mover: mover.slots is not None))
        if isinstance(old, ThreadDriver | OwnLoopDriver) or (
            isinstance(old, TaskDriver) and old.loop is running_loop() and not old.is_spent()
        ):
            old.modes = modes
            return old
        if self._source.is_async and self._source.own_loop:
            return OwnLoopDriver(producer, jobs, modes)
        if self._source.is_async:
            return TaskDriver(producer, jobs, modes, running_loop())
        return ThreadDriver(producer, jobs, modes)
