"""A stage of a 3D U-Net's encoder. With a pool it returns the skip connection and the next stage's input."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, in_channels, channels, pooled, slope, eps):
        super().__init__()
        self.conv1 = nn.Conv3d(in_channels, channels, 3, padding=1)
        self.norm1 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.conv2 = nn.Conv3d(channels, channels, 3, padding=1)
        self.norm2 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.act = nn.LeakyReLU(slope)
        self.pool = nn.MaxPool3d(2) if pooled else None
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, x):
        y = self.act(self.norm1(self.conv1(x)))
        y = self.act(self.norm2(self.conv2(y))).contiguous(memory_format=torch.channels_last_3d)
        return (y, self.pool(y).contiguous(memory_format=torch.channels_last_3d)) if self.pool else y


batch_size = 2
in_channels = 32
channels = 64
pooled = True
slope = 0.01
eps = 1e-5
size = 64
depth = size
height = size
width = size

AXES = {"batch_size": (1, 8), "depth": (4, 192), "height": (4, 192), "width": (4, 192)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, in_channels, depth, height, width).contiguous(memory_format=torch.channels_last_3d)]


def get_init_inputs():
    return [in_channels, channels, pooled, slope, eps]
