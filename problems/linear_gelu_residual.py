import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    """Linear layer, tanh GELU and a residual."""

    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return x + F.gelu(self.linear(x), approximate="tanh")


batch_size = 16384
features = 1024


def get_inputs():
    return [torch.randn(batch_size, features)]


def get_init_inputs():
    return [features]
