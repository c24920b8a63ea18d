"""`num_workers="auto"`: its decisions on a modelled machine, and its batches on the real one."""

import copy
import json
import multiprocessing
import random
from itertools import cycle, groupby, islice

import pytest
import torch
from torch.utils import data

import aprefetch
from aprefetch import DataLoader
from aprefetch._loader.advice import SampleTime, Setup, best_change
from aprefetch._loader.loader import core_of
from aprefetch._loader.making.work import Outcome
from aprefetch._loader.scheduling import scaler
from aprefetch._loader.scheduling.scaling import Pace, Room, Staffing, decide
from aprefetch._tune.settings import Candidate, with_keywords

from .datasets import Augmented, Sharded, rows, seed_everything

ROOM = Room(cores=8, most=64, affordable=100)


def pace_of(count, cpu, wait, step, cores=8, store=99):
    """A batch takes `cpu` and `wait`; the store serves `store` workers at once."""
    supply = min(min(count, store) / (cpu + wait), cores / cpu)
    rate = min(supply, 1 / step)
    return Pace(rate, 1 - rate * step, step, cpu + wait, wait / (cpu + wait), cpu / (cpu + wait))


def counts(readings, *work, now=None, room=ROOM, noise=0.0, **machine):
    now, found, draw = now or Staffing(), [], random.Random(0)
    for _ in range(readings):
        pace = pace_of(now.workers, *work, **machine)
        pace = pace._replace(
            rate=pace.rate * draw.gauss(1, noise), step=pace.step * draw.gauss(1, noise)
        )
        now, _ = decide(now, pace, room)
        found.append(now.workers)
    return found, now


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    ("work", "least", "most"),
    [
        ((0.001, 0, 0.02), 1, 1),
        ((0.05, 0, 0.02), 3, 4),
        ((1.0, 0, 0.02), 8, 8),
        ((0.002, 0.4, 0.02), 20, 26),
        ((0.002, 9.0, 0.02), 64, 64),
    ],
)
def test_it_settles_near_the_need_and_stays(work, least, most, noise):
    found, _ = counts(500, *work, noise=noise)
    assert len(set(found[8:])) == 1 and least <= found[-1] <= most


def test_an_addition_that_gains_nothing_is_undone_and_seldom_tried_again():
    found, _ = counts(2000, 0.002, 0.4, 0.001, store=4)
    assert found[-1] == 4 and len([*groupby(found)]) <= 10 and set(found[700:]) == {4}


def test_workers_retire_when_the_step_slows_down_and_return():
    _, busy = counts(20, 0.1, 0, 0.01)
    found, idle = counts(20, 0.1, 0, 0.2, now=busy)
    assert (busy.workers, found[:3], idle.workers) == (8, [8, 8, 1], 1)
    assert counts(20, 0.1, 0, 0.01, now=idle)[1].workers == 8


def test_it_keeps_within_the_memory():
    assert counts(9, 1.0, 0, 0.01, room=ROOM._replace(affordable=0))[0] == [1] * 9
    found, _ = counts(4, 1.0, 0, 0.01, now=Staffing(3), room=ROOM._replace(affordable=-1))
    assert found == [2, 1, 1, 1]


def test_validation_and_checkpoints_are_not_idleness():
    (measuring := scaler.Scaler()).staffing = Staffing(4)
    outcome = Outcome(costs={"wall": 0.06, "cpu": 0.06, "core wait": 0})
    assert not any(measuring.note(step, 0, outcome, []) for step in ([0.02] * 7 + [60]) * 50)
    assert any(measuring.note(0.2, 0, outcome, []) for _ in range(40))


