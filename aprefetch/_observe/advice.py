"""Name the next step, from what was measured and from the loader's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch.utils.data import DataLoader, IterableDataset

from .._image.fuse import would_gain
from .._sources.source import Source
from .._sources.traits import inner_datasets
from .machine import usable_cores


class Limits(Protocol):
    """The options of a stream that advice may name."""

    @property
    def depth(self) -> int: ...
    @property
    def max_bytes(self) -> int | None: ...
    @property
    def pin(self) -> bool: ...
    @property
    def pack(self) -> bool: ...
    @property
    def own_loop(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a pass has shown."""

    bottleneck: str
    batches: int
    start_up: float  # the share of the pass that went on the first batch
    held_up: bool  # by another member of the fan
    fetching: float  # the share of the steady time that the producer spent in the source
    transform_dominates: bool
    peak_bytes: int
    small_tensors: int  # per batch
    float_bytes: int  # per batch
    held_back: Sequence[str] = ()  # why the source or the transform does not run ahead


def advise(evidence: Evidence, source: Source, options: Limits) -> str:
    if evidence.held_back:
        return " ".join(evidence.held_back)
    if evidence.batches < 2:
        return "Too few batches have been delivered to tell."
    loader = source.value if isinstance(source.value, DataLoader) else None
    is_fixed = type(getattr(loader, "num_workers", None)) is int  # and not "auto"
    if evidence.bottleneck == "source":
        steps = _for_source(evidence, source, options)
    elif evidence.bottleneck == "transfer":
        steps = _for_transfer(evidence, options)
    elif evidence.held_up:
        steps = ["A slower member of the fan holds this one up; mode='first_free' would not."]
    elif loader is not None and is_fixed and loader.num_workers > max(usable_cores(), 2):
        steps = [
            "Batches are ready in time. Unless the dataset waits on I/O, try fewer than "
            f"{loader.num_workers} workers: they share {usable_cores()} cores with the step."
        ]
    else:
        steps = []
    restarts_workers = loader is not None and loader.num_workers and not loader.persistent_workers
    if restarts_workers and evidence.start_up > 0.2:
        steps.insert(
            0 if evidence.start_up > 0.5 else len(steps),
            f"Starting up took {evidence.start_up:.0%} of the pass: set persistent_workers=True.",
        )
    return " ".join(steps) or "Batches are ready in time: nothing is to be gained from the loader."


def _for_source(evidence: Evidence, source: Source, options: Limits) -> list[str]:
    if (own := source.advice()) is not None:
        return [own]
    if source.is_async and not options.own_loop:
        return [
            "The source runs on your loop, so it stands still while a step blocks: pass "
            "own_loop=True. To read many samples at once, use aprefetch.DataLoader."
        ]
    if options.depth == 0:
        return ["With depth=0 nothing is read ahead: raise depth, if the run allows it."]
    loader = source.value
    is_ours = isinstance(loader, DataLoader) and hasattr(type(loader), "__aprefetch_source__")
    if evidence.fetching < 0.8 and not is_ours:  # it had time to spare, but no room to use it
        if options.max_bytes is not None and evidence.peak_bytes >= options.max_bytes:
            return [f"Read-ahead stops at max_bytes={options.max_bytes}: raise it."]
        return [
            f"The source is bursty but fast enough on average: raise depth from {options.depth}."
        ]
    if not isinstance(loader, DataLoader):
        return ["The source is too slow: read it through a DataLoader with workers."]
    steps = []
    workers, cores = loader.num_workers, usable_cores()
    if workers and evidence.small_tensors >= 4 and not source.packs:
        steps.append(
            f"Each batch has {evidence.small_tensors} small tensors, and each crosses from the "
            f"worker alone: use {'collate_fn=aprefetch.packed()' if options.pack else 'pack=True'}."
        )
    if is_ours and source.findings().get("sample"):  # which has weighed the number of workers
        steps.append("No setting would gain much: make the slowest part of a sample cheaper.")
    elif workers < cores:
        steps.append(f"Use more workers: num_workers is {workers}, with {cores} cores to use.")
    else:
        steps.append(
            f"{workers} workers already share {cores} cores: more workers help only if the dataset "
            "waits on I/O, and otherwise it needs fewer workers or cheaper samples."
        )
    if isinstance(loader.dataset, IterableDataset):
        return [*steps, "An IterableDataset must shard itself by worker, or its data repeats."]
    if not is_ours:
        if any(would_gain(getattr(x, "transform", None)) for x in inner_datasets(loader.dataset)):
            steps.append("If its transform gets PIL images, aprefetch.fuse makes it faster.")
        steps.append(
            "For a dataset that waits on I/O, aprefetch.DataLoader's concurrency costs less."
        )
    return [*steps, "aprefetch.tune(loader) measures the choices."]


def _for_transfer(evidence: Evidence, options: Limits) -> list[str]:
    if evidence.transform_dominates:
        return ["The transform is the slowest stage: make it cheaper, or move it to the workers."]
    steps = []
    if not options.pin:
        steps.append("Copies from pageable memory are slow: use pin=True.")
    if evidence.float_bytes >= 2**16:
        steps.append("Copies dominate: send images as uint8, with transform=aprefetch.Normalize().")
    return steps or [
        "Copies dominate: use smaller dtypes, keep_on_host for parts that the device does not "
        "need, and snapshot=False if the source never reuses a buffer."
    ]
