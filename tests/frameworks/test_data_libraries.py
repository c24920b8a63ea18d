"""`adopt`, and our loader over the datasets of other libraries."""

import itertools

import pytest
import torch
from torch.utils import data

from aprefetch import DataLoader, adopt

from ..loader.datasets import Augmented, Sharded, rows, seed_everything

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("default", "error::RuntimeWarning")]


class Named(data.DataLoader):
    def __init__(self, dataset, name):
        super().__init__(dataset, 4, shuffle=True)
        self.name = name


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.DataLoader(Augmented(9), 2, True, num_workers=2, drop_last=True),
        lambda: data.DataLoader(Augmented(9), batch_sampler=[[3, 1], [2]]),
        lambda: data.DataLoader(torch.arange(3), None),
        lambda: data.DataLoader(Sharded(9), 2, num_workers=2),
        lambda: Named(Augmented(9), "train"),
        lambda: DataLoader(Augmented(9), 2, True, seed=4),
    ],
)
def test_an_adopted_loader_gives_the_same_batches(make):
    seed_everything(0)
    expected = rows(loader := make())
    seed_everything(0)
    adopted = adopt(make())
    assert type(adopted) is DataLoader and rows(adopted) == expected
    assert getattr(adopted, "name", None) == getattr(loader, "name", None)


def test_what_cannot_be_adopted_is_sent_to_stream():
    class Own(data.DataLoader):
        def __iter__(self):
            return iter(())

    for other in (Own(range(3)), [1, 2]):
        with pytest.raises(TypeError, match=r"aprefetch\.stream"):
            adopt(other)
    with pytest.raises(TypeError, match="no option 'depth'"):
        adopt(data.DataLoader(range(3)), depth=2)


def column(batches):
    return [batch["x"].tolist() for batch in batches]


@pytest.fixture
def table():
    import datasets

    return datasets.Dataset.from_dict({"x": list(range(24))}).with_format("torch")


def test_a_hugging_face_dataset(table):
    def read(kind):
        seed_everything(0)
        return column(kind(table, 5, shuffle=True, num_workers=2))

    assert read(DataLoader) == read(data.DataLoader)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("done", [3, 6])
def test_a_streaming_hugging_face_dataset_resumes_from_its_own_state(table, workers, done):
    def make(kind=DataLoader):
        return kind(table.to_iterable_dataset(num_shards=4), 4, **workers)

    whole = column(make(data.DataLoader))
    loader, resumed = make(), make()
    assert column(itertools.islice(loader, done)) == whole[:done]
    resumed.load_state_dict(loader.state_dict())
    assert column(resumed) == whole[done:]
    assert column(resumed) == whole


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_hugging_face_stream_resumes_as_it_does_under_torchdata(table, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def rest(kind):
        def make():
            shards = table.to_iterable_dataset(num_shards=4)
            shuffled = shards.shuffle(0, buffer_size=3, max_buffer_input_shards=1)
            return kind(shuffled, 2, num_workers=workers)

        loader, resumed = make(), make()
        list(itertools.islice(batches := iter(loader), 4))
        resumed.load_state_dict(loader.state_dict())
        del batches
        return column(resumed)

    assert rest(DataLoader) == rest(StatefulDataLoader)


def test_webdataset(tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=5, verbose=0) as shards:
        for number in range(20):
            shards.write({"__key__": str(number), "cls": number})
    files = sorted(map(str, tmp_path.iterdir()))
    dataset = webdataset.WebDataset(files, shardshuffle=False).decode().to_tuple("cls")
    got = rows(DataLoader(dataset, 3, num_workers=2))
    assert got == rows(data.DataLoader(dataset, 3, num_workers=2))
    assert sorted(number for (batch,) in got for number in batch) == list(range(20))
