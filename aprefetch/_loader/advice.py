"""Turn a pass's costs into the time of one sample, and name the change that would gain most."""

from collections.abc import Iterator
from typing import NamedTuple

from .._image import native
from .._observe.breakdown import DECODING, FUSED, REST
from .making.timing import Costs

_WORTH_SAYING = 0.05  # of a sample's time
_HIT, _HIT_RATE = 5e-5, 4e9  # what a cache's hit takes: seconds, and bytes a second
_TO_FLOATS = ("ToTensor", "MaybeToTensor", "ConvertImageDtype", "ToDtype", "Normalize")


class SampleTime(NamedTuple):
    """The mean sample."""

    parts: dict[str, float]  # seconds
    store_wait: float  # shares of their sum
    core_wait: float
    facts: dict[str, float]

    @classmethod
    def of(cls, costs: Costs) -> "SampleTime":
        if not (costs.get("samples") and (wall := costs["wall"])):
            return cls({}, 0.0, 0.0, {})

        def of_kind(kind: str) -> dict[str, float]:
            return {key[1]: n for key, n in costs.items() if key[0] == kind and n}

        # Watching slows a read down, so it gives only the proportions.
        watched, facts = of_kind("part") or {REST: 1.0}, of_kind("fact")
        scale = costs.get("reading", 0) / costs["samples"] / sum(watched.values())
        parts = {name: watched[name] * scale for name in sorted(watched, key=REST.__eq__)}
        parts |= {n: costs[n] / costs["samples"] for n in ("collating", "snapshots") if n in costs}
        means = {name: total / facts["reads"] for name, total in facts.items()}
        core = min(max(costs["core wait"] / wall, 0.0), 1.0)
        store = max(1 - costs["cpu"] / wall - core, 0.0)
        return cls(parts, store, core, means | {"fusable": facts.get("fusable", 0) * scale})


class Setup(NamedTuple):
    """What advice has to know of the loader and the machine."""

    workers: int
    cores: int
    concurrency: int = 0
    torch_threads: int = 1
    is_map: bool = True
    is_auto: bool = False
    may_be_auto: bool = True
    to_gpu: bool = False
    is_read_again: bool = False
    sample_bytes: float = 0
    room: float = 0  # free memory, for each sample of the dataset


def best_change(sample: SampleTime, setup: Setup) -> str | None:
    if not sum(sample.parts.values()):
        return None
    changes = [*_of_waiting(sample, setup), *_of_work(sample, setup)]
    gain, advice = max(changes, default=(0.0, ""))
    return advice if gain >= _WORTH_SAYING else None


def _of_waiting(sample: SampleTime, setup: Setup) -> Iterator[tuple[float, str]]:
    """Yield changes, each after the share of the time that it would save."""
    workers, cores, queued = setup.workers, setup.cores, sample.core_wait
    auto = ' num_workers="auto" finds the number.' * setup.may_be_auto
    if sample.store_wait > 0.5:
        waiting = f"Reading a sample is {sample.store_wait:.0%} waiting"
        if not setup.is_map:
            yield sample.store_wait, f"{waiting}: use more workers, or Shards with an async read."
        elif setup.concurrency:
            yield sample.store_wait, f"{waiting}: raise concurrency from {setup.concurrency}."
        else:
            yield sample.store_wait, f"{waiting}: set concurrency=64."
    if queued > 0.25:
        waiting = f"Reading a sample is {queued:.0%} waiting for a core"
        if not workers and setup.torch_threads > 1:
            yield queued, f"{waiting}: call torch.set_num_threads(1), or use workers."
        elif workers > cores and not setup.is_auto:
            yield _WORTH_SAYING, f"{waiting}: use fewer than {workers} workers.{auto}"
    elif max(workers, 1) < cores and not setup.is_auto and sample.store_wait <= 0.5:
        more = f"Use more workers: num_workers is {workers}, with {cores} cores to use."
        sharding = " An IterableDataset must shard itself by worker." * (not setup.is_map)
        if sum(sample.parts.values()) > _HIT:  # or sending it costs more than making it
            yield 1 - max(workers, 1) / cores, more + auto + sharding


def _of_work(sample: SampleTime, setup: Setup) -> Iterator[tuple[float, str]]:
    parts, facts, total = sample.parts, sample.facts, sum(sample.parts.values())
    decoding = parts.get(DECODING, 0) / total
    if fusable := facts.get("fusable", 0) / total:
        yield 0.7 * fusable, f"Image steps take {fusable:.0%} of a sample: use aprefetch.fuse."
    decodes = f"Reading and decoding take {decoding:.0%} of a sample"
    is_pillows = facts.get("Pillow's JPEGs") and not facts.get("open_image")
    if FUSED in parts and is_pillows and native.jpeg is not None:
        yield 0.3 * decoding, f"{decodes}: open the files with aprefetch.open_image."
    floats = sum(parts.get(name, 0) for name in _TO_FLOATS) / total
    if setup.to_gpu and "Normalize" in parts:
        remedy = "send uint8 images, with transform=aprefetch.Normalize(mean, std)"
        yield floats, f"Making floats takes {floats:.0%} of a sample: {remedy}."
    if setup.is_read_again and setup.is_map and facts.get("reads") and not facts.get("memoized"):
        if decoding:
            gain = _from_a_cache(parts[DECODING], facts.get("decoded bytes", 0), setup) / total
            yield gain, f"{decodes}, in every epoch: memoize them in an aprefetch.Cache."
        elif not facts.get("draws"):
            gain = _from_a_cache(parts.get(REST, 0), setup.sample_bytes, setup) / total
            yield gain, "If a sample is the same in every epoch, memoize it in an aprefetch.Cache."


def _from_a_cache(seconds: float, nbytes: float, setup: Setup) -> float:
    held = min(setup.room / 2 / max(nbytes, 1), 1.0)
    return held * (0.9 * seconds - _HIT - nbytes / _HIT_RATE)
