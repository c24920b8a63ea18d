"""`mode="split"` decides once what each place in a batch is."""

from types import SimpleNamespace

import pytest
import torch

from aprefetch import fan_out


def halves(*extras, rows=(4,)):
    batches = [{"x": torch.arange(n), "extra": x} for n, x in zip(rows, extras, strict=True)]
    rounds = fan_out(batches, ["cpu"] * 2, mode="split").lockstep()
    return [[part["extra"] for part in each] for each in rounds]


@pytest.mark.parametrize(
    "items",
    [list("abcd"), [[1, 2, 3, 4], [5], [6], [7]], [{"n": n} for n in range(4)]],
)
def test_a_list_with_an_item_for_each_row_is_cut(items):
    assert halves(items) == [[items[:2], items[2:]]]


def test_ragged_tensors_are_items():
    ((left, right),) = halves([torch.ones(n) for n in (4, 1, 2, 3)])
    assert [len(each) for each in left + right] == [4, 1, 2, 3]


def test_a_later_length_that_happens_to_match_changes_nothing():
    names = ["cat", "dog"]
    assert halves(names, names, rows=(4, 2)) == [[names, names]] * 2
    with pytest.raises(ValueError, match=r"batch\['extra'\] has 3 rows"):
        halves(list("abcd"), list("abc"), rows=(4, 4))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([torch.ones(4)] * 4, "either could be"),
        ([list("abcd")] * 4, "either could be"),
        (SimpleNamespace(y=torch.ones(4)), "cannot be cut"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(extra, message):
    with pytest.raises(ValueError, match=message):
        halves(extra)
