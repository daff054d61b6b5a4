import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    """3D convolution, leaky ReLU and max pool, as in a video network."""

    def __init__(self, in_channels, out_channels, kernel_size):
        super().__init__()
        self.conv = nn.Conv3d(in_channels, out_channels, kernel_size, padding=1)

    def forward(self, x):
        return F.max_pool3d(F.leaky_relu(self.conv(x), 0.1), 2)


batch_size = 16
in_channels = 4
out_channels = 32
depth = 16
height = 96
width = 96
kernel_size = 3


def get_inputs():
    return [torch.rand(batch_size, in_channels, depth, height, width)]


def get_init_inputs():
    return [in_channels, out_channels, kernel_size]
