"""`stats()` and `trace`. The sleeps here are planted work, tenfold apart, and wait for nothing."""

import dataclasses
import json
import time

import pytest
import torch
from torch.utils.data import DataLoader

import aprefetch
from aprefetch import fan_out, stream
from aprefetch._observe import trace as _trace
from aprefetch._observe.advice import Evidence, advise
from aprefetch._pipeline.options import Options
from aprefetch._sources.adapt import adapt

from ..helpers import Counted, Gated, next_despite_stalls, numbers

SLOW = 0.03


def slowly(batch):
    time.sleep(SLOW)
    return batch


def stats_after(batches, step=lambda batch: None):
    for batch in batches:
        step(batch)
    return batches.stats()


def test_the_slow_stage_gets_the_blame():
    source = stats_after(stream(map(slowly, range(10)), "cpu"))
    assert (source.bottleneck, source.batches) == ("source", 10)
    assert source.fetch >= 10 * SLOW
    assert 0 < source.wait_median <= source.wait_p99 <= source.waited - source.first_wait

    transfer = stats_after(stream(range(10), "cpu", transform=slowly))
    assert transfer.bottleneck == "transfer"
    assert "transform" in transfer.advice

    consumer = stats_after(stream(range(20), "cpu"), slowly)
    assert (consumer.bottleneck, consumer.wait_median) == ("consumer", 0)
    assert "nothing is to be gained" in str(consumer)


def test_a_slow_start_is_not_starvation():
    def source():
        time.sleep(10 * SLOW)
        yield from range(20)

    stats = stats_after(stream(source(), "cpu"), slowly)
    assert stats.bottleneck == "consumer"
    assert stats.first_wait >= 9 * SLOW


def test_a_bursty_source_is_told_to_read_further_ahead():
    def source():
        for number in range(25):
            time.sleep(6 * SLOW * (number % 8 == 7))
            yield number

    stats = stats_after(stream(source(), "cpu", depth=1), slowly)
    assert (stats.bottleneck, "raise depth from 1" in stats.advice) == ("source", True)


def test_stats_are_frozen_and_follow_the_current_pass():
    batches = stream(list(Counted(4, size=10)), "cpu")
    assert "no batches yet" in str(batches.stats())
    iterator = iter(batches)
    next(iterator)
    assert (batches.stats().batches, batches.stats().bytes) == (1, 80)
    stats = stats_after(batches)
    assert (stats.batches, stats.bytes, stats.dropped) == (4, 320, 0)
    assert 80 <= stats.peak_bytes <= 320
    assert stats.elapsed == batches.stats().elapsed
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.batches = 0


def test_a_wait_that_times_out_is_counted():
    source = Gated(1)
    batches = stream(source, "cpu", timeout=SLOW)
    with pytest.raises(TimeoutError):
        next(iter(batches))
    source.open()
    assert batches.stats().waited >= SLOW


def test_a_member_held_up_by_another_blames_no_stage():
    fan = fan_out(range(12), ["cpu"] * 2, mode="broadcast", depth=1, timeout=SLOW)
    fast, slow = map(iter, fan)
    for _ in range(6):
        next_despite_stalls(fast)
        with pytest.raises(aprefetch.Stalled):
            next(fast)
        next_despite_stalls(slow)
    stats = fan[0].stats()
    assert stats.bottleneck == "consumer"
    assert "slower member" in stats.advice


@pytest.mark.parametrize(
    ("seen", "loader", "options", "expected"),
    [
        ({}, {}, {}, "more workers"),
        ({}, {"workers": 999}, {}, "already share"),
        ({"small_tensors": 30}, {"workers": 1}, {"pack": False}, "pack=True"),
        ({"start_up": 0.6}, {"workers": 1}, {}, "persistent_workers=True"),
        ({"fetching": 0.4}, {}, {}, "raise depth from 8"),
        ({"fetching": 0.4, "peak_bytes": 9}, {}, {"max_bytes": 5}, "max_bytes=5"),
        ({}, {}, {"depth": 0}, "depth=0"),
        ({"bottleneck": "transfer", "float_bytes": 2**20}, {}, {}, "Normalize"),
        ({"bottleneck": "consumer"}, {"workers": 999}, {}, "fewer than 999 workers"),
    ],
)
def test_advice_follows_the_evidence_and_the_settings(seen, loader, options, expected):
    usual = {"bottleneck": "source", "batches": 9, "start_up": 0, "fetching": 1, "peak_bytes": 0}
    usual |= {"held_up": False, "transform_dominates": False, "small_tensors": 2, "float_bytes": 0}
    source = adapt(numbers(9, **loader), pack=options.get("pack", True))
    assert expected in advise(Evidence(**usual | seen), source, Options(**options))


def test_packing_is_advised_only_where_it_is_not_automatic():
    class OwnIterator(DataLoader):
        def __iter__(self):
            return super().__iter__()

    def advice(kind, **options):
        loader = kind([[torch.ones(1)] * 16] * 20, num_workers=1)
        return stats_after(stream(loader, "cpu", **options)).advice

    assert "16 small tensors" in advice(DataLoader, pack=False)
    assert "packed()" in advice(OwnIterator)
    assert "small tensors" not in advice(DataLoader)


def events_in(path):
    return json.loads(path.read_text())["traceEvents"]


def test_a_trace_has_every_stage_on_its_own_threads_track(tmp_path):
    with aprefetch.trace(tmp_path / "trace.json"):
        list(fan_out(range(6), ["cpu"] * 2, transform=int).lockstep())
    list(stream(range(6), "cpu"))
    events = events_in(tmp_path / "trace.json")
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert len(tracks) == 5
    spans = [event for event in events if event["ph"] == "X"]
    roles = {(span["name"], tracks[span["tid"]].split()[-1]) for span in spans}
    assert roles == {
        *[("start-up", "producer"), ("fetch", "producer"), ("staging", "producer")],
        *[("copy", "transfer"), ("transform", "transfer")],
        *[("wait", "consumer"), ("step", "consumer")],
    }
    assert sorted(s["args"]["batch"] for s in spans if s["name"] == "step") == [0, 0, 1, 1, 2, 2]
    assert len({event["name"] for event in events if event["ph"] == "C"}) == 2


def test_a_trace_is_bounded_and_written_despite_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(_trace, "MAX_EVENTS", 50)
    with pytest.raises(KeyError), aprefetch.trace(tmp_path / "trace.json"):
        list(stream(range(200), "cpu"))
        raise KeyError
    assert sum(event["ph"] != "M" for event in events_in(tmp_path / "trace.json")) == 50


def test_a_trace_to_a_missing_folder_fails_before_the_run(tmp_path):
    with pytest.raises(FileNotFoundError):
        aprefetch.trace(tmp_path / "missing/trace.json").__enter__()


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_stages_appear_in_the_profiler():
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with (
        torch.profiler.profile(activities=cpu, experimental_config=config) as profile,
        stream(range(3), "cpu", transform=int) as batches,
    ):
        list(batches)
    names = {event.name for event in profile.events()}
    assert names >= {f"aprefetch.{s}" for s in ("fetch", "staging", "transform", "wait", "step")}
