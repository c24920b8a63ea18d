"""Address a batch's top-level parts by key, field name or position."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from .tree import Flat, Node, Opaque, Spec, build, is_branch

_Part = tuple[Node, int, list[Any]]  # its container, its position there, the names it answers to


def mark_on_host(flat: Flat, keys: Collection[str | int], *, must_exist: bool) -> None:
    """Fill in `flat.on_host`. With `must_exist`, a key that the batch lacks is an error."""
    parts = list(_top_level(flat.spec))
    for key in keys if must_exist else ():
        _find(parts, key, "keep_on_host")
    kept = {(node, position) for node, position, names in parts if any(n in keys for n in names)}

    # The leaves are numbered afresh, because one tensor may stand both under a kept key and not.
    numbers: dict[tuple[int, bool], int] = {}
    flat.spec = _renumber(flat.spec, False, kept, numbers)
    flat.leaves = [flat.leaves[index] for index, _ in numbers]
    flat.on_host = {number for (_, stays), number in numbers.items() if stays}


def kept_parts(flat: Flat, keys: Collection[str | int]) -> list[Spec]:
    parts = _top_level(flat.spec)
    return [node.children[at] for node, at, names in parts if any(n in keys for n in names)]


def replace_part(batch: Any, key: str | int, change: Callable[[Any], Any], asker: str) -> Any:
    """Return a batch like this one, with `change` applied to one part."""
    flat = Flat(batch)
    node, position, _ = _find(list(_top_level(flat.spec)), key, asker)
    node.children[position] = Opaque(change(build(node.children[position], flat.leaves)))
    return flat.rebuild(flat.leaves)


def _find(parts: list[_Part], key: str | int, asker: str) -> _Part:
    for part in parts:
        if key in part[2]:
            return part
    found = [names[0] for _, _, names in parts]
    raise ValueError(
        f"{asker} names batch[{key!r}], which the batch lacks; "
        + (f"its top level has {found}" if found else "it has no parts")
    )


def _top_level(spec: Spec) -> Iterator[_Part]:
    if not isinstance(spec, Node):
        return
    for position, child in enumerate(spec.children):
        names = [] if spec.keys is None else [spec.keys[position]]
        if spec.keys is None or spec.by_attribute:
            names += [position, position - len(spec.children)]
        yield spec, position, names
        if spec.by_attribute and str(names[0]).startswith("_"):
            yield from _top_level(child)  # a private store, which holds the fields users know


def _renumber(
    spec: Spec, stays: bool, kept: set[tuple[Node, int]], numbers: dict[tuple[int, bool], int]
) -> Spec:
    if isinstance(spec, int):
        return numbers.setdefault((spec, stays), len(numbers))
    if is_branch(spec):
        spec.children = [
            _renumber(child, stays or (spec, position) in kept, kept, numbers)
            for position, child in enumerate(spec.children)
        ]
    return spec
