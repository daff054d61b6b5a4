import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(features))

    def forward(self, x):
        y = torch.relu(x) * self.log_gain.exp()
        return y / (y.sum(dim=1, keepdim=True) + 1)


def get_inputs():
    return [torch.randn(64, 1000)]


def get_init_inputs():
    return [1000]
