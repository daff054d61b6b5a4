"""ConvNeXt's stem: 4x4 patches of an RGB image, projected and normalised over their channels."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels, eps):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, 4, stride=4)
        self.norm = nn.LayerNorm(channels, eps=eps)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.norm(self.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


batch_size = 128
channels = 96
eps = 1e-6
size = 224
height = size
width = size

AXES = {"batch_size": (1, 256), "height": (16, 512), "width": (16, 512)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, 3, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, eps]
