"""Every kind of batch, to the device and back, in few copies."""

import collections
import io
import itertools

import pytest
import torch

import standin
from aprefetch import stream, to_host
from aprefetch._batch.tensors import dense_parts, is_dense, is_plain
from aprefetch._batch.tree import flatten

from ..batches import EVERY_KIND, Sentence, assert_same, random_batches
from ..helpers import Counted
from ..libraries import LIBRARIES
from .gpu import DEVICE, copies, slow_copies, standin_only, synchronize_all, work_on


def use(batch):
    for tensor in flatten(batch).leaves:
        for part in dense_parts(tensor):
            if part.is_cuda and part.numel():
                work_on(part, 0.0002)


def last_of_many(make):
    """Stream a kind of batch past a consumer that frees each while the device is still on it."""
    slow_copies(1e9)
    kept = []
    for batch in stream(make() for _ in range(13)):
        kept.append(batch)
        if len(kept) == 6:
            use(kept)
            kept.clear()
    return kept[0]


@pytest.mark.parametrize("kind", EVERY_KIND)
async def test_every_kind_of_batch_goes_there_and_back(kind):
    got, expected = last_of_many(EVERY_KIND[kind]), EVERY_KIND[kind]()
    assert_same(got, expected, DEVICE)
    assert_same(await to_host(got), expected.detach() if kind == "requires grad" else expected)


@pytest.mark.parametrize("make", LIBRARIES)
async def test_other_libraries_batches_go_there_and_back(make):
    batch, check = make()
    got = last_of_many(lambda: batch)
    check(got, DEVICE)
    check(await to_host(got), "cpu")
    check(batch, "cpu")


@standin_only
@pytest.mark.parametrize("make", LIBRARIES)
def test_other_libraries_batches_are_packed_and_never_waited_for(make):
    batch, _ = make()
    with standin.trace() as calls:
        list(stream([batch]))
    assert len(copies(calls, "pinned>device")) <= 2
    assert not [call for call in calls if call.detail in ("spins", "pageable>device")]


def test_own_to_and_keep_on_host_leave_tensors_behind():
    got = last_of_many(Sentence)
    assert_same([got.tokens, got.extra.mask], [Sentence().tokens, Sentence().extra.mask], DEVICE)
    assert_same(got.lengths, Sentence().lengths)
    buffer = torch.empty(2)
    source = ((buffer.fill_(number), buffer) for number in range(9))
    for number, (moved, kept) in enumerate(list(stream(source, keep_on_host=[1]))):
        assert (moved.is_cuda, kept.is_cpu, kept.is_pinned()) == (True, True, False)
        assert moved.tolist() == kept.tolist() == [number] * 2


def test_random_batches_arrive_the_same():
    given = pytest.importorskip("hypothesis").given

    @given(random_batches())
    def check(batch):
        (got,) = stream([batch])
        assert_same(got, batch, DEVICE)
        assert all(is_plain(tensor) and is_dense(tensor) for tensor in flatten(got).leaves)

    check()


def test_packed_tensors_have_their_own_versions_and_can_be_saved():
    (batch,) = stream([[torch.ones(4), torch.ones(4), torch.ones(3).long()]])
    batch[0].copy_(batch[0].clone())
    assert batch[1]._version == 0
    torch.save(batch, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), "cpu")[2], torch.ones(3).long())


def many_small_tensors(extra_rows=0):
    dtypes = itertools.cycle([torch.float32, torch.int64, torch.bool])
    return [torch.ones(n + extra_rows, n % 3 + 1, dtype=next(dtypes)) for n in range(1, 64)]


@standin_only
@pytest.mark.parametrize("shapes_vary", [False, True])
def test_small_tensors_take_one_copy_per_dtype_and_no_allocation_once_warm(shapes_vary):
    def one_pass(depth, copy_streams):
        pace = Counted(40)
        source = (many_small_tensors(int(n) % 5 * shapes_vary) for n in pace)
        for count, batch in enumerate(stream(source, depth=depth, copy_streams=copy_streams)):
            work_on(batch[0], 0.002)
            pace.wait_for(min(count + depth, 40))
        synchronize_all()

    one_pass(depth=24, copy_streams=2)  # reaches more memory than any later pass can need
    with standin.trace() as calls:
        one_pass(depth=8, copy_streams=2)
    assert len(copies(calls, "pinned>device")) == 3 * 40
    assert {c.detail for c in calls if c.name == "cudaMemcpyAsync"} == {"pinned>device"}
    assert not [call for call in calls if call.name in ("cudaHostAlloc", "cudaMalloc")]


@standin_only
def test_a_fresh_pinned_tensor_is_not_staged_again():
    tensor = torch.ones(48 * 2**20, dtype=torch.uint8).pin_memory()  # no cached block is so large
    for snapshot in (False, True):
        with standin.trace() as calls:
            list(stream([tensor], snapshot=snapshot))
        assert any(call.name == "cudaHostRegister" for call in calls) == snapshot


def test_a_container_is_snapshotted_with_its_attributes():
    def source():
        batch = collections.UserDict()
        for batch.tag in range(12):
            batch["x"] = torch.tensor(batch.tag)
            yield batch

    assert [(int(batch["x"].cpu()), batch.tag) for batch in stream(source())] == [
        (n, n) for n in range(12)
    ]
