"""A layer of DenseNet: batch norm, ReLU and a 1x1 convolution, then the same with a narrow 3x3 convolution."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, channels, growth):
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(channels), nn.Conv2d(channels, 4 * growth, 1, bias=False)
        self.norm2, self.conv2 = nn.BatchNorm2d(4 * growth), nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv2(self.norm2(self.conv1(self.norm1(x).relu())).relu())


batch_size = 128
channels = 192
growth = 32
size = 56


def get_inputs():
    return [torch.randn(batch_size, channels, size, size).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, growth]
