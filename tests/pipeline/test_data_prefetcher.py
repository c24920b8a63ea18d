"""`Normalize` and `DataPrefetcher`."""

import pytest
import torch

from aprefetch import DataPrefetcher, Normalize, stream

from ..batches import Pair

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGES = torch.arange(2 * 3 * 8 * 8).remainder(256).view(2, 3, 8, 8).to(torch.uint8)
EXPECTED = (IMAGES / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("images", [IMAGES, IMAGES / 255])
def test_bytes_and_floats_are_normalised_alike(images, dtype):
    original = images.clone()
    transform = Normalize(MEAN, STD, dtype=dtype, channels_last=True)
    ((got, label),) = stream([(images, "label")], "cpu", transform=transform, snapshot=False)
    torch.testing.assert_close(got, EXPECTED.to(dtype))
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert label == "label"
    assert torch.equal(images, original)


def test_the_key_may_be_a_name_and_the_batch_a_bare_tensor():
    batch = {"image": IMAGES, "same": IMAGES}
    got = Normalize(MEAN, STD, key="image")(batch)
    torch.testing.assert_close(got, {"image": EXPECTED, "same": IMAGES})
    assert batch["image"] is IMAGES
    torch.testing.assert_close(Normalize(MEAN, STD, key="y")(Pair(0, IMAGES)).y, EXPECTED)
    torch.testing.assert_close(
        Normalize(0.5, 0.5)(torch.tensor([0.0, 1.0])), torch.tensor([-1.0, 1])
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Normalize(MEAN, (1, 1)), ValueError, "mean has 3 channels but std has 2"),
        (lambda: Normalize(0, 0), ValueError, "std must be above 0"),
        (lambda: Normalize("a", 1), TypeError, "mean"),
        (lambda: Normalize(0, 1, dtype=torch.uint8), TypeError, "dtype"),
        (lambda: Normalize(MEAN, STD)(IMAGES.permute(0, 2, 3, 1)), ValueError, r"\(2, 8, 8, 3\)"),
        (lambda: Normalize(0, 1)({"x": IMAGES}), ValueError, r"batch\[0\].* has \['x'\]"),
        (lambda: Normalize(0, 1)(["text"]), TypeError, "not a tensor"),
        (lambda: Normalize(0, 1, channels_last=True)(IMAGES[0]), ValueError, "4 dimensions"),
    ],
)
def test_normalize_names_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("batches", "at_end"),
    [
        ([(1, 2), (3, 4)], (None, None)),
        ([[1, 2, 3]], (None, None, None)),
        ([], (None, None)),
        ([{"x": 1}], None),
    ],
)
def test_data_prefetcher_ends_with_nones(batches, at_end):
    prefetcher = DataPrefetcher(batches, "cpu", depth=2)
    assert [prefetcher.next() for _ in batches] == batches
    assert prefetcher.next() == prefetcher.next() == at_end
