import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    """Dilated 1D convolution, SiLU and average pool, as in an audio encoder."""

    def __init__(self, in_channels, out_channels, kernel_size, dilation, pool_size):
        super().__init__()
        self.conv = nn.Conv1d(in_channels, out_channels, kernel_size, dilation=dilation, padding=dilation)
        self.pool = nn.AvgPool1d(pool_size)

    def forward(self, x):
        return self.pool(F.silu(self.conv(x)))


batch_size = 64
in_channels = 32
out_channels = 64
length = 16384
kernel_size = 3
dilation = 2
pool_size = 4


def get_inputs():
    return [torch.randn(batch_size, in_channels, length)]


def get_init_inputs():
    return [in_channels, out_channels, kernel_size, dilation, pool_size]
