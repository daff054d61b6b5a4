import torch
from torch import nn


class Model(nn.Module):
    """Transposed convolution, max pool, hardtanh, mean over the image and tanh."""

    def __init__(self, in_channels, out_channels, kernel_size, stride, padding, pool_kernel, pool_stride, low, high):
        super().__init__()
        self.conv_transpose = nn.ConvTranspose2d(in_channels, out_channels, kernel_size, stride=stride, padding=padding)
        self.maxpool = nn.MaxPool2d(pool_kernel, pool_stride)
        self.hardtanh = nn.Hardtanh(low, high)

    def forward(self, x):
        x = self.hardtanh(self.maxpool(self.conv_transpose(x)))
        return torch.tanh(x.mean(dim=(2, 3), keepdim=True))


batch_size = 128
in_channels = 64
out_channels = 64
height = 256
width = 256
kernel_size = 3
stride = 1
padding = 1
pool_kernel = 2
pool_stride = 2
low = -1
high = 1


def get_inputs():
    return [torch.rand(batch_size, in_channels, height, width)]


def get_init_inputs():
    return [in_channels, out_channels, kernel_size, stride, padding, pool_kernel, pool_stride, low, high]
