import torch
from torch import nn


class Model(nn.Module):
    """Softmax over long rows, with a temperature."""

    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, x):
        return torch.softmax(x / self.temperature, dim=-1)


batch_size = 4096
features = 16000
temperature = 0.7


def get_inputs():
    return [torch.randn(batch_size, features)]


def get_init_inputs():
    return [temperature]
