"""The steps that we know, by exact type, and how a list of steps falls into runs."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from .._torch_private.modules import has_hooks

Role = Enum("Role", "COMPOSE MOVES RESIZES COLOURS CONVERTS MAPS")

_OF_TORCHVISION = {
    "Compose": Role.COMPOSE,
    "Resize": Role.RESIZES,
    "CenterCrop": Role.MOVES,
    "RandomCrop": Role.MOVES,
    "RandomResizedCrop": Role.RESIZES,
    "RandomHorizontalFlip": Role.MOVES,
    "RandomVerticalFlip": Role.MOVES,
    "ColorJitter": Role.COLOURS,
    "ToTensor": Role.CONVERTS,
    "PILToTensor": Role.CONVERTS,
    "ToImage": Role.CONVERTS,
    "ConvertImageDtype": Role.MAPS,
    "ToDtype": Role.MAPS,
    "Normalize": Role.MAPS,
}
_OF_TIMM = {
    "RandomResizedCropAndInterpolation": Role.RESIZES,
    "ToTensor": Role.CONVERTS,
    "MaybeToTensor": Role.CONVERTS,
    "MaybePILToTensor": Role.CONVERTS,
}
_METHODS = frozenset({"forward", "transform", "get_params", "make_params"})
_by_type: dict[type, Role] = {}


def role_of(step: Any) -> Role | None:
    """Return None for a step that has to run as it is."""
    found = _by_type.get(kind := type(step)) or _look_up(kind)
    return None if found is None or is_altered(step) else found


def is_altered(step: Any) -> bool:
    return has_hooks(step) or not _METHODS.isdisjoint(vars(step))


def why_unknown(step: Any) -> str:
    if _look_up(type(step)):
        return "it has hooks, or a method of its own"
    return (
        "it is a subclass" if any(map(_look_up, type(step).__mro__)) else "it is not a known step"
    )


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _look_up(kind: type) -> Role | None:
    """Go by names, so that neither library has to be imported."""
    module = kind.__module__
    if module.startswith("torchvision.transforms."):
        found = _OF_TORCHVISION.get(kind.__qualname__)
    else:
        found = _OF_TIMM.get(kind.__qualname__) if module == "timm.data.transforms" else None
    if found is not None:
        _by_type[kind] = found
    return found


def flattened(steps: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for step in steps:
        is_nested = type(step).__name__ == "Compose" and role_of(step) is Role.COMPOSE
        flat += flattened(step.transforms) if is_nested and step.transforms else [step]
    return flat


class Run(NamedTuple):
    """Role steps on a PIL image, and then perhaps a conversion and maps of each value."""

    head: list[tuple[Any, Role]]
    tail: list[Any]

    def steps(self) -> list[Any]:
        return [step for step, _ in self.head] + self.tail


def run_at(steps: list[Any], start: int) -> Run:
    """Return the longest run that begins there, which may be empty."""
    run = Run([], [])
    for step in steps[start:]:
        role = role_of(step)
        if role is (Role.MAPS if run.tail else Role.CONVERTS):
            run.tail.append(step)
        elif run.tail or role is None or role is Role.MAPS or role is Role.COMPOSE:
            break
        else:
            run.head.append((step, role))
    return run
