"""An image decoder's step to twice the size: each pixel is repeated, and a convolution smooths the result."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, in_channels, channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


batch_size = 2
channels = 512
in_channels = channels
size = 64
height = size
width = size

AXES = {"batch_size": (1, 8), "height": (8, 512), "width": (8, 512)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, in_channels, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [in_channels, channels]
