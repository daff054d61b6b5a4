"""AlphaFold's triangle multiplication with a mask over the pairs, outgoing or incoming."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width, incoming=0):
        super().__init__()
        self.norm, self.out_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.left, self.right, self.left_gate, self.right_gate, self.gate, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(6)
        )
        self.equation = "bkid,bkjd->bijd" if incoming else "bikd,bjkd->bijd"

    def forward(self, z, mask):
        z = self.norm(z)
        left, right = self.left(z) * self.left_gate(z).sigmoid(), self.right(z) * self.right_gate(z).sigmoid()
        left, right = left * mask.unsqueeze(-1), right * mask.unsqueeze(-1)
        return self.out(self.out_norm(torch.einsum(self.equation, left, right))) * self.gate(z).sigmoid()


batch_size = 1
length = 768
width = 128
incoming = 1

AXES = {"batch_size": (1, 4), "length": (16, 1024)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    mask = (torch.rand(batch_size, length, length) < 0.9).float()
    return [torch.randn(batch_size, length, length, width), mask]


def get_init_inputs():
    return [width, incoming]
