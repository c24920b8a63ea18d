"""What `torch.nn.Module` keeps to itself."""

from typing import Any

from torch.nn.modules import module


def has_hooks(step: Any) -> bool:
    """Tell whether calling this would run more than its `forward`."""
    return isinstance(step, module.Module) and bool(
        step._forward_hooks
        or step._forward_pre_hooks
        or step._compiled_call_impl
        or module._global_forward_hooks
        or module._global_forward_pre_hooks
    )
