"""Apply steps to a value: each proved run in one native pass, and the rest as they are."""

import threading
import warnings
from typing import Any

import torch
from PIL import Image

from .._sync import process
from . import native
from .abilities import abilities, noise
from .deferred import CAN_DEFER, DeferredImage, source_of
from .draws import OwnDraws
from .sketch import Sketch, enhance, finished, is_sketchable, sketch_of
from .steps import Role, Run, flattened, run_at
from .tables import table_for

_HUE = 3
_V2_FACTORS = ("brightness_factor", "contrast_factor", "saturation_factor", "hue_factor")
_LARGEST_PROOF = 512  # pixels a side

_verdicts: dict[tuple[type, ...], bool] = {}
_proving = [threading.RLock()]
process.child_resets.append(lambda: _proving.__setitem__(0, threading.RLock()))


def apply_steps(steps: Any, value: Any) -> Any:
    steps, place = flattened(steps), 0
    while place < len(steps):
        run = run_at(steps, place) if is_sketchable(value) else None
        if run and _is_worth_it(run, value) and obstacle(run) is None:
            value = run_fused(run, value)
            place += len(run.head) + len(run.tail)
        else:
            value = steps[place](value)
            place += 1
    return value


def _is_worth_it(run: Run, image: Image.Image) -> bool:
    """Pillow's own crops and flips are bare copies."""
    is_deferred = isinstance(image, DeferredImage)
    return bool(run.tail) or any(is_deferred or role is not Role.MOVES for _, role in run.head)


def run_fused(run: Run, image: Any) -> Any:
    can = abilities()
    for step, role in run.head:
        # A dict of fills goes by the image's type, which may be that of a kind of file.
        if not is_sketchable(image) or isinstance(vars(step).get("fill"), dict):
            image = step(finished(image))
        elif role is Role.COLOURS:
            image = _jittered(step, image)
        elif (result := step(sketch := sketch_of(image, can))) is not sketch:
            image = result
    table = table_for(run.tail) if run.tail and is_sketchable(image) else None
    if table is None or min(image.size) == 1:  # the strides of such a side depend on every step
        value, rest = finished(image), run.tail
    else:
        value, rest = table.result(source_of(sketch_of(image, can))), run.tail[table.steps :]
    for step in rest:
        value = step(value)
    return value


def _jittered(step: Any, image: Image.Image) -> Image.Image:
    if hasattr(step, "make_params"):
        drawn = step.make_params([image])
        order, factors = drawn["fn_idx"], [drawn[name] for name in _V2_FACTORS]
    else:
        order, *factors = step.get_params(step.brightness, step.contrast, step.saturation, step.hue)
    for kind in order.tolist():
        if (factor := factors[kind]) is None:
            continue
        if kind == _HUE:
            from torchvision.transforms.functional import adjust_hue  # type: ignore[import-untyped]

            image = adjust_hue(finished(image), factor)
        else:
            sketch: Sketch | None = sketch_of(image, abilities()).enhanced(kind, factor)
            image = sketch or enhance(finished(image), kind, factor)
    return image


def obstacle(run: Run) -> str | None:
    """Say why a run is not fused. The first time in a process, this puts it to the proof."""
    if native.pixels is None:
        return native.NO_PIXELS
    if not CAN_DEFER:
        return "fusing needs Pillow 11 or later"
    # Under such a mode, a result's memory and the generator that is drawn from may be anywhere.
    if torch.overrides.has_torch_function((None,)):
        return "a default device, or another torch function mode, is set"
    if (key := tuple(map(type, run.steps()))) not in _verdicts:
        with _proving[0]:
            if key not in _verdicts and _verdicts.setdefault(key, _agrees(run)):
                # An image that is still to be read joins at a later step.
                for start in range(1, len(key)):
                    _verdicts.setdefault(key[start:], True)
    return None if _verdicts[key] else "a trial did not give this Pillow's or torchvision's results"


def _agrees(run: Run) -> bool:
    steps = run.steps()
    side = min(max(map(_side_of, steps)), _LARGEST_PROOF)

    def plainly(_: Run, value: Any) -> Any:
        for step in steps:
            value = step(value)
        return value

    def outcome(way: Any, image: Image.Image, seed: int) -> Any:
        with (draws := OwnDraws(seed)).in_use():
            try:
                seen = _described(way(run, image))
            except Exception as error:
                seen = type(error)
        return seen, draws.states()

    shapes = ((side + 13, side + 2), (side + 3, side * 3 // 2 + 9), (23, 17), (13, 19))
    with warnings.catch_warnings(action="ignore"):
        return all(
            outcome(plainly, image := noise(*shape), seed) == outcome(run_fused, image, seed)
            for seed, shape in enumerate(shapes)
        )


def _side_of(step: Any) -> int:
    size = getattr(step, "size", None)
    sides = size if isinstance(size, list | tuple) else [size]
    return max([32, *(side for side in sides if type(side) is int)])


def _described(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.tobytes()
    data = value.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()
    return type(value), value.dtype, value.shape, value.stride(), data
