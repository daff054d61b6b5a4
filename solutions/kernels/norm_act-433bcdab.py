"""Group, instance and batch norm with an activation and a residual, forward and backward, channels last.

All three are one group norm over [samples, positions, channels]: an instance norm has a group for each channel, and a
batch norm also has one sample. Each direction is three launches: partial sums over slices of the positions, a small
one that combines them, and an elementwise pass. That pass walks backwards, so it starts with what is still in L2. Only
the input and the statistics are saved, and the activation's input is computed again.
"""

import torch
import triton
import triton.language as tl
from torch import nn

GROUP, INSTANCE, BATCH = range(3)
TILE = 4096  # elements that a program takes at a time
PROGRAMS = 1056  # for the partial sums: eight for each multiprocessor


@triton.jit
def activate(z, ACT: tl.constexpr):
    if ACT == 0:
        z = tl.where(z < 0, 0.01 * z, z)
    elif ACT == 1:
        z = tl.where(z < 0, 0.0, z)
    elif ACT == 2:
        z = z * tl.sigmoid(z)
    return z


@triton.jit
def through_activation(g, z, ACT: tl.constexpr):
    if ACT == 0:
        g = tl.where(z > 0, g, 0.01 * g)
    elif ACT == 1:
        g = tl.where(z <= 0, 0.0, g)
    elif ACT == 2:
        s = tl.sigmoid(z)
        g = g * s * (1 + z * (1 - s))
    return g


@triton.jit
def tile_at(sample, first, end, positions, channel, C: tl.constexpr, ROWS: tl.constexpr):
    row = first + tl.arange(0, ROWS)[:, None]
    return (sample.to(tl.int64) * positions + row) * C + channel[None, :], (row < end) & (channel < C)[None, :]


@triton.jit
def per_channel(pointer, channel, C: tl.constexpr):
    return tl.load(pointer + channel, channel < C, 0).to(tl.float32)[None, :]


@triton.jit
def normalise(x, shortcut, stats, weight, bias, sample, at, inside, channel, C: tl.constexpr):
    """The normalised values, and the activation's input."""
    stats += sample * 2 * C
    unit = (tl.load(x + at, inside, 0).to(tl.float32) - per_channel(stats, channel, C)) * per_channel(
        stats + C, channel, C
    )
    z = unit * per_channel(weight, channel, C) + per_channel(bias, channel, C)
    if shortcut is not None:
        z += tl.load(shortcut + at, inside, 0).to(tl.float32)
    return unit, z


