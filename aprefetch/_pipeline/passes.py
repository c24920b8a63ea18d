"""One pass: its lanes, its threads, and how far it has got. A pass is never used again.

A consumer may leave from a finalizer or a signal handler, or be interrupted while it starts the
pass or leaves it. So nothing here takes a lock, and `launch`, `leave` and `close` can be repeated
to finish what an earlier call began.
"""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from .._device.modes import Modes
from .._device.mover import Mover
from .._sources.bookmark import Bookmark
from .._sources.steward import Steward
from .._sync.threads import Job, Jobs
from .._sync.waiting import Condition, running_loop, sleep_until
from .._torch_private.tensors import default_device
from .audience import Audience
from .drivers import InlineDriver, ThreadDriver
from .lane import DROPPED, FINISHED, KEPT, Lane, Mark, Standing
from .options import Options
from .producer import Producer
from .task_drivers import OwnLoopDriver, TaskDriver
from .transfer import Transfer

_WAIT_FOR_END = 0.1  # seconds that a checkpoint waits to learn whether its batch was the last


class Joining(NamedTuple):
    """How a consumer reads its pass."""

    inline: bool  # it fetches on its own thread
    together: bool  # it reads every member
    asks: bool = True  # for a batch, and not only for `iter()` on the source


class Pass:
    """One `for` over a stream, or one for each member of a fan."""

    producer: Producer  # once it has begun

    def __init__(
        self,
        steward: Steward,
        movers: Sequence[Mover],
        options: Options,
        name: str,
        left: Condition,
    ) -> None:
        self.audience = Audience(movers, options, name, left)
        self.lanes = self.audience.lanes
        self.base = Bookmark()  # where it began
        self.begun = False
        self.resumed = False  # it goes on with the last pass's producer
        self._steward = steward
        self._options = options
        self._base_round = 0  # the producer's rounds before `base`

    def is_attended(self) -> bool:
        return any(lane.is_attended() for lane in self.lanes)

    def begin(self, base: Bookmark, before: "Pass", jobs: Jobs, how: Joining) -> None:
        """Get a producer, and with the last pass's its queues. Nothing runs yet."""
        self.base, self.resumed = base, before.can_hand_over()
        if self.resumed:
            self.producer, self._base_round = before.producer, before._last_common()[0]
        else:
            self.producer = Producer(self._steward, self._options, base, self.audience, jobs)
        inline = how.inline and not isinstance(self.producer.driver, ThreadDriver)
        self.audience.begin(
            before.audience if self.resumed else None, inline=inline, together=how.together
        )
        self.begun = True

    def launch(self, jobs: Jobs, how: Joining) -> None:
        """Start the threads. This runs at the first wait, whose modes the source is to see."""
        producer, audience = self.producer, self.audience
        producer.audience, audience.default_device = audience, default_device()
        for member, has_thread in enumerate(audience.transfers):
            job = producer.transfers.get(member)
            if has_thread and (job is None or job.done):
                name = f"transfer to {self.lanes[member].mover.device}"
                transfer = Transfer(producer, member, self._options)
                producer.transfers[member] = jobs.spawn(name, transfer.run)
        if not producer.is_done():
            producer.driver = self._driver(jobs, how.inline)
            producer.driver.start()
        audience.was_asked = how.asks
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
        producer = Producer(self._steward, self._options, base, self.audience, jobs)
        spent, self.producer = self.producer, producer
        self.base, self.resumed, self._base_round = base, False, 0
        spent.stopped = True  # which ends its transfer threads
        self.audience.wake()

    def can_hand_over(self) -> bool:
        return self.begun and self.producer.keeps()

    def leave(self, lanes: Sequence[Lane], state: Standing | None = None) -> None:
        keeps = self._steward.keeps or self.audience.shares_leftovers
        self.audience.leave(lanes, state or (KEPT if keeps else DROPPED))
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
        """Return the threads and the task that are parked for the next pass."""
        if not self.can_hand_over():
            return []
        producer = self.producer
        own = None if producer.driver is None else producer.driver.job
        return [own, *producer.reader.jobs(), *producer.transfers.values()]

    def held_back(self) -> list[str]:
        """Say what runs only in its turn, and why."""
        trusts = (self.producer.guard.trust, self.producer.transform_trust) if self.begun else ()
        return [reason for trust in trusts if (reason := trust.explain())]

    def position(self, *, patient: bool = False) -> Bookmark:
        """Return the position up to which every batch has been delivered."""
        if not self.begun:
            return self.base
        if self.producer.exhausted and all(lane.state is FINISHED for lane in self.lanes):
            return self.position_after_end()
        rounds, marks = self._last_common()
        before = self.base.ahead or (0,) * len(self.lanes)
        had = [
            max(self._base_round + earlier, lane.last[0] + 1 if lane.last else 0)
            for lane, earlier in zip(self.lanes, before, strict=True)
        ]
        ahead = tuple(max(count - rounds, 0) for count in had) if max(had) > rounds else ()
        if not marks:
            return self.base._replace(ahead=ahead)
        mark = marks[-1]
        at = "last" if self._is_last(mark, patient) else "middle"
        return Bookmark(self.base.epoch, at, mark.state, mark.batch, ahead=ahead)  # type: ignore[arg-type]

    def _last_common(self) -> tuple[int, list[Mark]]:
        """Return how many rounds every member has had, and the marks of the last."""
        owed = [lane for lane in self.lanes if lane.is_owed() or not self.producer.exhausted]
        lasts = [lane.last or (self._base_round - 1, []) for lane in owed or self.lanes]
        number, marks = (min if owed else max)(lasts, key=lambda last: last[0])
        return number + 1, marks

    def position_after_end(self) -> Bookmark:
        base, last = self.base, self.producer.last_mark
        if last is not None:
            return Bookmark(base.epoch + 1, "end", last.state)
        unread = base.loaded and base.at == "last"
        at = "end" if base.at in ("middle", "last") else base.at
        return Bookmark(base.epoch + 1, at, base.state, loaded=unread)

    def _is_last(self, mark: Mark, patient: bool) -> bool:
        # Loaded with this state, some sources would go straight on with their next epoch.
        producer = self.producer
        if self._steward.source.starts_next_epoch is False or producer.last_mark is not mark:
            return False
        if (length := self._steward.source.length()) is not None and mark.batch < length:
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
        if self._steward.source.is_async and self._options.own_loop:
            return OwnLoopDriver(producer, jobs, modes)
        if self._steward.source.is_async:
            return TaskDriver(producer, jobs, modes, running_loop())
        return ThreadDriver(producer, jobs, modes)
