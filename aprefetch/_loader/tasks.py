"""A batch that a worker owes, and the search for a sample that kills workers."""

from typing import Any

from .settings import Recipe
from .work import Outcome, Work


class Task:
    """One batch that has been asked for."""

    def __init__(self, order: Any) -> None:
        self.order = order
        self.outcome: Outcome | None = None
        self.worker = 0
        self.deaths = 0  # of workers that were making it
        self.reading: int | None = None  # the offset that a careful worker has announced
        self.to_gpu = False
        self.pinning: Any = None


def blame(tasks: list[Task], how: str, recipe: Recipe) -> str | None:
    """Count a death against the dead worker's tasks. Describe it, if it ends the pass."""
    culprit = next(
        (task for task in tasks if task.reading is not None), tasks[0] if tasks else None
    )
    if culprit is None or not isinstance(work := culprit.order, Work):
        return None if recipe.retries else how
    indices, offset = list(work.indices) if recipe.batched else [work.indices], culprit.reading
    culprit.deaths += 1
    if culprit.deaths > recipe.retries:
        if offset is not None:
            index = [*indices, *work.spares][offset]
            how = f"{how}, each time that it read the sample at index {index}"
            known = dict(work.lethal)
            if sum(n < work.size for n in known) >= recipe.max_bad_samples or offset in known:
                return how
            culprit.order, culprit.deaths = work._replace(lethal=(*work.lethal, (offset, how))), 0
        elif recipe.retries and recipe.reads_batches and not work.one_by_one:
            culprit.order = work._replace(one_by_one=True)
        else:
            return f"{how}, while making the batch of the indices {indices!s:.200}"
    for task in tasks:
        task.order, task.reading = task.order._replace(careful=True), None
    return None
