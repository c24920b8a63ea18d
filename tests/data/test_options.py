"""`seed`, `retries` and resuming, with iterable datasets under our loader."""

import pickle
import random
import tempfile
import time
from itertools import count, islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from aprefetch import DataLoader, Shards, chunk_tokens, mix

from ..loader.datasets import Sharded, Stateful, draws, rng_states, rows, seed_everything
from .shards import Faults, Wrapper, cut, documents, flat, read, read_async

pytestmark = [
    pytest.mark.fork,
    pytest.mark.filterwarnings("ignore:.*(goes on again|it was replaced):RuntimeWarning"),
]


class Drawing(Sharded):
    def __iter__(self):
        return ((index, *draws()) for index in self.share())


def read_drawing(shard):
    yield from (sample for sample in read(shard) if sample % 20 or random.random() < 0.5)


@pytest.mark.parametrize("workers", [0, 2])
def test_seed_fixes_each_workers_draws_in_each_epoch(workers):
    def epochs(seed, noise, **options):
        seed_everything(noise)
        before = rng_states()
        with DataLoader(Drawing(8), 2, num_workers=workers, seed=seed, **options) as loader:
            found = [rows(loader), rows(loader)]
        assert rng_states() == before
        return found

    first, second = epochs(0, noise=1)
    assert [first, second] == epochs(0, noise=2, persistent_workers=workers > 0)
    assert first != second and first != epochs(1, noise=1)[0]
    assert len({batch[1][0] for batch in first}) == len(first)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "dataset",
    [lambda: Drawing(30), lambda: Shards(cut([90, 90]), read_drawing, shuffle=50)],
    ids=["no state", "a read that draws"],
)
def test_the_generators_are_part_of_the_state(dataset, workers):
    def make():
        return DataLoader(dataset(), 3, num_workers=workers, seed=0)

    whole, loader, resumed = make(), make(), make()
    head = rows(islice(loader, 5))
    resumed.load_state_dict(loader.state_dict())
    assert [head + rows(resumed), rows(resumed)] == [rows(whole), rows(whole)]


def test_a_read_that_shares_its_generator_with_the_step_is_exact_or_refused():
    def make():
        return DataLoader(Shards([0], lambda _: (n for n in range(99) if random.random() < 0.6)), 2)

    seed_everything(0)
    whole = flat(make())
    seed_everything(0)
    head, resumed = flat(islice(loader := make(), 4)), make()
    resumed.load_state_dict(loader.state_dict())
    try:
        assert head + flat(resumed) == whole
    except RuntimeError as error:
        assert "pass seed=" in str(error)


def test_two_passes_over_one_dataset_do_not_lend_each_other_a_position():
    def make():
        shards = Shards(cut([20] * 4), read, shuffle=7)
        return DataLoader(mix([Wrapper(shards), Wrapper(shards)], [1, 2]), 4)

    head, resumed = flat(islice(loader := make(), 3)), make()
    resumed.load_state_dict(loader.state_dict())
    assert head + flat(resumed) == flat(make())

    shards = Shards(cut([20]), read)
    head = flat(islice(batches := iter(loader := DataLoader(Wrapper(shards), 4)), 3))
    next(iter(shards))
    with pytest.raises(RuntimeError, match="still open"):
        shards.state_dict()
    (resumed := DataLoader(Wrapper(Shards(cut([20]), read)), 4)).load_state_dict(
        loader.state_dict()
    )
    assert flat(resumed) == flat(batches)


def test_a_read_sees_itself_as_the_only_worker():
    def splits(shard):
        info = data.get_worker_info()
        return islice(read(shard), info.id, None, info.num_workers)

    def collate(samples):
        return samples, data.get_worker_info().num_workers

    batches = list(DataLoader(Shards(cut([4] * 4), splits), 4, num_workers=2, collate_fn=collate))
    assert batches == [([*range(n, n + 4)], 2) for n in range(0, 16, 4)]


def test_a_long_skip_is_no_hang():
    def make(pause):
        shards = Shards([0], lambda _: (time.sleep(pause) or n for n in range(80)))
        return DataLoader(shards, 2, num_workers=1, timeout=3, retries=1)

    list(islice(loader := make(0), 39))
    (resumed := make(0.05)).load_state_dict(loader.state_dict())
    assert flat(resumed) == [78, 79]


