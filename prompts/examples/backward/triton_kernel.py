import torch
import triton
import triton.language as tl
from torch import nn

ROWS = 16  # for each program of the backward pass


@triton.jit
def forward_rows(x, gain, out, rstd, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < width
    values = tl.load(x + row * width + column, inside, 0)
    scale = tl.rsqrt(tl.sum(values * values) / width + 1e-6)
    tl.store(rstd + row, scale)
    tl.store(out + row * width + column, values * scale * tl.load(gain + column, inside, 0), inside)


@triton.jit
def backward_rows(upstream, x, gain, rstd, dx, partial, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    # The normalised row is rebuilt, not saved. The gain's gradient stays in registers for ROWS rows.
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gains, total = tl.load(gain + column, column < width, 0), tl.zeros([BLOCK], tl.float32)
    for step in range(ROWS):
        row = program * ROWS + step
        inside = column < tl.where(row < rows, width, 0)
        scale = tl.load(rstd + row, row < rows, 0)
        normalised = tl.load(x + row * width + column, inside, 0) * scale
        g = tl.load(upstream + row * width + column, inside, 0)
        total += g * normalised
        g *= gains
        tl.store(dx + row * width + column, scale * (g - normalised * (tl.sum(g * normalised) / width)), inside)
    tl.store(partial + program * width + column, total, column < width)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        rows, width = x.shape
        out, rstd = torch.empty_like(x), x.new_empty(rows)
        forward_rows[(rows,)](x, gain, out, rstd, width, BLOCK=triton.next_power_of_2(width))
        ctx.save_for_backward(x, gain, rstd)
        return out

    @staticmethod
    def backward(ctx, upstream):
        x, gain, rstd = ctx.saved_tensors
        (rows, width), programs = x.shape, triton.cdiv(len(x), ROWS)
        upstream, dx, partial = upstream.contiguous(), torch.empty_like(x), x.new_empty(programs, width)
        block = triton.next_power_of_2(width)
        backward_rows[(programs,)](upstream, x, gain, rstd, dx, partial, rows, width, ROWS=ROWS, BLOCK=block)
        return dx, partial.sum(0)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(features))

    def forward(self, x):
        return RmsNorm.apply(x.contiguous(), self.gain)
