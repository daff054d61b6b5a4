"""A vision transformer's patch embedding: each square patch of an RGB image is projected to one token."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels, patch):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, patch, stride=patch)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(x)


batch_size = 64
channels = 768
patch = 16
size = 224
height = size
width = size

AXES = {"batch_size": (1, 256), "height": (32, 384), "width": (32, 384)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, 3, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, patch]
