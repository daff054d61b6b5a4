"""The attention half of a Llama layer, for one new token a sequence. It writes that token into a static cache."""

import torch
import torch.nn.functional as F
from torch import nn


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Model(nn.Module):
    def __init__(self, width, heads, kv_heads, head_size, bias, eps):
        super().__init__()
        self.head_size, self.group = head_size, heads // kv_heads
        self.norm = nn.RMSNorm(width, eps)
        self.query = nn.Linear(width, heads * head_size, bias)
        self.key = nn.Linear(width, kv_heads * head_size, bias)
        self.value = nn.Linear(width, kv_heads * head_size, bias)
        self.out = nn.Linear(heads * head_size, width, bias=False)

    def for_each_head(self, cache):
        return cache[:, :, None].expand(-1, -1, self.group, -1, -1).flatten(1, 2)

    def forward(self, x, cos, sin, keys, values, filled, mask):
        y = self.norm(x)
        q, k, v = (
            layer(y).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        place = torch.arange(1, device=x.device) + filled
        keys.index_copy_(2, place, k)
        values.index_copy_(2, place, v)
        y = F.scaled_dot_product_attention(
            q, self.for_each_head(keys), self.for_each_head(values), mask, scale=self.head_size**-0.5
        )
        return x + self.out(y.transpose(1, 2).flatten(2))


batch_size = 1
capacity = 1024
width = 2048
heads = 32
kv_heads = 8
head_size = 64
bias = False
eps = 1e-6

AXES = {"batch_size": (1, 8), "capacity": (2, 8192)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    angles = 7 * torch.rand(batch_size, 1, 1, head_size)
    keys, values = (torch.randn(batch_size, kv_heads, capacity, head_size) for _ in "kv")
    filled = torch.randint(capacity // 2, capacity, ())
    padding = torch.randint(capacity // 4 + 1, (batch_size, 1, 1, 1))
    places = torch.arange(capacity)
    mask = (padding <= places) & (places <= filled)
    return [torch.randn(batch_size, 1, width), angles.cos(), angles.sin(), keys, values, filled, mask]


def get_init_inputs():
    return [width, heads, kv_heads, head_size, bias, eps]
