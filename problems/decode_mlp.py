"""The gated MLP of a Llama layer with its norm and residual, for the few rows of a decoding step."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, width, hidden, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


rows = 1
width = 2048
hidden = 8192
eps = 1e-6

AXES = {"rows": (1, 8)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return [width, hidden, eps]
