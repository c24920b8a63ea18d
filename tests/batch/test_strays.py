"""No tensor stays on the host in silence."""

import collections
import types

import attrs
import pydantic
import pytest
import torch

from aprefetch import Batcher, stream


class Plain:
    def __init__(self, x):
        self.x = x


@attrs.define
class Attrs:
    x: torch.Tensor


class Model(pydantic.BaseModel, arbitrary_types_allowed=True):
    x: torch.Tensor


@pytest.mark.parametrize("kind", [types.SimpleNamespace, Plain, Attrs, Model])
def test_an_object_that_is_not_walked_warns_once_with_its_path(kind):
    batches = [{"y": torch.ones(1), "extra": kind(x=torch.ones(1))}] * 3
    with pytest.warns(RuntimeWarning, match=r"batch\['extra'\].*keep_on_host") as said:
        assert all(batch["y"].is_meta for batch in stream(batches, "meta"))
    assert len(said) == 1
    assert len([*stream(batches, "meta", keep_on_host=["extra"]), *stream(batches, "cpu")]) == 6


def test_an_object_that_first_appears_in_a_later_batch_warns_too():
    batches = [[torch.ones(1), None]] * 3 + [[torch.ones(1), Plain(torch.ones(1))]]
    with pytest.warns(RuntimeWarning, match="inside a Plain"):
        list(stream(batches, "meta"))


def test_a_transform_that_moves_it_is_no_cause_to_warn():
    (batch,) = stream([Plain(torch.ones(1))], "meta", transform=lambda batch: batch.x.to("meta"))
    assert batch.is_meta


async def test_a_batcher_warns_too():
    def collate(samples):
        return Plain(torch.stack(samples))

    async with Batcher(lambda batch: batch.x, "meta", collate=collate) as batcher:
        with pytest.warns(RuntimeWarning, match="stays on the host"):
            await batcher.submit(torch.ones(1))


@pytest.mark.parametrize("kind", [collections.UserList, collections.deque])
def test_other_sequences_are_walked(kind):
    (batch,) = stream([kind([torch.ones(1)])], "meta")
    assert type(batch) is kind and batch[0].is_meta


class Deep:
    def __init__(self):
        self.helper = Plain([[torch.ones(1)]])

    def to(self, device):
        self.helper.x[0][0] = self.helper.x[0][0].to(device)
        return self


class DeepDict(Deep, dict):
    pass


@pytest.mark.parametrize("kind", [Deep, DeepDict])
def test_an_objects_own_to_is_called_on_a_copy_however_deep_its_tensors_lie(kind):
    (batch,) = stream([original := kind()], "meta")
    assert batch.helper.x[0][0].is_meta and original.helper.x[0][0].is_cpu
