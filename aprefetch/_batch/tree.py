"""The one traversal of a batch: take it apart into its tensors, and put it together again.

PyTorch's pytree supplies registered types, but does not walk: it sees neither dataclasses nor
subclasses of dict, and names no path when it fails.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from torch import Tensor, strided

from .containers import Make, independent, moves_itself, open_container
from .reachable import ATOMS, bytes_held, reachable_tensors, text_bytes
from .tensors import as_tensor, count_bytes, is_numeric

MAX_DEPTH = 64
MAX_REPEATS = 2**16  # parts that are walked again, since their container stands in several places
_TEXT = {str, bytes}
_SCALARS_PER_PART = 256  # as many take about as long


class Opaque:
    """A leaf that is neither a tensor nor a numeric array."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Node:
    """A container. A plain dict has `dict` for `make`, and is rebuilt from its keys."""

    __slots__ = ("make", "keys", "children")
    by_attribute = False
    moves_itself = False

    def __init__(self, make: Make, keys: Sequence[Any] | None, children: list["Spec"]) -> None:
        self.make = make
        self.keys = keys
        self.children = children

    @property
    def kind(self) -> Any:
        return self.make

    def build(self, children: list[Any]) -> Any:
        if self.make is dict:
            return dict(zip(self.keys or (), children, strict=True))
        return self.make(children)

    def step(self, position: int) -> str:
        """Return how a path reads from this container to one child."""
        key = position if self.keys is None else self.keys[position]
        return f".{key}" if self.by_attribute else f"[{key!r}]"


class _ObjectNode(Node):
    """Any container but a plain list, tuple or dict."""

    __slots__ = ("by_attribute", "moves_itself", "kind")
    kind: Any


class _Scalars(Node):
    """A long list or tuple of Python scalars, which is walked only if someone asks."""

    __slots__ = ("values",)

    def __init__(self, values: list[Any] | tuple[Any, ...]) -> None:
        self.make, self.keys = type(values), None
        self.values: Sequence[Any] | None = values[:]

    def __getattr__(self, name: str) -> list["Spec"]:
        if name != "children" or self.values is None:
            raise AttributeError(name)
        self.children, self.values = list(map(Opaque, self.values)), None
        return self.children


Spec: TypeAlias = int | Opaque | Node  # an int is an index into `Flat.leaves`


class _TooDeep(Exception):
    """Collects the path as it unwinds."""

    def __init__(self) -> None:
        self.trail: list[tuple[int, str]] = []  # innermost first: a container's id, the step taken


