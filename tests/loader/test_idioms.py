"""What programs do around a loader gives what it gives around PyTorch's.

Set IDIOM_EXAMPLES for a longer search.
"""

import multiprocessing
import os
import random
import signal
import subprocess
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from aprefetch import DataLoader, adopt

from ..helpers import in_a_slot, run_python, values
from .datasets import Augmented, draws, rows, seed_everything

EXAMPLES = int(os.environ.get("IDIOM_EXAMPLES", 120))
pytestmark = pytest.mark.fork


class Staged:
    """Its samples show an attribute, shared memory and, unless it is seeded, every generator."""

    def __init__(self, generator):
        self.generator, self.level, self.shared = generator, 0, multiprocessing.Value("i", 0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        drawn = (
            [*draws(), torch.rand((), generator=self.generator).item()] if self.generator else []
        )
        return torch.tensor([index, self.level, self.shared.value, *drawn])


class Steered:
    level = 0

    def __len__(self):
        return 8

    def __iter__(self):
        for step in range(8):
            yield (step + self.level) % 8


def subclass(base, hook):
    class WithIter(base):
        def __iter__(self):
            return (batch + 100 for batch in super().__iter__())

    class WithIterator(base):
        def _get_iterator(self):
            return Wrapped(super()._get_iterator())

    return {None: base, "iter": WithIter, "iterator": WithIterator}[hook]


class Wrapped:
    """As PyG wraps a loader's iterator."""

    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.iterator) + 100

    def _reset(self, loader, first_iter=False):
        self.iterator._reset(loader, first_iter)


def reversed_stack(samples):
    return torch.stack(samples[::-1])


def program(base, number, extras):
    choose, seen = random.Random(number).choice, []
    seed_everything(number)
    generator = None if "seed" in extras else choose([None, torch.Generator().manual_seed(1)])
    staged, sampler = Staged(generator), Steered()
    dataset = choose([staged, data.Subset(staged, range(2, 11)), data.ConcatDataset([staged] * 2)])
    options = {"batch_size": choose([2, 3, 5]), "num_workers": choose([0, 0, 0, 1, 2])}
    shuffles = [] if "seed" in extras else [{"shuffle": True}]
    options |= choose([{}, {"sampler": sampler}, *shuffles]) | {"generator": generator}
    if options["num_workers"]:
        options |= {"persistent_workers": choose([False, True]), "prefetch_factor": choose([1, 2])}
    loader = subclass(base, choose([None, None, "iter", "iterator"]))(dataset, **options | extras)

    def take(iterator):
        batch = next(iterator, None)
        seen.append((None if batch is None else batch.tolist(), draws()))
        sampler.level += 1
        return batch is not None

    for _ in range(3):
        idiom, iterator = choose(["whole", "whole", "peek", "two", "break"]), iter(loader)
        if options["num_workers"] and not options["persistent_workers"]:
            staged.level += choose([0, 1])  # the workers have their copies already
        take(iterator)
        if idiom == "peek":
            take(iter(loader))
        other = iter(loader) if idiom == "two" else None
        while idiom != "break" and take(iterator) | (other is not None and take(other)):
            pass
        del iterator, other
        if not (options.get("persistent_workers") and idiom == "break"):  # or they may be reading
            staged.shared.value += 1
        change = choose(["level", "collate", "forget", None])
        staged.level += change == "level"
        if change == "collate":
            loader.collate_fn = reversed_stack
        if change == "forget":
            loader._iterator = None
    return seen, generator and generator.get_state().tolist()


@pytest.mark.timeout(120 + EXAMPLES)
@pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_random_programs_see_what_they_see_with_pytorch(part):
    for number in range(part, EXAMPLES, 6):
        choose = random.Random(-number).choice
        extras = choose([{}, {"transform": torch.clone}]) | choose([{}, {}, {"seed": 0}])
        extras |= choose([{}, {"device": None}]) if not torch.cuda.is_available() else {}
        expected = program(_without(extras), number, extras)
        got = program(DataLoader, number, extras)
        if "seed" in extras:  # which spares the global generators, as PyTorch does not
            got, expected = ([batch for batch, _ in run[0]] for run in (got, expected))
        assert got == expected, number


def _without(extras):
    class Stock(data.DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **{k: v for k, v in options.items() if k not in extras})

    return Stock


@pytest.mark.parametrize("first", [False, True])
def test_a_subclass_keeps_its_own_attributes(first):
    class Graphs(DataLoader):
        def __init__(self):
            if first:
                self.transform = self.seed = self.device = "mine"
            super().__init__(range(2), max_bad_samples=1)
            if not first:
                self.transform = self.seed = self.device = "mine"

    loader = Graphs()
    assert (values(loader), loader.transform, loader.max_bad_samples) == ([0, 1], "mine", 1)


def test_an_option_may_be_changed_between_passes():
    loader = DataLoader(range(3))
    loader.transform = torch.neg
    assert (values(loader), len(iter(loader))) == ([0, -1, -2], 3)
    with pytest.raises(ValueError, match="retries"):
        loader.retries = -1


def test_the_sampler_gains_nothing_without_seed():
    assert not hasattr(DataLoader(range(3), shuffle=True).sampler, "set_epoch")


