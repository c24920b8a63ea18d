"""No reply or error holds another request's data."""

import asyncio
import collections
import dataclasses
import gc
import random
import threading
import types

import numpy as np
import pytest
import torch

from aprefetch import Batcher, fan_out

from ..helpers import PATIENCE, collect

FIRST_MARK = 7000


async def ask(fn, samples, **options):
    async with Batcher(fn, "cpu", max_size=len(samples), max_wait=PATIENCE, **options) as batcher:
        return await asyncio.gather(*map(batcher.submit, samples), return_exceptions=True)


class Hides:
    def __init__(self, value):
        self.layers = [[value]]


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def marks_in(value, seen):
    """Search all that a reply keeps alive, the rest of a view's memory included."""
    if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
        return set()
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        parts = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).tolist()
    elif isinstance(value, np.ndarray | np.generic):
        parts = [value.tolist(), value.base]
    elif isinstance(value, BaseException):
        parts = [str(value), value.args, value.__cause__, value.__context__, vars(value)]
    elif isinstance(value, dict):
        parts = [*value, *value.values(), getattr(value, "__dict__", 0)]
    elif isinstance(value, int | float | str):
        return {n for n in range(FIRST_MARK, FIRST_MARK + 9) if str(n) in str(value)}
    else:
        parts = gc.get_referents(value)
    return set().union(*(marks_in(part, seen) for part in parts))


def draw_part(rng, depth):
    """Return a function from a batch of marks to something that a model might return."""
    width, kind, chosen = rng.randint(1, 3), rng.choice([list, tuple]), rng.sample(range(9), 5)

    def wide(x):
        return x[..., None].repeat_interleave(width, -1)

    def some(x):
        return [mark for mark in x.tolist() if mark - FIRST_MARK in chosen]

    row = rng.choice([wide, lambda x: wide(x).numpy(), lambda x: {"boxes": wide(x)}, str, int])
    leaves = [
        *(wide, lambda x: wide(x).numpy(), lambda x: wide(x).numpy().astype(str)),
        *(lambda x: wide(x).tolist(), lambda x: wide(x).T, lambda x: x.expand(len(x), -1)),
        *(lambda x: kind(map(row, x)), lambda x: kind([x] * (width + 1)), lambda x: 3),
        *(lambda x: set(x.tolist()), lambda x: set(some(x)), lambda x: torch.tensor(some(x))),
        *(lambda x: kind(some(x)), lambda x: dict.fromkeys(some(x), "flagged")),
        *(lambda x: dict(enumerate(some(x))), lambda x: next(iter(some(x)), None)),
        *(lambda x: x.max(), lambda x: {n: row(mark) for n, mark in enumerate(x)}),
        lambda x: {}[some(x)[0]] if some(x) else x,
    ]
    if not depth or rng.random() < 0.4:
        return rng.choice(leaves)
    f, g, hider = draw_part(rng, depth - 1), draw_part(rng, depth - 1), rng.choice([Hides, Slotted])
    return rng.choice(
        [lambda x: {"a": f(x), "b": g(x)}, lambda x: (f(x), g(x)), lambda x: (x, hider(f(x)))]
    )


async def test_no_reply_or_error_holds_a_foreign_mark():
    served = 0
    for number in range(400):
        rng = random.Random(number)
        part, count = draw_part(rng, 2), rng.randint(2, 4)
        options = {"max_size": count, "isolate": rng.random() < 0.5}
        async with Batcher(
            lambda x, part=part: (x, part(x)), "cpu", max_wait=PATIENCE, **options
        ) as batcher:
            for _ in range(3):
                marks = rng.sample(range(FIRST_MARK, FIRST_MARK + 9), count)
                asked = map(batcher.submit, map(torch.tensor, marks))
                replies = await asyncio.gather(*asked, return_exceptions=True)
                for mark, reply in zip(marks, replies, strict=True):
                    assert marks_in(reply, {}) <= {mark}, (number, reply)
            served += batcher.stats().served > 0 and max(batcher.stats().batch_sizes) > 1
    assert served > 50


async def test_a_place_that_has_failed_stays_refused():
    def fn(x):
        return {"x": x, "odd": [n for n in x.tolist() if n % 2]}

    async with Batcher(fn, "cpu", max_size=2, max_wait=PATIENCE) as batcher:
        assert (await asyncio.gather(batcher.submit(3), batcher.submit(5)))[1]["odd"] == 5
        for pair in ([2, 3], [3, 5]):
            replies = await asyncio.gather(*map(batcher.submit, pair), return_exceptions=True)
            assert all("result['odd'] has 1 rows" in str(each) for each in replies)


async def test_a_detectors_list_of_dicts_needs_no_unbatch():
    def detect(batch):
        return [{"boxes": row[: int(row[0]) - FIRST_MARK + 1]} for row in batch]

    replies = await ask(detect, [torch.full((3,), FIRST_MARK + n) for n in range(3)])
    assert [reply["boxes"].tolist() for reply in replies] == [
        [FIRST_MARK + n] * (n + 1) for n in range(3)
    ]


