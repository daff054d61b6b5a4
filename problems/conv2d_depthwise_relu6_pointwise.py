import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    """Depthwise convolution, ReLU6 and a 1x1 convolution with a residual."""

    def __init__(self, channels):
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.pointwise = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x + self.pointwise(F.relu6(self.depthwise(x)))


batch_size = 64
channels = 96
height = 56
width = 56


def get_inputs():
    return [torch.randn(batch_size, channels, height, width)]


def get_init_inputs():
    return [channels]
