"""A residual block of Stable Diffusion's image decoder, whose shortcut is projected where the channels change."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, in_channels, channels, eps):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, in_channels, eps), nn.Conv2d(in_channels, channels, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(32, channels, eps), nn.Conv2d(channels, channels, 3, padding=1)
        self.shortcut = nn.Identity() if in_channels == channels else nn.Conv2d(in_channels, channels, 1)
        self.act = nn.SiLU()
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.shortcut(x) + self.conv2(self.act(self.norm2(self.conv1(self.act(self.norm1(x))))))


batch_size = 2
channels = 128
in_channels = channels
eps = 1e-5
size = 512
height = size
width = size

AXES = {"batch_size": (1, 8), "height": (16, 512), "width": (16, 512)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, in_channels, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [in_channels, channels, eps]
