"""EfficientNetV2's fused inverted residual: a 3x3 expansion, SiLU and a 1x1 projection, with batch norms."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, channels, expanded):
        super().__init__()
        self.expand, self.norm1 = nn.Conv2d(channels, expanded, 3, padding=1, bias=False), nn.BatchNorm2d(expanded)
        self.project, self.norm2 = nn.Conv2d(expanded, channels, 1, bias=False), nn.BatchNorm2d(channels)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return x + self.norm2(self.project(nn.functional.silu(self.norm1(self.expand(x)))))


batch_size = 128
channels = 48
expanded = 192
size = 56


def get_inputs():
    return [torch.randn(batch_size, channels, size, size).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, expanded]
