"""No part of an output hides the errors in the rest."""

import pytest
import torch

from evaluator.numerics import tensors
from evaluator.numerics.tolerance import FP32_FLOOR, Tolerance

ROWS, COLUMNS = torch.arange(64)[:, None], torch.arange(48)
CHANCE = torch.rand(64, 48, generator=torch.Generator().manual_seed(1))

# name: (where the large values are, what makes them large)
OUTPUTS = {
    "one huge entry": ((ROWS == 3) & (COLUMNS == 5), lambda y: torch.full_like(y, 1e30)),
    "the lowest number as a fill": (CHANCE < 0.3, lambda y: torch.full_like(y, torch.finfo(torch.bfloat16).min)),
    "nearly all filled": (CHANCE < 0.97, lambda y: torch.full_like(y, -1e9)),
    "an added causal mask": (ROWS < COLUMNS * 4, lambda y: y - 1e4),
    "one large row": ((ROWS == 7) & (COLUMNS >= 0), lambda y: y * 1e7),
    "one small column": ((ROWS >= 0) & (COLUMNS != 7), lambda y: y * 1e4),
    "half of the rows large": ((ROWS < 32) & (COLUMNS >= 0), lambda y: y * 1e5),
    "scattered large values": (CHANCE < 0.7, lambda y: y * 1e9),
}


def product(dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in [(64, 40), (40, 48)]]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.003), (torch.bfloat16, 0.5)])
@pytest.mark.parametrize("name", OUTPUTS)
def test_large_values_hide_no_error_in_the_small_ones(name, dtype, error):
    large, enlarge = OUTPUTS[name]
    a, b = product(dtype)

    def output(y):
        return torch.where(large, enlarge(y), y)

    tolerance = Tolerance.measure(output(a.double() @ b.double()), [output(a @ b)], FP32_FLOOR)
    assert tolerance.objection(output(a.flip(1).float() @ b.flip(0).float()).to(dtype)) == ""
    wrong = torch.where(large, output(a @ b), a @ b * (1 + error))
    assert "relative to the values around it" in tolerance.objection(wrong)


def test_the_end_of_a_flat_output_counts():
    a, b = product(torch.float32)
    factor = torch.where(torch.arange(64 * 48) < 3000, 1e4, 1)
    right = (a @ b).flatten() * factor
    tolerance = Tolerance.measure((a.double() @ b.double()).flatten() * factor, [right], FP32_FLOOR)
    assert "the tail of the tensor" in tolerance.objection(torch.where(factor > 1, right, right + 0.1))


def test_each_of_a_few_statistics_counts():
    truth = torch.tensor([3.1e9, 1.7e8, 0.42], dtype=torch.float64)
    tolerance = Tolerance.measure(truth, [truth.float()], FP32_FLOOR)
    assert "At [2]" in tolerance.objection(torch.tensor([3.1e9, 1.7e8, 0.43]))


def test_small_blocks_give_the_same_errors(monkeypatch):
    truth = (torch.matmul(*product(torch.float64)) * 2.0**COLUMNS).view(4, 16, 48)
    tolerance = Tolerance.measure(truth, [truth.float()], FP32_FLOOR)
    whole = tolerance.errors(truth.bfloat16())
    monkeypatch.setattr(tensors, "_PIECE", 20)
    assert tolerance.errors(truth.bfloat16()).local.rms == pytest.approx(whole.local.rms)


@pytest.mark.parametrize("values", [[], 3.0, [0.0, 0.0], [1, 2], [True], [1j, 2], [torch.nan, -torch.inf]])
def test_any_tensor_is_within_its_own_tolerance(values):
    truth = torch.tensor(values)
    tolerance = Tolerance.measure(truth, [truth], FP32_FLOOR)
    assert tolerance.objection(truth) == ""
    assert "shape" in tolerance.objection(truth[None])
