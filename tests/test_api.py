"""The public surface, its types, the layers behind it, and installing it."""

import ast
import graphlib
import inspect
import itertools
import re
from collections import Counter

import pytest

import aprefetch
from aprefetch._pipeline.options import KEYWORDS, StreamKeywords

from .helpers import ROOT, run_python

PASSES = {
    "source": None,
    "close": "(self)",
    "aclose": "(self)",
    "epochs": "(self, stop, *, start=None)",
    "state_dict": "(self)",
    "load_state_dict": "(self, state)",
}
STATS = """batches bytes dropped peak_bytes pinned_bytes elapsed waited first_wait
wait_median wait_p99 starved fetch staging copy transform step bottleneck advice
sample store_wait core_wait worker_memory scaling"""
# Released names and signatures: they may be added to, and never changed.
API = {
    "stream": "(source, device=None, *, depth=8, max_bytes=536870912, copy_streams=2, "
    "transform=None, keep_on_host=(), snapshot=None, pin=True, timeout=None, checkpoint=False, "
    "pack=True, restart=None, after_error='continue', own_loop=False, force_overlap=False, "
    "sharded=False)",
    "fan_out": "(source, devices, *, mode='round_robin', drop_last=False, **options)",
    "adopt": "(loader, **options)",
    "to_host": "(batch)",
    "synchronize": "(device=None)",
    "packed": "(collate_fn=None)",
    "tune": "(loader, step=None, *, budget=30.0)",
    "trace": "(path)",
    "run": "(coroutine)",
    "fuse": "(transform)",
    "open_image": "(file)",
    "Shards": {
        "__init__": "(self, shards, read, *, shuffle=0, seed=0)",
        "set_epoch": "(self, epoch)",
        "state_dict": "(self)",
        "load_state_dict": "(self, state)",
    },
    "Cache": {
        "__init__": "(self, max_bytes, *, directory=None)",
        "memoize": "(self, function)",
        "clear": "(self)",
        "close": "(self)",
    }
    | dict.fromkeys(["nbytes", "hits", "misses"]),
    "SharedList": {"__init__": "(self, items)"},
    "chunk_tokens": "(documents, length)",
    "mix": "(datasets, weights, *, seed=0)",
    "BucketSampler": {
        "__init__": "(self, lengths, budget, *, shuffle=True, seed=0)",
        "set_epoch": "(self, epoch)",
    }
    | dict.fromkeys(["rank", "num_replicas", "sampler"]),
    "Stream": PASSES | {"device": None, "stats": "(self)", "steps": "(self, stop=None)"},
    "FanOut": PASSES | {"lockstep": "(self)"},
    "Stats": dict.fromkeys(STATS.split()),
    "Tuning": {"best": None, "trials": None, "loader": "(self)", "plot": "(self, path)"},
    "Channel": {
        "__init__": "(self, capacity, *, overflow='wait', snapshot=True)",
        "put": "(self, item)",
        "put_sync": "(self, item)",
        "close": "(self, error=None)",
        "batches": "(self, size, *, max_wait=None, collate=None)",
        "dropped": None,
        "pending": None,
        "sender": "(self)",
    },
    "Batcher": {
        "__init__": "(self, fn, device=None, *, max_size=32, max_wait=0.0, max_pending=1024, "
        "collate=None, unbatch=None, isolate=False, group_by=None)",
        "stats": "(self)",
        "submit": "(self, sample)",
        "iterate": "(self, sample)",
        "pending": None,
    },
    "Normalize": {
        "__init__": "(self, mean, std, *, key=0, dtype=torch.float32, channels_last=False)"
    },
    "DataPrefetcher": {"__init__": "(self, loader, device=None, **options)", "next": "(self)"},
    "DataLoader": {
        "set_epoch": "(self, epoch)",
        "state_dict": "(self)",
        "load_state_dict": "(self, state)",
        "stats": "(self)",
        "close": "(self)",
        "bad_samples": None,
        "collate_fn": None,
        "num_workers": None,
    },
    "Stalled": {},
    "Overloaded": {},
}


def signature_of(value):
    if not inspect.isfunction(value):
        return None
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_public_names_are_pinned():
    assert (
        {name for name in vars(aprefetch) if name[0] != "_"} == set(aprefetch.__all__) == set(API)
    )
    assert issubclass(aprefetch.Stalled, TimeoutError)
    assert issubclass(aprefetch.Overloaded, RuntimeError)


@pytest.mark.parametrize("name", API)
def test_the_signatures_are_pinned_and_documented(name):
    value, reference = getattr(aprefetch, name), (ROOT / "docs/api.md").read_text()
    assert re.search(rf"^#+ .*`{name}`", reference, re.MULTILINE)
    if isinstance(API[name], str):
        assert signature_of(value) == API[name]
        return
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("aprefetch")]
    members = {member for cls in ours for member in vars(cls) if member[0] != "_"}
    assert all(re.search(rf"`(await )?{member}\b", reference) for member in members)
    members |= API[name].keys() & {"__init__"}
    assert {member: signature_of(getattr(value, member)) for member in members} == API[name]


