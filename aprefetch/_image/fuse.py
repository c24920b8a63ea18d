"""`fuse`, and the `Compose` that it returns. Pillow is imported only once there is one."""

import functools
from collections.abc import Iterator
from typing import Any, SupportsIndex, TypeVar

from . import native
from .steps import Role, Run, flattened, name_of, role_of, run_at, why_unknown

T = TypeVar("T")
_NATIVE_FILTERS = ("bilinear", "bicubic", 2, 3)


def fuse(transform: T) -> T:
    """Return a faster transform with the same results, strides, errors and random draws.

    In a torchvision `Compose`, each run of known steps on an RGB PIL image becomes one native pass.
    Print the result to see which. What cannot be sped up comes back unchanged.
    """
    if not callable(transform) and transform is not None:
        raise TypeError(f"fuse takes a transform, such as a Compose, not {transform!r:.60}")
    if role_of(transform) is not Role.COMPOSE:
        return transform
    if not (runs := [part for part in _parts(transform) if isinstance(part, Run)]):
        return transform
    from .runs import obstacle

    for run in runs:  # now, so that forked workers inherit the proofs
        obstacle(run)
    plain: Any = type(transform)
    fused: T = object.__new__(_fused_class(plain))
    object.__setattr__(fused, "__dict__", vars(transform))
    return fused


def would_gain(transform: Any) -> bool:
    """Tell whether this is a `Compose` with steps that `fuse` could make faster."""
    is_compose = native.pixels is not None and role_of(transform) is Role.COMPOSE
    return is_compose and any(isinstance(part, Run) for part in _parts(transform))


def _parts(compose: Any) -> Iterator[Any]:
    """Yield the runs, and the steps between them."""
    steps, place, is_tensor = flattened(compose.transforms), 0, False
    while place < len(steps):
        run = Run([], []) if is_tensor else run_at(steps, place)
        yield run if run.steps() else steps[place]
        is_tensor = bool(run.tail) or (is_tensor and name_of(steps[place]) != "ToPILImage")
        place += len(run.steps()) or 1


class Fused:
    """Goes before a `Compose` class. An instance shares its attributes with the original."""

    transforms: Any

    def __repr__(self) -> str:
        from .runs import obstacle

        lines = []
        for part in _parts(self):
            if not isinstance(part, Run):
                why = "it does not get a PIL image" if role_of(part) else why_unknown(part)
                lines.append(f"{part!r}  # not fused: {why}")
                continue
            reason = obstacle(part)
            for step in part.steps():
                lines.append(f"{step!r}  # {f'not fused: {reason}' if reason else _verdict(step)}")
        if native.jpeg is None:
            lines.append(f"# {native.NO_JPEG}")
        return "fuse(Compose(\n" + "".join(f"    {line}\n" for line in lines) + "))"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain: Any = object.__new__(type(self).__bases__[1])
        vars(plain).update(vars(self))
        return fuse, (plain,)


def _verdict(step: Any) -> str:
    from .abilities import abilities

    can, given = abilities(), getattr(step, "interpolation", ())
    kinds = [
        getattr(x, "value", x) for x in (given if isinstance(given, list | tuple) else [given])
    ]
    if kinds and not (can.filters and all(kind in _NATIVE_FILTERS for kind in kinds)):
        return "fused, but Pillow resizes: only bilinear and bicubic are native, where they agree"
    if role_of(step) is Role.COLOURS and (step.hue is not None or not can.colours):
        return f"fused, but Pillow changes the {'hue' if can.colours else 'colours'}"
    return "fused"


@functools.cache
def _fused_class(plain: Any) -> Any:
    from .runs import apply_steps

    def call(self: Any, img: Any) -> Any:
        return apply_steps(self.transforms, img)

    def forward(self: Any, *inputs: Any) -> Any:
        if len(inputs) == 1 and self.transforms:
            return apply_steps(self.transforms, inputs[0])
        return plain.forward(self, *inputs)

    method = {"forward": forward} if hasattr(plain, "forward") else {"__call__": call}
    return type("FusedCompose", (Fused, plain), {"__module__": __name__, **method})
