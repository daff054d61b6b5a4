"""A layer of a transformer encoder: attention, then a perceptron, each with a residual and a norm.

The stated constants are ViT-B's. BERT has `norm_first=False` and `projections="separate"`. Whisper has
`projections="scaled"`: its keys have no bias, and it scales its queries rather than their scores. With `masked`,
each query attends only to the keys that a mask allows.
"""

import torch
from torch import nn
from torch.nn import functional

ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}


class Model(nn.Module):
    def __init__(self, width, heads, hidden, eps, norm_first, projections, activation):
        super().__init__()
        self.heads, self.norm_first, self.projections, self.activation = heads, norm_first, projections, activation
        if projections == "packed":
            self.qkv = nn.Linear(width, 3 * width)
        else:
            self.query = nn.Linear(width, width)
            self.key = nn.Linear(width, width, bias=projections != "scaled")
            self.value = nn.Linear(width, width)
        self.mix, self.up, self.down = nn.Linear(width, width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)

    def attention(self, x, mask):
        batch, length, width = x.shape
        scale = (width // self.heads) ** -0.5
        if self.projections == "packed":
            q, k, v = self.qkv(x).reshape(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        else:
            q, k, v = self.query(x), self.key(x), self.value(x)
            if self.projections == "scaled":
                q, scale = q * scale, 1.0
            q, k, v = (each.reshape(batch, length, self.heads, -1).transpose(1, 2) for each in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return self.mix(mixed.transpose(1, 2).reshape(batch, length, width))

    def perceptron(self, x):
        return self.down(ACTIVATIONS[self.activation](self.up(x)))

    def forward(self, x, mask=None):
        if self.norm_first:
            x = x + self.attention(self.norm1(x), mask)
            return x + self.perceptron(self.norm2(x))
        x = self.norm1(x + self.attention(x, mask))
        return self.norm2(x + self.perceptron(x))


batch_size = 32
length = 197
width = 768
heads = 12
hidden = 4 * width
eps = 1e-6
norm_first = True
projections = "packed"
activation = "gelu"
masked = False

AXES = {"batch_size": (8, 256), "length": (48, 640)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    x = torch.randn(batch_size, length, width)
    return [x, torch.rand(batch_size, 1, length, length) < 0.8] if masked else [x]


def get_init_inputs():
    return [width, heads, hidden, eps, norm_first, projections, activation]
