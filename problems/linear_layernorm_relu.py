import torch
from torch import nn


class Model(nn.Module):
    """Linear layer, layer norm and ReLU."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.norm = nn.LayerNorm(out_features)

    def forward(self, x):
        return torch.relu(self.norm(self.linear(x)))


batch_size = 32768
in_features = 256
out_features = 1000


def get_inputs():
    return [torch.randn(batch_size, in_features)]


def get_init_inputs():
    return [in_features, out_features]
