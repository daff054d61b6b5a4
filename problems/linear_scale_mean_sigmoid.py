import torch
from torch import nn


class Model(nn.Module):
    """Linear layer, scale, mean over features and sigmoid."""

    def __init__(self, in_features, out_features, scale):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.scale = scale

    def forward(self, x):
        return torch.sigmoid((self.linear(x) * self.scale).mean(dim=1))


batch_size = 8192
in_features = 2048
out_features = 2048
scale = 24.0


def get_inputs():
    return [torch.randn(batch_size, in_features)]


def get_init_inputs():
    return [in_features, out_features, scale]
