"""Slices, expanded tensors and shared storage."""

import pytest
import torch

from evaluator.numerics.layout import map_keeping_layout, overlap, shares_storage

VIEWS = {
    "packed": lambda base: base.chunk(3, 1),
    "overlapping": lambda base: [base[:, 1:], base[:, :-1]],
    "expanded": lambda base: [base[2].expand(4, 6), base],
    "windows": lambda base: [base.unfold(1, 3, 1)],
    "the same tensor twice": lambda base: [base, base],
}


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_new_values_keep_the_layout(name, separate):
    views = list(VIEWS[name](torch.arange(24.0).view(4, 6)))
    changed = map_keeping_layout(lambda tensor: tensor.double() + 1, views, separate)
    for old, new in zip(views, changed, strict=True):
        assert (new.stride(), new.storage_offset()) == (old.stride(), old.storage_offset())
        assert torch.equal(new, old.double() + 1)
    assert shares_storage(changed) == (len(views) > 1 and not separate)


def test_overlap_goes_by_bytes():
    base = torch.zeros(4, 6)
    assert not overlap(base[:, :3], base[:, 3:])
    assert not overlap(base[:2], base[2:])
    assert overlap(base[:, :4], base[:, 3:])
    assert overlap(base[:, 1], base.view(torch.uint8)[3, 7:8])
