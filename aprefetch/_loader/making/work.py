"""What is asked of whoever makes a batch, and what comes back."""

import pickle
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from .timing import Costs

NEXT = "next"  # asks an iterable dataset for a batch
# A worker's vitals: the sample and batch in hand, when it last got on, and its anonymous memory.
OFFSET, TICKET, SINCE, MEMORY, FIRST_MEMORY = VITALS = range(5)


class Work(NamedTuple):
    """One batch of a map-style dataset."""

    number: int  # in its epoch
    indices: Any  # as the sampler gave them: a list, or one index if there is no batching
    size: int
    position: int  # how many samples of the epoch come before
    digest: int  # of the epoch's order, up to and including this batch
    key: int | None = None  # with `position`, seeds each sample
    careful: bool = False  # read one sample at a time, since one may kill the worker
    one_by_one: bool = False  # even through `__getitems__`, whose result may then differ
    lethal: tuple[tuple[int, str], ...] = ()  # known killers, by offset


class Snapshot(NamedTuple):
    """What a sampler or one copy of a dataset held, after some of a pass's batches."""

    batches: int = 0
    digest: int = 0  # of those
    samples: int = 0  # in those, for a sampler
    own: bytes | None = None  # what `state_dict` gave, pickled
    rngs: Any = None  # by name, the global generators that it has used
    attributes: Any = None  # see `Attributes`


class Progress(NamedTuple):
    """How far a sampler or one copy of a dataset has been read.

    On its way from a maker, it has `state` and `start` only when they are new.
    """

    batches: int = 0
    state: Snapshot | None = None  # the latest; the batches since then are replayed
    ended: bool = False
    digest: int | None = 0  # of the batches; None in an iterable's state of version 1
    start: "Progress | None" = None  # where the pass before had left it
    is_past: bool = False  # this is of the pass before, so the next begins afresh after it
    works: tuple[Work, ...] = ()  # a map-style dataset's batches since `state`

    def past(self) -> "Progress":
        return self._replace(is_past=True)

    def then(self, news: "Progress") -> "Progress":
        if self.is_past:
            return news
        return news._replace(state=news.state or self.state, start=news.start or self.start)


class Start(NamedTuple):
    """The order to begin a pass over one copy of a dataset."""

    progress: Progress | None = None  # None goes on from where the copy is
    told: Any = None  # attributes that the user has set since that was loaded
    seed: int | None = None  # of the global generators
    on_demand: bool = False  # nothing reads ahead, so snapshots wait until they are asked for
    pause: float = 0.0  # before a retry, in seconds
    taken: tuple[int, int] = (0, 0)  # by the failed first batch: how many samples, and their digest


@dataclass(slots=True)
class Outcome:
    """A batch or its error, with what went wrong on the way."""

    batch: Any = None
    error: Any = None  # an exception, or on its way from a worker a `RemoteError`
    index: Any = None  # of the sample that raised
    bad: list[tuple[Any, Any]] = field(default_factory=list)  # replaced samples, and their errors
    retried: list[tuple[Any, str]] = field(default_factory=list)
    progress: Progress | None = None
    exhausted: bool = False  # the iterable had no more, so there is no batch
    is_hollow: bool = False  # every sample was bad, so there is no batch
    costs: Costs | None = None  # of making it, if that was timed
    taken: tuple[int, int] = (0, 0)  # see `Start`

    def __reduce__(self) -> tuple[Any, ...]:
        return Outcome, _fields_of(self)  # the default for slots takes twice as long


_fields_of = attrgetter(*Outcome.__slots__)


class Task:
    """One batch that has been asked for. It stays in the trainer's process."""

    def __init__(self, order: Any, worker: int = 0) -> None:
        self.order = order
        self.worker = worker
        self.outcome: Outcome | None = None
        self.deaths = 0  # of workers that were making it
        self.to_gpu = self.was_submitted = False
        self.is_first = False  # it comes before later ones, even with `in_order=False`
        self.pinning: Any = None

    def fail(self, error: BaseException) -> None:
        self.outcome = Outcome(error=error)


def count_good(tasks: Iterable[Task]) -> int:
    """Count the batches that are sure to be delivered, up to the first that is not."""
    count = 0
    for task in tasks:
        if (outcome := task.outcome) is None or outcome.error is not None or outcome.bad:
            break
        count += not outcome.exhausted
    return count


class _Verbatim(str):
    """A `KeyError` shows the repr of its message."""

    def __repr__(self) -> str:
        return str(self)


class RemoteError(NamedTuple):
    """A worker's exception, worded as PyTorch words it. The object itself may not pickle."""

    kind: type[BaseException]
    message: str

    @classmethod
    def of(cls, error: BaseException, worker: int, index: Any = None) -> "RemoteError":
        lines = [f"Caught {type(error).__name__} in DataLoader worker process {worker}."]
        if index is not None:
            lines.append(f"It was reading the sample at index {index}.")
        lines.append("Original " + "".join(traceback.format_exception(error)))
        return cls(next(filter(_pickles, type(error).__mro__)), "\n".join(lines))

    def rebuild(self) -> BaseException:
        try:
            if getattr(self.kind, "message", None):
                return self.kind(message=self.message)  # type: ignore[call-arg]
            return self.kind(_Verbatim(self.message) if self.kind is KeyError else self.message)
        except Exception:  # its constructor wants more
            return RuntimeError(self.message)


def _pickles(kind: type) -> bool:
    try:
        return issubclass(kind, BaseException) and bool(pickle.dumps(kind))
    except (pickle.PicklingError, AttributeError):
        return False


class Maker:
    """Makes batches in one process: in a worker, or in the trainer's.

    An order is `Work`, or for an iterable dataset `NEXT`, or a `Start`.
    """

    reads_ahead = False  # in the background, once it has been told of an order
    timeout = 0.0  # for such a read

    def prepare(self, order: Any) -> None:
        """Learn of a later order. This may run on another thread than `make`."""

    def make(self, order: Any) -> Outcome:
        raise NotImplementedError

    def progress_now(self) -> Progress | None:
        """Take a snapshot of the dataset, if it has a state and stands between two batches."""
        return None

    def call_off(self) -> None:
        """Give up what has been prepared."""

    def interrupt(self) -> None:
        """Make `make` raise `Interrupted`, where it can. Any thread may call this."""

    def close(self) -> None:
        pass
