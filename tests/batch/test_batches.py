"""What comes out is what went in, whatever the batch."""

import io
import threading

import numpy as np
import pytest
import torch
from hypothesis import given

from aprefetch import stream
from aprefetch._batch.pack import Packing
from aprefetch._batch.tensors import is_dense
from aprefetch._batch.tree import MAX_DEPTH, flatten

from ..batches import (
    CONTAINERS,
    EVERY_KIND,
    Frozen,
    Pair,
    Sentence,
    assert_same,
    random_batches,
)


def through(batch, device="cpu", **options):
    (delivered,) = stream([batch], device, **options)
    return delivered


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_every_kind_of_batch_arrives_the_same(kind, snapshot):
    assert_same(through(EVERY_KIND[kind](), snapshot=snapshot), EVERY_KIND[kind]())


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_container_is_moved_and_the_sources_is_not_modified(kind):
    batch = CONTAINERS[kind]()
    moved = flatten(through(batch, "meta")).leaves
    assert moved
    assert all(tensor.is_meta for tensor in moved)
    assert_same(batch, CONTAINERS[kind]())


@given(random_batches())
def test_random_batches_arrive_the_same(batch):
    assert_same(through(batch), batch)


@given(random_batches())
def test_packed_tensors_keep_their_values_and_strides_and_are_aligned(batch):
    tensors = {i: t for i, t in enumerate(flatten(batch).leaves) if is_dense(t)}
    packing = Packing(tensors)
    buffers = packing.allocate()
    packing.fill(buffers, tensors)
    unpacked = packing.unpack(buffers)
    assert_same(dict(sorted(unpacked.items())), tensors)
    assert all(tensor.data_ptr() % 16 == 0 for tensor in unpacked.values())


def test_packed_tensors_do_not_affect_each_others_autograd_and_can_be_saved():
    tensors = dict(enumerate([torch.ones(4), torch.ones(4), torch.ones(3), torch.ones(2).long()]))
    packing = Packing(tensors)
    buffers = packing.allocate()
    packing.fill(buffers, tensors)
    first, second, third, _ = batch = list(packing.unpack(buffers).values())
    torch.save(batch, io.BytesIO())
    weight = torch.ones(1, requires_grad=True)
    loss = (first * weight).sum()
    second.add_(1)
    third.mul_(weight)
    loss.backward()
    assert weight.grad == 4


def test_other_leaves_arrive_as_they_are():
    class Unit:
        def to(self, other_unit):
            raise AssertionError

    leaves = [object(), Unit(), np.float32(1), torch.Size([1])]
    leaves += [torch.nn.Linear(1, 1), frozenset({1}), len, Frozen]
    with pytest.warns(RuntimeWarning, match="inside a Linear"):
        delivered = through(leaves, "meta")
    for got, leaf in zip(delivered, leaves, strict=True):
        assert got is leaf


def test_a_tensor_that_appears_twice_is_one_tensor():
    tensor = torch.ones(2)
    first, (second,) = through((tensor, [tensor]))
    assert first is second is not tensor


def test_structure_and_shapes_may_change():
    batches = [torch.ones(2), {"a": torch.ones(3, 1)}, None, (torch.ones(0), "text")]
    assert_same(list(stream(batches, "cpu")), batches)


def test_a_refilled_container_and_array_are_snapshotted():
    def source():
        batch = {"x": np.zeros(2), "names": []}
        for number in range(9):
            batch["x"][:], batch["names"][:] = number, [str(number)]
            yield batch

    seen = [(int(batch["x"][0]), batch["names"]) for batch in list(stream(source(), "cpu"))]
    assert seen == [(number, [str(number)]) for number in range(9)]


def test_a_class_with_its_own_to_decides_what_moves():
    batch = Sentence()
    (moved,) = through([batch], "meta")
    assert (moved.tokens.is_meta, moved.extra.mask.is_meta, moved.device) == (True, True, "meta")
    assert moved.lengths.tolist() == [4, 2]
    assert (batch.tokens.is_cpu, batch.extra.mask.is_cpu, batch.device) == (True, True, "cpu")


