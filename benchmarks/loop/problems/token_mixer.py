"""The token-mixing half of an MLP-Mixer block: layer norm, an MLP across the tokens, and a residual."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, tokens, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(tokens, hidden), nn.GELU(), nn.Linear(hidden, tokens))

    def forward(self, x):
        return x + self.mlp(self.norm(x).transpose(1, 2)).transpose(1, 2)


batch_size = 256
tokens = 196
width = 512
hidden = 256


def get_inputs():
    return [torch.randn(batch_size, tokens, width)]


def get_init_inputs():
    return [tokens, width, hidden]
