"""A stage of a 3D U-Net's decoder, which joins the skip connection. With classes it ends in their scores."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, in_channels, channels, classes, slope, eps):
        super().__init__()
        self.grow = nn.ConvTranspose3d(in_channels, channels, 2, 2)
        self.conv1 = nn.Conv3d(2 * channels, channels, 3, padding=1)
        self.norm1 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.conv2 = nn.Conv3d(channels, channels, 3, padding=1)
        self.norm2 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.act = nn.LeakyReLU(slope)
        self.head = nn.Conv3d(channels, classes, 1) if classes else None
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, x, skip):
        y = self.act(self.norm1(self.conv1(torch.cat([self.grow(x), skip], 1))))
        y = self.act(self.norm2(self.conv2(y)))
        return self.head(y).contiguous() if self.head else y.contiguous(memory_format=torch.channels_last_3d)


batch_size = 2
channels = 64
in_channels = 2 * channels
classes = 0
slope = 0.01
eps = 1e-5
size = 32
depth = size
height = size
width = size

AXES = {"batch_size": (1, 8), "depth": (2, 96), "height": (2, 96), "width": (2, 96)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    x = torch.randn(batch_size, in_channels, depth, height, width)
    skip = torch.randn(batch_size, channels, 2 * depth, 2 * height, 2 * width)
    return [each.contiguous(memory_format=torch.channels_last_3d) for each in (x, skip)]


def get_init_inputs():
    return [in_channels, channels, classes, slope, eps]
