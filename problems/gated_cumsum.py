import torch
from torch import nn


class Model(nn.Module):
    """A scan: the running sum of gated values along each row."""

    def forward(self, values, gates):
        return torch.cumsum(values * torch.sigmoid(gates), dim=-1)


batch_size = 4096
length = 8192


def get_inputs():
    return [torch.randn(batch_size, length), torch.randn(batch_size, length)]


def get_init_inputs():
    return []
