"""A language model's last norm and its logits, for the few rows of a decoding step."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width, vocabulary, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, x):
        return self.head(self.norm(x))


rows = 1
width = 2048
vocabulary = 128256
eps = 1e-6

AXES = {"rows": (1, 8)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return [width, vocabulary, eps]
