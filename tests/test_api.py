"""The public surface, its types, the layers behind it, and installing it."""

import ast
import inspect
import re
import shutil
import subprocess

import pytest

import aprefetch

from .helpers import ROOT, run_python

PASSES = {
    "source": None,
    "close": "(self)",
    "aclose": "(self)",
    "epochs": "(self, stop, *, start=None)",
    "state_dict": "(self)",
    "load_state_dict": "(self, state)",
}
STATS = """batches bytes dropped peak_bytes elapsed waited first_wait wait_median wait_p99 starved
fetch staging copy transform step bottleneck advice"""
# Released names and signatures: they may be added to, and never changed.
API = {
    "stream": "(source, device=None, *, depth=8, max_bytes=536870912, copy_streams=2, "
    "transform=None, keep_on_host=(), snapshot=None, pin=True, timeout=None, checkpoint=False)",
    "fan_out": "(source, devices, *, mode='round_robin', drop_last=False, **options)",
    "to_host": "(batch)",
    "synchronize": "(device=None)",
    "packed": "(collate_fn=None)",
    "tune": "(loader, step=None, *, budget=30.0)",
    "trace": "(path)",
    "run": "(coroutine)",
    "Stream": PASSES | {"device": None, "stats": "(self)"},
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
    },
    "Batcher": {
        "__init__": "(self, fn, device=None, *, max_size=32, max_wait=0.0, max_pending=1024, "
        "collate=None)",
        "submit": "(self, sample)",
    },
    "Normalize": {
        "__init__": "(self, mean, std, *, key=0, dtype=torch.float32, channels_last=False)"
    },
    "DataPrefetcher": {"__init__": "(self, loader, device=None, **options)", "next": "(self)"},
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


LAYERS = ["_torch_private", "_batch", "_device", "_runtime"]  # then the top-level modules


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_below(layer):
    package = ROOT / "aprefetch"
    files = [*(package / layer).glob("*.py"), *package.glob(f"{layer}.py")]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(
                file.relative_to(package).parts
            ):
                assert (node.module or "").split(".")[0] in LAYERS[: LAYERS.index(layer)], file
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "aprefetch" not in ast.unparse(node), file
        assert layer != "_runtime" or "torch.cuda" not in file.read_text(), file


def test_private_modules_of_torch_are_used_in_one_place():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = [f.name for f in (ROOT / "aprefetch").rglob("*.py") if private.search(f.read_text())]
    assert users == ["_torch_private.py"]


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


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_streams_a_loader(origin, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(
        ROOT / "aprefetch", project / "aprefetch", ignore=shutil.ignore_patterns("*.pyc")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if origin == "wheel":
        run_python("-m", "build", "--wheel", "--no-isolation", project)
        (requirement,) = (project / "dist").glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_python("-m", "pip", "install", *offline, "--target", tmp_path / "site", requirement)
    assert (tmp_path / "site/aprefetch/py.typed").exists()

    code = (
        "import aprefetch, torch; loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1);"
        "print(aprefetch.__file__, [batch.tolist() for batch in aprefetch.stream(loader)])"
    )
    output = run_python("-c", code, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert output == f"{tmp_path}/site/aprefetch/__init__.py [[0, 1], [2, 3]]\n"
