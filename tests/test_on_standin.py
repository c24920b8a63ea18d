"""With no GPU, run the CUDA tests on the stand-in runtime."""

import os
import sys

import pytest
import torch

from .helpers import run_python
from .standin.build import obstacle

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/cuda runs directly on this GPU"),
    pytest.mark.timeout(900),
]


@pytest.fixture(autouse=True)
def needs_the_standin():
    if reason := obstacle():
        if os.environ.get("REQUIRE_CUDA_TESTS") and sys.platform == "linux" and torch.version.cuda:
            pytest.fail(f"the CUDA tests cannot run: {reason}")
        pytest.skip(f"no GPU, and {reason}")


def test_the_cuda_tests_pass():
    output = run_python("-m", "tests.standin", "-m", "pytest", "-q", "tests/cuda", timeout=800)
    assert "passed" in output
    assert "skipped" not in output


def test_gpu_check_runs_and_calls_its_times_modelled():
    arguments = ["-m", "benchmarks.gpu_check", "--no-tests", "--quick"]
    output = run_python("-m", "tests.standin", *arguments, timeout=800)
    assert "modelled" in output
    assert "200 small tensors" in output
