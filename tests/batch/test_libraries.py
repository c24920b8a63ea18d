"""Other libraries' batches and loaders."""

import pytest
import torch

from aprefetch import fan_out, stream

from ..helpers import numbers, our_threads, run_python, script, values
from ..libraries import LIBRARIES, batch_encoding, graphs, load, tensor_dict


@pytest.mark.parametrize("make", LIBRARIES)
def test_a_snapshot_keeps_type_and_state(make):
    batch, check = make()
    (got,) = stream([batch], "cpu")
    assert got is not batch
    check(got, "cpu")


def test_keep_on_host_overrules_a_containers_own_to():
    (encoding,) = stream([batch_encoding()[0]], "meta", keep_on_host=["attention_mask"])
    assert (encoding.input_ids.is_meta, encoding.attention_mask.is_cpu) == (True, True)
    (graph,) = stream([graphs()[0][0]], "meta", keep_on_host=["x"])
    assert (graph.edge_index.is_meta, graph.x.is_cpu) == (True, True)


def test_a_tensor_dict_is_split_with_its_batch_size():
    ((first, second),) = fan_out([tensor_dict()[0]], ["cpu", "cpu"], mode="split").lockstep()
    assert first.batch_size == second["inner"].batch_size == torch.Size([2])
    assert second["x"].tolist() == [2, 3]


def test_a_loader_prepared_by_accelerate_is_not_read_ahead():
    loader = load("accelerate").Accelerator(cpu=True).prepare(numbers(4))
    with pytest.warns(UserWarning, match="Accelerate.*depth=0"):
        batches = stream(loader, "cpu")
    threads = [(loader.end_of_dataloader, our_threads()) for _ in batches]
    assert threads == [(False, []), (False, []), (False, []), (True, [])]
    assert values(batches) == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="before prepare"):
        fan_out(loader, ["cpu"] * 2)


@pytest.mark.slow
def test_the_package_imports_none_of_them():
    code = "import aprefetch, sys; print(*sys.modules)"
    imported = set(run_python(*script(code)).split())
    others = {"transformers", "tensordict", "torch_geometric", "torchvision", "torchdata"}
    assert not imported & {*others, "accelerate", "matplotlib"}
