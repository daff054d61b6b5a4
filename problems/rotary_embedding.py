import torch
from torch import nn


class Model(nn.Module):
    """Rotary position embedding of queries and keys: two outputs."""

    def __init__(self, length, head_size):
        super().__init__()
        frequencies = 10000.0 ** (-torch.arange(0, head_size, 2) / head_size)
        angles = torch.outer(torch.arange(length), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def rotate(self, x):
        first, second = x.chunk(2, dim=-1)
        return x * self.cos + torch.cat([-second, first], dim=-1) * self.sin

    def forward(self, queries, keys):
        return self.rotate(queries), self.rotate(keys)


batch_size = 16
heads = 16
length = 1024
head_size = 128


def get_inputs():
    return [torch.randn(batch_size, heads, length, head_size) for _ in range(2)]


def get_init_inputs():
    return [length, head_size]
