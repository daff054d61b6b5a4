"""A training step of a language model's head and its loss, as in Llama 3.2 1B."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, x, targets):
        return F.cross_entropy(self.head(x).float(), targets)


tokens = 4096
width = 2048
vocabulary = 128256

AXES = {"tokens": (1, 8192)}
JUDGED_WITH = {"precision": "bf16", "backward": True}


def get_inputs():
    targets = torch.randint(vocabulary, (tokens,))
    targets[5::16] = -100  # padding
    return [torch.randn(tokens, width), targets]


def get_init_inputs():
    return [width, vocabulary]
