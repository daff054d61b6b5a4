import torch
from torch import nn


class Model(nn.Module):
    """The stem of an image network: strided 7x7 convolution, batch norm, ReLU and an overlapping max pool."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 7, stride=2, padding=3, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)

    def forward(self, x):
        return self.pool(torch.relu(self.norm(self.conv(x))))


batch_size = 64
in_channels = 3
out_channels = 64
height = 224
width = 224


def get_inputs():
    return [torch.rand(batch_size, in_channels, height, width)]


def get_init_inputs():
    return [in_channels, out_channels]