def failing(kind, faults):
    class Failing(kind):
        def __iter__(self):
            return map(faults, super().__iter__())

    return Failing(40)


@pytest.mark.parametrize("kind", [Sharded, Stateful])
@pytest.mark.parametrize(
    ("how", "workers"), [("raises", 0), ("raises", 2), ("dies", 2), ("hangs", 2)]
)
def test_retries_lose_and_repeat_nothing(tmp_path, kind, how, workers):
    dataset = failing(kind, Faults(tmp_path, [2, 13] if how == "hangs" else [0, 2, 4, 13, 38], how))
    loader = DataLoader(dataset, 3, num_workers=workers, retries=3, timeout=3 * (how == "hangs"))
    with pytest.warns(RuntimeWarning, match="went away|replaced"):
        assert rows(loader) == rows(data.DataLoader(kind(40), 3, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_stays_is_raised_after_the_batches_before_it(workers):
    def broken(shard):
        yield from range(5)
        raise OSError("cut short")

    batches = iter(DataLoader(Shards(["a"], broken), 2, num_workers=workers, retries=2))
    assert flat(islice(batches, 2)) == [0, 1, 2, 3]
    with pytest.raises(OSError, match="cut short, in the shard a"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("at", [1, 10])
def test_a_state_saved_after_an_error_goes_on_with_the_batch_that_failed(tmp_path, workers, at):
    def make():
        return DataLoader(Shards(cut([6] * 4), Faults(tmp_path, [at]).read), 3, num_workers=workers)

    got, loader, resumed = [], make(), make()
    with pytest.raises(ConnectionError):
        for batch in loader:
            got += batch.tolist()
    resumed.load_state_dict(loader.state_dict())
    assert sorted(got + flat(resumed)) == list(range(24))


@pytest.mark.parametrize(("how", "workers"), [("raises", 0), ("raises", 1), ("dies", 1)])
def test_a_failure_while_a_resume_replays_is_retried_or_named(tmp_path, how, workers):
    def make(samples, retries):
        dataset = failing(Sharded, Faults(tmp_path, samples, how))
        return DataLoader(dataset, 3, num_workers=workers, retries=retries)

    head = flat(islice(loader := make([], 0), 4))
    (resumed := make([5], 1)).load_state_dict(loader.state_dict())
    assert head + flat(resumed) == list(range(40))
    (resumed := make([6], 0)).load_state_dict(loader.state_dict())
    with pytest.raises((ConnectionError, RuntimeError), match=r"went away|signal 9"):
        list(resumed)


@pytest.mark.parametrize("at", [1, 7])
def test_a_dataset_that_cannot_repeat_itself_is_refused(tmp_path, at):
    class Live(data.IterableDataset):
        def __iter__(self):
            return map(Faults(tmp_path, [at]), numbers)

    numbers = count()
    with pytest.raises(RuntimeError, match="not those that it gave before"):
        list(islice(DataLoader(Live(), 3, retries=1), 5))


def test_retries_in_a_later_epoch_of_persistent_workers(tmp_path):
    def make(faults, **options):
        shards = Shards(cut([6] * 4), faults.read, shuffle=4)
        return DataLoader(shards, 2, num_workers=2, persistent_workers=True, **options)

    faults = Faults(tmp_path, [0, 7], "dies")
    with make(Faults(tmp_path, [])) as whole, make(faults, retries=2) as loader:
        for epoch in range(3):
            for each in (whole, loader):
                each.set_epoch(epoch)
            for mark in tmp_path.iterdir():
                mark.unlink()
            assert flat(loader) == flat(whole)


def test_an_option_that_cannot_apply_says_so():
    with pytest.raises(ValueError, match="overlap_epochs needs a map-style dataset"):
        DataLoader(Sharded(3), seed=0, overlap_epochs=True)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=6),
    shuffle=st.sampled_from([0, 3, 20]),
    workers=st.lists(st.integers(0, 3), min_size=3, max_size=3),
    cuts=st.tuples(st.integers(1, 6), st.integers(0, 6)),
    faults=st.lists(st.integers(0, 40), max_size=2),
    how=st.sampled_from(["raises", "dies"]),
)
def test_each_sample_comes_once_over_cuts_and_faults(sizes, shuffle, workers, cuts, faults, how):
    def make(read, workers):
        shards = Shards(cut(sizes), read, shuffle=shuffle)
        return DataLoader(shards, 2, num_workers=workers, retries=2)

    got, state = [], None
    with tempfile.TemporaryDirectory() as folder:
        fails = Faults(folder, faults, how if all(workers) else "raises")
        for number, stop in zip(workers, [*cuts, None], strict=True):
            with make(fails.read, number) as loader:
                if state is not None:
                    loader.load_state_dict(state)
                loader.set_epoch(1) if not state else None
                got += flat(islice(batches := iter(loader), stop))
                if (state := loader.state_dict())["epoch"] > 1:
                    break
                del batches
    (whole := make(read, workers[0])).set_epoch(1)
    assert got == flat(whole) and sorted(got) == list(range(sum(sizes)))


@pytest.mark.parametrize("reader", [read, read_async])
def test_a_late_resume_reads_one_run_from_a_small_state(tmp_path, reader):
    def make(read):
        return DataLoader(Shards(cut([4] * 1000), read, shuffle=40), 8, num_workers=2)

    def noting(shard):
        (tmp_path / str(shard)).touch()
        return reader(shard)

    whole, loader = flat(make(reader)), make(reader)
    list(islice(loader, 494))
    state = loader.state_dict()
    assert len(pickle.dumps(state)) < 10 * 1024
    (resumed := make(noting)).load_state_dict(state)
    assert flat(resumed) == whole[494 * 8 :] and len(list(tmp_path.iterdir())) == 2 * 10


def test_a_loader_refuses_the_state_of_other_shards_at_the_load():
    def make(sizes):
        return DataLoader(chunk_tokens(Shards(cut(sizes), documents), 2), num_workers=1)

    next(iter(loader := make([9, 9])))
    with pytest.raises(ValueError, match="list of shards"):
        make([9, 8]).load_state_dict(loader.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("default::ResourceWarning", "default::DeprecationWarning")
class TestOtherLibraries:
    def stream(self, faults, shuffles):
        import datasets

        stream = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=4)
        if shuffles:
            stream = stream.shuffle(0, buffer_size=5, max_buffer_input_shards=1)
        return stream.map(lambda row: {"x": faults(row["x"])})

    @pytest.mark.parametrize("shuffles", [False, True])
    @pytest.mark.parametrize(("how", "workers"), [("raises", 0), ("dies", 2)])
    def test_a_hugging_face_stream_is_retried_whole(self, tmp_path, shuffles, how, workers):
        def column(kind, samples, **options):
            stream = self.stream(Faults(tmp_path, samples, how), shuffles)
            return flat(batch["x"] for batch in kind(stream, 2, num_workers=workers, **options))

        assert column(DataLoader, [7, 18, 35], retries=3, seed=0) == column(data.DataLoader, [])

    @pytest.mark.parametrize("shuffles", [False, True])
    def test_a_mix_of_hugging_face_streams_resumes(self, shuffles):
        def make():
            mixed = mix([self.stream(int, shuffles), [{"x": -1}] * 90], [1, 1])
            return DataLoader(mixed, 4, num_workers=2, collate_fn=list)

        head, resumed = list(islice(loader := make(), 9)), make()
        resumed.load_state_dict(loader.state_dict())
        assert head + list(resumed) == list(make())

    def test_a_hugging_face_stream_is_read_whole_as_a_shard_or_a_column(self):
        stream = self.stream(int, shuffles=False)
        shards = Shards([0, 1], lambda _: stream["x"])
        assert sorted(flat(DataLoader(shards, 4, num_workers=2))) == sorted([*range(40)] * 2)
        column = stream.map(lambda row: {"x": [row["x"]]})["x"]
        assert flat(chunk_tokens(column, 4)) == list(range(40))

    def test_webdataset_is_seeded_and_retried(self, tmp_path):
        import webdataset

        def run(samples):
            faults = Faults(tmp_path, samples, "dies")
            dataset = webdataset.WebDataset(files, shardshuffle=False).decode().to_tuple("cls")
            dataset = dataset.map(lambda sample: (faults(sample[0]), torch.rand(())))
            return rows(DataLoader(dataset, 3, num_workers=2, seed=0, retries=2))

        with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=5, verbose=0) as shards:
            for number in range(20):
                shards.write({"__key__": str(number), "cls": number})
        files = sorted(map(str, tmp_path.iterdir()))
        assert run([6, 13]) == run([])
