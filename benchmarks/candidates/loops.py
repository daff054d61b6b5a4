"""Python's side of loops.cpp. This text is part of each candidate, which defines SOURCE before it."""

import ctypes
import math
import pathlib
import subprocess

import torch

pathlib.Path("kernels.cpp").write_text(SOURCE)  # noqa: F821
subprocess.run(["c++", "-O1", "-shared", "-fPIC", "kernels.cpp", "-o", "kernels.so"], check=True)
library = ctypes.CDLL("./kernels.so")


def launch(name, shape, *arguments):
    def convert(value):
        if isinstance(value, torch.Tensor):
            return ctypes.c_void_p(value.data_ptr())
        if isinstance(value, tuple):
            return (ctypes.c_long * 3)(*value)
        return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_long(value or 0)

    y = torch.empty(shape)
    dense = [value.contiguous() if isinstance(value, torch.Tensor) else value for value in arguments]
    getattr(library, name)(*map(convert, [y, *dense]))
    return y


def three(values, fill=1):
    return (fill,) * (3 - len(values)) + tuple(values)


def apply(name, x):
    return launch(name, x.shape, x, x.numel())


def matmul(x, w, bias=None):
    (m, k), n = x.shape[-2:], w.shape[-2]
    return launch("matmul", (*x.shape[:-1], n), x, w, bias, math.prod(x.shape[:-2]), m, n, k)


def conv(x, layer):
    steps = zip(x.shape[2:], layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True)
    if layer.transposed:
        out = [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in steps]
    else:
        out = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in steps]
    counts = (*x.shape[:2], layer.out_channels, layer.groups, layer.transposed)
    sizes = map(three, (x.shape[2:], out, layer.kernel_size, layer.stride))
    geometry = (*sizes, three(layer.padding, 0), three(layer.dilation))
    return launch("conv", (len(x), layer.out_channels, *out), x, layer.weight, layer.bias, *counts, *geometry)


def max_pool(x, size, stride, pad=0):
    out, rank = [(n + 2 * pad - size) // stride + 1 for n in x.shape[2:]], x.ndim - 2
    geometry = (*map(three, (x.shape[2:], out, [size] * rank, [stride] * rank)), three([pad] * rank, 0))
    return launch("max_pool", (*x.shape[:2], *out), x, x.shape[0] * x.shape[1], *geometry)


def mean(x, window=None):
    *rows, length = x.shape
    return launch("mean", (*rows, length // (window or length)), x, math.prod(rows), length, window or length)


def norm(x, layer):
    (batch, channels), pixels = x.shape[:2], math.prod(x.shape[2:])
    if isinstance(layer, torch.nn.BatchNorm2d):
        view = (batch, channels, pixels)
    else:
        groups = getattr(layer, "num_groups", 1)
        view = (1, batch * groups, channels // groups * pixels)
    return launch("norm", x.shape, x, layer.weight, layer.bias, *view, channels, pixels, layer.eps)


def rms_norm(x, weight, eps):
    return launch("rms_norm", x.shape, x, weight, *x.shape, eps)


def softmax(x, dim):
    return launch("softmax", x.shape, x, math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))


def cross_entropy(x, targets):
    return launch("cross_entropy", (), x, targets, *x.shape)


def cumsum(x):
    return launch("cumsum", x.shape, x, *x.shape)


def rotate(x, cos, sin):
    return launch("rotate", x.shape, x, cos, sin, math.prod(x.shape[:-1]), *x.shape[-2:])
