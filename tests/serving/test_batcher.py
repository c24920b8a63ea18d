"""`Batcher`."""

import asyncio
import threading

import anyio
import numpy as np
import pytest
import torch

from aprefetch import Batcher, Overloaded

from ..batches import assert_same
from ..helpers import PATIENCE, turns


class HeldModel:
    """Doubles its input. Its first call waits, so that requests can queue up behind it."""

    def __init__(self, fn=lambda batch: batch * 2):
        self.fn, self.sizes = fn, []
        self.entered, self.go_on = threading.Event(), threading.Event()

    def __call__(self, batch):
        if not self.entered.is_set():
            self.entered.set()
            assert self.go_on.wait(PATIENCE)
            return batch
        self.sizes.append(len(batch))
        return self.fn(batch)

    async def queue(self, batcher, samples):
        self.first = asyncio.create_task(batcher.submit(torch.ones(2)))
        await asyncio.to_thread(self.entered.wait)
        tasks = [asyncio.create_task(batcher.submit(sample)) for sample in samples]
        await turns()
        return tasks

    async def answers(self, tasks):
        self.go_on.set()
        await self.first
        return await asyncio.gather(*tasks, return_exceptions=True)


def rows(count):
    return [torch.full((2,), float(number)) for number in range(count)]


async def test_waiting_requests_form_batches_and_each_gets_its_own_row():
    model = HeldModel()
    async with Batcher(model, "cpu", max_size=4) as batcher:
        answers = await model.answers(await model.queue(batcher, rows(6)))
    assert_same(answers, [row * 2 for row in rows(6)])
    assert model.sizes == [4, 2]
    for answer in answers:
        assert answer.untyped_storage().nbytes() == answer.nbytes
        assert not answer.is_inference()


async def test_samples_and_results_may_be_nested():
    def fn(batch):
        assert torch.is_inference_mode_enabled()
        assert threading.current_thread() is not threading.main_thread()
        x, names = batch["x"], batch["name"]
        return x + 1, {"name": names, "list": x.tolist(), "label": np.array(names), "version": 7}

    async with Batcher(fn, "cpu", max_size=2, max_wait=PATIENCE) as batcher:
        samples = [{"x": np.array([n, n]), "name": name} for n, name in enumerate("ab")]
        _, second = await asyncio.gather(*map(batcher.submit, samples))
    assert second[0].tolist() == [2, 2]
    assert second[1] == {"name": "b", "list": [1, 1], "label": "b", "version": 7}


async def test_a_lone_request_goes_after_max_wait():
    async with Batcher(lambda names: [name.upper() for name in names], max_wait=0.01) as batcher:
        assert await batcher.submit("a") == "A"


async def test_a_cancelled_request_is_skipped_and_frees_its_place():
    model = HeldModel()
    async with Batcher(model, "cpu", max_pending=2) as batcher:
        tasks = await model.queue(batcher, rows(2))
        with pytest.raises(Overloaded, match="2 requests"):
            await batcher.submit(torch.ones(2))
        tasks[0].cancel()
        model.first.cancel()  # one that is already running disturbs nobody either
        await turns()
        tasks[0] = asyncio.create_task(batcher.submit(torch.ones(2) * 5))
        await turns()
        model.go_on.set()
        assert [answer[0] for answer in await asyncio.gather(*tasks)] == [10, 2]
    assert model.sizes == [2]


@pytest.mark.parametrize("collate", [None, torch.stack])
async def test_a_wrong_shape_or_type_fails_alone(collate):
    model = HeldModel(lambda batch: batch @ torch.ones(2))
    samples = [torch.ones(2), torch.ones(3), None, torch.ones(2)]
    async with Batcher(model, "cpu", collate=collate) as batcher:
        answers = await model.answers(await model.queue(batcher, samples))
    assert list(map(type, answers)) == [torch.Tensor, RuntimeError, TypeError, torch.Tensor]
    assert model.sizes == [2, 1]


async def test_a_wrong_dtype_does_not_change_the_others():
    model = HeldModel()
    async with Batcher(model, "cpu") as batcher:
        samples = [torch.ones(2), torch.ones(2).double()]
        assert_same(
            await model.answers(await model.queue(batcher, samples)), [s * 2 for s in samples]
        )


async def test_a_custom_collate_may_join_different_shapes():
    model = HeldModel()
    pad = lambda samples: torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)  # noqa: E731
    async with Batcher(model, "cpu", collate=pad) as batcher:
        await model.answers(await model.queue(batcher, [torch.ones(1), torch.ones(3)]))
    assert model.sizes == [2]


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(KeyError, KeyError), (StopIteration, RuntimeError), (SystemExit, RuntimeError)],
)
async def test_if_fn_raises_its_batch_fails_once_and_serving_goes_on(raised, expected):
    def fn(batch):
        if len(batch) > 1:
            raise raised
        return batch

    model = HeldModel(fn)
    async with Batcher(model, "cpu") as batcher:
        answers = await model.answers(await model.queue(batcher, rows(2)))
        assert list(map(type, answers)) == [expected] * 2
        assert (await batcher.submit(torch.ones(2))).tolist() == [1, 1]
    assert model.sizes == [2, 1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"y": torch.ones(3)}, r"result\['y'\] has 3 rows, but the batch had 1 requests"),
        (["a", "b"], "result has 2 rows"),
        (torch.tensor(1.0), "no tensor or list with rows"),
        (None, "no tensor or list with rows"),
    ],
)
async def test_a_result_with_the_wrong_rows_is_an_error(result, message):
    async with Batcher(lambda _: result, "cpu") as batcher:
        with pytest.raises(ValueError, match=message):
            await batcher.submit(torch.ones(2))


async def test_leaving_the_block_finishes_accepted_requests_and_refuses_new_ones():
    model = HeldModel()
    async with Batcher(model, "cpu", max_size=2) as batcher:
        tasks = await model.queue(batcher, rows(5))
        asyncio.get_running_loop().call_soon(model.go_on.set)
    assert [answer[0] for answer in await asyncio.gather(*tasks)] == [0, 2, 4, 6, 8]
    with pytest.raises(anyio.ClosedResourceError, match="async with"):
        await batcher.submit(torch.ones(2))


async def test_leaving_by_cancellation_fails_the_requests():
    model = HeldModel()
    with anyio.CancelScope() as scope:
        async with Batcher(model, "cpu") as batcher:
            tasks = await model.queue(batcher, rows(2))
            model.first.add_done_callback(lambda _: model.go_on.set())
            scope.cancel()
            await anyio.sleep_forever()
    answers = await asyncio.gather(model.first, *tasks, return_exceptions=True)
    assert list(map(type, answers)) == [anyio.ClosedResourceError] * 3
    assert model.sizes == []


@pytest.mark.parametrize(
    "arguments",
    [{"fn": None}, {"unbatch": 1}, {"max_size": 0}, {"max_wait": -1}, {"max_pending": 0}],
)
def test_a_wrong_argument_fails_at_the_call(arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} "):
        Batcher(**{"fn": len} | arguments)
