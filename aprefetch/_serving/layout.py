"""Learn from a lone request's result which parts follow the batch, and cut later results so.

A layout holds hashes and no value, so nothing of that request stays. An error names a place by keys
that the layout has too, and never says what is there, since every caller in the batch gets it.
"""

import datetime
import enum
import gc
import numbers
import pickle
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._batch.reachable import ATOMS, reachable
from .._batch.tree import Flat, Node, Opaque, Spec, build, scalars_of
from .replies import REMEDY, Misfit, hides_tensors, own_copy, rows_of_array, rows_of_tensor

_MOST_FORMS, _MOST_STEPS = 512, 8  # remembered; kinds of step for each form
_VALUES = (numbers.Number, np.bool_, enum.Enum, datetime.date, datetime.timedelta, torch.Size)


class Role(enum.Enum):
    """What a place in the result is."""

    ROWS = "a tensor or array with a row for each request"
    ITEMS = "a list with an item for each request"
    PARTS = "a container with the same keys or length"
    NUMBER = "a number"
    TEXT = "a string"
    OBJECT = "the same object"


class Place(NamedTuple):
    """One place in a layout."""

    role: Role
    mark: int = 0  # a hash of the keys or the value; for rows, a bit for each dimension of 1
    parts: tuple["Place", ...] = ()


class Layouts:
    """One model's layouts, by the form of request."""

    def __init__(self, *, same_shapes: bool) -> None:
        """With `same_shapes`, all requests of one form have them."""
        self._same_shapes = same_shapes
        self._learnt = OrderedDict[int, dict[int, Place]]()  # by the kind of a generator's step
        self._refused = OrderedDict[int, str]()
        self._unproved: set[int] = set()

    def knows(self, form: Hashable) -> bool:
        return hash(form) in self._learnt and hash(form) not in self._unproved

    def cut(self, form: Hashable, result: Flat, samples: list[Any], *, is_step: bool) -> list[Any]:
        key = hash(form)
        if key in self._refused:
            self._refused.move_to_end(key)
            raise Misfit(self._refused[key])
        cutter, kind = _Cutter(result, samples, self._same_shapes), 0
        if is_step and isinstance(result.spec, Node) and result.spec.keys is not None:
            kind = _mark_of(result.spec)
        try:
            place = self._learnt.get(key, {}).get(kind)
            if len(samples) == 1 and (place is None or key in self._unproved):
                place = self._learn(key, kind, cutter)
            if place is None:
                cutter.refuse("result", "has other keys than any step of a lone request's")
            self._learnt.move_to_end(key)
            return cutter.cut(result.spec, place, "result")
        except Misfit as error:
            self._refused[key] = str(error)
            if len(self._refused) > _MOST_FORMS:
                self._refused.popitem(last=False)
            raise

    def _learn(self, key: int, kind: int, cutter: "_Cutter") -> Place:
        place = cutter.learn()
        places = self._learnt.setdefault(key, {})
        if len(places) < _MOST_STEPS:
            places[kind] = place
        (self._unproved.add if cutter.echoes else self._unproved.discard)(key)
        if len(self._learnt) > _MOST_FORMS:
            self._unproved.discard(self._learnt.popitem(last=False)[0])
        return place


