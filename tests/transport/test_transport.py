"""Reusable shared slots: the plain loop's batches, which stay the user's."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from aprefetch import fan_out, stream
from aprefetch._batch.tree import flatten
from aprefetch._transport import sender as sending
from aprefetch._transport.receiver import Receiver
from aprefetch._transport.sender import Sender

from ..batches import assert_same
from ..helpers import PATIENCE, ROOT, in_a_slot, run_python, script, slots, wait_until_clean
from ..readers import LARGE, READERS, Filled, every_reader, is_intact


@pytest.fixture(autouse=True)
def no_slot_is_left():
    gc.collect()
    before = slots().keys()
    yield
    gc.collect()
    wait_until_clean(but=multiprocessing.active_children())
    assert slots().keys() <= before


def wraps_the_default(samples):
    images, labels = default_collate(samples)
    return {"images": images, "shifted": images[:, 1:], "twice": images, "labels": labels}


def makes_its_own(samples):
    images = torch.cat([image for image, _ in samples])
    return images.view(-1, 4).t(), np.asfortranarray(images.view(-1, 4).numpy()), images[::9]


def as_tensors(batches):
    return [flatten(batch).rebuild(flatten(batch).leaves) for batch in batches]


@every_reader
@pytest.mark.parametrize("collate_fn", [None, wraps_the_default, makes_its_own])
def test_batches_are_the_plain_loops_and_lie_in_slots(read, collate_fn):
    settings = {"batch_size": 2, "collate_fn": collate_fn}
    got = list(read(Filled(5), **settings))
    assert_same(as_tensors(got), as_tensors(DataLoader(Filled(5), **settings)))
    assert in_a_slot(got[0]["images" if collate_fn is wraps_the_default else 0])


@pytest.mark.slow
@every_reader
@pytest.mark.parametrize("context", ["forkserver", "spawn"])
def test_other_start_methods_and_unbatched_samples(read, context):
    got = list(read(Filled(3), batch_size=None, multiprocessing_context=context))
    assert_same(got, list(DataLoader(Filled(3), batch_size=None)))
    assert in_a_slot(got[0][0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_is_packed_without_being_changed(kind, persistent):
    loader = kind(Filled(4), num_workers=1, persistent_workers=persistent)
    assert not any(in_a_slot(x) for x, _ in stream(kind(Filled(2), num_workers=1), pack=False))
    for batches in (stream(loader, "cpu"), fan_out(loader, ["cpu"])[0]):
        assert [in_a_slot(x) for x, _ in batches] == [True] * 4
    assert loader.collate_fn is default_collate
    assert_same(list(loader), list(DataLoader(Filled(4))))


def test_a_loader_that_reads_its_own_batches_is_left_alone():
    class Doubles(DataLoader):
        def __iter__(self):
            return (2 * x for x, _ in super().__iter__())

    assert [int(x[0, 0]) for x in stream(Doubles(Filled(3), num_workers=1))] == [0, 2, 4]


@pytest.mark.slow
@every_reader
def test_views_of_one_storage_still_are(read):
    (batch,) = read(Filled(2), batch_size=2, collate_fn=wraps_the_default)
    batch["images"] += 5
    assert batch["twice"] is batch["images"]
    assert batch["shifted"][:, 0].tolist() == [5, 6]


@pytest.mark.slow
@every_reader
def test_a_few_slots_serve_every_batch(read):
    seen = set()
    for batch in read(Filled(200)):
        assert is_intact(batch)
        seen |= slots().keys()
    assert 0 < len(seen) <= 16


KEEPERS = {
    "batch": lambda x: x,
    "view": lambda x: x.view(-1, 2),
    "slice": lambda x: x[0, 5:9],
    "NumPy view": lambda x: x.numpy()[:, ::2],
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "DLPack": lambda x: np.from_dlpack(x),
    "changed in place": lambda x: x.add_(1).sub_(1),
    "NumPy view of a shared batch": lambda x: (x.numpy(), x.share_memory_())[0],
}


@pytest.mark.slow
@every_reader
@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_what_is_kept_stays_intact_and_holds_no_descriptor(read, keep):
    kept = [keep(x) for x, index in read(Filled(80)) if index % 2]
    assert [np.unique(np.asarray(x)).tolist() for x in kept] == [[n] for n in range(1, 80, 2)]
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert not [link for link in links if "memfd:aprefetch" in link]


@pytest.mark.slow
@every_reader
def test_a_batch_saved_for_backward_stays_intact(read):
    weight = torch.ones(LARGE, requires_grad=True)
    sum((x * weight).sum() for x, _ in read(Filled(30))).backward()
    assert weight.grad.unique().tolist() == [sum(range(30))]


def report_later(inherited, pipe):
    batch = pipe.recv() if inherited is None else inherited
    pipe.send("got it")
    pipe.recv()
    pipe.send(np.unique(batch.numpy()).tolist())


@pytest.mark.slow
@every_reader
@pytest.mark.parametrize("inherit", [False, True])
def test_a_batch_in_another_process_stays_intact(read, inherit):
    batches, (ours, theirs) = iter(read(Filled(60))), multiprocessing.Pipe()
    batch = [next(batches) for _ in range(2)][1][0]
    arguments = batch if inherit else None, theirs
    child = multiprocessing.get_context("fork").Process(target=report_later, args=arguments)
    child.start()
    if not inherit:
        ours.send(batch)
    ours.recv()
    del batch, arguments
    assert all(map(is_intact, batches))
    ours.send("now")
    assert ours.recv() == [1]
    child.join()


class KeepsTheLast:
    last = None

    def __call__(self, samples):
        last, self.last = self.last, default_collate(samples)
        return self.last, last


@pytest.mark.slow
@every_reader
def test_a_batch_that_the_worker_keeps_stays_intact(read):
    for batch, last in read(Filled(40), collate_fn=KeepsTheLast()):
        assert is_intact(batch) and (last is None or is_intact(last))


@pytest.mark.slow
@every_reader
def test_idle_slots_are_bounded_when_sizes_vary_and_after_keeping_all(read):
    batches = read(Filled(150, lambda n: LARGE * (1 + n * 7 % 10)), persistent_workers=True)
    assert all(map(is_intact, list(batches)))
    assert len(slots()) <= 48
    assert all(map(is_intact, batches))
    assert sum(map(len, slots().values())) <= 16 * 10 * LARGE * 4


def dies_in_mid_write(samples):
    batch = default_collate(samples)
    if batch[1][0] == 20:
        batch[0][0, :100] = -1
        os.kill(os.getpid(), signal.SIGKILL)
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("read", [read for read in READERS if read.__name__ != "by_hand"])
def test_a_worker_killed_in_mid_write_corrupts_nothing(read):
    kept = []
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        kept.extend(read(Filled(40), collate_fn=dies_in_mid_write))
    assert len(kept) > 10 and all(map(is_intact, kept))


def run_limited(read, limit, body, prefix=()):
    code = f"""
    import resource, torch
    from tests.readers import *
    read = {read.__name__}
    {limit}
    {body}
    """
    if not prefix:
        return run_python(*script(code))
    return subprocess.check_output([*prefix, sys.executable, *script(code)], cwd=ROOT, text=True)


@pytest.mark.slow
@every_reader
def test_many_large_tensors_need_few_descriptors(read):
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    data = "[[torch.full((2**14,), float(n))] * 300 for n in range(12)]"
    body = f"print([torch.cat(b).unique().item() for b in list(read({data}))])"
    assert run_limited(read, limit, body).strip() == str([float(n) for n in range(12)])


@pytest.mark.slow
@every_reader
def test_memory_that_cannot_be_had_is_a_clear_error(read):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (2**17, 2**17))"
    body = "__import__('pytest').raises(RuntimeError, list, read(Filled(3))).match('no shared mem')"
    assert run_limited(read, limit, f"print({body})").strip() == "True"


@pytest.mark.slow
@every_reader
def test_a_small_dev_shm_is_enough(read):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", mount, "-"]
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    body = "print(sum(map(is_intact, read(Filled(6, lambda _: 20 * 2**20)))))"
    assert run_limited(read, "", body, prefix).strip() == "6"


@pytest.mark.slow
@every_reader
def test_passes_leave_memory_mappings_and_descriptors_flat(read):
    def levels():
        wait_until_clean(but=multiprocessing.active_children())
        return psutil.Process().num_fds(), len(slots())

    def passes(count):
        for number in range(count):
            for _, index in batches:
                if index == number % 5:
                    break
        del _

    batches = read(Filled(4))
    passes(2)
    before = levels()
    passes(15)
    deadline = time.monotonic() + PATIENCE  # PyTorch's queue threads close their own pipes
    while levels()[0] > before[0] and time.monotonic() < deadline:
        os.sched_yield()
    assert levels()[0] <= before[0] and levels()[1] == 0


@pytest.mark.slow
@pytest.mark.fork
def test_without_slots_pytorch_shares_the_large_tensors(monkeypatch):
    monkeypatch.setattr(sending, "can_share", lambda _: False)
    got = list(stream(DataLoader(Filled(4), batch_size=2, num_workers=1), "cpu"))
    assert_same(got, list(DataLoader(Filled(4), batch_size=2)))
    assert got[0][0].is_shared() and not got[0][1].is_shared()


@pytest.mark.slow
def test_a_few_rows_of_a_huge_tensor_are_sent_alone():
    table = torch.arange(10**6).view(1000, 1000)
    batch = table[3], table[997], table[:, 5]
    message = (sender := Sender()).pack(batch)
    assert_same(Receiver(sender.pid).unpack(message), (*batch[:2], batch[2].clone()))
    assert not slots()


def test_long_lists_of_scalars_are_copied_and_cut():
    names = [str(number) for number in range(20)]
    batch = {"x": torch.arange(20), "names": names, "ids": tuple(range(20))}
    (got,) = stream([batch], "cpu", keep_on_host=["names"])
    assert_same(got, batch)
    assert got["names"] is not names
    ((left, right),) = fan_out([batch], ["cpu"] * 2, mode="split").lockstep()
    assert (left["names"], right["ids"]) == (names[:10], tuple(range(10, 20)))


@pytest.mark.slow
def test_slots_leave_descriptors_for_the_dataset():
    code = """
    import resource, numpy as np, aprefetch
    from torch.utils.data import DataLoader
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    class Files:
        def __len__(self): return 900
        def __getitem__(self, index):
            with open(np.__file__): return np.zeros(2**16, np.uint8)
    forked = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = DataLoader(Files(), 300, collate_fn=list, **forked)
    print(sum(map(len, aprefetch.stream(loader))))
    """
    assert run_python(*script(code)).strip() == "900"


def test_a_plain_loop_takes_over_persistent_workers_from_a_stream():
    loader = DataLoader(Filled(30), num_workers=2, persistent_workers=True)
    batches = stream(loader, "cpu")
    for _ in range(5):
        next(iter(batches))
        assert [int(index) for _, index in loader] == list(range(30))
    next(older := iter(batches))
    assert len(list(loader)) == 30
    with pytest.raises(RuntimeError, match="newer loop"):
        list(older)


def test_memory_that_a_walk_would_miss_is_reported():
    class Tagged(torch.Tensor):
        pass

    array, tagged = np.zeros(LARGE), torch.zeros(1).as_subclass(Tagged)
    tagged.source = image = torch.zeros(LARGE)
    assert not sending._hides_some([array, image, "name"], [array, image])
    assert sending._hides_some([array, SimpleNamespace(alias=array)], [array])
    assert sending._hides_some([image, tagged], [image])


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
@pytest.mark.parametrize("read", [*READERS, "hidden"])
def test_a_numpy_view_outlives_the_sharing_of_its_tensor(read, dtype):
    dataset = torch.arange(128).to(dtype)
    if read == "hidden":
        batches = stream((x for x in DataLoader(dataset, 8, num_workers=1)), "cpu")
    else:
        batches = read(dataset, batch_size=8)
    kept = []
    for batch in batches:
        kept.append((batch.view(torch.uint8).numpy(), batch))
        batch.share_memory_()  # as sending it to another process does
    assert (
        b"".join(view.tobytes() for view, _ in kept) == dataset.view(torch.uint8).numpy().tobytes()
    )


@pytest.mark.fork
@every_reader
def test_a_forked_process_cannot_change_a_kept_array(read):
    (kept,) = read([np.zeros(LARGE)], collate_fn=np.stack)
    child = multiprocessing.Process(target=np.asarray(kept).fill, args=(1,))
    child.start()
    child.join()
    assert not kept.any()


def test_a_sparse_tensor_is_not_kept_once_received():
    message = Sender(by_value=True).pack(torch.eye(3).to_sparse())
    received = weakref.ref(Receiver(os.getpid()).unpack(message))
    assert received() is None
