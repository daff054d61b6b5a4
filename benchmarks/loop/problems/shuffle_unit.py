"""A unit of ShuffleNetV2: half of the channels pass through three convolutions, and then all are interleaved."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        half = channels // 2
        self.branch = nn.Sequential(
            *(nn.Conv2d(half, half, 1, bias=False), nn.BatchNorm2d(half), nn.ReLU()),
            *(nn.Conv2d(half, half, 3, padding=1, groups=half, bias=False), nn.BatchNorm2d(half)),
            *(nn.Conv2d(half, half, 1, bias=False), nn.BatchNorm2d(half), nn.ReLU()),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        kept, changed = x.chunk(2, dim=1)
        both = torch.stack([kept, self.branch(changed)], dim=2)
        return both.flatten(1, 2).contiguous(memory_format=torch.channels_last)


batch_size = 512
channels = 176
size = 28


def get_inputs():
    return [torch.randn(batch_size, channels, size, size).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels]