async def test_what_is_remembered_is_bounded():
    async with Batcher(lambda batch: batch, "cpu") as batcher:
        for number in range(600):
            await batcher.submit({f"key {number}": 1})
        assert len(batcher._server._layouts._learnt) == 256


@pytest.mark.parametrize("form", [lambda t: t, np.asarray, lambda t: {"boxes": t}])
async def test_unbatch_gives_each_request_its_own_item(form):
    def detect(batch):
        return [form(row[: int(row[0]) - FIRST_MARK + 1]) for row in batch]

    samples = [torch.full((3,), FIRST_MARK + n) for n in range(3)]
    replies = await ask(detect, samples, unbatch=list)
    assert [marks_in(reply, {}) for reply in replies] == [{FIRST_MARK + n} for n in range(3)]


@pytest.mark.parametrize(
    ("result", "message"), [([1], "gave 1 replies"), ({"a": 1, "b": 2}, "its keys")]
)
async def test_a_wrong_unbatch_is_an_error(result, message):
    assert all(message in str(e) for e in await ask(lambda _: result, [1, 2], unbatch=list))


@pytest.mark.filterwarnings("default")
async def test_a_language_models_cache_is_refused():
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    for error in await ask(model, [torch.tensor([1]), torch.tensor([2])]):
        assert "DynamicCache" in str(error) and "unbatch" in str(error)


@pytest.mark.filterwarnings("default", "error::RuntimeWarning")
async def test_a_metatensors_metadata_goes_with_its_rows():
    from monai.data import MetaTensor, list_data_collate

    scans = [MetaTensor(torch.ones(1, 2, 2), meta={"name": f"scan {n}"}) for n in range(4)]
    replies = await ask(lambda x: x * 2, scans, collate=list_data_collate)
    assert [(r.meta["name"], r.affine.shape) for r in replies] == [
        (f"scan {n}", (4, 4)) for n in range(4)
    ]
    (halves,) = fan_out([list_data_collate(scans)], ["cpu", "cpu"], mode="split").lockstep()
    assert [half.meta["name"] for half in halves] == [["scan 0", "scan 1"], ["scan 2", "scan 3"]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.topk(1),
        lambda x: x.tolist(),
        lambda x: {0: x, 1: x + 1},
        lambda x: collections.OrderedDict(x=x),
        lambda x: NotedMapping(x=x),
        lambda x: [("cat", 0.5) for _ in x],
        lambda x: {"labels": ("cat",) * len(x), "version": 7, "mean": x.mean(), "cache": None},
        lambda x: (x, [x + 1, x + 2], "a name", x.shape, x.dtype),
    ],
)
async def test_usual_results_are_shared_out_though_they_are_square(fn):
    async with Batcher(fn, "cpu", max_size=3, max_wait=PATIENCE) as batcher:
        await asyncio.gather(*map(batcher.submit, [torch.ones(2)] * 3))
    assert batcher.stats().batch_sizes == {1: 1, 2: 1}


@pytest.mark.parametrize("kind", [Hides, Slotted])
@pytest.mark.parametrize("form", [lambda t: t, np.asarray])
async def test_unbatch_gives_an_objects_tensors_memory_of_their_own(kind, form):
    samples = [torch.full((3,), FIRST_MARK + n) for n in range(2)]
    replies = await ask(lambda x: x, samples, unbatch=lambda x: [kind(form(row)) for row in x])
    assert [marks_in(reply, {}) for reply in replies] == [{FIRST_MARK}, {FIRST_MARK + 1}]


@pytest.mark.filterwarnings("default")
async def test_requests_whose_metadata_the_default_collate_would_mix_run_alone():
    from monai.data import MetaTensor

    scans = [{"image": MetaTensor(torch.ones(2), meta={"name": str(n)})} for n in range(2)]
    with pytest.warns(RuntimeWarning, match="first one's metadata.*collate"):
        replies = await ask(lambda x: x, scans + scans)
    assert [reply["image"].meta["name"] for reply in replies] == list("0101")


async def test_a_remembered_refusal_holds_nothing_of_the_request_that_caused_it():
    def embed(texts):
        return {word.upper(): torch.ones(3) for text in texts for word in text.split()}

    first, second = await ask(embed, ["secret", "hello"])
    assert "['SECRET'] has 3 rows" in str(first)
    assert "['HELLO'] has 3 rows" in str(second)
    _, second = await ask(lambda texts: embed(texts) if texts[0] else texts, ["secret", ""])
    assert "unbatch" in str(second) and "SECRET" not in str(second)


async def test_a_refusal_is_not_forgotten_before_its_layout():
    def fn(batch):
        return [n for n in batch.tolist() if n % 2] if torch.is_tensor(batch) else None

    async with Batcher(fn, "cpu") as batcher:
        assert await batcher.submit(1) == 1
        for sample in [2, *({str(n): 1} for n in range(512))]:
            with pytest.raises(ValueError, match="unbatch"):
                await batcher.submit(sample)
        assert await asyncio.gather(batcher.submit(1), batcher.submit(3)) == [1, 3]
    assert max(batcher.stats().batch_sizes) == 1


