"""Keep `torch.compile` out of our code."""

import inspect
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_frames: Any = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
COMPILER = "torch._dynamo"  # its package


def untraced(value: T) -> T:
    """Make a compiled function call this one, or this class's methods, as plain Python.

    `torch.compiler.disable` would import the compiler, and add a wrapper to every call.
    """
    for member in vars(value).values() if isinstance(value, type) else [value]:
        if inspect.isfunction(function := getattr(member, "fget", member)):
            vars(function)["_torchdynamo_disable"] = True
            _frames.set_code_exec_strategy(function.__code__, _SKIP)
    return value
