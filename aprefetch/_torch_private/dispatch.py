"""Learn, on chosen threads, of each draw from a global generator and each collective.

The hook lies under a dispatch key that PyTorch never sets, and every other operator falls through
it. A `TorchFunctionMode` would add several microseconds to each operator instead.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

DRAWS, COLLECTIVE = "draws from torch's global generator", "calls a collective"

_NAME = "TESTING_ONLY_GenericMode"
_C: Any = torch._C
_KEY = _C._dispatch_key_parse(_NAME)
# A GPU's fused kernels take no generator. Each draws only if this argument is true.
_FUSED = {
    "aten::native_dropout": "p",
    "aten::_cudnn_rnn": "dropout",
    "aten::_scaled_dot_product_cudnn_attention": "dropout_p",
    "aten::_scaled_dot_product_efficient_attention": "dropout_p",
    "aten::_scaled_dot_product_flash_attention": "dropout_p",
}
_registering = threading.Lock()


class _Listener(threading.local):
    """What a thread wants called."""

    hear: Callable[[str], None] | None = None


_listener = _Listener()


def listen_on_this_thread(hear: Callable[[str], None] | None) -> None:
    """Have `hear` called with `DRAWS` or `COLLECTIVE` before each such operator. None ends that."""
    if hear is not None:
        with _registering:
            _register()
    _listener.hear = hear
    _C._dispatch_tls_set_dispatch_key_included(_KEY, hear is not None)


def reset_in_forked_child() -> None:
    global _registering
    _registering = threading.Lock()
    listen_on_this_thread(None)


@functools.cache  # the kernels last as long as the libraries
def _register() -> list[torch.library.Library]:
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")}
    libraries["_"].fallback(torch.library.fallthrough_kernel, _NAME)
    dispatched = set(_C._dispatch_get_all_op_names())
    for schema in _C._jit_get_all_schemas():
        space, _, name = schema.name.partition("::")
        full = ".".join(filter(None, [schema.name, schema.overload_name]))
        chosen = space == "c10d" or schema.name in _FUSED or "Generator" in str(schema)
        if chosen and space in libraries and full in dispatched:
            packet = getattr(getattr(torch.ops, space), name)
            operator = getattr(packet, schema.overload_name or "default")
            libraries[space].impl(operator, _kernel(operator, schema), _NAME)
    return list(libraries.values())


def _kernel(operator: Any, schema: Any) -> Callable[..., Any]:
    names = [argument.name for argument in schema.arguments]
    what = COLLECTIVE if schema.name.startswith("c10d") else DRAWS
    chance, excluded = _FUSED.get(schema.name), _C.DispatchKeySet(_KEY)
    may_be_off = "train" in names or "training" in names

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        is_off = may_be_off and given.get("train", given.get("training", False)) is False
        is_off = is_off or bool(chance and not given.get(chance))
        hear = _listener.hear  # autograd's threads inherit only the key
        if hear is not None and not (is_off or _is_own(given.get("generator"))):
            hear(what)
        with _C._ExcludeDispatchKeyGuard(excluded):
            return operator(*args, **kwargs)

    return kernel


def _is_own(generator: Any) -> bool:
    if generator is None:
        return False
    defaults: Any = torch.default_generator, *torch.cuda.default_generators
    return all(generator._cdata != default._cdata for default in defaults)
