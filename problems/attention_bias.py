import torch
from torch import nn


class Model(nn.Module):
    """Scaled dot-product attention with a learned bias per head."""

    def __init__(self, heads, length):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(heads, length, length))

    def forward(self, queries, keys, values):
        scores = queries @ keys.transpose(-2, -1) * queries.shape[-1] ** -0.5 + self.bias
        return torch.softmax(scores, dim=-1) @ values


batch_size = 32
heads = 8
length = 512
head_size = 64


def get_inputs():
    return [torch.randn(batch_size, heads, length, head_size) for _ in range(3)]


def get_init_inputs():
    return [heads, length]
