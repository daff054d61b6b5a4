"""The length of a reference's longest sum, by which the tolerance grows."""

import pytest
import torch
import torch.nn.functional as F

from evaluator.facts import Cost
from evaluator.judge.cost import Meter

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("work", "length"),
    [
        (lambda x: x.mean(), 2 * 3 * 40 * 8),
        (lambda x: x.sum((0, 2)), 80),
        (lambda x: x @ x.mT, 8),
        (lambda x: x.softmax(2), 40),
        (lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, False), 40),  # as on a GPU
        (lambda x: F.cross_entropy(x.view(240, 8), x.new_zeros(240, dtype=torch.long)), 240),
    ],
    ids=["mean", "sum", "product", "softmax", "attention", "cross entropy"],
)
def test_longest_sum(work, length):
    x, cost = torch.empty(2, 3, 40, 8, device="meta"), Cost()
    with Meter(cost):
        work(x)
    assert cost.longest_sum == length
