"""`Stats`: how a pass went, and which stage is to blame."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Literal

from .._sources.source import Source
from .advice import Evidence, Limits, advise
from .meter import Meter

_WORTH_BLAMING = 0.05  # of the consumer's time


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """One pass so far. Times are in seconds; "steady" means after the first batch."""

    batches: int  # delivered
    bytes: int  # delivered, counted before `transform`
    dropped: int  # read for this consumer, and never delivered
    peak_bytes: int  # most held by undelivered batches
    pinned_bytes: int = 0  # most that aprefetch had pinned, for all the process's streams
    elapsed: float
    waited: float  # all of the consumer's waiting
    first_wait: float
    wait_median: float  # per steady batch
    wait_p99: float
    starved: float  # the share of steady time spent waiting, less waits for its own GPU
    fetch: float
    staging: float
    copy: float
    transform: float
    step: float  # the consumer's time between waits
    bottleneck: Literal["source", "transfer", "consumer"]
    advice: str
    # Only our own loader knows these.
    sample: dict[str, float] = field(default_factory=dict, hash=False)  # its mean time, by part
    store_wait: float = 0.0  # shares of that time
    core_wait: float = 0.0
    worker_memory: tuple[int, ...] = ()  # each one's anonymous bytes
    scaling: tuple[str, ...] = ()  # what `num_workers="auto"` has done, and why

    def __str__(self) -> str:
        if not self.batches:
            return f"no batches yet, after {_duration(self.waited)} of waiting"
        stages = ("fetch", "staging", "copy", "transform", "step")
        per_batch = ", ".join(f"{s} {_duration(getattr(self, s) / self.batches)}" for s in stages)
        dropped = f", {self.dropped} dropped" if self.dropped else ""
        pinned = f", {self.pinned_bytes / 2**20:.1f} MiB pinned" if self.pinned_bytes else ""
        return (
            f"{self.batches} batches ({self.bytes / 2**20:.1f} MiB) in {_duration(self.elapsed)}"
            f"{dropped}; at most {self.peak_bytes / 2**20:.1f} MiB queued{pinned}\n"
            f"waits: {_duration(self.first_wait)} for the first batch, then median "
            f"{_duration(self.wait_median)}, p99 {_duration(self.wait_p99)}; "
            f"starved {self.starved:.0%} of the time\n"
            f"per batch: {per_batch}\n"
            f"{self._of_the_loader()}bottleneck: {self.bottleneck}. {self.advice}"
        )

    def _of_the_loader(self) -> str:
        lines = []
        if self.sample:
            parts = ", ".join(f"{name} {_duration(time)}" for name, time in self.sample.items())
            waits = f"{self.store_wait:.0%} waiting for a store and {self.core_wait:.0%} for a core"
            lines.append(f"per sample: {parts}; {waits}")
        if any(self.worker_memory):
            count, total, most = (
                len(self.worker_memory),
                sum(self.worker_memory),
                max(self.worker_memory),
            )
            memory = f"{total / 2**20:.0f} MiB of anonymous memory, at most {most / 2**20:.0f} each"
            lines.append(f"workers: {count}, with {memory}")
        lines += [f"scaling: {decision}" for decision in self.scaling[-3:]]
        return "".join(f"{line}\n" for line in lines)


def summarize(
    meter: Meter,
    source: Source,
    options: Limits,
    held_back: Sequence[str] = (),
    in_fan: bool = False,
    doomed: int = 0,
) -> Stats:
    """`doomed` counts the batches that wait to be dropped."""
    # No lock, so that a signal handler or a transform may ask: figures may be a batch apart.
    first_delivery, at_first = meter.first_delivery, meter.at_first_delivery
    totals = meter.totals()
    now = meter.ended or perf_counter()
    elapsed = now - meter.started
    steady_time = now - first_delivery if first_delivery else 0.0
    steady = {name: total - at_first.get(name, total) for name, total in totals.items()}

    def share(seconds: float) -> float:
        return min(max(seconds / steady_time, 0.0), 1.0) if steady_time > 0 else 0.0

    starved = share(steady["wait"] - steady["device"])
    fetching = share(steady["fetch"])
    transferring = share(max(steady["staging"], steady["copy"] + steady["transform"]))
    # With every stage mostly idle, the waits were for the loop or for another member.
    held_up = in_fan and max(fetching, transferring) < starved / 2
    bottleneck: Literal["source", "transfer", "consumer"]
    if first_delivery is None:
        bottleneck = "source"
    elif starved < _WORTH_BLAMING or held_up:
        bottleneck = "consumer"
    else:
        bottleneck = "source" if fetching >= transferring else "transfer"

    first_wait = at_first.get("wait", totals["wait"])
    evidence = Evidence(
        bottleneck=bottleneck,
        batches=meter.batches,
        start_up=first_wait / elapsed if elapsed > 0 else 0.0,
        held_up=held_up and starved >= _WORTH_BLAMING,
        fetching=fetching,
        transform_dominates=steady["transform"] > max(steady["copy"], steady["staging"]),
        peak_bytes=meter.peak_bytes,
        small_tensors=meter.producer.small_tensors,
        float_bytes=meter.producer.float_bytes,
        held_back=held_back,
    )
    return Stats(
        batches=meter.batches,
        bytes=meter.bytes,
        dropped=meter.dropped + doomed,
        peak_bytes=meter.peak_bytes,
        pinned_bytes=meter.peak_pinned,
        elapsed=elapsed,
        waited=totals["wait"],
        first_wait=first_wait,
        wait_median=meter.wait_quantile(0.5),
        wait_p99=meter.wait_quantile(0.99),
        starved=starved,
        fetch=totals["fetch"],
        staging=totals["staging"],
        copy=totals["copy"],
        transform=totals["transform"],
        step=max(elapsed - totals["wait"], 0.0),
        bottleneck=bottleneck,
        advice=" ".join(filter(None, [advise(evidence, source, options), source.caution()])),
        **source.findings(),
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"
