"""A training step of the second half of a Llama layer: RMS norm, gated MLP and residual, as in Llama 3.2 1B."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, width, hidden, eps):
        super().__init__()
        self.eps = eps
        self.gain = nn.Parameter(torch.ones(width))
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        wide = x.float()
        normed = self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


tokens = 8192
width = 2048
hidden = 8192
eps = 1e-6

AXES = {"tokens": (2048, 16384)}
JUDGED_WITH = {"precision": "bf16", "backward": True}


def get_inputs():
    return [torch.randn(tokens, width)]


def get_init_inputs():
    return [width, hidden, eps]
