"""A basic block of ResNet-18 and ResNet-34, whose shortcut is projected where the block changes the shape."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, in_channels, channels, stride, eps):
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(channels, eps), nn.BatchNorm2d(channels, eps)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != channels:
            self.shortcut.append(nn.Conv2d(in_channels, channels, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(channels, eps))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        y = self.norm1(self.conv1(x)).relu()
        return (self.norm2(self.conv2(y)) + self.shortcut(x)).relu()


batch_size = 128
channels = 64
in_channels = channels
stride = 1
eps = 1e-5
size = 56
height = size
width = size

AXES = {"batch_size": (1, 256), "height": (7, 112), "width": (7, 112)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, in_channels, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [in_channels, channels, stride, eps]
