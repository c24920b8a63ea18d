"""`packed()`: ordinary batches, in one message."""

import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.utils.data import DataLoader

from aprefetch import packed, stream
from aprefetch._transport.receiver import Receiver
from aprefetch._transport.sender import Sender

from ..batches import EVERY_KIND, Pair, assert_same, random_batches
from ..helpers import in_a_slot

SAMPLES = [
    {
        "small": torch.full((3,), n),
        "large": torch.full((3, 160, 160), float(n)),
        "array": np.full(2, n, dtype=np.float32),
        "rest": Pair(n, [n / 2, f"name {n}", np.int16(n), True]),
    }
    for n in range(6)
]


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True), np.arange(2)


@pytest.mark.slow
@pytest.mark.parametrize("context", [None, *multiprocessing.get_all_start_methods()])
def test_the_loader_yields_the_default_collates_batches(context):
    settings = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    got = list(DataLoader(SAMPLES, batch_size=4, collate_fn=packed(), **settings))
    assert_same(got, list(DataLoader(SAMPLES, batch_size=4)))
    assert not in_a_slot(got[0]["small"])
    assert in_a_slot(got[0]["large"]) == bool(context)


def test_a_custom_collate_with_and_without_stream():
    samples = [torch.arange(n) for n in range(1, 5)]
    loader = DataLoader(samples, batch_size=4, num_workers=1, collate_fn=packed(pad))
    ((tokens, array),) = loader
    assert_same(tokens, pad(samples)[0])
    assert type(array) is np.ndarray
    assert_same(list(stream(loader, "cpu")), [pad(samples)])


def outcome(samples, collate_fn):
    batches = iter(DataLoader(samples, batch_size=2, num_workers=1, collate_fn=collate_fn))
    try:
        return next(batches)
    except Exception as error:
        return type(error), str(error).strip().splitlines()[-1]
    finally:
        assert list(batches) == []


@pytest.mark.parametrize(
    "samples",
    [
        [torch.ones(2), torch.ones(3)],
        [torch.ones(2), "text"],
        [torch.ones(2), torch.ones(2, dtype=torch.float64)],
        [torch.ones(2, dtype=torch.int64), torch.ones(2)],
        [torch.ones(2, requires_grad=True)] * 2,
        [torch.ones(3, 2, 2).permute(2, 0, 1)] * 2,
        [np.array(["a"])] * 2,
        [np.ones(2), np.ones(3)],
        [np.ones(2, dtype=np.float32), np.ones(2)],
        [[1], [1, 2]],
        [None, None],
    ],
)
def test_odd_samples_get_the_default_collates_result_or_error(samples):
    assert_same(outcome(samples, packed()), outcome(samples, None))


@pytest.mark.fork
def test_a_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    _, message = outcome([0, 1], packed(lambda _: (n for n in ())))
    assert "cannot pickle 'generator'" in message


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.fork
def test_every_kind_of_tensor_crosses_from_a_worker():
    kinds = ["empty", "0-d", "gapped", "channels last", "dtypes", "conjugate", "subclass", "sparse"]
    collate = packed(lambda kind: EVERY_KIND[kind]())
    got = list(DataLoader(kinds, batch_size=None, num_workers=1, collate_fn=collate))
    assert_same(got, [EVERY_KIND[kind]() for kind in kinds])


@given(random_batches())
def test_random_batches_survive_the_message(batch):
    message = pickle.dumps((sender := Sender()).pack(batch))
    assert_same(Receiver(sender.pid).unpack(pickle.loads(message)), batch)


def test_a_wrong_argument_fails_at_the_call():
    with pytest.raises(TypeError, match="collate_fn"):
        packed([1, 2])
