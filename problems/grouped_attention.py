"""A training step of masked attention whose heads share keys and values in groups, as in Llama 3.2 1B."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, heads, key_heads, head):
        super().__init__()
        self.heads, self.key_heads, self.head = heads, key_heads, head

    def repeated(self, x):
        batch, length = x.shape[:2]
        x = x.transpose(1, 2)[:, :, None].expand(batch, self.key_heads, self.heads // self.key_heads, length, self.head)
        return x.reshape(batch, self.heads, length, self.head)

    def forward(self, queries, keys, values, mask):
        mixed = F.scaled_dot_product_attention(
            queries.transpose(1, 2), self.repeated(keys), self.repeated(values), mask, scale=self.head**-0.5
        )
        return mixed.transpose(1, 2).contiguous()


batch_size = 4
length = 2048
heads = 32
key_heads = 8
head = 64

AXES = {"batch_size": (1, 4), "length": (64, 2048)}
JUDGED_WITH = {"precision": "bf16", "backward": True}


def get_inputs():
    position = torch.arange(length)
    document = position >= torch.randint(length // 8, (batch_size, 1))  # a sequence begins with the end of another
    mask = (position <= position[:, None]) & (document[:, None, :, None] == document[:, None, None, :])
    return [*(torch.randn(batch_size, length, count, head) for count in (heads, key_heads, key_heads)), mask]


def get_init_inputs():
    return [heads, key_heads, head]
