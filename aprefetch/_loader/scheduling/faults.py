"""Decide what a worker's death means, and search for a sample that kills workers."""

from collections import Counter

from ..making.work import Start, Task, Work
from ..settings import Recipe
from ..workers.pool import Lost


class Blame:
    """Counts one pass's deaths."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._idle_deaths = Counter[int]()  # by worker, since it last gave a batch

    def note_success(self, worker: int) -> None:
        self._idle_deaths.pop(worker, None)

    def sample_of(self, lost: Lost) -> str:
        """Return the words that name the sample, if it is known."""
        if lost.began is None or not isinstance(work := lost.began.task.order, Work):
            return ""
        if lost.began.offset is None or self._recipe.concurrency:
            return f", while making the batch of the indices {work.indices!s:.200}"
        indices = list(work.indices) if self._recipe.batched else [work.indices]
        return f", while reading the sample at index {indices[lost.began.offset]}"

    def judge(self, worker: int, lost: Lost, tasks: list[Task]) -> str | None:
        """Describe the death if it ends the pass. Otherwise prepare its `tasks` for another try."""
        recipe, how = self._recipe, lost.how
        if recipe.iterable and tasks:
            tasks[0].deaths += 1
            return how if tasks[0].deaths > recipe.retries else None
        if (recipe.iterable and not recipe.retries) or any(type(t.order) is Start for t in tasks):
            return how
        if lost.began is None or lost.began.task not in tasks:
            self._idle_deaths[worker] += 1
            if recipe.concurrency:  # a later batch's read may have been under way
                _take_care(tasks)
            return how if self._idle_deaths[worker] > recipe.retries + lost.by_ctrl_c else None
        culprit, offset = lost.began
        work: Work = culprit.order
        indices = list(work.indices) if recipe.batched else [work.indices]
        culprit.deaths += 1
        if recipe.concurrency and not work.careful:
            offset = None
        if culprit.deaths <= recipe.retries + lost.by_ctrl_c:
            pass
        elif offset is not None:
            each_time = "each time that it read" if recipe.retries else "while reading"
            how = f"{how}, {each_time} the sample at index {indices[offset]}"
            if len(work.lethal) >= recipe.max_bad_samples or not recipe.retries:
                return how
            if offset in dict(work.lethal):
                return how
            culprit.order, culprit.deaths = work._replace(lethal=(*work.lethal, (offset, how))), 0
        elif recipe.retries and recipe.reads_batches and not work.one_by_one:
            culprit.order = work._replace(one_by_one=True)
        else:
            return f"{how}, while making the batch of the indices {indices!s:.200}"
        _take_care(tasks if recipe.concurrency else [])
        return None


def _take_care(tasks: list[Task]) -> None:
    for task in tasks:
        task.order = task.order._replace(careful=True)