@pytest.fixture
def restless(monkeypatch):
    """Real workers come and go, on a schedule and not by the clock."""
    schedule = cycle([3, 1, 2])
    monkeypatch.setattr(scaler, "_SECONDS", 0)
    monkeypatch.setattr(scaler, "decide", lambda *_: (Staffing(next(schedule)), "planned"))


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"transform": list}], ids=str
)
def test_the_batches_are_those_of_a_fixed_count(restless, tmp_path, options):
    def make(workers):
        return DataLoader(Augmented(400), 2, True, num_workers=workers, seed=1, **options)

    seen, others = set(), set(multiprocessing.active_children())
    with make("auto") as loader, make(1) as fixed, aprefetch.trace(tmp_path / "trace.json"):
        for _ in range(2):
            assert rows(seen.add(loader.num_workers) or batch for batch in loader) == rows(fixed)
    assert set(multiprocessing.active_children()) <= others
    assert len(seen) > 1 and "to 3 workers: planned" in "".join(loader.stats().scaling)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"why": "planned"} in [event["args"] for event in events]


def test_the_seed_is_drawn_once_as_pytorch_draws_its_base_seed(restless):
    def make(**options):
        return DataLoader(Augmented(40), 2, True, **{"num_workers": "auto"} | options)

    seed_everything(3)
    seed = torch.empty((), dtype=torch.int64).random_().item()
    after, fixed = torch.get_rng_state(), make(num_workers=0, seed=seed)
    whole = [rows(fixed), rows(fixed)]
    seed_everything(3)
    head = rows(islice(loader := make(), 7))
    assert torch.get_rng_state().equal(after) and loader.seed is None
    (resumed := make()).load_state_dict(loader.state_dict())
    assert [head + rows(resumed), rows(resumed)] == whole and rows(copy.copy(loader)) == whole[1]
    with pytest.raises(ValueError, match=f'{seed}.*num_workers="auto"'):
        make(num_workers=2).load_state_dict(loader.state_dict())


def test_samples_that_wait_are_still_advised_concurrency():
    sample = SampleTime({"the rest": 0.005}, 0.8, 0.0, {})
    assert "concurrency" in best_change(sample, Setup(4, 2, is_auto=True))


def test_a_short_pass_of_persistent_workers_keeps_the_last_breakdown():
    with DataLoader(range(2), num_workers=1, persistent_workers=True) as loader:
        list(loader)
        core_of(loader).report.costs.update({("fact", "reads"): 1, ("part", "decoding"): 1})
        list(loader)
        assert core_of(loader).costs()["fact", "reads"]


def test_it_reads_as_a_number_that_stays_auto_in_a_rebuilt_loader(restless):
    loader = aprefetch.adopt(data.DataLoader(range(200)), num_workers="auto")
    assert isinstance(loader.num_workers, int) and loader.num_workers == 1
    rebuilt = aprefetch.adopt(data.DataLoader(range(200), num_workers=loader.num_workers))
    assert len(list(rebuilt)) == 200 and rebuilt.stats().scaling


def test_a_rebuilt_loader_keeps_the_seed_that_was_drawn():
    accelerate = pytest.importorskip("accelerate")
    whole = rows(loader := DataLoader(range(16), 2, True, num_workers="auto"))
    assert rows(aprefetch.adopt(loader, num_workers=0)) == whole
    assert rows(aprefetch.adopt(accelerate.skip_first_batches(loader, 3))) == whole[3:]


class WithState(Augmented):
    state_dict = load_state_dict = dict


@pytest.mark.parametrize(
    ("dataset", "workers"), [(Sharded(3), "auto"), (WithState(3), "auto"), (range(3), "many")]
)
def test_what_cannot_scale_is_refused(dataset, workers):
    with pytest.raises(ValueError, match="auto"):
        DataLoader(dataset, num_workers=workers)


def test_an_epoch_that_only_later_workers_would_see_is_refused():
    (dataset := Augmented(4)).set_epoch = print
    with pytest.raises(ValueError, match="persistent_workers=False"):
        iter(DataLoader(dataset, num_workers="auto", persistent_workers=True))


def test_a_tuned_copy_keeps_the_seed_that_was_drawn():
    next(iter(loader := DataLoader(Augmented(8), 2, True, num_workers="auto")))
    fixed = with_keywords(loader, Candidate.of(loader).with_workers(0).keywords(loader))
    assert rows(fixed) == rows(loader)
