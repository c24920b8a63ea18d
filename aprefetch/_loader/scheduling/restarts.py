"""Start one copy of an iterable dataset again after a failure, where its last batch left it."""

import warnings

from ..._frameworks import huggingface
from ..making.retries import pauses
from ..making.work import Outcome, Progress, RemoteError, Start
from ..settings import Recipe


class Restarts:
    """Follows one copy through one pass."""

    def __init__(self, recipe: Recipe, start: Start, origin: Progress) -> None:
        self._start, self._progress, self._retries = start, origin, recipe.retries
        self._is_lossy = huggingface.shuffles(recipe.dataset)  # its state is, and a replay is not
        self._taken, self._failures = (0, 0), 0  # since the last batch

    def note(self, outcome: Outcome | None) -> None:
        """Count an outcome that the consumer will get, once or more."""
        news = outcome and outcome.progress
        if news and (self._progress.is_past or news.batches + news.ended > self._reached()):
            self._progress = self._progress.then(news)
            self._taken, self._failures = (0, 0), 0

    def will_retry(self, outcome: Outcome | None) -> bool:
        if outcome is None or outcome.error is None or self._failures >= self._retries:
            return False
        self._taken = max(self._taken, outcome.taken)
        if self._progress.is_past and outcome.progress is not None:  # which says how it began
            self._progress = Progress(start=outcome.progress.start)
        if not self._failures:
            error = outcome.error
            text = error.message.strip() if isinstance(error, RemoteError) else repr(error)
            cause = next(line for line in reversed(text.splitlines()) if line[:6] != "It was")
            warnings.warn(
                f"the dataset raised {cause}, and goes on again from its last good batch",
                RuntimeWarning,
                stacklevel=1,
            )
        self._failures += 1
        return True

    def order(self) -> Start:
        progress = self._progress._replace(state=None) if self._is_lossy else self._progress
        pause = max(filter(None, pauses(self._failures)), default=0.0)
        return self._start._replace(progress=progress, pause=pause, taken=self._taken)

    def _reached(self) -> int:
        return self._progress.batches + self._progress.ended
