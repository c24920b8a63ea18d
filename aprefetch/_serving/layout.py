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
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._batch.reachable import ATOMS, reachable
from .._batch.tree import Flat, Node, Opaque, Spec, build, leaf_indices, scalars_of
from .replies import REMEDY, Misfit, hides_tensors, own_copy, rows_of_array, rows_of_tensor

_MOST_FORMS, _MOST_STEPS = 256, 8  # remembered; kinds of step for each form
_MOST_TRIES = 4  # lone requests that may be spent on what the first has left open
_EARLIER = f"an earlier result for this form of request could not be shared out; {REMEDY}"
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
    mark: int = 0  # a hash of the keys or the value
    parts: tuple["Place", ...] = ()
    extras: int = 0  # a hash of a container's other attributes


_ROWS, _ITEMS = Place(Role.ROWS), Place(Role.ITEMS)


class _Doubt(Misfit):
    """This batch fails, but a later result may show that the form is sound."""


@dataclass(slots=True)
class _Learnt:
    """What is known of the results for one form of request."""

    places: tuple[tuple[int, Place], ...] = ()  # each with its kind of a generator's step
    # By the hash of a path, a bit for each later dimension that has always had the batch's size.
    suspects: dict[int, int] = field(default_factory=dict)
    refusal: str = ""
    tries: int = 0
    echoes: bool = False  # what would go to all repeats the lone request, so it shows nothing
    is_whole: bool = False  # a lone request has been seen to its end
    may_pad: bool = False


class Layouts:
    """One model's layouts, by the form of request."""

    def __init__(self, *, same_shapes: bool) -> None:
        """With `same_shapes`, all requests of one form have them."""
        self._same_shapes = same_shapes
        self._learnt = OrderedDict[int, _Learnt]()

    def knows(self, form: Hashable) -> bool:
        if (layout := self._learnt.get(hash(form))) is None or layout.refusal or layout.echoes:
            return False
        is_clear = layout.is_whole and not (layout.may_pad and any(layout.suspects.values()))
        return is_clear or layout.tries >= _MOST_TRIES

    def saw_last_step(self, form: Hashable) -> None:
        if (layout := self._learnt.get(hash(form))) is not None:
            layout.is_whole = True

    def cut(
        self, form: Hashable, result: Flat, samples: list[Any], *, is_step: bool, is_first: bool
    ) -> list[Any]:
        layout, is_lone = self._layout_of(hash(form), is_first), len(samples) == 1
        cutter, kind = _Cutter(result, samples, layout), 0
        if layout.refusal:
            if is_lone and layout.refusal is _EARLIER:
                cutter.learn()  # whose error may name this caller's own keys
            raise Misfit(layout.refusal)
        layout.tries += is_lone and is_first
        layout.is_whole |= not is_step
        if is_step and isinstance(result.spec, Node) and result.spec.keys is not None:
            kind = _mark_of(result.spec)
        if (known := dict(layout.places).get(kind)) is None and not is_lone:
            layout.tries, layout.is_whole = 0, False
            raise _Doubt(f"result has other keys than any step of a lone request's; {REMEDY}")
        try:
            if (place := known) is None:
                place = cutter.learn()
                layout.places = (*layout.places, (kind, place))[:_MOST_STEPS]
                layout.may_pad = not self._same_shapes or cutter.has_text()
            return cutter.cut(result.spec, place, "result")
        except _Doubt:
            raise
        except Misfit as error:  # keys that only one request has shown may be its data
            is_new = known is None or (is_lone and layout.tries == 1)
            layout.refusal = _EARLIER if is_new else str(error)
            raise

    def _layout_of(self, key: int, is_first: bool) -> _Learnt:
        layout = self._learnt.pop(key, None)
        if layout is None or (is_first and layout.echoes and not layout.refusal):
            layout = _Learnt()
        self._learnt[key] = layout
        if len(self._learnt) > _MOST_FORMS:
            self._learnt.popitem(last=False)
        return layout


