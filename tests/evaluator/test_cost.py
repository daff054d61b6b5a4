"""What a reference costs: its longest sum, by which the tolerance grows, and the bytes that set its floor."""

import pytest
import torch
import torch.nn.functional as F
from sources import CPU, Task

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


@pytest.mark.parametrize(
    ("work", "values"),
    [
        (lambda table, rows: F.embedding(rows, table), 2 * 8 + 6),
        (lambda table, rows: table[rows], 2 * 8 + 6),
        (lambda table, rows: table.index_select(0, rows), 2 * 8 + 6),
        (lambda table, rows: table[:10] * table[20:30] + table[:10], 160),
        (lambda table, rows: table[:1].expand(500, 8) + torch.zeros_like(table), 8),
        (lambda table, rows: table.relu() + table, 4000),
        (lambda table, rows: F.conv1d(table.view(1, 1, -1), torch.ones(1, 1, 1), stride=4), 1000),
    ],
    ids=["embedding", "index", "index_select", "slices", "a broadcast", "read twice", "a wide stride"],
)
def test_a_floor_counts_only_the_bytes_that_are_read(work, values):
    table, rows, cost = torch.ones(500, 8), torch.tensor([3, 7, 3]), Cost()
    with Meter(cost):
        work(table, rows)
    assert cost.read_bytes == 4 * values


def test_neither_a_whole_table_nor_removable_arithmetic_raises_the_floor(evaluator):
    lookup = Task("return self.table(x)", "torch.randint(100_000, (64,))", "self.table = nn.Embedding(100_000, 64)")
    assert evaluator.describe(lookup.problem, CPU).cost.read_bytes <= 64 * (64 * 4 + 8)
    summed = Task("return (x @ y).sum(1)", "torch.randn(256, 256), torch.randn(256, 256)", arguments="x, y")
    described = evaluator.describe(summed.problem, CPU)
    assert described.compute_floor_ms > 0 and described.floor_ms == described.memory_floor_ms
