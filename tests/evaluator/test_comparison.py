"""Seeded properties of the comparison."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from evaluator.judge.timing import median_interval
from evaluator.numerics import tensors
from evaluator.numerics.comparison import Size, errors, further_than, locate

seeded = settings(derandomize=True, deadline=None, database=None)
FINITE = st.floats(-(2.0**100), 2.0**100, width=32)
ANY = st.one_of(FINITE, st.sampled_from([math.nan, math.inf, -math.inf]))


@pytest.fixture(autouse=True, scope="module")
def tiny_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "_PIECE", 7)
        yield


@seeded
@given(st.lists(ANY, min_size=1, max_size=40))
def test_anything_equals_itself(values):
    assert Size(0, 0).admits(errors(torch.tensor(values), torch.tensor(values)))


@seeded
@given(st.lists(st.tuples(FINITE, FINITE), min_size=1, max_size=40))
def test_pieces_give_the_whole_tensors_errors(pairs):
    got, truth = torch.tensor(pairs).T
    difference = (got.double() - truth.double()).abs()
    found = errors(got, truth)
    assert found.largest == pytest.approx(float(difference.max()), rel=1e-6)
    assert found.rms == pytest.approx(float(difference.square().mean().sqrt()), rel=1e-6)


@seeded
@given(st.lists(ANY, min_size=1, max_size=40), st.integers(0, 39), ANY)
def test_a_misplaced_infinity_or_nan_fails_every_limit(values, position, other):
    position %= len(values)
    if repr(other) == repr(values[position]) or (math.isfinite(other) and math.isfinite(values[position])):
        other = math.nan if math.isinf(values[position]) else math.inf
    truth = torch.tensor(values)
    got = truth.index_fill(0, torch.tensor(position), other)
    assert not Size(math.inf, math.inf).admits(errors(got, truth))
    wrong = further_than(got, truth, math.inf)
    assert wrong.nonzero().flatten().tolist() == [position]
    assert Size(0, 0).admits(errors(got, truth, ignored=wrong))


@seeded
@given(st.integers(-(2**62), 2**62))
def test_integers_must_be_equal(value):
    assert not Size(math.inf, math.inf).admits(errors(torch.tensor([value + 1]), torch.tensor([value])))


@seeded
@given(st.lists(st.integers(2, 6), min_size=2, max_size=4), st.data())
def test_one_wrong_slice_is_located(shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    index = data.draw(st.integers(0, shape[dim] - 2))
    wrong = torch.zeros(shape, dtype=torch.bool).index_fill(dim, torch.tensor(index), True)
    assert locate(wrong).endswith(f"only at index {index} of dimension {dim}")


@seeded
@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=120))
def test_the_interval_holds_the_median(values):
    median, low, high = median_interval(values)
    assert min(values) <= low <= median <= high <= max(values)
