"""The image decoder's residual block by Winograd's F(4 x 4, 3 x 3), for wide channels in powers of two.

A tile of 4 x 4 outputs takes 36 products of channels, where a direct convolution takes 144. `spread` applies the norm
and SiLU and transforms 6 x 6 inputs, cuBLAS multiplies, and `collect` transforms back, and adds the shortcut or gathers
the next norm's statistics. The passes move more memory, so this pays only from about 256 channels.

The transforms amplify rounding, so the points are 0, +-2/3, +-3/2 and infinity, which amplify it least, and the
transformed values are kept in fp16, which is 8 times finer than bf16. They cannot overflow: the norm bounds the
activations, which are scaled by its largest gain, and each filter is scaled to unit length.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

A, B = tl.constexpr(2 / 3), tl.constexpr(3 / 2)
BAND = 1 << 21  # tiles times channels that are transformed at once, which bounds the memory
RUN = 32  # pixels in a part of the input's statistics
BLOCK = 256  # channels of a tile in one program: two for each thread


@triton.jit
def of_inputs(d):
    even_a, odd_a = d[4] - B * B * d[2], d[3] - B * B * d[1]
    even_b, odd_b = d[4] - A * A * d[2], d[3] - A * A * d[1]
    first, last = d[0] + d[4] - (A * A + B * B) * d[2], d[1] + d[5] - (A * A + B * B) * d[3]
    return first, even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b, even_b - B * odd_b, last


@triton.jit
def of_weights(g):
    by_a: tl.constexpr = 1 / (2 * A * A * (A * A - B * B))
    by_b: tl.constexpr = 1 / (2 * B * B * (B * B - A * A))
    even_a, odd_a = (g[0] + A * A * g[2]) * by_a, g[1] * (A * by_a)
    even_b, odd_b = (g[0] + B * B * g[2]) * by_b, g[1] * (B * by_b)
    return g[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g[2]


@triton.jit
def of_products(m):
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = m[5] + A * A * A * odd_a + B * B * B * odd_b
    return m[0] + even_a + even_b, A * odd_a + B * odd_b, A * A * even_a + B * B * even_b, last


@triton.jit
def column_of(rows, j: tl.constexpr):
    values = ()
    for i in tl.static_range(len(rows)):
        values += (rows[i][j],)
    return values


@triton.jit
def transform_weights(weight, gain, offset, filters, factors, IN: tl.constexpr, OUT: tl.constexpr):
    """`factors` gets what undoes the scaling for each output channel, and then the activations' scale."""
    out, channel = tl.program_id(0), tl.arange(0, IN)
    rows, squares = (), tl.zeros((IN,), tl.float32)
    for i in tl.static_range(3):
        taps = ()
        for j in tl.static_range(3):
            tap = tl.load(weight + (out * 9 + i * 3 + j) * IN + channel).to(tl.float32)
            squares += tap * tap
            taps += (tap,)
        rows += (of_weights(taps),)
    length = tl.sqrt(tl.sum(squares)) + 1e-18
    reach = tl.abs(tl.load(gain + channel).to(tl.float32)) + tl.abs(tl.load(offset + channel).to(tl.float32))
    limit = 4 * tl.max(reach) + 1e-18
    tl.store(factors + out, length * limit)
    tl.store(factors + OUT, 1 / limit, out == 0)
    for j in tl.static_range(6):
        values = of_weights(column_of(rows, j))
        for i in tl.static_range(6):
            tl.store(filters + ((i * 6 + j) * OUT + out) * IN + channel, values[i] * (1 / length))


