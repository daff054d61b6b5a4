import torch
from torch import nn


class Model(nn.Module):
    """Upsampling 3D transposed convolution, a scale per class and softmax over classes."""

    def __init__(self, in_channels, classes):
        super().__init__()
        self.up = nn.ConvTranspose3d(in_channels, classes, 4, stride=2, padding=1)
        self.scale = nn.Parameter(torch.ones(classes, 1, 1, 1))

    def forward(self, x):
        return torch.softmax(self.up(x) * self.scale, dim=1)


batch_size = 8
in_channels = 32
classes = 14
depth = 24
height = 40
width = 40


def get_inputs():
    return [torch.rand(batch_size, in_channels, depth, height, width)]


def get_init_inputs():
    return [in_channels, classes]
