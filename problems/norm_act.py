"""A training step of a norm and its activation, channels last, as in a 3D U-Net's first stage."""

import torch
from torch import nn

ACTIVATIONS = [nn.LeakyReLU, nn.ReLU, nn.SiLU, nn.Identity]
GROUP, INSTANCE, BATCH = range(3)


class Model(nn.Module):
    def __init__(self, kind, dimensions, channels, groups, activation, eps):
        super().__init__()
        if kind == GROUP:
            self.norm = nn.GroupNorm(groups, channels, eps)
        elif kind == INSTANCE:
            self.norm = (nn.InstanceNorm2d if dimensions == 2 else nn.InstanceNorm3d)(channels, eps, affine=True)
        else:
            self.norm = (nn.BatchNorm2d if dimensions == 2 else nn.BatchNorm3d)(channels, eps)
        self.act = ACTIVATIONS[activation]()
        self.layout = torch.channels_last if dimensions == 2 else torch.channels_last_3d

    def forward(self, x, shortcut=None):
        y = self.norm(x)
        return self.act(y if shortcut is None else y + shortcut).contiguous(memory_format=self.layout)


batch_size = 2
channels = 32
size = 64
depth = size  # used in 3 dimensions only
height = size
width = size
dimensions = 3
kind = 1  # a group, an instance or a batch norm
groups = 32
activation = 0
residual = 0
eps = 1e-5

AXES = {"batch_size": (1, 8), "depth": (4, 160), "height": (4, 160), "width": (4, 160)}
JUDGED_WITH = {"precision": "bf16", "backward": True}


def get_inputs():
    extent = (depth, height, width)[-dimensions:]
    return [torch.randn(batch_size, *extent, channels).movedim(-1, 1) for _ in range(1 + residual)]


def get_init_inputs():
    return [kind, dimensions, channels, groups, activation, eps]
