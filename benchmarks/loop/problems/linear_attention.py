"""Linear attention with ELU + 1 as its feature map, between its two projections."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        queries, keys, values = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        queries, keys = nn.functional.elu(queries) + 1, nn.functional.elu(keys) + 1
        context = torch.einsum("bnhd,bnhe->bhde", keys, values)
        total = torch.einsum("bnhd,bhd->bnh", queries, keys.sum(1))
        mixed = torch.einsum("bnhd,bhde->bnhe", queries, context) / (total.unsqueeze(-1) + 1e-6)
        return self.out(mixed.flatten(2))


batch_size = 64
length = 4096
width = 128
heads = 4


def get_inputs():
    return [torch.randn(batch_size, length, width)]


def get_init_inputs():
    return [width, heads]
