"""Speeds up a small convolutional network, on a GPU or a CPU, with no model service. It writes fast.py here."""

import torch
from torch import nn

from agent import optimize


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)
        self.norm = nn.GroupNorm(4, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm(self.conv(x))
        return x + 0.5 * y * torch.tanh(nn.functional.softplus(y))


device, batch = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 8)
model = nn.Sequential(Block(16), Block(16), Block(16)).to(device).eval()
images = torch.randn(batch, 16, 64, 64, device=device)

result = optimize(model, images)
print(result)
result.save("fast.py")

with torch.no_grad():
    print(f"The largest difference is {(result.model(images) - model(images)).abs().max():.2g}.")