class Flat:
    """A batch taken apart. A tensor that appears twice is one leaf."""

    on_host: Collection[int] = ()  # the leaves under a `keep_on_host` key
    has_arrays = False
    has_self_movers = False  # some container has its own `.to()`
    has_objects = False  # anything but tensors, arrays, scalars and plain containers
    _text = 0  # the length of its strings and bytes
    _repeats = 0
    _prying: tuple[int, ...] | None = None  # ids of the open objects, while prying

    def __init__(self, batch: Any) -> None:
        self.leaves: list[Any] = []  # tensors and numeric arrays
        self._index_of: dict[int, int] = {}
        self._seen: dict[int, Any] = {}  # containers, which must keep their ids during the walk
        try:
            self.spec = self._visit(batch, 0)
        except _TooDeep as error:
            raise ValueError(_explain(error.trail[::-1])) from None
        del self._seen

    def count_bytes(self) -> int:
        total = self._text
        for leaf in self.leaves:
            is_simple = type(leaf) is np.ndarray or getattr(leaf, "layout", strided) is strided
            total += leaf.nbytes if is_simple else count_bytes([leaf])
        if self.has_objects:
            total += bytes_held(list(opaque_values(self.spec)))
        return total

    def rebuild(self, leaves: Sequence[Any], move: Callable[[Node], Any] | None = None) -> Any:
        """Return a batch like the original around `leaves`. `move` builds the self-movers."""
        return build(self.spec, leaves, move)

    def detached(self) -> "Flat":
        """Return the structure alone, which neither holds the batch nor changes with it."""
        if self.has_objects:
            _detach(self.spec)
        hollow = copy.copy(self)
        hollow.leaves = []
        return hollow

    def _visit(self, value: Any, depth: int) -> Spec:
        cls = type(value)
        if cls is Tensor:
            pass
        elif cls is list or cls is tuple:
            if (
                len(value) > 8
                and type(value[0]) in ATOMS
                and (kinds := set(map(type, value))) <= ATOMS
            ):
                self._count_repeats(value, len(value) // _SCALARS_PER_PART + 1)
                self._text += text_bytes(value) if kinds & _TEXT else 0
                return _Scalars(value)
            return self._fill(Node(cls, None, []), value, value, depth)
        elif cls is dict:
            return self._fill(Node(dict, list(value), []), value, value.values(), depth)
        elif cls in ATOMS:
            if cls in _TEXT:
                self._text += len(value)
            return Opaque(value)
        elif isinstance(value, np.ndarray) and is_numeric(value):
            self.has_arrays = True
        elif not isinstance(value, Tensor):
            return self._visit_object(value, depth)
        count = len(self.leaves)
        index = self._index_of.setdefault(id(value), count)
        if index == count:
            self.leaves.append(value)
        return index

    def _fill(self, node: Node, container: Any, children: Any, depth: int) -> Node:
        try:
            if depth == MAX_DEPTH:
                raise _TooDeep
            if depth:
                self._count_repeats(container, len(children))
            leaves, index_of, specs = self.leaves, self._index_of, node.children
            for child in children:
                if type(child) is Tensor and id(child) not in index_of:  # most are; spare a call
                    index_of[id(child)] = len(leaves)
                    specs.append(len(leaves))
                    leaves.append(child)
                else:
                    specs.append(self._visit(child, depth + 1))
        except _TooDeep as error:
            error.trail.append((id(container), node.step(len(node.children)) if children else ""))
            raise
        return node

    def _count_repeats(self, container: Any, parts: int) -> None:
        if id(container) in self._seen:
            self._repeats += parts
            if self._repeats > MAX_REPEATS:
                raise ValueError(
                    f"the batch holds the same containers in so many places that more than "
                    f"{MAX_REPEATS} parts repeat; give each place a tensor instead"
                )
        self._seen[id(container)] = container

    def _visit_object(self, value: Any, depth: int) -> Spec:
        outer, self.has_objects = self._prying, True
        is_back_reference = outer is not None and id(value) in outer
        opened = None if is_back_reference else open_container(value, pry=outer is not None)
        if opened is None:
            return Opaque(value)
        node = _ObjectNode(opened.make, opened.keys, [])
        node.by_attribute, node.kind = opened.by_attribute, type(value)
        node.moves_itself = moves_itself(value)
        if outer is not None:
            self._prying = (*outer, id(value))
        elif node.moves_itself:  # its `.to()` may reach tensors inside helper objects
            self._prying = ()
        self._fill(node, value, opened.children, depth)
        self._prying = outer
        if node.moves_itself:
            if next(leaf_indices(node), None) is None and not reachable_tensors(value)[0]:
                return Opaque(value)  # a unit, say, whose `.to` converts
            self.has_self_movers = True
        return node


def flatten(batch: Any) -> Flat:
    """Take a batch apart, with its arrays as tensors."""
    flat = Flat(batch)
    if flat.has_arrays:
        flat.leaves = [as_tensor(leaf) for leaf in flat.leaves]
    return flat


def size_of(batch: Any) -> int:
    """Count a batch's bytes, as far as it can be walked. Nothing is converted or copied."""
    cls = type(batch)
    parts = batch if cls is tuple or cls is list else batch.values() if cls is dict else (batch,)
    sizes = {}
    for part in parts:  # the usual batch needs no walk
        if type(part) is not Tensor or part.layout is not strided:
            break
        sizes[id(part)] = part.nbytes
    else:
        return sum(sizes.values())
    try:
        return Flat(batch).count_bytes()
    except ValueError:
        return 0


def build(spec: Spec, leaves: Sequence[Any], move: Callable[[Node], Any] | None = None) -> Any:
    if isinstance(spec, int):
        return leaves[spec]
    if isinstance(spec, Opaque):
        return spec.value
    if type(spec) is _Scalars and spec.values is not None:
        return spec.values[:]
    if move is not None and spec.moves_itself:
        return move(spec)
    return spec.build(
        [leaves[c] if type(c) is int else build(c, leaves, move) for c in spec.children]
    )


def is_branch(spec: Spec) -> TypeGuard[Node]:
    """Tell whether a spec is a container that may hold more than Python scalars."""
    return isinstance(spec, Node) and (type(spec) is not _Scalars or spec.values is None)


def scalars_of(spec: Spec) -> Sequence[Any] | None:
    """Return the items of a long list or tuple of Python scalars, with no walk."""
    return spec.values if type(spec) is _Scalars else None


def leaf_indices(spec: Spec) -> Iterator[int]:
    if isinstance(spec, int):
        yield spec
    elif is_branch(spec):
        for child in spec.children:
            yield from leaf_indices(child)


def opaque_values(spec: Spec) -> Iterator[Any]:
    """Yield the objects that were not opened, other than Python scalars."""
    if isinstance(spec, Opaque):
        if type(spec.value) not in ATOMS:
            yield spec.value
    elif is_branch(spec):
        for child in spec.children:
            yield from opaque_values(child)


def _detach(spec: Spec) -> None:
    if is_branch(spec):
        spec.make = independent(spec.make, len(spec.children))
        for child in spec.children:
            _detach(child)


def _explain(trail: list[tuple[int, str]]) -> str:
    paths: dict[int, str] = {}
    path = "batch"
    for container, step in trail:
        if container in paths:
            return f"the batch contains itself: {path} is {paths[container]}"
        paths[container] = path
        path += step
    return f"the batch is nested more than {MAX_DEPTH} containers deep, at {path}"