class _Cutter:
    """Walks one result."""

    def __init__(self, result: Flat, samples: list[Any], layout: _Learnt) -> None:
        self._result, self._samples, self._layout = result, samples, layout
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

    def has_text(self) -> bool:
        """The model may cut it into tokens, and pad them."""
        return any(isinstance(each, str | bytes) for each in self._asked)

    def cut(self, spec: Spec, place: Place, path: str) -> list[Any]:
        role, value = place.role, self._value(spec)
        if role is Role.ROWS and _is_array(value):
            return self._cut_rows(spec, value, path)
        if role is Role.ITEMS and isinstance(spec, Node) and _may_be_items(spec, path):
            items = list(build(spec, self._result.leaves))
            self._check_rows(len(items), path)
            if not ATOMS.issuperset(map(type, items)) and hides_tensors(items):
                self.refuse(path, "has an object that hides tensors")
            return list(map(own_copy, items))
        if role is Role.PARTS and isinstance(spec, Node) and _mark_of(spec) == place.mark:
            if _fingerprint(self._extras(spec, path)) != place.extras:
                self.refuse(path, "has an attribute that changes from batch to batch")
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
            if ones := _dimensions_of(value, 1):
                self._layout.suspects.setdefault(hash(path), ones)
            return _ROWS
        if not isinstance(spec, Node):
            role = self._role(value, path)
            self._listen_for_echo(value)
            return Place(
                role,
                _fingerprint(value) if role is Role.OBJECT else hash(value) * (role is Role.TEXT),
            )
        if _may_be_items(spec, path) and len(spec.children) == 1:
            self._found_rows = True
            return _ITEMS
        keys = list(spec.keys or ())
        self._layout.echoes |= keys == [0] or not self._asked.isdisjoint(keys)
        self._listen_for_echo(extras := self._extras(spec, path))
        parts = (self._learn(spec.children[n], path + spec.step(n)) for n in _order_of(spec))
        return Place(Role.PARTS, _mark_of(spec), tuple(parts), _fingerprint(extras))

    def _listen_for_echo(self, value: Any) -> None:
        self._layout.echoes |= any(_repeats(each, self._asked) for each in _atoms_in(value))

    def _extras(self, node: Node, path: str) -> dict[str, Any] | None:
        """Return the attributes, other than its parts, that every copy of a container shares."""
        if node.by_attribute or node.kind in (dict, list, tuple):
            return None
        # New objects, since an attribute may be the very tensor that is also a part.
        leaves: Any = {n: self._result.leaves[n].detach() for n in leaf_indices(node)}
        parts = [build(child, leaves) for child in node.children]
        one, other = (getattr(node.build(parts), "__dict__", {}) for _ in range(2))
        own = set(map(id, parts))
        extras = {k: x for k, x in one.items() if x is other.get(k) and id(x) not in own}
        if any(isinstance(part, Tensor | np.ndarray) for part in reachable(extras)):
            self.refuse(path, f"is a {node.kind.__name__}, which hides tensors in an attribute")
        return extras or None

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

    def _cut_rows(self, spec: Spec, value: Any, path: str) -> list[Any]:
        self._check_rows(_length_of(value), path)
        if (suspects := self._layout.suspects) and suspects.get(key := hash(path)):
            suspects[key] &= _dimensions_of(value, self._rows)
            if suspects[key] and self._rows > 1:
                raise _Doubt(f"{path} follows the batch in two dimensions; {REMEDY}")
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
    if value is None:
        return 0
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
    text: Any = value.lower()
    if isinstance(value, str):  # in which a number may be written out
        asked = {str(x) if type(x) is int and x > 999 else x for x in asked}
    texts = (each.lower() for each in asked if isinstance(each, type(text)) and each)
    return any(each == text or (len(each) > 3 and each in text) for each in texts)
