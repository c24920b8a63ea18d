"""With no GPU, run the CUDA tests on the stand-in runtime."""

import os
import sys

import pytest
import torch

from standin.build import obstacle

from ..helpers import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/cuda runs directly on this GPU"),
    pytest.mark.timeout(900),
]


@pytest.fixture(autouse=True)
def needs_the_standin():
    if reason := obstacle():
        if os.environ.get("REQUIRE_CUDA_TESTS") and sys.platform == "linux" and torch.version.cuda:
            pytest.fail(f"the CUDA tests cannot run: {reason}")
        pytest.skip(f"no GPU, and {reason}")


def run_on_standin(*arguments):
    """Return the summary of a pytest run that passed, skipping only what needs hardware."""
    output = run_python("-m", "standin", *arguments, timeout=800)
    skips = [line for line in output.splitlines() if line.startswith("SKIPPED")]
    assert all(line.endswith("needs a real GPU") for line in skips)
    return output.splitlines()[-1]


def test_the_cuda_tests_pass():
    assert "passed" in run_on_standin("-m", "pytest", "-q", "tests/cuda")


def test_the_cuda_tests_that_name_several_devices_pass_on_one():
    chosen = "(test_several_devices or another_device or yielded or main_job) and not stages"
    assert "passed" in run_on_standin("--one-gpu", "-m", "pytest", "-q", "tests/cuda", "-k", chosen)
