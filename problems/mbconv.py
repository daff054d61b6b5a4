"""An inverted residual block with squeeze and excitation, as in EfficientNet-B0's second stage."""

import torch
from torch import nn

# The activation, and the two inside squeeze and excitation.
ACTIVATIONS = [
    (nn.SiLU, nn.SiLU, nn.Sigmoid),  # EfficientNet
    (nn.ReLU6, nn.ReLU, nn.Hardsigmoid),  # MobileNetV2
    (nn.ReLU, nn.ReLU, nn.Hardsigmoid),  # MobileNetV3's early blocks
    (nn.Hardswish, nn.ReLU, nn.Hardsigmoid),  # and its late ones
]


class Model(nn.Module):
    def __init__(self, channels, wide, squeezed, out_channels, kernel_size, stride, activation, eps):
        super().__init__()
        self.expands, self.excites = wide != channels, squeezed > 0
        self.residual = stride == 1 and out_channels == channels
        if self.expands:
            self.expand, self.norm1 = nn.Conv2d(channels, wide, 1, bias=False), nn.BatchNorm2d(wide, eps)
        self.depthwise = nn.Conv2d(wide, wide, kernel_size, stride, kernel_size // 2, groups=wide, bias=False)
        self.norm2 = nn.BatchNorm2d(wide, eps)
        if self.excites:
            self.squeeze, self.excite = nn.Conv2d(wide, squeezed, 1), nn.Conv2d(squeezed, wide, 1)
        self.project, self.norm3 = nn.Conv2d(wide, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels, eps)
        self.act, self.squeeze_act, self.gate = (kind() for kind in ACTIVATIONS[activation])
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        y = self.act(self.norm1(self.expand(x))) if self.expands else x
        y = self.act(self.norm2(self.depthwise(y)))
        if self.excites:
            y = y * self.gate(self.excite(self.squeeze_act(self.squeeze(y.mean((2, 3), keepdim=True)))))
        y = self.norm3(self.project(y))
        return x + y if self.residual else y


batch_size = 128
channels = 24
size = 56
height = size
width = size
wide = 6 * channels  # there is no expansion if this equals `channels`
squeezed = channels // 4  # nor squeeze and excitation if this is 0
out_channels = channels
kernel_size = 3
stride = 1
activation = 0
eps = 1e-5

AXES = {"batch_size": (1, 256), "height": (7, 112), "width": (7, 112)}
JUDGED_WITH = {"precision": "bf16", "mode": "eval"}


def get_inputs():
    return [torch.randn(batch_size, channels, height, width).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [channels, wide, squeezed, out_channels, kernel_size, stride, activation, eps]
