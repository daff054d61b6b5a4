"""The stem of ResNet: a strided 7x7 convolution of a colour image, batch norm, ReLU and a max pool."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, channels, eps):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, channels, 7, 2, 3, bias=False), nn.BatchNorm2d(channels, eps)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.pool(self.norm(self.conv(x)).relu())


batch_size = 128
channels = 64
eps = 1e-5
size = 224
height = size
width = size

AXES = {"batch_size": (1, 256), "height": (32, 448), "width": (32, 448)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, 3, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, eps]
