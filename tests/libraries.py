"""Batches from real libraries, each with a check of what arrives. Shared with the CUDA tests."""

import warnings

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from .batches import assert_same


def load(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # their own use of deprecated parts of torch
        return pytest.importorskip(name)


def batch_encoding():
    tokenizers, transformers = load("tokenizers"), load("transformers")
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model)
    batch = tokenizer(["a b", "b b"], return_tensors="pt")

    def check(got, device):
        assert_same(got, batch, device)
        assert got.word_ids(1) == [0, 1]

    return batch, check


def tensor_dict():
    items = {"x": torch.arange(4.0), "inner": {"y": torch.arange(8).view(4, 2)}, "note": "text"}
    batch = load("tensordict").TensorDict(items, batch_size=[4], device="cpu", names=["rows"])

    def check(got, device):
        assert (got.batch_size, got.names, got["note"]) == ((4,), ["rows"], "text")
        assert got.device == got["inner"].device == torch.device(device)
        assert_same([got["x"], got["inner", "y"]], [batch["x"], batch["inner", "y"]], device)

    return batch, check


def packed_sequence():
    batch = pack_sequence([torch.arange(2.0), torch.arange(3.0)], enforce_sorted=False)

    def check(got, device):
        assert type(got) is type(batch)
        assert_same(got.batch_sizes, batch.batch_sizes)
        assert_same([got.data, *got[2:]], [batch.data, *batch[2:]], device)

    return batch, check


def graphs():
    data = load("torch_geometric.data")
    graph = data.Data(x=torch.arange(3.0), edge_index=torch.tensor([[0, 1], [1, 2]]), name="g")
    mixed = data.HeteroData()
    mixed["user"].x = torch.arange(2.0)
    batch = [graph, data.Batch.from_data_list([graph, graph]), mixed]

    def check(got, device):
        for got_graph, expected in zip(got, batch, strict=True):
            assert type(got_graph) is type(expected)
            assert_same(got_graph.to_dict(), expected.to_dict(), device)
            assert all(store._parent() is got_graph for store in got_graph.stores)
        assert got[1].num_graphs == 2

    return batch, check


def tv_tensors():
    kinds = load("torchvision.tv_tensors")
    boxes = kinds.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(8, 9))
    batch = [kinds.Image(torch.arange(30000.0).view(3, 100, 100)), boxes]

    def check(got, device):
        assert_same(got, batch, device)
        assert (got[1].format, got[1].canvas_size) == (boxes.format, (8, 9))

    return batch, check


LIBRARIES = [batch_encoding, tensor_dict, packed_sequence, graphs, tv_tensors]
