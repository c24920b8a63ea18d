"""Run Python in a process of its own, from the project's root."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(textwrap.dedent, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(*arguments, **environment):
    with start_python(*arguments, **environment) as process:
        output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(output)
    return output
