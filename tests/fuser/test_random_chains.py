"""Seeded random chains and shapes against eager mode. Without a GPU, Triton's interpreter runs the GPU templates."""

import os
import random

import pytest
import torch
from fuser_harness import check, load
from sources import problem_text

from agent.fuser.ir.graph import Declined

SEEDS = range(int(os.environ.get("FUSEWRIGHT_TEST_CHAINS", 30)))
POINTWISE = [
    *("torch.relu(x)", "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "F.mish(x)", "torch.tanh(x)"),
    *("F.hardswish(x)", "F.leaky_relu(x, 0.1)", "torch.sigmoid(x)", "F.elu(x)", "F.softplus(x)", "x.abs()"),
    *("x * 1.5", "x * -0.5", "x - 0.25", "x / 3", "1 - x", "x.clamp(-0.5, 0.7)", "x * torch.sigmoid(x)"),
    *("torch.min(x, torch.tensor(0.3))", "F.relu(x + 0.1, inplace=True)", "torch.where(x > 0, x, 0.2 * x)"),
]


class Chain:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layers, self.steps = ["pass"], []

    def text(self):
        forward = "\n".join([*(f"x = {step}" for step in self.steps), "return x"])
        return problem_text("\n".join(self.layers), forward, f"torch.randn({self.input})")

    def layer(self, code, use="{}(x)"):
        name = f"self.layer{len(self.layers)}"
        self.layers.append(f"{name} = {code}")
        return use.format(name)

    def convolution(self, channels, rank):
        pick = self.random.choice
        transposed = self.random.random() < 0.45
        kernel, stride, dilation = (
            [pick(options) for _ in range(rank)] for options in ([1, 2, 3, 4], [1, 1, 2, 2, 3], [1, 1, 1, 2])
        )
        options = f"stride={stride}, padding={[pick([0, 1, 2]) for _ in range(rank)]}, dilation={dilation}, bias={pick([True, True, False])}"
        if transposed:
            options += f", output_padding={[self.random.randrange(step) for step in stride]}"
        outputs = pick([2, 6, 16, 20, 36])
        if not transposed and self.random.random() < 0.15:
            outputs, options = channels, f"{options}, groups={channels}"
        return self.layer(f"nn.Conv{'Transpose' * transposed}{rank}d({channels}, {outputs}, {kernel}, {options})")

    def step(self, shape):
        pick, rank, channels = self.random.choice, len(shape) - 2, shape[1]
        vector = f"nn.Parameter(torch.randn({[channels] + [1] * rank}))"
        dims = sorted(self.random.sample(range(len(shape)), self.random.randint(1, len(shape) - 1)))
        space = list(range(2, len(shape))) or [1]
        kinds = [
            *[lambda: pick(POINTWISE)] * 4,
            lambda: self.layer(vector, pick(["x + {}", "x * {}", "x - {}"])),
            lambda: f"{pick(['torch.softmax', 'torch.log_softmax', 'torch.cumsum'])}(x, {pick([1, 1, -1])})",
            lambda: (
                f"torch.{pick(['sum', 'mean', 'amax', 'amin', 'logsumexp'])}(x, {pick([[1], space, dims])}, keepdim=True)"
            ),
            lambda: self.layer(f"nn.GroupNorm({pick([1, 2])}, {channels})"),
            lambda: self.layer(f"nn.BatchNorm{max(rank, 1)}d({channels})"),
            lambda: self.layer(f"nn.LayerNorm({shape[-1]})"),
            lambda: pick(["x.transpose(1, -1)", "x[..., 1:]", "torch.cat([x, -x], 1)", "x.flatten(1)", "x.flip(0)"]),
            lambda: self.layer(f"nn.Linear({shape[-1]}, 10)"),
        ]
        if rank:
            kinds += [
                *[lambda: f"F.{pick(['max', 'avg'])}_pool{rank}d(x, {pick(['2', '2', '3', '4', '3, 2, 1'])})"] * 3,
                lambda: self.layer(f"nn.InstanceNorm{rank}d({channels}, affine=True)"),
                lambda: self.convolution(channels, rank),
            ]
        return pick(kinds)()

    def grow(self, folder):
        """Add steps at random, and keep those that run and leave enough values for a norm to be well defined."""
        rank = self.random.choice([1, 2, 2, 3])
        sizes = [self.random.randint(*{1: (20, 90), 2: (6, 15), 3: (3, 7)}[rank]) for _ in range(rank)]
        shape = self.input = [self.random.choice([1, 2, 3]), self.random.choice([1, 3, 8, 12]), *sizes]
        length = self.random.randint(3, 6)
        for _ in range(50):
            layers = list(self.layers)
            self.steps.append(self.step(shape) if self.steps else self.convolution(shape[1], rank))
            try:
                problem = load(self.text(), folder)
                output = problem.Model()(*problem.get_inputs())
                assert 8 <= output.numel() < 12_000 and output.std() > 0.01
                assert "Norm" not in "".join(self.layers[len(layers) :]) or min(shape[1:]) > 3
                shape = list(output.shape)
            except (RuntimeError, ValueError, AssertionError):
                self.layers, self.steps = layers, self.steps[:-1]
            if len(self.steps) == length:
                break
        return self.text()


@pytest.mark.parametrize("language", ["triton", "cpp"])
@pytest.mark.parametrize("seed", SEEDS)
def test_chain_matches_eager(seed, language, tmp_path):
    """Each chain has a convolution and then operators that the fuser knows, so hardly any may be declined."""
    torch.manual_seed(seed)
    chain = Chain(seed)
    text = chain.grow(tmp_path)
    print(text)
    try:
        assert check(text, tmp_path, language, training=seed % 4 > 0, choose=chain.random.choice)
    except Declined as reason:
        if seed < 30:  # a longer run may draw a chain of library calls alone
            raise
        pytest.skip(str(reason))
