"""A ConvNeXt block: a 7x7 depthwise convolution, layer norm, an MLP, a layer scale and the residual."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels, eps=1e-6):
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=eps)
        self.up, self.act, self.down = nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels)
        self.gamma = nn.Parameter(torch.ones(channels))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        y = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
        return x + (self.gamma * self.down(self.act(self.up(y)))).permute(0, 3, 1, 2)


batch_size = 128
channels = 96
eps = 1e-6
size = 56
height = size
width = size

AXES = {"batch_size": (1, 256), "height": (4, 96), "width": (4, 96)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, channels, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, eps]
