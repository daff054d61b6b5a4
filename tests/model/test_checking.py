"""How the whole model is copied, checked and timed."""

import copy
import logging
import pickle
import random
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from small_networks import Block, Custom
from torch import nn

from agent.model.checking import Truth
from agent.model.progress import Progress
from agent.model.sharing import sharing_weights
from agent.model.subject import Subject
from agent.model.timings import Variant, is_faster, time_variants

X = torch.randn(4, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_the_whole_models_check_passes_the_model_and_fails_a_small_fault(training, dtype):
    model = nn.Sequential(Block(4), nn.Dropout(), Block(4)).train(training).to(dtype)
    subject = Subject(model, torch.randn(4, 4, 8, 8, dtype=dtype))
    with subject.at_work():
        truth = Truth(subject)
        assert truth.objection(Variant(subject.copy())) == ""
        (faulty := subject.copy())[2].norm.eps = 1e-3 if dtype == torch.float32 else 1.0
        assert "not correct" in truth.objection(Variant(faulty))
        (stale := subject.copy())[0].norm.momentum = 0.0
        assert bool(truth.objection(Variant(stale))) == training


class Cache:
    __slots__ = ("length", "rows")

    def __init__(self):
        self.length, self.rows = 0, []


def stateful(self, x, cache):
    """It changes every kind of state, and fails once any of it has moved on."""
    assert (cache.length, len(cache.rows), self.state.calls, float(self.total), len(self.log)) == (0, 0, 0, 0, 0)
    cache.length += 1
    cache.rows.append(y := self.linear(x.relu_()))
    self.state.calls += 1
    self.total += 1
    self.log.append(y)
    self.linear.bias.data.clamp_(max=0)
    return y


@pytest.mark.parametrize("as_function", [False, True])
def test_every_trial_starts_from_the_callers_state_and_leaves_it_alone(as_function):
    held = {"state": SimpleNamespace(calls=0), "total": torch.zeros(()), "log": [], "lock": threading.Lock(), "logger": logging.getLogger()}  # fmt: skip
    model, x, cache = Custom(stateful, **held), X.clone(), Cache()
    bias = model.linear.bias.clone()
    subject = Subject((lambda x, cache: model(x, cache)) if as_function else model, (x, cache))
    with subject.at_work():
        variant = Variant(subject.copy())
        assert Truth(subject).objection(variant) == ""
        assert len(time_variants(subject, {"eager": variant}, seconds=0)["eager"]) == 9
    assert (cache.length, cache.rows, model.state.calls, float(model.total), model.log) == (0, [], 0, 0, [])
    assert torch.equal(x, X)
    assert torch.equal(model.linear.bias, bias)


def test_converting_the_result_leaves_the_original_alone_and_converting_the_original_takes_both():
    def types(module):
        return {tensor.dtype for tensor in module.state_dict().values() if tensor.is_floating_point()}

    model = nn.Sequential(Block(4), Block(4)).eval()
    model[1].conv.weight = model[0].conv.weight
    converted, following = sharing_weights(model).double(), sharing_weights(model).cpu().float()
    assert (types(model), types(converted)) == ({torch.float32}, {torch.float64})
    assert converted[1].conv.weight is converted[0].conv.weight
    assert following[0].conv.weight is model[0].conv.weight
    assert types(pickle.loads(pickle.dumps(following)).half()) == types(copy.deepcopy(following).half()) == {torch.half}
    assert types(model.bfloat16()) == types(following) == {torch.bfloat16}


def noisy(milliseconds, noise, seed):
    draw = random.Random(seed)
    return [milliseconds * draw.lognormvariate(0, noise) for _ in range(30)]


def test_a_gain_must_be_beyond_the_noise_and_half_a_percent():
    assert is_faster(noisy(9.8, 0.005, 0), noisy(10, 0.005, 1))
    assert not is_faster(noisy(10, 0.005, 1), noisy(9.8, 0.005, 0))
    assert not is_faster(noisy(9.8, 0.3, 0), noisy(10, 0.3, 1))
    assert not is_faster(noisy(9.97, 0, 0), noisy(10, 0, 1))
    assert sum(is_faster(noisy(10, 0.1, seed), noisy(10, 0.1, -1 - seed - 200)) for seed in range(200)) <= 10
    drift = noisy(1, 0.5, 2)  # a busy host slows both sides of a round alike
    assert is_faster([9.8 * each for each in drift], [10 * each for each in drift])


def test_timed_calls_tell_a_slow_model_from_a_fast_one():
    subject = Subject(nn.Identity(), X)
    slow = Custom(lambda self, x: time.sleep(0.02) or x)
    times = time_variants(subject, {"fast": Variant(nn.Identity()), "slow": Variant(slow)}, seconds=0.6)
    assert (is_faster(times["fast"], times["slow"]), is_faster(times["slow"], times["fast"])) == (True, False)


def test_progress_gives_the_time_left():
    lines = []
    unlimited, limited = Progress(lines.append, None), Progress(lines.append, 3)
    for expected in (None, 70, 500):
        for progress in (unlimited, limited):
            if expected:
                progress.expect(expected)
            progress.say("Go")
    assert [line[5:] for line in lines] == ["] Go", ", at most 3:00 left] Go", *[", about 1:10 left] Go"] * 2, ", about 8:20 left] Go", ", at most 3:00 left] Go"]  # fmt: skip