@triton.jit
def store_partial(partial, first, second, channel, C: tl.constexpr):
    partial += (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * 2 * C + channel
    tl.store(partial, first, channel < C)
    tl.store(partial + C, second, channel < C)


@triton.jit(do_not_specialize=["positions", "span"])
def slice_moments(x, partial, positions, span, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each slice's mean, and its squared deviations from that."""
    sample, channel = tl.program_id(2), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start = tl.program_id(0) * span
    end = tl.minimum(start + span, positions)
    at, inside = tile_at(sample, start, end, positions, channel, C, ROWS)
    centre = tl.sum(tl.load(x + at, inside, 0).to(tl.float32), 0) / tl.minimum(ROWS, end - start)
    sums, squares = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(start, end, ROWS, loop_unroll_factor=2):
        at, inside = tile_at(sample, first, end, positions, channel, C, ROWS)
        deviation = tl.where(inside, tl.load(x + at, inside, 0).to(tl.float32) - centre[None, :], 0)
        sums += deviation
        squares += deviation * deviation
    total = tl.sum(sums, 0)
    offset = total / (end - start)
    store_partial(partial, centre + offset, tl.sum(squares, 0) - total * offset, channel, C)


@triton.jit(do_not_specialize=["positions", "span", "slices"])
def combine_moments(
    partial, stats, running_mean, running_var, batches, positions, span, slices, eps,
    C: tl.constexpr, MEMBERS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sample, member = tl.program_id(1), tl.arange(0, COLUMNS)
    channel, count = tl.program_id(0) * MEMBERS + member, positions.to(tl.float32) * MEMBERS
    partial += sample * slices * 2 * C
    centre = tl.load(partial + tl.program_id(0) * MEMBERS)
    offset, squares = 0.0, 0.0
    for step in tl.static_range(2):  # the mean, and then the deviations from it
        for first in range(0, slices, ROWS):
            row = first + tl.arange(0, ROWS)[:, None]
            inside, at = (row < slices) & (member < MEMBERS)[None, :], partial + row * 2 * C + channel[None, :]
            deviation, length = (
                tl.load(at, inside, 0) - centre - offset * step,
                tl.minimum(span, positions - row * span),
            )
            if step == 0:
                offset += tl.sum(tl.where(inside, deviation * length, 0)) / count
            else:
                squares += tl.sum(tl.where(inside, tl.load(at + C, inside, 0) + deviation * deviation * length, 0))
    mean, squares = centre + offset, tl.where(squares < 0, 0.0, squares)
    tl.store(stats + sample * 2 * C + channel, mean, member < MEMBERS)
    tl.store(stats + sample * 2 * C + C + channel, 1 / tl.sqrt(squares / count + eps), member < MEMBERS)
    if running_mean is not None:
        tl.store(running_mean + channel, 0.9 * tl.load(running_mean + channel).to(tl.float32) + 0.1 * mean)
        tl.store(
            running_var + channel, 0.9 * tl.load(running_var + channel).to(tl.float32) + 0.1 * squares / (count - 1)
        )
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


@triton.jit
def tile_from_the_end(positions, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    sample, channel = tl.num_programs(2) - 1 - tl.program_id(2), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    at, inside = tile_at(sample, first, positions, positions, channel, C, ROWS)
    return sample, channel, at, inside


@triton.jit(do_not_specialize=["positions"])
def write_output(
    x, shortcut, stats, weight, bias, out, positions,
    ACT: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sample, channel, at, inside = tile_from_the_end(positions, C, ROWS, COLUMNS)
    _, z = normalise(x, shortcut, stats, weight, bias, sample, at, inside, channel, C)
    tl.store(out + at, activate(z, ACT), inside)


@triton.jit(do_not_specialize=["positions", "span"])
def slice_gradients(
    upstream, x, shortcut, stats, weight, bias, partial, positions, span,
    ACT: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each slice's share of the bias's and the weight's gradients."""
    sample, channel = tl.program_id(2), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start = tl.program_id(0) * span
    end = tl.minimum(start + span, positions)
    sums, products = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(start, end, ROWS):
        at, inside = tile_at(sample, first, end, positions, channel, C, ROWS)
        unit, z = normalise(x, shortcut, stats, weight, bias, sample, at, inside, channel, C)
        g = through_activation(tl.load(upstream + at, inside, 0).to(tl.float32), z, ACT)
        sums += tl.where(inside, g, 0)
        products += tl.where(inside, g * unit, 0)
    store_partial(partial, tl.sum(sums, 0), tl.sum(products, 0), channel, C)


@triton.jit(do_not_specialize=["positions", "slices", "samples"])
def combine_gradients(
    partial, weight, means, dweight, dbias, positions, slices, samples,
    C: tl.constexpr, MEMBERS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program for each sample finds its group's two means. One more sums all samples for the parameters."""
    sample, member = tl.program_id(1), tl.arange(0, COLUMNS)
    channel, is_member = tl.program_id(0) * MEMBERS + member, member < MEMBERS
    start, end = tl.where(sample < samples, sample * slices, 0), tl.minimum(sample + 1, samples) * slices
    sums, products = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        inside, at = (row < end) & is_member[None, :], partial + row * 2 * C + channel[None, :]
        sums += tl.sum(tl.load(at, inside, 0), 0)
        products += tl.sum(tl.load(at + C, inside, 0), 0)
    if sample < samples:
        share = tl.load(weight + channel, is_member, 0).to(tl.float32) / (positions.to(tl.float32) * MEMBERS)
        tl.store(means + sample * 2 * C + channel, tl.sum(sums * share), is_member)
        tl.store(means + sample * 2 * C + C + channel, tl.sum(products * share), is_member)
    else:
        tl.store(dbias + channel, sums, is_member)
        tl.store(dweight + channel, products, is_member)


@triton.jit(do_not_specialize=["positions"])
def write_gradient(
    upstream, x, shortcut, stats, weight, bias, means, dx, dshortcut, positions,
    ACT: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sample, channel, at, inside = tile_from_the_end(positions, C, ROWS, COLUMNS)
    unit, z = normalise(x, shortcut, stats, weight, bias, sample, at, inside, channel, C)
    g = through_activation(tl.load(upstream + at, inside, 0).to(tl.float32), z, ACT)
    if shortcut is not None:
        tl.store(dshortcut + at, g, inside)
    means += sample * 2 * C
    g = g * per_channel(weight, channel, C) - per_channel(means, channel, C) - unit * per_channel(means + C, channel, C)
    tl.store(dx + at, g * per_channel(stats + sample * 2 * C + C, channel, C), inside)


class Plan:
    """The launches' grids and tiles for one input."""

    def __init__(self, x, groups, pools_the_batch):
        channels = x.shape[1]
        self.samples = 1 if pools_the_batch else len(x)
        self.positions = x.numel() // (self.samples * channels)
        columns = min(triton.next_power_of_2(channels), 128 if channels % 128 == 0 else 64)
        rows, across = TILE // columns, triton.cdiv(channels, columns)
        tiles = triton.cdiv(self.positions, rows)
        self.span = rows * triton.cdiv(tiles, max(1, PROGRAMS // (self.samples * across)))
        self.slices = triton.cdiv(self.positions, self.span)
        self.by_slice, self.by_tile = (self.slices, across, self.samples), (tiles, across, self.samples)
        self.tile = {"C": channels, "ROWS": rows, "COLUMNS": columns, "num_warps": 8}
        members = triton.next_power_of_2(channels // groups)
        self.group = {"C": channels, "MEMBERS": channels // groups, "ROWS": max(1, 1024 // members), "COLUMNS": members}

    def pairs(self, x, count):
        return x.new_empty((self.samples * count, 2, x.shape[1]), dtype=torch.float32)


class NormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shortcut, weight, bias, module):
        norm, plan = module.norm, Plan(x, module.groups, module.kind == BATCH)
        partial, stats, out = plan.pairs(x, plan.slices), plan.pairs(x, 1), torch.empty_like(x)
        running = (
            (norm.running_mean, norm.running_var, norm.num_batches_tracked) if module.kind == BATCH else [None] * 3
        )
        slice_moments[plan.by_slice](x, partial, plan.positions, plan.span, **plan.tile)
        combine_moments[module.groups, plan.samples](
            partial, stats, *running, plan.positions, plan.span, plan.slices, norm.eps, **plan.group
        )
        write_output[plan.by_tile](
            x, shortcut, stats, weight, bias, out, plan.positions, module.activation, **plan.tile
        )
        ctx.save_for_backward(x, shortcut, stats, weight, bias)
        ctx.module = module
        return out

    @staticmethod
    def backward(ctx, upstream):
        x, shortcut, _, weight, bias = saved = ctx.saved_tensors
        module, upstream = ctx.module, upstream.contiguous(memory_format=ctx.module.layout)
        plan = Plan(x, module.groups, module.kind == BATCH)
        partial, means = plan.pairs(x, plan.slices), plan.pairs(x, 1)
        dx, dshortcut, dweight, dbias = (
            None if t is None else torch.empty_like(t) for t in (x, shortcut, weight, bias)
        )
        slice_gradients[plan.by_slice](
            upstream, *saved, partial, plan.positions, plan.span, module.activation, **plan.tile
        )
        combine_gradients[module.groups, plan.samples + 1](
            partial, weight, means, dweight, dbias, plan.positions, plan.slices, plan.samples, **plan.group
        )
        write_gradient[plan.by_tile](
            upstream, *saved, means, dx, dshortcut, plan.positions, module.activation, **plan.tile
        )
        return dx, dshortcut, dweight, dbias, None


class ModelNew(nn.Module):
    def __init__(self, kind, dimensions, channels, groups, activation, eps):
        super().__init__()
        self.norm = (
            nn.BatchNorm1d(channels, eps) if kind == BATCH else nn.GroupNorm(1, channels, eps)
        )  # for its tensors
        self.kind, self.groups, self.activation = kind, groups if kind == GROUP else channels, activation
        self.layout = torch.channels_last if dimensions == 2 else torch.channels_last_3d

    def forward(self, x, shortcut=None):
        x, shortcut = (None if t is None else t.contiguous(memory_format=self.layout) for t in (x, shortcut))
        return NormAct.apply(x, shortcut, self.norm.weight, self.norm.bias, self)
