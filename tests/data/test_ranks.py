"""Shards, buckets and `equal_steps`, on ranks that are real processes."""

import contextlib
import socket

import pytest
import torch

from aprefetch import Shards

from ..helpers import start_python
from .ranks import spawned_with_a_dataset
from .shards import cut, read

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def on_ranks(name, ranks, folder):
    environment = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            arguments = "-m", "tests.data.ranks", name, rank, ranks, folder / "store"
            processes.append(stack.enter_context(start_python(*arguments, env=environment)))
            stack.callback(processes[-1].kill)
        outputs = ["".join(each.communicate(timeout=200)) for each in processes]
        return [each.returncode for each in processes], "\n".join(outputs)


@pytest.mark.parametrize(
    ("name", "ranks"), [("each_sample_once", 3), ("equal_steps", 2), ("errors_on_one_rank", 2)]
)
def test_on_ranks(tmp_path, name, ranks):
    codes, output = on_ranks(name, ranks, tmp_path)
    assert not any(codes), output


def test_shards_that_were_made_before_the_ranks_were_spawned(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    arguments = Shards(cut([3, 3]), read), tmp_path / "store"
    torch.multiprocessing.spawn(spawned_with_a_dataset, arguments, nprocs=2)


def test_a_rank_that_dies_gives_the_others_an_error(tmp_path):
    codes, output = on_ranks("a_rank_dies", 2, tmp_path)
    assert codes == [0, -9] and "survived" in output, output