def test_adopt_takes_a_batch_sampler_as_it_is_now():
    loader = data.DataLoader(range(8), 2)
    loader.batch_sampler.batch_size, loader.batch_sampler.sampler = 3, [7, 6, 5, 4]
    assert rows(adopt(loader)) == rows(loader)


def test_an_iterable_that_outruns_its_length_warns():
    class Unsharded(data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield 0

    assert len(loader := DataLoader(Unsharded(), num_workers=2)) == 1
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        assert values(loader) == [0, 0]


class Kinds:
    def __init__(self, *kinds):
        self.kinds = kinds

    def __len__(self):
        return len(self.kinds)

    def __getitem__(self, index):
        return self.kinds[index](np.full(5000, index, np.float32)), index


class Marked(np.ndarray):
    pass


def outcome(loader):
    try:
        return rows(loader)
    except Exception as error:
        error.__traceback__ = None
        return type(error)


@pytest.mark.parametrize("first", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    "second", [np.asarray, torch.from_numpy, lambda x: x.view(Marked), lambda x: x[::-1]]
)
def test_samples_of_mixed_types_collate_as_in_pytorch(first, second):
    ours, theirs = (
        kind(Kinds(first, second), 2, num_workers=1) for kind in (DataLoader, data.DataLoader)
    )
    assert outcome(ours) == outcome(theirs)


def test_a_registered_rule_sees_the_samples_own_types(monkeypatch):
    def types(samples, **_):
        return [type(sample[0]).__name__ for sample in samples]

    monkeypatch.setitem(default_collate_fn_map, tuple, types)
    assert list(DataLoader(Kinds(np.asarray, np.asarray), 2, num_workers=1)) == [["ndarray"] * 2]


class Calls:
    def __init__(self, call):
        self.call = call

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.call()


def test_a_worker_and_its_programs_take_signals_as_in_pytorch():
    def look():
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            child.send_signal(signal.SIGINT)
        watched = signal.SIGINT, signal.SIGTERM, signal.SIGPIPE
        return child.returncode, repr(list(map(signal.getsignal, watched)))

    ours, theirs = (
        list(kind(Calls(look), None, num_workers=1)) for kind in (DataLoader, data.DataLoader)
    )
    assert ours == theirs


def test_a_worker_that_dies_at_every_start_is_not_replaced_for_ever():
    def start(number):
        if number:
            os._exit(3)

    never = multiprocessing.Event()
    loader = DataLoader(Calls(never.wait), num_workers=2, worker_init_fn=start, retries=1)
    with (
        warnings.catch_warnings(record=True, action="always") as said,
        pytest.raises(RuntimeError, match="code 3"),
    ):
        list(loader)
    assert len(said) == 1


def test_a_worker_that_others_cannot_look_into_sends_its_batches_all_the_same():
    def hide(_):
        import ctypes

        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # as a change of user does

    (batch,) = DataLoader(torch.ones(1, 2**17), num_workers=1, worker_init_fn=hide)
    assert batch.all()
    assert not in_a_slot(batch)


@pytest.mark.slow
def test_workers_finalize_their_dataset_and_survive_sigpipe_and_compilation(tmp_path):
    (program := tmp_path / "program.py").write_text(f"""
import os, signal, torch, aprefetch

class Logs:
    file = None
    def __len__(self): return 40
    def __getitem__(self, index):
        self.file = self.file or open({str(tmp_path / "log")!r}, "w")
        self.file.write("x")
        return index

class Dies(Logs):
    def __getitem__(self, index): return index if index < 3 else os._exit(3)

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        list(aprefetch.DataLoader(Dies(), num_workers=1, prefetch_factor=8))
    except RuntimeError:
        print("error")
    total = torch.compile(lambda loader: sum(b.sum() for b in loader), backend="eager")
    print(int(total(aprefetch.DataLoader(range(4), 2, num_workers=1))))
    list(aprefetch.DataLoader(Logs(), num_workers=1, multiprocessing_context="forkserver"))
""")
    assert run_python(program).split() == ["error", "6"]
    assert (tmp_path / "log").read_text() == "x" * 40


class Damaged(Augmented):
    def __init__(self, length, bad):
        super().__init__(length)
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError
        return index


@pytest.mark.filterwarnings("ignore:the sample at index")
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"transform": abs}, {"concurrency": 3}]
)
@pytest.mark.parametrize("bad", [range(90), range(10, 99), range(1, 100, 2), range(96, 100)])
def test_the_budget_holds_wherever_the_bad_samples_lie(bad, options):
    loader = DataLoader(Damaged(100, bad), 4, max_bad_samples=len(bad), **options)
    batches = rows(loader)
    assert [len(batch) for batch in batches] == [4] * 25
    assert all(len({index // 4 for index in batch}) == 1 for batch in batches)
    assert {index for batch in batches for index in batch} == set(range(100)) - set(bad)
    assert [index for index, _ in loader.bad_samples] == list(bad)
    with pytest.raises(OSError, match="max_bad_samples"):
        list(DataLoader(Damaged(100, bad), 4, max_bad_samples=len(bad) - 1, **options))


@pytest.mark.filterwarnings("ignore:the sample at index")
def test_a_peek_does_not_renew_the_budget():
    loader = DataLoader(Damaged(40, range(5, 40, 4)), 4, max_bad_samples=2)
    with pytest.raises(OSError, match="max_bad_samples"):
        for _ in loader:
            next(iter(loader))