class _Cutter:
    """Walks one result."""

    def __init__(self, result: Flat, samples: list[Any], same_shapes: bool) -> None:
        self.echoes = False  # what would go to all repeats the lone request, so it shows nothing
        self._result, self._samples, self._same_shapes = result, samples, same_shapes
        self._rows, self._found_rows = len(samples), False
        self._asked: set[Any] = set()
        self._pieces: dict[int, list[Any]] = {}

    def learn(self) -> Place:
        self._asked = set(_atoms_in(self._samples[0]))
        place = self._learn(self._result.spec, "result")
        if not self._found_rows:
            if isinstance(whole := self._result.rebuild(self._result.leaves), list):
                self._check_rows(len(whole), "result")
            kind = type(whole).__name__
            self.refuse(f"the result, a {kind},", "has no tensor or list with rows")
        return place

    def cut(self, spec: Spec, place: Place, path: str) -> list[Any]:
        role, value = place.role, self._value(spec)
        if role is Role.ROWS and _is_array(value):
            return self._cut_rows(spec, value, place, path)
        if role is Role.ITEMS and isinstance(spec, Node) and _may_be_items(spec, path):
            items = list(build(spec, self._result.leaves))
            self._check_rows(len(items), path)
            if not ATOMS.issuperset(map(type, items)) and hides_tensors(items):
                self.refuse(path, "has an object that hides tensors")
            return list(map(own_copy, items))
        if role is Role.PARTS and isinstance(spec, Node) and _mark_of(spec) == place.mark:
            parts = dict(zip(_order_of(spec), place.parts, strict=True))
            columns = [
                self.cut(x, parts[n], path + spec.step(n)) for n, x in enumerate(spec.children)
            ]
            return [spec.build([column[row] for column in columns]) for row in range(self._rows)]
        if isinstance(spec, Node) or _is_array(value) or self._role(value, path) is not role:
            self.refuse(path, f"is not {role.value}, as it was for a lone request")
        if role is Role.OBJECT and _fingerprint(value) != place.mark:
            self.refuse(path, f"is a {type(value).__name__} that changes from batch to batch")
        if role is Role.TEXT and self._rows > 1 and hash(value) != place.mark:
            asked = [set(_atoms_in(sample)) for sample in self._samples]
            if _repeats(value, set.union(*asked) - set.intersection(*asked)):
                self.refuse(path, "is one string for all, and repeats some request's")
        return [own_copy(value) for _ in range(self._rows)]

    def refuse(self, path: str, why: str) -> NoReturn:
        raise Misfit(f"{path} {why}; {REMEDY}")

    def _learn(self, spec: Spec, path: str) -> Place:
        if _is_array(value := self._value(spec)):
            self._check_rows(_length_of(value), path)
            self._found_rows = True
            return Place(Role.ROWS, _dimensions_of(value, 1))
        if not isinstance(spec, Node):
            role = self._role(value, path)
            self.echoes |= any(_repeats(each, self._asked) for each in _atoms_in(value))
            return Place(
                role,
                _fingerprint(value) if role is Role.OBJECT else hash(value) * (role is Role.TEXT),
            )
        if _may_be_items(spec, path) and len(spec.children) == 1:
            self._found_rows = True
            return Place(Role.ITEMS)
        self.echoes |= any(key == 0 or key in self._asked for key in spec.keys or ())
        parts = (self._learn(spec.children[n], path + spec.step(n)) for n in _order_of(spec))
        return Place(Role.PARTS, _mark_of(spec), tuple(parts))

    def _value(self, spec: Spec) -> Any:
        if isinstance(spec, Node):  # a TensorDict has rows of its own
            has_rows = spec.moves_itself and hasattr(spec.kind, "batch_dims")
            whole = build(spec, self._result.leaves) if has_rows else None
            return whole if whole is not None and whole.batch_dims else None
        return self._result.leaves[spec] if isinstance(spec, int) else spec.value

    def _role(self, value: Any, path: str) -> Role:
        if isinstance(value, str | bytes):
            return Role.TEXT
        if isinstance(value, (*_VALUES, Tensor)):
            return Role.NUMBER
        if value is not None and hides_tensors(value):
            self.refuse(path, f"is a {type(value).__name__}, which hides tensors")
        return Role.OBJECT

    def _cut_rows(self, spec: Spec, value: Any, place: Place, path: str) -> list[Any]:
        self._check_rows(_length_of(value), path)
        if (
            self._same_shapes
            and self._rows > 1
            and place.mark
            and place.mark & _dimensions_of(value, self._rows)
        ):
            self.refuse(path, "follows the batch in two dimensions")
        if not isinstance(spec, int):
            return rows_of_array(value)
        if spec not in self._pieces:
            self._pieces[spec] = rows_of_tensor(value, path)
        return self._pieces[spec]

    def _check_rows(self, found: int, path: str) -> None:
        if found != self._rows:
            self.refuse(path, f"has {found} rows, but the batch had {self._rows} requests")


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return hasattr(type(value), "batch_dims")


def _length_of(value: Any) -> int:
    return value.size(0) if isinstance(value, Tensor) else len(value)


def _dimensions_of(value: Any, size: int) -> int:
    shape = () if getattr(value, "is_nested", False) else value.shape[1:]
    return sum(1 << number for number, each in enumerate(shape) if each == size)


def _may_be_items(node: Node, path: str) -> bool:
    """The default collate gives strings in tuples. Models give their outputs in them."""
    if node.keys is not None:
        return False
    if not issubclass(node.kind, tuple):
        return hasattr(node.kind, "__iter__")
    is_plain = scalars_of(node) is not None or all(type(x) is Opaque for x in node.children)
    return path != "result" and is_plain


def _mark_of(node: Node) -> int:
    return hash((node.kind, len(node.children) if node.keys is None else frozenset(node.keys)))


def _order_of(node: Node) -> list[int]:
    keys, places = node.keys, range(len(node.children))
    return list(places) if keys is None else sorted(places, key=lambda place: hash(keys[place]))


def _fingerprint(value: Any) -> int:
    try:
        return hash(pickle.dumps(value))
    except Exception:
        return hash((type(value), frozenset(_atoms_in(value))))


def _atoms_in(value: Any) -> Iterator[Any]:
    """Yield the strings and single numbers in a value, other than the keys of its dicts."""
    for holder in reachable([value], but=(enum.Enum,)):
        if isinstance(holder, Tensor | np.ndarray | np.generic):
            is_single = not holder.shape and getattr(holder, "is_cpu", True)
            yield from [holder.item()] if is_single else ()
        elif not isinstance(holder, enum.Enum):
            parts = holder.values() if isinstance(holder, dict) else gc.get_referents(holder)
            yield from (part for part in parts if type(part) in ATOMS and part is not None)


def _repeats(value: Any, asked: set[Any]) -> bool:
    """Anyone may well use 0, 1 or a few letters."""
    if not isinstance(value, str | bytes):
        return value in asked and value not in (0, 1)
    text: Any = value
    texts = (each for each in asked if type(each) is type(value) and each)
    return any(each == value or (len(each) > 3 and each in text) for each in texts)
