"""Batches of every kind, and a comparison that misses nothing. Shared with the CUDA tests."""

import collections
import dataclasses
import types
import warnings
from collections.abc import Mapping, MutableMapping

import numpy as np
import torch
from torch.utils import _pytree

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: str = "frozen"


@dataclasses.dataclass
class Derived:
    x: object
    size: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.size = 1


class ReadOnly(Mapping):
    def __init__(self, label, items):
        self.label, self._items = label, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Writable(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Tagged(list):
    tag = None


class Registered:
    def __init__(self, x, label):
        self.x, self.label = x, label


_pytree.register_pytree_node(
    Registered, lambda r: ([r.x], r.label), lambda children, label: Registered(*children, label)
)


class Sentence:
    """Its `.to()` works in place, leaves one tensor behind and reaches into a helper."""

    def __init__(self):
        self.tokens, self.lengths = torch.arange(6), torch.tensor([4, 2])
        self.extra = types.SimpleNamespace(mask=torch.ones(6, dtype=torch.bool))
        self.device = "cpu"

    def to(self, device):
        self.tokens, self.device = self.tokens.to(device), str(device)
        self.extra.mask = self.extra.mask.to(device)
        return self


class Labelled(torch.Tensor):
    pass


def _grid(*shape, dtype=torch.float32):
    return torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)


def _with(value, **attributes):
    vars(value).update(attributes)
    return value


def _read_only(array):
    array.flags.writeable = False
    return array


def _quietly(make):
    def quiet():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # these layouts announce that they are in beta
            return make()

    return quiet


CONTAINERS = {
    "nested": lambda: {"a": [_grid(2), (_grid(3), "text", None)], 1: {"b": 2.5}, "none": []},
    "named tuple": lambda: Pair(_grid(2), [_grid(3)]),
    "C named tuple": lambda: torch.max(_grid(2, 3), dim=1),
    "ordered dict": lambda: collections.OrderedDict(b=_grid(2), a=_grid(1)),
    "default dict": lambda: collections.defaultdict(list, a=_grid(2)),
    "user dict": lambda: collections.UserDict(a=_grid(2)),
    "mapping proxy": lambda: types.MappingProxyType({"a": _grid(2)}),
    "read-only mapping": lambda: ReadOnly("label", {"a": _grid(2)}),
    "writable mapping": lambda: Writable("label", {"a": _grid(2)}),
    "attribute dict": lambda: AttributeDict(a=_grid(2)),
    "list subclass": lambda: _with(Tagged([_grid(2)]), tag="tag"),
    "deque": lambda: collections.deque([_grid(2)], maxlen=3),
    "frozen dataclass": lambda: Frozen(_grid(2)),
    "dataclass": lambda: _with(Derived(_grid(2)), size=7),
    "registered": lambda: Registered(_grid(2), "label"),
}
TENSORS = {
    "empty": lambda: [torch.empty(0, 3), torch.empty(2, 0, dtype=torch.int8)],
    "0-d": lambda: [torch.tensor(1.5), torch.tensor(2.5), torch.tensor(True)],
    "gapped": lambda: [_grid(8, 4)[::2], _grid(400, 400)[:, ::2]],
    "expanded": lambda: [_grid(1, 4).expand(3, 4), _grid(1, 200).expand(200, 200)],
    "transposed": lambda: [_grid(3, 4).T, _grid(200, 300).T],
    "channels last": lambda: [
        _grid(n, 3, 4, 5).contiguous(memory_format=torch.channels_last) for n in (1, 2, 400)
    ],
    "ragged": lambda: [_grid(rows, 4) for rows in (1, 3, 2, 1)] + [_grid(5), _grid(7)],
    "dtypes": lambda: [
        _grid(3, dtype=dtype)
        for dtype in (torch.bfloat16, torch.bool, torch.complex128, torch.uint8, torch.float16)
    ],
    "conjugate": lambda: [(_grid(3) * 1j).conj(), (_grid(1) + 2j).conj().imag],
    "subclass": lambda: _with(_grid(3).as_subclass(Labelled), label="label"),
    "requires grad": lambda: _grid(3).requires_grad_(),
    "sparse": _quietly(lambda: _grid(3, 3).to_sparse()),
    "uncoalesced": _quietly(lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,))),
    "sparse csr": _quietly(lambda: _grid(3, 3).to_sparse_csr()),
    "strided nested": _quietly(lambda: torch.nested.nested_tensor([_grid(2), _grid(3)])),
    "jagged": lambda: torch.nested.nested_tensor([_grid(2), _grid(3)], layout=torch.jagged),
}
ARRAYS = {
    "array": lambda: [np.arange(6.0).reshape(2, 3), np.array(3), np.array([True])],
    "reversed array": lambda: np.arange(6)[::-1],
    "Fortran array": lambda: np.asfortranarray(np.arange(6).reshape(2, 3)),
    "big-endian array": lambda: np.arange(6, dtype=">i4"),
    "read-only array": lambda: _read_only(np.arange(6, dtype=np.ulonglong)),
    "record field": lambda: np.array([(1, 2.0), (3, 4.0)], dtype="i1, f4")["f1"],
}
EVERY_KIND = CONTAINERS | TENSORS | ARRAYS


