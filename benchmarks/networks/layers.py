"""The networks that no library here provides."""

import torch
from torch import nn


class DecoderBlock(nn.Module):
    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential()
        for size in (channels_in, channels):
            self.branch.extend([nn.GroupNorm(32, size), nn.SiLU(), nn.Conv2d(size, channels, 3, padding=1)])
        self.shortcut = nn.Identity() if channels_in == channels else nn.Conv2d(channels_in, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.branch(x)


def image_decoder() -> nn.Module:
    """Stable Diffusion's, without its one attention layer."""
    decoder = nn.Sequential(nn.Conv2d(4, 512, 3, padding=1), DecoderBlock(512, 512), DecoderBlock(512, 512))
    for channels_in, channels in [(512, 512), (512, 512), (512, 256), (256, 128)]:
        decoder.extend([DecoderBlock(size, channels) for size in (channels_in, channels, channels)])
        if channels > 128:
            decoder.extend([nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, padding=1)])
    return decoder.extend([nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1)])


class Stage(nn.Sequential):
    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        for size in (channels_in, channels):
            self.extend([nn.Conv3d(size, channels, 3, padding=1), nn.InstanceNorm3d(channels, affine=True)])
            self.append(nn.LeakyReLU(inplace=True))


class UNet3d(nn.Module):
    """Three levels, with the instance norm and leaky ReLU that are usual in medical segmentation."""

    def __init__(self, width: int = 32, classes: int = 4) -> None:
        super().__init__()
        self.down1, self.down2 = Stage(1, width), Stage(width, 2 * width)
        self.bottom, self.pool = Stage(2 * width, 4 * width), nn.MaxPool3d(2)
        self.grow2, self.up2 = nn.ConvTranspose3d(4 * width, 2 * width, 2, 2), Stage(4 * width, 2 * width)
        self.grow1, self.up1 = nn.ConvTranspose3d(2 * width, width, 2, 2), Stage(2 * width, width)
        self.head = nn.Conv3d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first = self.down1(x)
        second = self.down2(self.pool(first))
        x = self.bottom(self.pool(second))
        x = self.up2(torch.cat([self.grow2(x), second], 1))
        x = self.up1(torch.cat([self.grow1(x), first], 1))
        return self.head(x).softmax(1)


class TriangleMultiplication(nn.Module):
    """AlphaFold's, over outgoing edges."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.values, self.gates = (nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3)) for _ in "vg")

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        pairs = self.norm_in(pairs)
        left, right = (self.values[side](pairs) * self.gates[side](pairs).sigmoid() for side in range(2))
        mixed = self.norm_out(torch.einsum("bikd,bjkd->bijd", left, right))
        return self.values[2](mixed) * self.gates[2](pairs).sigmoid()


class LossAlone(nn.Module):
    """A language model returns its logits beside its loss, and then no compiler can avoid storing them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


class UnmaskedBert(nn.Module):
    """When it is compiled, BertModel makes a mask even for unpadded text, which rules out fused attention."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.embeddings, self.encoder, self.pooler = map(bert.get_submodule, ("embeddings", "encoder", "pooler"))

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        states = self.encoder(self.embeddings(tokens)).last_hidden_state
        return states, self.pooler(states)
