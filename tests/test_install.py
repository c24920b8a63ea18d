"""Every way to install gives a copy that runs outside the checkout, whatever can be compiled."""

import os
import shutil
import subprocess

import pytest

from aprefetch._image import native

from .helpers import ROOT, run_python

PROGRAM = """
import io, aprefetch, torch
from aprefetch._image import native
from PIL import Image
from torchvision import transforms as T

loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1)
assert [batch.tolist() for batch in aprefetch.stream(loader)] == [[0, 1], [2, 3]]
Image.effect_noise((90, 70), 80).convert("RGB").save(file := io.BytesIO(), "JPEG")
fused = aprefetch.fuse(plain := T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor()]))
assert fused(aprefetch.open_image(file)).equal(plain(Image.open(file).convert("RGB")))
print(aprefetch.__file__, bool(native.pixels), bool(native.jpeg), fused)
"""


@pytest.mark.skipif(not os.environ.get("REQUIRE_NATIVE"), reason="only CI must have a compiler")
def test_the_native_code_is_built():
    assert native.pixels is not None and native.jpeg is not None


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "sdist, no libjpeg", "git, no compiler"])
def test_an_installed_copy_runs(origin, tmp_path):
    project, env = tmp_path / "project", {}
    built = shutil.ignore_patterns("*.pyc", "*.so")
    shutil.copytree(ROOT / "aprefetch", project / "aprefetch", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    if origin.startswith("git"):
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        requirement, env = f"git+{project.as_uri()}", {"CC": "no-such-compiler"}
    else:
        run_python("-m", "build", f"--{origin[:5]}", "--no-isolation", project)
        (requirement,) = (project / "dist").iterdir()
        (tmp_path / "jpeglib.h").write_text("#error this machine has no such header\n")
        env = {"CFLAGS": f"-I{tmp_path}"}
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run_python(
        "-m", "pip", "install", *options, "--target", tmp_path / "site", requirement, env=env
    )
    assert (tmp_path / "site/aprefetch/py.typed").exists()

    # An editable install would lend this copy what it lacks.
    alone = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'Editable' not in repr(f)]"
    path = {"PYTHONPATH": str(tmp_path / "site")}
    output = run_python("-c", alone + PROGRAM, cwd=tmp_path, env=path)
    pixels, jpeg = (
        bool(native.pixels) and "git" not in origin,
        bool(native.jpeg) and origin == "wheel",
    )
    assert output.startswith(f"{tmp_path}/site/aprefetch/__init__.py {pixels} {jpeg} ")
    assert ("install a C compiler" in output, "libjpeg-dev" in output) == (not pixels, not jpeg)
