import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    """Mean cross-entropy of logits against integer targets."""

    def forward(self, logits, targets):
        return F.cross_entropy(logits, targets)


batch_size = 4096
classes = 32000


def get_inputs():
    return [torch.randn(batch_size, classes), torch.randint(classes, (batch_size,))]


def get_init_inputs():
    return []
