"""Decide how a pass begins. This is a pure function: nothing here draws or forks."""

from typing import NamedTuple

from .position import Position


class Past(NamedTuple):
    """What the loader remembers."""

    loaded: Position | None  # and not yet taken up by a pass
    last: Position | None  # where the last pass to begin has got to
    was_read: bool  # that pass
    asked_for: int | None  # by the loader's `set_epoch`, since then
    is_told: bool


class Plan(NamedTuple):
    """A pass's epoch, and what comes before its first batch."""

    epoch: int
    key: tuple[int, ...]
    is_told: bool
    resumes: Position | None = None  # it goes on from here
    follows: Position | None = None  # or comes after this, which was loaded
    is_empty: bool = False  # the user's loop repeats the number of a finished epoch


def plan(past: Past, sampler_epoch: int | None) -> Plan:
    """Follow `set_epoch`, on the loader or else on its sampler, and otherwise count passes."""
    loaded, told = past.loaded, past.asked_for
    before = loaded or past.last or Position()
    has_moved = sampler_epoch is not None and sampler_epoch != (before.sampler_epoch or 0)
    if told is None and has_moved:
        told = sampler_epoch
    is_told = past.is_told or before.is_told or told is not None
    if told is not None:
        fresh = Plan(told, (told,), True)
    elif loaded.finished if loaded else past.was_read:
        fresh = _counted(before, is_told)
    else:
        fresh = Plan(before.epoch, before.seed_key(), is_told)
    if loaded is None:
        return fresh
    if not loaded.has_begun():
        # A state from between epochs has the key of a counted pass, which `set_epoch` overrides.
        key = loaded.seed_key() if told is None and fresh.epoch == loaded.epoch else fresh.key
        return fresh._replace(key=key, follows=loaded)
    if fresh.epoch < loaded.epoch:
        return fresh
    # The sampler may have been set to the very number that passes had been counted to.
    if fresh.epoch > loaded.epoch or (past.asked_for is None and has_moved):
        return fresh._replace(follows=loaded)
    if loaded.finished:
        return fresh._replace(follows=loaded, is_empty=told is not None)
    return Plan(loaded.epoch, loaded.seed_key(), is_told, resumes=loaded)


def _counted(last: Position, is_told: bool) -> Plan:
    number, *anchor = last.latest_key or last.seed_key()
    if not is_told:
        return Plan(number + 1, (number + 1,), False)
    # After a whole pass, the next must not take the draws of an epoch that may yet be set.
    anchor = anchor or [number] * last.finished
    return Plan(last.epoch + last.finished, (number + 1, *anchor), True)
