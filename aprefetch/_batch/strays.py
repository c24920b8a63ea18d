"""Find a tensor that would be left on the host, inside an object that is not walked."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .parts import kept_parts
from .reachable import reachable_tensors
from .tree import Flat, Opaque, Spec, build, is_branch


class Stray(NamedTuple):
    """Such a tensor, and where it is."""

    tensor: Tensor
    where: str

    def is_in(self, batch: Any) -> bool:
        return any(tensor is self.tensor for tensor in reachable_tensors(batch)[0])

    def warn(self) -> None:
        warnings.warn(
            f"a tensor in {self.where} stays on the host, because aprefetch cannot rebuild that "
            "object; make it a dataclass, give it a .to(device) method (a Module's is not called, "
            "as it works in place), or register it with PyTorch's pytree; or name it in "
            "keep_on_host if it is meant to stay",
            RuntimeWarning,
            stacklevel=1,
        )


def find_stray(batch: Any, flat: Flat, keep_on_host: Collection[str | int]) -> Stray | None:
    leaves = set(map(id, flat.leaves))
    hidden = [t for t in reachable_tensors(batch)[0] if t.is_cpu and id(t) not in leaves]
    if not hidden:
        return None
    decided = [*kept_parts(flat, keep_on_host), *_self_movers(flat.spec)]
    accounted = reachable_tensors([flat.leaves, [build(spec, flat.leaves) for spec in decided]])[0]
    known = set(map(id, accounted))
    for tensor in hidden:
        if id(tensor) not in known:
            places = _places(Stray(tensor, ""), flat.spec, "batch")
            return Stray(tensor, next(places, "an attribute of one of the batch's containers"))
    return None


def _self_movers(spec: Spec) -> Iterator[Spec]:
    if is_branch(spec) and spec.moves_itself:
        yield spec
    elif is_branch(spec):
        for child in spec.children:
            yield from _self_movers(child)


def _places(stray: Stray, spec: Spec, path: str) -> Iterator[str]:
    if isinstance(spec, Opaque) and stray.is_in(spec.value):
        attributes = getattr(spec.value, "__dict__", {}).items()
        step = next((f".{name}" for name, value in attributes if stray.is_in(value)), "")
        yield f"{path}{step}, inside a {type(spec.value).__name__},"
    elif is_branch(spec):
        for position, child in enumerate(spec.children):
            yield from _places(stray, child, path + spec.step(position))