def test_public_names_report_the_package_as_their_module():
    assert {getattr(aprefetch, name).__module__ for name in API} == {"aprefetch"}


PACKAGE = ROOT / "aprefetch"
LAYERS = """_torch_private _errors _checks _frameworks _sync _batch _transport _device _sources
_image _observe _cache _data _pipeline _loader _serving _tune __init__""".split()  # noqa: SIM905
MODULES = {
    file.relative_to(PACKAGE).with_suffix("").parts: ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "aprefetch" not in ast.unparse(node), module
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            yield from {base, *((*base, alias.name) for alias in node.names)} & MODULES.keys()


def test_imports_run_one_way():
    graph = {module: set(imports_of(module)) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    for module, imported in graph.items():
        assert all(LAYERS.index(other[0]) <= LAYERS.index(module[0]) for other in imported), module


def test_only_the_device_layer_moves_batches_with_cuda():
    for layer in ("_sync", "_sources", "_pipeline", "_loader", "_serving"):
        assert not [f for f in (PACKAGE / layer).rglob("*.py") if "torch.cuda" in f.read_text()]


def test_every_module_and_class_has_a_docstring():
    assert not [
        (module, getattr(node, "name", ""))
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]


def test_every_public_member_has_a_docstring():
    sender = type((channel := aprefetch.Channel(1)).sender())
    channel.close()
    values = [getattr(aprefetch, name) for name in API]
    members = [
        member
        for value in [*filter(inspect.isclass, values), sender]
        for cls in value.__mro__
        for name, member in vars(cls).items()
        if cls.__module__.startswith("aprefetch") and name[0] != "_"
        if inspect.isfunction(member) or isinstance(member, property)
    ]
    assert not [each for each in values + members if not each.__doc__]


def test_the_changelog_starts_with_this_version():
    assert (
        re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
        == aprefetch.__version__
    )


def test_private_modules_of_torch_are_used_in_one_place():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = {f.parent.name for f in PACKAGE.rglob("*.py") if private.search(f.read_text())}
    assert users == {"_torch_private"}


# Of the standard library: a named tuple's public methods, and what has no public form.
BORROWED = {"_replace", "_asdict", "_fields", "_getframe", "_get_running_loop", "_exit"}
BORROWED |= {"_at_fork_reinit", "_log_destroy_pending"}
BORROWED |= {"_pthread_cleanup_push", "_pthread_cleanup_pop"}


def test_no_module_uses_a_private_attribute_of_another():
    trespasses = []
    for module, tree in MODULES.items():
        if module[0] == "_torch_private" or module[0] == "_frameworks":
            continue
        nodes = list(ast.walk(tree))
        uses = [n for n in nodes if isinstance(n, ast.Attribute) and re.match("_[^_]", n.attr)]
        own = {n.attr for n in uses if ast.unparse(n.value) in ("self", "super()")}
        own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        trespasses += [(module, n.attr) for n in uses if n.attr not in own | BORROWED]
    assert not trespasses


def test_one_name_means_one_class():
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


def test_the_tests_and_the_benchmarks_do_not_import_each_other():
    for folder, other in itertools.permutations(["tests", "benchmarks"]):
        for file in (ROOT / folder).rglob("*.py"):
            assert not re.search(rf"^\s*(from|import) {other}\b", file.read_text(), re.M), file


def test_type_checkers_know_every_option():
    assert {"transform", *StreamKeywords.__annotations__} == KEYWORDS.keys()


TYPED_PROGRAM = """
from collections.abc import AsyncIterator
from typing import assert_type

import aprefetch

def count(batch: tuple[int, str]) -> float:
    return batch[0]

async def main(source: list[tuple[int, str]], async_source: AsyncIterator[bytes]) -> None:
    async for batch in aprefetch.stream(source):
        assert_type(batch, tuple[int, str])
    async with aprefetch.stream(source, "cpu", transform=count) as batches:
        for _, epoch_batches in batches.epochs(2):
            assert_type(next(iter(epoch_batches)), float)
    assert_type(await anext(aiter(aprefetch.stream(async_source))), bytes)
    fan = aprefetch.fan_out(source, "all", transform=count, depth=2)
    assert_type(fan[0], aprefetch.Stream[float])
    assert_type(next(iter(fan.lockstep())), tuple[float, ...])
    assert_type(aprefetch.stream(aprefetch.Channel[int](1)), aprefetch.Stream[int])
    aprefetch.stream(async_source, transform=count)  # type: ignore[arg-type]
"""


@pytest.mark.timeout(600)
def test_a_type_checker_sees_the_batch_type(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED_PROGRAM)
    assert "Success" in run_python("-m", "mypy", program, timeout=500)
