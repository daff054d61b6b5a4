# Written by fusewright's fuser. ModelNew runs the fused kernels on inputs like those that they were written for,
# and Model's own forward on any others.

import torch
from torch import nn


class Model(nn.Module):
    """Convolution, ReLU and HardSwish."""

    def __init__(self, in_channels, out_channels, kernel_size):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size)

    def forward(self, x):
        x = torch.relu(self.conv(x))
        return x * torch.clamp((x + 3) / 6, 0, 1)


batch_size = 128
in_channels = 8
out_channels = 64
height = 128
width = 128
kernel_size = 3


import torch
import triton
import triton.language as tl


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


def _pack_weights(weight, tables, channels, width, depth, folded):
    """[phase, output channel, tap and input channel] in 16 bits, and each channel's scale.

    `tables` gives, for each dimension, phase and tap, the index into the kernel. One past the end stands for zero.
    """
    rank, pad = len(tables), torch.nn.functional.pad
    weight = pad(weight, [0, 1] * rank + [0, width - weight.shape[1], 0, channels - weight.shape[0]])
    scales = weight.new_ones(channels, dtype=torch.float32)
    if weight.dtype == torch.float32:
        scales = weight.flatten(1).abs().amax(1).clamp_min(1e-30) / 256
        weight = (weight / scales.view(-1, 1, *[1] * rank)).half()
    for table in tables:  # each kernel dimension in turn becomes (phase, tap), at the end
        weight = weight.movedim(2, -1)[..., torch.tensor(table, device=weight.device)]
    weight = weight.permute(*range(2, 2 + 2 * rank, 2), 0, *range(3, 2 + 2 * rank, 2), 1).flatten(rank + 1)
    # A thread holds rows r and r + 8 of a product, so phases 8 rows apart meet without leaving it.
    weight = weight.reshape(-1, folded, channels // 8, 8, weight.shape[-1]).transpose(1, 2).flatten(1, 3)
    return pad(weight, [0, depth - weight.shape[-1]]).contiguous(), scales


@triton.jit
def pack_kernel_0(x_0, packed_1, peaks_2, scales_3, PIXELS: tl.constexpr, AGAIN: tl.constexpr):
    """A channels-last copy with zero borders: [128, 128, 128, 8]."""
    sample = (tl.program_id(0) // 16)
    part = tl.program_id(0) % 16
    end = 16384
    scale = 1.0
    if AGAIN:  # copy a sample again only if its values did not suit fp16's range
        parts = tl.arange(0, 16)
        peak = tl.max(tl.load(peaks_2 + sample * 16 + parts, parts < 16, 0))
        suits = (peak == 0) | ((peak >= 0.125) & (peak <= 32768.0))
        scale = tl.where(suits, 1.0, 16384.0 / tl.maximum(peak, 1e-30))
        tl.store(scales_3 + sample, 1 / scale, part == 0)
        end = tl.where(suits, 0, end)
    largest = tl.zeros([PIXELS, 8], tl.float32)
    for start in range(part * PIXELS, end, 16 * PIXELS):
        pixel = start + tl.arange(0, PIXELS)[:, None]
        for first_channel in range(0, 8, 8):
            channel = first_channel + tl.arange(0, 8)[None, :]
            inside = pixel < 16384
            v0 = tl.load(x_0 + (sample * 131072 + channel * 16384 + pixel), inside & (channel < 8), 0)
            value = tl.where(inside & (channel < 8), v0, 0.0)
            offset = sample * 131072 + pixel * 8 + channel
            tl.store(packed_1 + offset, value * scale, (pixel < 16384) & (channel < 8))
            largest = tl.maximum(largest, tl.where(tl.abs(value) < float("inf"), tl.abs(value), 0.0))
    if not AGAIN:
        tl.store(peaks_2 + sample * 16 + part, tl.max(largest))


@triton.jit
def conv_kernel_1(
    packed_1, derived_6, derived_8, scales_3, conv_bias_9, result_10,
    CHANNELS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PIXELS_FIRST: tl.constexpr,
):
    """conv, add, maximum, mul, minimum: an implicit product of [64 channels, 72] and [72, 15876 pixels]."""
    # Programs that read the same pixels are neighbours, so that they find them in the cache.
    blocks: tl.constexpr = (64 + CHANNELS - 1) // CHANNELS
    parts: tl.constexpr = (15876 + COLUMNS - 1) // COLUMNS
    block = tl.program_id(0) % blocks
    part = tl.program_id(0) // blocks % parts
    sample = (tl.program_id(0) // blocks // parts)
    channel = block * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    start = part * COLUMNS
    column = start + tl.arange(0, COLUMNS)[None, :]
    in_range = column < 15876
    pixel = tl.minimum(start + tl.arange(0, COLUMNS)[:, None], 15875)
    inputs = packed_1 + sample * 131072 + (pixel // 126 * 128 + pixel % 126) * 8
    weights = derived_6 + (block * CHANNELS + tl.arange(0, CHANNELS)[:, None]) * 128
    product = tl.zeros([COLUMNS, CHANNELS] if PIXELS_FIRST else [CHANNELS, COLUMNS], tl.float32)
    for base in range(0, 72, DEPTH):
        depth = base + tl.arange(0, DEPTH)[None, :]
        tap = tl.minimum(depth // 8, 8)  # beyond the last tap the weights are zero
        patch = tl.load(inputs + ((tap // 3 * 128 + tap % 3) * 8 + depth % 8))
        if PIXELS_FIRST:
            product = tl.dot(patch, tl.trans(tl.load(weights + depth)), product)
        else:
            product = tl.dot(tl.load(weights + depth), tl.trans(patch), product)
    if PIXELS_FIRST:
        product = tl.trans(product)
    v0 = tl.load(derived_8 + (channel))
    v1 = tl.load(scales_3 + (sample))
    v2 = v0 * v1
    v3 = product * v2
    v4 = tl.load(conv_bias_9 + (channel))
    v5 = v3 + v4
    v6 = _maximum(v5, 0.0)
    v7 = v6 + 3.0
    v8 = v7 * 0.16666667
    v9 = _maximum(v8, 0.0)
    v10 = _minimum(v9, 1.0)
    v11 = v6 * v10
    tl.store(result_10 + (sample * 1016064 + channel * 15876 + column), v11, in_range)


_TILES = {
    "pack_kernel_0": {"PIXELS": 1024, "num_warps": 8},
    "conv_kernel_1": {"CHANNELS": 64, "COLUMNS": 128, "DEPTH": 16, "PIXELS_FIRST": 1, "num_stages": 1, "num_warps": 4},
}


def _describe(value):
    if isinstance(value, (list, tuple)):
        return [_describe(item) for item in value]
    return f"{value.device.type} {value.dtype} {list(value.shape)}" if torch.is_tensor(value) else value


class ModelNew(Model):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self._as_traced = _describe([*arguments, *named.values()]) == [8, 64, 3]

    def forward(self, *inputs, **named):
        needs_gradients = torch.is_grad_enabled() and any(
            getattr(tensor, "requires_grad", False) for tensor in (*inputs, *self.parameters())
        )
        fits = self._as_traced and _describe(inputs) == ['cuda torch.float32 [128, 8, 128, 128]']
        return self._fused(*inputs) if fits and not named and not needs_gradients else super().forward(*inputs, **named)

    def _fused(self, x_in):
        device = x_in.device
        state = [(weight.data_ptr(), weight._version) for weight in [self.conv.weight]]
        if getattr(self, "_state", None) != (device, state):
            self._derived, self._state = self._derive(device), (device, state)
        [derived_6, derived_8] = self._derived
        x_0 = x_in.contiguous()
        packed_1 = torch.empty([128, 128, 128, 8], dtype=torch.float16, device=device)
        peaks_2 = torch.empty([128, 16], dtype=torch.float32, device=device)
        scales_3 = torch.empty([128], dtype=torch.float32, device=device)
        pack_kernel_0[(2048,)](x_0, packed_1, peaks_2, scales_3, AGAIN=0, **_TILES["pack_kernel_0"])
        pack_kernel_0[(2048,)](x_0, packed_1, peaks_2, scales_3, AGAIN=1, **_TILES["pack_kernel_0"])
        del x_0, peaks_2
        conv_bias_9 = self.conv.bias.contiguous()
        result_10 = torch.empty([128, 64, 126, 126], dtype=torch.float32, device=device)
        conv_kernel_1[lambda meta: (128 * triton.cdiv(15876, meta['COLUMNS']) * triton.cdiv(64, meta['CHANNELS']),)](packed_1, derived_6, derived_8, scales_3, conv_bias_9, result_10, **_TILES["conv_kernel_1"])
        return result_10

    def _derive(self, device):
        """What depends on the weights alone. It is worked out again whenever one of them changes."""
        derived_4 = _pack_weights(self.conv.weight, [[[0, 1, 2]], [[0, 1, 2]]], 64, 8, 128, 1)
        derived_5 = derived_4[0]
        derived_6 = derived_5.contiguous()
        derived_7 = derived_4[1]
        derived_8 = derived_7.contiguous()
        return [derived_6, derived_8]
