"""Two successive Swin Transformer blocks: attention within windows, then within shifted windows, each with its MLP."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels, window, shift, eps):
        super().__init__()
        self.window, self.shift, self.heads = window, shift, channels // 32
        self.norm, self.mlp_norm = nn.LayerNorm(channels, eps=eps), nn.LayerNorm(channels, eps=eps)
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.up, self.act, self.down = nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels)
        self.table = nn.Parameter(torch.randn((2 * window - 1) ** 2, self.heads))

    def attend(self, windows, index, mask):
        count, tokens, channels = windows.shape
        q, k, v = self.qkv(windows).reshape(count, tokens, 3, self.heads, 32).permute(2, 0, 3, 1, 4).unbind(0)
        bias = self.table[index].view(tokens, tokens, self.heads).permute(2, 0, 1)
        scores = (q * 32**-0.5) @ k.mT + bias
        if mask is not None:
            scores = scores.view(-1, mask.shape[0], self.heads, tokens, tokens) + mask.unsqueeze(1)
            scores = scores.view(count, self.heads, tokens, tokens)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(count, tokens, channels))

    def forward(self, x, index, mask=None):
        batch, height, width, channels = x.shape
        window, shift = self.window, self.shift
        y = self.norm(x).roll((-shift, -shift), (1, 2)) if shift else self.norm(x)
        y = y.view(batch, height // window, window, width // window, window, channels).transpose(2, 3)
        y = self.attend(y.reshape(-1, window * window, channels), index, mask)
        y = y.view(batch, height // window, width // window, window, window, channels).transpose(2, 3).reshape(x.shape)
        x = x + (y.roll((shift, shift), (1, 2)) if shift else y)
        return x + self.down(self.act(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self, channels, window, shift, eps):
        super().__init__()
        self.first, self.second = Block(channels, window, 0, eps), Block(channels, window, shift, eps)

    def forward(self, x, first_index, second_index, mask=None):
        return self.second(self.first(x, first_index), second_index, mask)


batch_size = 16
channels = 96
window = 7
shift = 3  # 0 where one window covers the image, and then there is no mask
eps = 1e-5
windows = 8
windows_down = windows
windows_across = windows

AXES = {"batch_size": (1, 256), "windows_down": (1, 12), "windows_across": (1, 12)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    tokens = window * window
    x = torch.randn(batch_size, windows_down * window, windows_across * window, channels)
    indices = [torch.randint((2 * window - 1) ** 2, (tokens * tokens,)) for _ in range(2)]
    regions = torch.randint(2, (windows_down * windows_across, tokens))
    mask = torch.where(regions.unsqueeze(1) == regions.unsqueeze(2), 0.0, -100.0)
    return [x, *indices, mask] if shift else [x, *indices]


def get_init_inputs():
    return [channels, window, shift, eps]
