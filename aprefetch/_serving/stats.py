"""What a `Batcher` has done."""

from collections import Counter
from dataclasses import dataclass, field, replace


@dataclass(kw_only=True)
class BatcherStats:
    """Since the `Batcher` was made. Times are in seconds."""

    served: int = 0  # requests that got their reply
    refused: int = 0  # with `Overloaded`
    failed: int = 0  # with another error
    batch_sizes: Counter[int] = field(default_factory=Counter)  # calls of `fn`, by size
    queue_time: float = 0.0  # of all requests together
    longest_queue_time: float = 0.0
    fn_time: float = 0.0  # of all calls, with their copies to the device and back

    def copy(self) -> "BatcherStats":
        return replace(self, batch_sizes=Counter(dict.copy(self.batch_sizes)))

    def __str__(self) -> str:
        calls, rows = self.batch_sizes.total(), sum(k * n for k, n in self.batch_sizes.items())
        waited = self.queue_time / max(self.served + self.failed, 1)
        return (
            f"{self.served} served, {self.refused} refused, {self.failed} failed; "
            f"{calls} batches of {rows / max(calls, 1):.1f} on average\n"
            f"in the queue: {waited * 1e3:.2f} ms a request, and at most "
            f"{self.longest_queue_time * 1e3:.2f} ms; "
            f"in fn: {self.fn_time / max(calls, 1) * 1e3:.2f} ms a batch"
        )