@pytest.mark.parametrize("collate", [None, torch.stack])
async def test_a_table_of_all_pairs_is_refused_under_any_collate(collate):
    samples = [torch.full((2,), FIRST_MARK + n) for n in range(6)]
    replies = await ask(lambda x: x[:, 0].expand(len(x), -1), samples, collate=collate)
    assert all("two dimensions" in str(reply) for reply in replies[4:])


async def test_padding_may_grow_from_one_to_the_size_of_the_batch():
    def pad(samples):
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)

    replies = await ask(lambda x: x, [torch.ones(n) for n in (1, 2, 2)], collate=pad)
    assert [reply.tolist() for reply in replies] == [[1], [1, 1], [1, 1]]
    replies = await ask(lambda x: pad([torch.ones(len(s)) for s in x]), ["a", "bb", "cc"])
    assert list(map(len, replies)) == [1, 2, 2]


async def test_a_result_with_time_first_is_refused():
    samples = [torch.full((length,), FIRST_MARK + n) for n, length in enumerate([1, 2, 2])]
    _, *replies = await ask(lambda x: x, samples, collate=torch.nn.utils.rnn.pad_sequence)
    assert list(map(type, replies)) == [ValueError] * 2


@pytest.mark.parametrize("form", [int, "mark {}".format])
async def test_a_string_that_quotes_some_requests_is_refused(form):
    def fn(batch):
        marks = batch.tolist() if torch.is_tensor(batch) else batch
        return batch, ",".join(str(mark).upper() for mark in marks if "7002" in str(mark))

    _, reply, _ = await ask(fn, [form(FIRST_MARK + n) for n in range(3)])
    assert isinstance(reply, ValueError) and not marks_in(reply, {})


class Noted(dict):
    pass


class NotedList(list):
    pass


class NotedMapping(collections.UserDict):
    pass


@dataclasses.dataclass
class NotedFields:
    x: torch.Tensor


@pytest.mark.parametrize(
    "make",
    [
        *(lambda x: Noted(x=x), lambda x: NotedList([x, x])),
        *(lambda x: NotedMapping(x=x), NotedFields),
    ],
)
@pytest.mark.parametrize("note", [lambda x: x, lambda x: [f"{n}!" for n in x[:, 0].tolist()]])
async def test_a_containers_other_attributes_hold_no_foreign_mark(make, note):
    def fn(x):
        (result := make(x)).note = note(x)
        return result

    replies = await ask(fn, [torch.full((2,), FIRST_MARK + n) for n in range(3)])
    assert all(marks_in(reply, {}) <= {FIRST_MARK + n} for n, reply in enumerate(replies))


async def steps_of(batcher, samples):
    readers = [batcher.iterate(sample) for sample in samples]
    return await asyncio.gather(*map(collect, readers), return_exceptions=True)


async def test_a_step_that_repeats_the_lone_request_is_not_excused_by_the_next():
    def fn(x):
        yield x, x.max()
        yield x, torch.tensor(0)

    async with Batcher(fn, "cpu", max_size=3, max_wait=PATIENCE) as batcher:
        replies = await steps_of(batcher, range(FIRST_MARK, FIRST_MARK + 3))
    assert [marks_in(reply, {}) for reply in replies] == [{FIRST_MARK + n} for n in range(3)]


async def test_a_first_reader_that_leaves_early_spoils_nothing():
    has_left = threading.Event()

    def fn(x):
        yield {"token": x}
        assert has_left.wait(PATIENCE)
        yield {"token": x}
        yield {"reason": ["length"] * len(x)}

    async with Batcher(fn, "cpu", max_size=3, max_wait=PATIENCE) as batcher:
        first, *others = map(batcher.iterate, range(3))
        await anext(first)
        await first.aclose()
        has_left.set()
        replies = await asyncio.gather(*map(collect, others))
    assert [reply[-1] for reply in replies] == [{"reason": "length"}] * 2


async def test_the_tokens_so_far_may_be_as_many_as_the_requests():
    def fn(x):
        for step in (1, 2, 3):
            yield x[:, None].repeat(1, step)

    async with Batcher(fn, "cpu", max_size=3, max_wait=PATIENCE) as batcher:
        replies = await steps_of(batcher, range(3))
    assert [reply[1].tolist() for reply in replies] == [[n, n] for n in range(3)]
    assert batcher.stats().batch_sizes == {1: 1, 2: 1}


async def test_each_group_has_a_layout_of_its_own():
    async with Batcher(lambda x: (x, x if x.all() else None), "cpu", group_by=bool) as batcher:
        assert [(await batcher.submit(n))[1] for n in (0, 1, 0)] == [None, 1, None]