def test_a_cyclic_batch_gets_an_error_with_its_path():
    batch = {"a": [1, {}]}
    batch["a"][1]["back"] = batch["a"]
    with pytest.raises(ValueError, match=r"batch\['a'\]\[1\]\['back'\] is batch\['a'\]"):
        through(batch)


def test_nesting_has_a_stated_limit():
    batch = torch.ones(1)
    for _ in range(MAX_DEPTH):
        batch = [batch]
    assert_same(through(batch), batch)
    with pytest.raises(ValueError, match=r"more than 64 containers deep, at batch\.x\[0\]\[0\]"):
        through(Frozen(batch))


@pytest.mark.parametrize(
    ("make", "key"),
    [(lambda x, y: {"x": x, "y": y}, "y"), (Frozen, "name"), (Pair, "y"), (Pair, 1), (Pair, -1)],
)
def test_keep_on_host_takes_keys_field_names_and_positions(make, key):
    tensor = torch.ones(2)
    moved, kept = flatten(through(make(tensor, [tensor]), "meta", keep_on_host=[key])).leaves
    assert moved.is_meta
    assert kept.tolist() == [1, 1]


def test_only_the_first_batch_must_have_a_keep_on_host_key():
    batches = [{"names": torch.ones(1)}, {"x": torch.ones(1)}]
    assert len(list(stream(batches, "cpu", keep_on_host=["names"]))) == 2
    with pytest.raises(ValueError, match=r"keep_on_host names batch\['names'\].* has \['x'\]"):
        list(stream(batches[::-1], "cpu", keep_on_host=["names"]))


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def test_a_snapshot_copies_what_a_source_refills_inside_objects():
    def refilled():
        records, box = np.zeros(1, [("n", int)]), Box(inner=Box(x=torch.zeros(1)), y=np.zeros(1))
        names, raw = np.array(["0"]), bytearray(1)
        for number in range(4):
            records["n"], box.y[0], names[0], raw[0] = number, number, str(number), number
            box.inner.x.fill_(number)
            yield records, box, names, raw

    for number, (records, box, names, raw) in enumerate(list(stream(refilled(), "cpu"))):
        assert {int(records["n"][0]), int(box.inner.x), box.y[0], int(names[0]), raw[0]} == {number}


def test_an_object_that_holds_tensors_and_cannot_be_copied_is_refused():
    tensor = torch.ones(1)
    for value in (Box(x=tensor, lock=threading.Lock()), lambda: tensor):
        with pytest.raises(TypeError, match=f"{type(value).__name__} holds.*snapshot=False"):
            list(stream([value], "cpu"))
        assert list(stream([value], "cpu", snapshot=False)) == [value]


@pytest.mark.parametrize(
    "payload",
    [
        bytes(4000),
        "a" * 4000,
        ["a" * 100] * 40,
        bytearray(4000),
        np.array(["a" * 1000]),
        np.array([bytes(4000)], object),
        Box(data=bytes(4000)),
        Box(data=torch.zeros(1000)),
    ],
    ids=lambda payload: type(payload).__name__,
)
def test_every_kind_of_payload_is_counted(payload):
    list(batches := stream([{"x": payload}], "cpu"))
    assert 4000 <= batches.stats().bytes < 4100


@pytest.mark.parametrize("wrap", [list, tuple, lambda parts: dict(enumerate(parts))])
def test_containers_that_stand_in_too_many_places_are_refused(wrap):
    batch = torch.ones(1)
    for _ in range(40):
        batch = wrap([batch, batch])
    with pytest.raises(ValueError, match="parts repeat"):
        list(stream([batch], "cpu"))


def test_coroutines_are_refused():
    async def read():
        pass

    with pytest.raises(TypeError, match=r"coroutines.*aprefetch\.DataLoader"):
        list(stream(([n, read()] for n in range(1)), "cpu"))
