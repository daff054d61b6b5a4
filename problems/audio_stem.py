"""Whisper's stem: two convolutions over a spectrogram, of which the second halves its frames, and added positions."""

import torch
from torch import nn
from torch.nn.functional import gelu


class Model(nn.Module):
    def __init__(self, bands, width):
        super().__init__()
        self.conv1 = nn.Conv1d(bands, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)

    def forward(self, x, positions):
        return (gelu(self.conv2(gelu(self.conv1(x)))).transpose(1, 2) + positions).contiguous()


batch_size = 8
length = 1500
bands = 80
width = 512

AXES = {"batch_size": (1, 32), "length": (16, 1536)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, bands, 2 * length), torch.randn(length, width)]


def get_init_inputs():
    return [bands, width]
