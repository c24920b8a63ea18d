"""MPS is used from one thread only. A tensor subclass that says it is on MPS shows which."""

import asyncio
import threading

import pytest
import torch
from torch.utils._pytree import tree_map_only

from aprefetch import Batcher, Channel, stream, to_host
from aprefetch._serving import batcher as _batcher


class OnMps(torch.Tensor):
    threads = set()  # noqa: RUF012

    def __new__(cls, host, device="meta"):
        made = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=device)
        made.host = host
        return made

    is_meta = False
    is_mps = property(lambda self: not self.is_cpu)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        first = args[0][0] if isinstance(args[0], list) else args[0]
        if first.is_mps:
            cls.threads.add(threading.current_thread())
        if func is torch.ops.aten._to_copy.default:
            return cls(first.host.clone(), kwargs.get("device", first.device))
        return cls(func(*tree_map_only(cls, lambda t: t.host, args), **kwargs or {}), first.device)


@pytest.fixture(autouse=True)
def one_thread_only():
    OnMps.threads.clear()
    yield
    assert OnMps.threads == {threading.current_thread()}


def ones():
    return OnMps(torch.ones(2))


async def test_to_host_copies_on_the_callers_thread():
    assert (await to_host([ones()]))[0].host.tolist() == [1, 1]


@pytest.mark.parametrize("transform", [None, torch.clone])
def test_a_sources_tensors_are_copied_on_delivery(transform):
    (batch,) = stream([ones()], "cpu", snapshot=False, transform=transform)
    assert (batch.is_cpu, batch.host.tolist()) == (True, [1, 1])
    with pytest.raises(TypeError, match=r"MPS .* depth=0"):
        list(stream([ones()], "meta"))


async def test_a_channel_collates_on_the_readers_thread():
    channel = Channel(2)
    await channel.put(ones())
    assert (await anext(channel.batches(1))).shape == (1, 2)


async def test_a_batcher_runs_on_the_loop(monkeypatch):
    monkeypatch.setattr(_batcher, "resolve_device", torch.device)  # there is none to find

    def model(batch):
        return {"y": OnMps(torch.tensor([len(name) for name in batch]))}

    async with Batcher(model, "mps") as batcher:
        replies = await asyncio.gather(*map(batcher.submit, ["a", "bb"]))
    assert [int(reply["y"].host) for reply in replies] == [1, 2]
