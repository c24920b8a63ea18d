"""No reply holds another request's data in silence."""

import asyncio
import gc
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aprefetch import Batcher, fan_out

from ..helpers import PATIENCE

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
    elif isinstance(value, int | float | str):
        return {n for n in range(FIRST_MARK, FIRST_MARK + 9) if str(n) in str(value)}
    else:
        parts = gc.get_referents(value)
    return set().union(*(marks_in(part, seen) for part in parts))


def results(width):
    """Functions from a batch of marks to what a model might return."""

    def wide(x):
        return x[..., None].repeat_interleave(width, -1)

    of_any = [wide, lambda x: wide(x).numpy(), lambda x: wide(x).numpy().astype(str)]
    rows = st.sampled_from([*of_any, lambda x: wide(x).tolist(), lambda x: {"boxes": wide(x)}])
    each = st.builds(
        lambda f, kind: lambda x: kind(map(f, x)), rows, st.sampled_from([list, tuple])
    )
    return st.recursive(
        rows | each,
        lambda inner: (
            st.builds(lambda f, g: lambda x: {"a": f(x), "b": g(x)}, inner, inner)
            | st.builds(lambda f: lambda x: (x, {"more": f(x)}), inner)
            | st.builds(
                lambda f, k: lambda x: (x, k(f(x))), inner, st.sampled_from([Hides, Slotted])
            )
        ),
        max_leaves=3,
    )


@settings(max_examples=300)
@given(st.integers(2, 3), st.integers(1, 3).flatmap(results))
def test_a_foreign_mark_comes_only_with_a_warning(count, fn):
    marks = range(FIRST_MARK, FIRST_MARK + count)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        replies = asyncio.run(ask(fn, list(map(torch.tensor, marks))))
    if any("unbatch" in str(each.message) for each in said):
        return
    for mark, reply in zip(marks, replies, strict=True):
        if isinstance(reply, Exception):
            assert "unbatch" in str(reply)
        else:
            assert marks_in(reply, {}) == {mark}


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
async def test_a_language_models_cache_is_warned_of():
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    with pytest.warns(RuntimeWarning, match="DynamicCache.*unbatch"):
        await ask(transformers.GPT2LMHeadModel(config), [torch.tensor([1]), torch.tensor([2])])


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
    "part",
    [
        ({"text": "alice"}, {"error": "bob"}),
        {17: "alice", 18: "bob"},
        [["cat", "dog"], [0.5, 0.7]],
        [("cat1", "dog1"), ("cat2", "dog2")],
        [torch.tensor(1), torch.tensor(2)],
        range(2),
    ],
    ids=str,
)
async def test_other_parts_that_may_be_one_each_are_warned_of(part):
    with pytest.warns(RuntimeWarning, match="unbatch"):
        await ask(lambda x: {"x": x, "part": part}, [1, 2])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.topk(1),
        lambda x: x.tolist(),
        lambda x: [("cat", 0.5), ("dog", 0.7)],
        lambda x: {"labels": ["cat", "dog"], "scores": [0.5, 0.7]},
    ],
)
async def test_usual_results_are_not_warned_of_though_they_are_square(fn):
    replies = await ask(fn, [torch.ones(2), torch.ones(2)])
    assert not [reply for reply in replies if isinstance(reply, Exception)]


@pytest.mark.parametrize("kind", [Hides, Slotted])
@pytest.mark.parametrize("form", [lambda t: t, np.asarray])
async def test_unbatch_gives_an_objects_tensors_memory_of_their_own(kind, form):
    samples = [torch.full((3,), FIRST_MARK + n) for n in range(2)]
    replies = await ask(lambda x: x, samples, unbatch=lambda x: [kind(form(row)) for row in x])
    assert [marks_in(reply, {}) for reply in replies] == [{FIRST_MARK}, {FIRST_MARK + 1}]


@pytest.mark.filterwarnings("default")
async def test_metadata_that_the_default_collate_loses_is_warned_of():
    from monai.data import MetaTensor

    scans = [{"image": MetaTensor(torch.ones(2), meta={"name": str(n)})} for n in range(2)]
    with pytest.warns(RuntimeWarning, match="first one's metadata.*collate"):
        await ask(lambda x: x, scans)
