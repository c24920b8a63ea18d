"""The free schedule: the first batch is shared, work goes to the idle, and epochs overlap."""

import contextlib
from collections import deque
from typing import Any

import torch

from .._batch.tree import Flat, Node, Opaque
from . import order as orders
from .order import Order
from .pooled import PooledMap
from .tasks import Task
from .work import Outcome, Work


class FreeMap(PooledMap):
    """With `seed`, no result depends on who makes it, so no worker need ever be idle."""

    def begin(self, order: Order, epoch: int) -> None:
        recipe = self._settings.recipe
        self._guessing: Order | None = None
        self._may_guess = self._settings.persistent and not hasattr(recipe.dataset, "set_epoch")
        self._parts: list[Task] = []
        self._may_share = (
            recipe.stacks
            and self._settings.num_workers > 1
            and not (recipe.reads_batches or recipe.max_bad_samples or recipe.concurrency)
        )
        self._inherited, self._pool.guesses = self._pool.guesses, deque()
        super().begin(order, epoch)

    def close(self) -> None:
        if (self._window or self._inherited) and self._pool.is_usable():
            self._pool.call_off()
        self._parts = []
        super().close()

    def _room(self) -> int:
        return super()._room() - len(self._pool.guesses)

    def _fill(self, extra: int = 0) -> bool:
        if super()._fill(extra) and self._may_guess:
            if self._guessing is None:
                self._inherited.clear()
                batches = orders.guessed(self._settings, self._epoch + 1)
                self._guessing = Order(self._settings, self._epoch + 1, batches)
            while self._room() + extra > 0 and (work := self._guessing.take()):
                self._pool.guesses.append(super()._ask(work))
        return False

    def _ask(self, work: Work) -> Task:
        may_share, self._may_share = self._may_share, False
        if self._inherited:
            guess = self._inherited.popleft()
            with contextlib.suppress(Exception):  # indices may be anything
                if guess.to_gpu == self._to_gpu and _same(guess.order, work):
                    return guess
            self._inherited.clear()
        if may_share and work.size >= 2 * self._settings.num_workers:
            return self._share(work)
        return super()._ask(work)

    def _share(self, work: Work) -> Task:
        """Cut the first batch up among the workers, who have nothing else to do yet."""
        indices, count = list(work.indices), self._settings.num_workers
        for number in range(count):
            start, stop = (work.size * n // count for n in (number, number + 1))
            part = work._replace(
                indices=indices[start:stop],
                size=stop - start,
                position=work.position + start,
            )
            self._parts.append(Task(part))
            self._pool.submit(self._parts[-1], number)
        self._shared = self._task(work)
        return self._shared

    def _ready(self) -> Task | None:
        if self._parts and all(part.outcome for part in self._parts):
            outcomes = [part.outcome for part in self._parts if part.outcome]
            self._parts, self._shared.outcome = [], _joined(outcomes)
            if self._shared.outcome is None:  # one worker's result, or error, is the reference
                self._pool.submit(self._shared, self._freest())
        return super()._ready()

    def _while_waiting(self) -> None:
        self._pool.balance()
        most = self._settings.num_workers * self._settings.depth(self._size)
        for _ in range(self._pool.loads().count(0)):  # behind a slow batch, up to twice as far
            self._fill(min(1 - self._room(), most))


def _same(guess: Work, work: Work) -> bool:
    fields = ("number", "indices", "position", "key", "spares")
    return all(getattr(guess, name) == getattr(work, name) for name in fields)


def _joined(parts: list[Outcome]) -> Outcome | None:
    """Return what collating the whole batch would have given, if that can be told."""
    if any(part.error is not None for part in parts):
        return None
    flats = [Flat(part.batch) for part in parts]
    try:
        batch = _join([flat.spec for flat in flats], flats)
    except ValueError:
        return None
    return Outcome(batch, retried=[each for part in parts for each in part.retried])


def _join(specs: list[Any], flats: list[Flat]) -> Any:
    first = specs[0]
    if all(isinstance(spec, int) for spec in specs):
        tensors = [flat.leaves[spec] for flat, spec in zip(flats, specs, strict=True)]
        forms = {(t.dtype, t.shape[1:]) if type(t) is torch.Tensor else None for t in tensors}
        if len(forms) == 1 and None not in forms:
            return torch.cat(tensors)
    elif all(isinstance(spec, Node) and spec.keys == first.keys for spec in specs):
        children = [child for spec in specs for child in spec.children]
        if first.keys is None and all(isinstance(child, Opaque) for child in children):  # strings
            return first.build([child.value for child in children])
        columns = zip(*(spec.children for spec in specs), strict=True)
        return first.build([_join(list(column), flats) for column in columns])
    raise ValueError
