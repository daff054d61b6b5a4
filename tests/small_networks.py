"""Small networks, and ways to look at their regions."""

import threading

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.pool = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)
        self.blocks = nn.ModuleList(Block(8) for _ in range(3))
        self.gain, self.head = nn.Parameter(torch.randn(8)), nn.Linear(8, 5)
        self.lock = threading.Lock()

    def forward(self, x):
        x = self.pool(F.relu(self.norm(self.stem(x))))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)) * self.gain)


class Custom(nn.Module):
    """A linear layer, any other attributes, and a forward() that the test gives."""

    def __init__(self, function, **held):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)
        for name, value in held.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def tiny_bert():
    """all-MiniLM-L6-v2's architecture."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return BertModel(BertConfig(vocab_size=50, max_position_embeddings=32, **sizes), add_pooling_layer=False).eval()


def tiny_llama(layers=1):
    """SmolLM2's architecture."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": layers, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, num_key_value_heads=2, initializer_range=0.3, **sizes)).eval()


def tokens(batch, length, padded=True):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, length - 2 if padded else length :] = 0
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}
