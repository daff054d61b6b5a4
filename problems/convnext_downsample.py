"""The step between ConvNeXt's stages: layer norm, then a 2x2 convolution that halves the size and doubles the width."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels, eps):
        super().__init__()
        self.norm = nn.LayerNorm(channels, eps=eps)
        self.conv = nn.Conv2d(channels, 2 * channels, 2, stride=2)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


batch_size = 128
channels = 96
eps = 1e-6
size = 56
height = size
width = size

AXES = {"batch_size": (1, 256), "height": (4, 112), "width": (4, 112)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, channels, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, eps]
