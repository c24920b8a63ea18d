"""Compile the stand-in runtime, once per virtual environment and version of torch."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from . import RUNTIME

HERE = Path(__file__).resolve().parent


def obstacle() -> str | None:
    """Say why the stand-in cannot run here, if it cannot."""
    site = Path(str(metadata.distribution("torch").locate_file("")))
    if sys.platform != "linux":
        return "the stand-in needs Linux"
    if not (site / "torch/lib/libtorch_cuda.so").exists():
        return "this is a CPU build of torch"
    if not (site / "nvidia/cu13/include/crt").exists():
        return "the stand-in needs a CUDA 13 build of torch, and nvidia-cuda-crt"
    return None if shutil.which("g++") else "the stand-in needs g++"


def _output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def _build(into: Path) -> None:
    """Compile cudart.cpp; every other runtime symbol that torch links reports itself and fails."""
    site = Path(str(metadata.distribution("torch").locate_file("")))
    core = into / "cudart.o"
    include = site / "nvidia/cu13/include"
    _output(
        "g++", "-std=c++20", "-O1", "-fPIC", f"-I{include}", "-c", HERE / "cudart.cpp", "-o", core
    )
    defined = {line.split()[-1] for line in _output("nm", "--defined-only", core).splitlines()}
    wanted = _output("nm", "-D", "-u", *(site / "torch/lib").glob("*.so"))
    missing = set(re.findall(rf"(\w+)@{RUNTIME}", wanted)) - defined
    stub = 'int {0}() {{ fputs("stand-in CUDA lacks {0}\\n", stderr); return 801; }}\n'
    (into / "stubs.c").write_text("#include <stdio.h>\n" + "".join(map(stub.format, missing)))
    (into / "version.map").write_text(f"{RUNTIME} {{ global: *; }};")
    link = f"-Wl,-soname,{RUNTIME},--version-script={into / 'version.map'}"
    _output(
        "gcc", "-shared", "-fPIC", into / "stubs.c", core, "-lstdc++", link, "-o", into / RUNTIME
    )
    (into / "libcuda.so.1").symlink_to(RUNTIME)


def environment() -> dict[str, str]:
    """Return the environment in which a child process sees four stand-in CUDA devices."""
    recipe = (HERE / "cudart.cpp").read_text() + Path(__file__).read_text()
    key = hashlib.sha256((recipe + metadata.version("torch")).encode()).hexdigest()[:16]
    built = Path(sys.prefix) / "standin-cuda" / key
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=built.parent))
        _build(scratch)
        with contextlib.suppress(OSError):  # another process has built it meanwhile
            scratch.rename(built)
    return os.environ | {
        "LD_PRELOAD": str(built / RUNTIME),
        "LD_LIBRARY_PATH": str(built),
    }
