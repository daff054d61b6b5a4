"""The end of an image decoder: group norm, SiLU and a convolution to a few colours."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, channels, colours, eps):
        super().__init__()
        self.norm, self.act = nn.GroupNorm(32, channels, eps), nn.SiLU()
        self.conv = nn.Conv2d(channels, colours, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(self.act(self.norm(x))).contiguous(memory_format=torch.channels_last)


batch_size = 2
channels = 128
colours = 3
eps = 1e-5
size = 512
height = size
width = size

AXES = {"batch_size": (1, 8), "height": (16, 1024), "width": (16, 1024)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, channels, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, colours, eps]