@triton.jit
def store_sums(stats, image, part, parts, first, total, squares, CHANNELS: tl.constexpr):
    size: tl.constexpr = CHANNELS // 32
    groups: tl.constexpr = total.shape[0] // size
    stats += (image * 32 + first // size + tl.arange(0, groups)) * 2 * parts + part
    tl.store(stats, tl.sum(total.reshape(groups, size), 1))
    tl.store(stats + parts, tl.sum(squares.reshape(groups, size), 1))


@triton.jit
def gather(x, stats, pixels, CHANNELS: tl.constexpr, RUN: tl.constexpr):
    part, image = tl.num_programs(0) - 1 - tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    x += (image.to(tl.int64) * pixels + part * RUN) * CHANNELS + tl.arange(0, CHANNELS)
    total, squares = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    for i in tl.static_range(RUN):
        values = tl.load(x + i * CHANNELS, part * RUN + i < pixels, 0).to(tl.float32)
        total += values
        squares += values * values
    store_sums(stats, image, part, tl.num_programs(0), 0, total, squares, CHANNELS)


@triton.jit(do_not_specialize=["parts", "pixels"])
def join(stats, gain, offset, affine, parts, pixels, eps, CHANNELS: tl.constexpr):
    """A group's scales and shifts, halved for the SiLU. The parts are small and meet in fp64, so nothing cancels."""
    group, image = tl.program_id(0), tl.program_id(1)
    size: tl.constexpr = CHANNELS // 32
    stats += (image * 32 + group) * 2 * parts
    total, squares = tl.zeros((2048,), tl.float64), tl.zeros((2048,), tl.float64)
    for first in range(0, parts, 2048):
        part = first + tl.arange(0, 2048)
        total += tl.load(stats + part, part < parts, 0).to(tl.float64)
        squares += tl.load(stats + parts + part, part < parts, 0).to(tl.float64)
    mean = tl.sum(total) / (pixels * size)
    variance = tl.maximum((tl.sum(squares) / (pixels * size) - mean * mean).to(tl.float32), 0)
    channel = group * size + tl.arange(0, size)
    scale = tl.load(gain + channel).to(tl.float32) * tl.rsqrt(variance + eps)
    affine += image * 2 * CHANNELS + channel
    tl.store(affine, scale / 2)
    tl.store(affine + CHANNELS, (tl.load(offset + channel).to(tl.float32) - mean.to(tl.float32) * scale) / 2)


@triton.jit
def locate(start, height, width, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """A program's tile in the band, first channel, image, tile in the image, and top left pixel."""
    tile, first = tl.program_id(0) // (CHANNELS // BLOCK), tl.program_id(0) % (CHANNELS // BLOCK) * BLOCK
    across, down = (width + 3) // 4, (height + 3) // 4
    image, part = (start + tile) // (across * down), (start + tile) % (across * down)
    return tile, first, image, part, part // across * 4, part % across * 4


@triton.jit(do_not_specialize=["start", "height", "width"])
def spread(x, affine, factor, tiles, start, height, width, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    tile, first, image, _, top, left = locate(start, height, width, CHANNELS, BLOCK)
    channel = first + tl.arange(0, BLOCK)
    affine += image * 2 * CHANNELS + channel
    scale, shift, shrink = tl.load(affine), tl.load(affine + CHANNELS), tl.load(factor)
    x += ((image.to(tl.int64) * height + top - 1) * width + left - 1) * CHANNELS + channel
    loaded = ()
    for i in tl.static_range(6):
        for j in tl.static_range(6):
            inside = (top + i > 0) & (top + i <= height) & (left + j > 0) & (left + j <= width)
            loaded += ((tl.load(x + i * width * CHANNELS + j * CHANNELS, inside, 0), inside),)
    rows = ()
    for i in tl.static_range(6):
        values = ()
        for j in tl.static_range(6):
            half = loaded[i * 6 + j][0].to(tl.float32) * scale + shift
            tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
            values += ((half * tanh + half) * tl.where(loaded[i * 6 + j][1], shrink, 0),)
        rows += (of_inputs(values),)
    tiles += tile * 36 * CHANNELS + channel
    for j in tl.static_range(6):
        values = of_inputs(column_of(rows, j))
        for i in tl.static_range(6):
            tl.store(tiles + (i * 6 + j) * CHANNELS, values[i])


@triton.jit(do_not_specialize=["start", "height", "width"])
def collect(
    products, factors, bias, shortcut, out, stats, start, height, width, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
):
    tile, first, image, part, top, left = locate(start, height, width, CHANNELS, BLOCK)
    channel = first + tl.arange(0, BLOCK)
    factor, shift = tl.load(factors + channel), tl.load(bias + channel).to(tl.float32)
    products += tile * 36 * CHANNELS + channel
    corner = ((image.to(tl.int64) * height + top) * width + left) * CHANNELS + channel
    columns, added = (), ()
    if shortcut is not None:  # before any store, since it may be the output itself
        for i in tl.static_range(16):
            inside = (top + i // 4 < height) & (left + i % 4 < width)
            added += (tl.load(shortcut + corner + i // 4 * width * CHANNELS + i % 4 * CHANNELS, inside),)
    for j in tl.static_range(6):
        values = ()
        for i in tl.static_range(6):
            values += (tl.load(products + (i * 6 + j) * CHANNELS).to(tl.float32),)
        columns += (of_products(values),)
    total, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(4):
        values = of_products(column_of(columns, i))
        for j in tl.static_range(4):
            inside = (top + i < height) & (left + j < width)
            value = tl.where(inside, values[j] * factor + shift, 0)
            total += value
            squares += value * value
            if shortcut is not None:
                value += added[i * 4 + j].to(tl.float32)
            tl.store(out + corner + i * width * CHANNELS + j * CHANNELS, value, inside)
    if shortcut is None:
        store_sums(stats, image, part, (height + 3) // 4 * ((width + 3) // 4), first, total, squares, CHANNELS)


def convolve(x, stats, norm, conv, out, shortcut=None):
    """Norm, SiLU and convolution into `out`. Without a shortcut to add, it returns the statistics of the result."""
    (images, height, width, in_channels), channels = x.shape, conv.out_channels
    weight = conv.weight.contiguous(memory_format=torch.channels_last)
    filters = x.new_empty(36, channels, in_channels, dtype=torch.float16)
    factors = x.new_empty(channels + 1, dtype=torch.float32)
    affine = x.new_empty(images, 2, in_channels, dtype=torch.float32)
    transform_weights[(channels,)](weight, norm.weight, norm.bias, filters, factors, in_channels, channels)
    join[32, images](stats, norm.weight, norm.bias, affine, stats.shape[-1], height * width, norm.eps, in_channels)

    parts = triton.cdiv(height, 4) * triton.cdiv(width, 4)
    stats = x.new_empty(images, 32, 2, parts, dtype=torch.float32) if shortcut is None else None
    count = images * parts
    band = triton.cdiv(count, triton.cdiv(count * max(in_channels, channels), BAND))
    for start in range(0, count, band):
        size, where = min(band, count - start), (start, height, width)
        tiles, products = (filters.new_empty(size, 36, each) for each in (in_channels, channels))
        spread[(size * in_channels // BLOCK,)](x, affine, factors[channels:], tiles, *where, in_channels, BLOCK)
        torch.bmm(tiles.transpose(0, 1), filters.mT, out=products.transpose(0, 1))
        collect[(size * channels // BLOCK,)](
            products, factors, conv.bias, shortcut, out, stats, *where, channels, BLOCK
        )
        del tiles, products  # so that the next band reuses them
    return stats


class ModelNew(nn.Module):
    def __init__(self, in_channels, channels, eps):
        super().__init__()
        if not {in_channels, channels} <= {256, 512, 1024}:
            raise ValueError("every number of channels must be 256, 512 or 1024")
        self.norm1, self.conv1 = nn.GroupNorm(32, in_channels, eps), nn.Conv2d(in_channels, channels, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(32, channels, eps), nn.Conv2d(channels, channels, 3, padding=1)
        self.shortcut = nn.Identity() if in_channels == channels else nn.Conv2d(in_channels, channels, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1).contiguous()
        (images, height, width, in_channels), channels = x.shape, self.conv1.out_channels
        parts = triton.cdiv(height * width, RUN)
        stats = x.new_empty(images, 32, 2, parts, dtype=torch.float32)
        gather[parts, images](x, stats, height * width, in_channels, RUN, num_warps=in_channels // 128)
        middle = x.new_empty(images, height, width, channels)
        stats = convolve(x, stats, self.norm1, self.conv1, middle)
        if in_channels == channels:
            shortcut, out = x, torch.empty_like(middle)
        else:
            shortcut = out = F.linear(x, self.shortcut.weight.flatten(1), self.shortcut.bias)
        convolve(middle, stats, self.norm2, self.conv2, out, shortcut)
        return out.permute(0, 3, 1, 2)
