"""Decide how many workers to have. `decide` is a pure function of what has been measured."""

import math
from typing import NamedTuple

_STARVED, _FED = 0.04, 0.02  # shares of the time that the consumer waits
_GAIN = 0.08  # in the rate, which a trial has to show
_WAITS = 0.3  # the share of a sample spent waiting, from which cores no longer limit
_FIRST_REST = 8  # readings before a failed trial is repeated, and the factor for each failure


class Pace(NamedTuple):
    """One reading: a stretch of a pass with one number of workers."""

    rate: float  # batches a second, without the longest pause
    starved: float  # the share of that time spent waiting for a batch
    step: float  # seconds between two batches, at the median, which validation does not move
    making: float  # seconds that a worker takes for a batch
    store_wait: float = 0.0  # the share of that spent waiting, and not for a core
    on_a_core: float = 1.0

    def needed(self) -> float:
        return self.making / max(self.step, 1e-6)


class Room(NamedTuple):
    """This rank's share of the machine."""

    cores: int
    most: int  # workers, whatever they do
    affordable: int  # further ones that fit in memory; below 0, memory is short


class Staffing(NamedTuple):
    """How many workers there are, and what has been learnt."""

    workers: int = 1
    trial: tuple[int, Pace] | None = None  # the count and pace before an addition on trial
    rest: int = 0  # readings until the next trial
    failures: int = 0  # of trials, in a row
    making_then: float = 0.0  # at the last failure
    needed_then: float = math.inf  # at the last addition that was kept
    idle: int = 0  # readings in a row with workers to spare


def decide(now: Staffing, pace: Pace, room: Room) -> tuple[Staffing, str | None]:
    """Return what follows, with the reason if the count changes."""
    if room.affordable < 0 and now.workers > 1:
        return now._replace(workers=now.workers - 1, trial=None), "memory is short"
    if now.trial is not None:
        count, before = now.trial
        gain = pace.rate / before.rate - 1
        if gain < _GAIN and not (
            pace.starved < min(before.starved / 2, _STARVED) and gain > -_GAIN
        ):
            rest, failures = _FIRST_REST ** (now.failures + 1), now.failures + 1
            undone = Staffing(count, None, rest, failures, before.making, now.needed_then)
            return undone, f"more workers changed the rate by only {gain:+.0%}"
        now = Staffing(now.workers, needed_then=min(pace.needed(), now.workers))
    if now.rest and pace.making > 2 * now.making_then:  # the work is no longer what was tried
        now = now._replace(rest=0, failures=0)
    now = now._replace(rest=max(now.rest - 1, 0))
    return _more(now, pace, room) if pace.starved > _STARVED else _fewer(now, pace)


def _more(now: Staffing, pace: Pace, room: Room) -> tuple[Staffing, str | None]:
    waits = pace.store_wait >= _WAITS
    by_cores = math.ceil(room.cores / max(pace.on_a_core, 1e-3)) if waits else room.cores
    wanted = max(math.ceil(1.25 * pace.needed()), now.workers + 1)
    count = min(wanted, 2 * now.workers, by_cores, room.most, now.workers + room.affordable)
    if now.rest or count <= now.workers:
        return now._replace(idle=0), None
    why = f"the consumer waited {pace.starved:.0%} of the time"
    why += f", and samples wait {pace.store_wait:.0%} of theirs" * (count > room.cores)
    return now._replace(workers=count, trial=(now.workers, pace), idle=0), why


def _fewer(now: Staffing, pace: Pace) -> tuple[Staffing, str | None]:
    """Workers that were added for a reason stay until the need has clearly fallen."""
    count = max(math.ceil(1.5 * pace.needed()), 1)
    if pace.starved > _FED or count >= now.workers or pace.needed() > 0.6 * now.needed_then:
        return now._replace(idle=0), None
    if now.idle < 2:
        return now._replace(idle=now.idle + 1), None
    return Staffing(count), f"the step keeps only {pace.needed():.1f} of them busy"
