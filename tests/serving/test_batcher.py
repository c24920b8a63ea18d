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
    [(KeyError, RuntimeError), (StopIteration, RuntimeError), (SystemExit, RuntimeError)],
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


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("isolate", [False, True])
async def test_an_error_goes_only_to_its_own_request(is_async, isolate, caplog):
    def parse(texts):
        return [float(text) for text in texts]

    async def parse_async(texts):
        return parse(texts)

    options = {"max_size": 8, "max_wait": PATIENCE, "isolate": isolate, "unbatch": list}
    async with Batcher(parse_async if is_async else parse, **options) as batcher:
        asked = map(batcher.submit, ["1"] * 7 + ["secret"])
        *others, bad = await asyncio.gather(*asked, return_exceptions=True)
    stats = batcher.stats()
    if isolate:
        assert others == [1] * 7 and "secret" in str(bad) and bad.__context__ is None
        assert (stats.served, stats.failed, stats.batch_sizes) == (7, 1, {8: 1, 4: 2, 2: 2, 1: 2})
    else:
        assert len(set(map(id, others))) == 7 and "secret" in caplog.text
        for error in others:
            assert type(error) is RuntimeError and "secret" not in str(error)
            assert error.__cause__ is error.__context__ is None


async def test_only_equal_keys_share_a_batch_and_the_oldest_goes_first():
    batches = []
    options = {"collate": list, "unbatch": list, "group_by": len, "max_size": 5}
    async with Batcher(lambda x: batches.append(x) or x, max_wait=0.5, **options) as batcher:
        words = ["bb", "a", "cc", "d", "eee"]
        assert await asyncio.gather(*map(batcher.submit, words)) == words
    assert batches == [["bb", "cc"], ["a", "d"], ["eee"]]


async def test_containers_keys_and_dtypes_must_agree_under_any_collate():
    batches = []
    samples = [[1], (1,), [1.0], {"a": 1}, {"b": 1}, torch.ones(1), torch.ones(1).int(), [1, 2]]
    options = {"collate": list, "unbatch": list, "max_size": 8, "max_wait": 0.5}
    async with Batcher(lambda x: batches.append(len(x)) or x, **options) as batcher:
        await asyncio.gather(*map(batcher.submit, samples))
    assert batches == [2, 1, 1, 1, 1, 1, 1]


async def test_a_reader_that_falls_far_behind_is_cut_off():
    ended = threading.Event()

    def frames(x):
        try:
            while True:
                yield torch.zeros(len(x), 2**20)
        finally:
            ended.set()

    async with Batcher(frames, "cpu") as batcher:
        reader, count = batcher.iterate(0), 0
        assert await asyncio.to_thread(ended.wait, PATIENCE)
        with pytest.raises(Overloaded, match="behind"):
            async for _ in reader:
                count += 1
    assert count == 16


def test_a_function_may_call_anyio_run():
    async def main():
        async with Batcher(lambda x: anyio.run(anyio.sleep, 0) or x, "cpu") as batcher:
            return await batcher.submit(3)

    assert anyio.run(main) == 3


async def test_a_collate_that_pops_keys_can_be_tried_again():
    def collate(samples):
        return [float(sample.pop("text")) for sample in samples]

    options = {"collate": collate, "unbatch": list, "max_size": 3, "max_wait": PATIENCE}
    async with Batcher(lambda x: x, "cpu", **options) as batcher:
        asked = (batcher.submit({"text": text}) for text in ("1", "bad", "3"))
        first, bad, last = await asyncio.gather(*asked, return_exceptions=True)
    assert (first, type(bad), last) == (1, ValueError, 3)


async def test_nothing_is_kept_for_a_reader_that_has_left():
    has_left = threading.Event()

    def fn(x):
        assert has_left.wait(PATIENCE)
        yield from [x] * 9

    async with Batcher(fn, "cpu", unbatch=list, max_size=2, max_wait=PATIENCE) as batcher:
        gone, other = batcher.iterate(0), batcher.iterate(1)
        while batcher.pending or not batcher.stats().batch_sizes:
            await turns()
        await gone.aclose()
        has_left.set()
        assert len([row async for row in other]) == 9
    assert not gone._rows._sizes


async def test_isolate_tries_again_with_unchanged_samples():
    def fn(images):
        return [int(image.div_(2)) for image in images]

    options = {"collate": list, "unbatch": list, "max_size": 2, "max_wait": PATIENCE}
    async with Batcher(fn, "cpu", isolate=True, **options) as batcher:
        asked = map(batcher.submit, torch.tensor([8, torch.nan]))
        good, bad = await asyncio.gather(*asked, return_exceptions=True)
    assert good == 4 and isinstance(bad, Exception)
