import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    """Convolution, group norm and SiLU, as in a diffusion U-Net."""

    def __init__(self, in_channels, out_channels, groups):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.norm = nn.GroupNorm(groups, out_channels)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)))


batch_size = 32
in_channels = 64
out_channels = 128
height = 96
width = 96
groups = 32


def get_inputs():
    return [torch.randn(batch_size, in_channels, height, width)]


def get_init_inputs():
    return [in_channels, out_channels, groups]
