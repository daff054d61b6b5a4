"""Conformer's convolution module: layer norm, a gated projection, a long depthwise convolution and a projection."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, width, kernel_size):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.branch = nn.Sequential(
            *(nn.Conv1d(width, 2 * width, 1), nn.GLU(dim=1)),
            *(nn.Conv1d(width, width, kernel_size, padding="same", groups=width), nn.BatchNorm1d(width), nn.SiLU()),
            nn.Conv1d(width, width, 1),
        )

    def forward(self, x):
        return x + self.branch(self.norm(x).transpose(1, 2)).transpose(1, 2)


batch_size = 128
length = 1000
width = 256
kernel_size = 31


def get_inputs():
    return [torch.randn(batch_size, length, width)]


def get_init_inputs():
    return [width, kernel_size]