def assert_same(got, expected, device="cpu"):
    """Compare a delivered batch with what the source gave."""
    if isinstance(expected, np.ndarray) and expected.dtype.kind in "biufc":
        assert str(got.dtype) == f"torch.{expected.dtype.name}"
        assert got.device == torch.device(device)
        assert got.cpu().tolist() == expected.tolist()
        return
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert got.device == torch.device(device)
        _assert_same_tensor(got, expected)
    elif isinstance(expected, Mapping):
        assert list(got) == list(expected)
        for key in expected:
            assert_same(got[key], expected[key], device)
    elif isinstance(expected, list | tuple | collections.deque):
        for got_item, expected_item in zip(got, expected, strict=True):
            assert_same(got_item, expected_item, device)
    elif not isinstance(expected, Frozen | Derived | Registered):
        assert got == expected
    for name in ("x", "a", "name", "size", "label", "tag", "maxlen", "default_factory"):
        if hasattr(expected, name) and not (name in ("size", "name") and torch.is_tensor(got)):
            assert_same(getattr(got, name), getattr(expected, name), device)


def _assert_same_tensor(got, expected):
    for name in ("dtype", "layout", "is_nested", "requires_grad"):
        assert getattr(got, name) == getattr(expected, name)
    if expected.is_nested:
        assert [t.tolist() for t in got.cpu().unbind()] == [t.tolist() for t in expected.unbind()]
        return
    assert got.shape == expected.shape
    assert got.detach().cpu().to_dense().tolist() == expected.detach().to_dense().tolist()
    if expected.layout is torch.strided and expected.numel():
        allowed = (_strides(expected), _strides(expected.clone()))  # gaps may be closed
        assert _strides(got) in allowed


def _strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def random_batches():
    """Return a Hypothesis strategy for nested batches."""
    from hypothesis import strategies as st

    dtypes = [torch.float32, torch.int64, torch.uint8, torch.bool, torch.bfloat16, torch.complex64]

    @st.composite
    def tensors(draw):
        shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 8]), max_size=3))
        shape += draw(st.sampled_from([[]] * 9 + [[2200]]))
        generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
        tensor = torch.randint(0, 99, shape, generator=generator).to(draw(st.sampled_from(dtypes)))
        tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
        return tensor[::2] if shape and draw(st.booleans()) else tensor

    def containers(children):
        return st.one_of(
            st.lists(children, max_size=5),
            st.lists(children, max_size=3).map(tuple),
            st.dictionaries(st.text("abc", max_size=2), children, max_size=4),
            st.builds(Pair, children, children),
            st.builds(Frozen, children),
        )

    others = st.one_of(st.none(), st.text(max_size=3), st.integers())
    return st.recursive(st.one_of(tensors(), tensors(), others), containers, max_leaves=12)
