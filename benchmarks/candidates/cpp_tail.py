"""The same as cuda_tail.py, for a CPU."""

import torch.nn as nn
from torch.utils.cpp_extension import load_inline

CPP = """
#include <torch/extension.h>
#include <algorithm>

torch::Tensor apply_tail(torch::Tensor x) {
    x = x.contiguous();
    auto y = torch::empty_like(x);
    const float* from = x.data_ptr<float>();
    float* to = y.data_ptr<float>();
    for (long i = 0, count = x.numel(); i < count; ++i) {
        float value = std::max(from[i], 0.f);
        to[i] = value * std::min((value + 3.f) / 6.f, 1.f);
    }
    return y;
}
"""
extension = load_inline("tail", CPP, functions=["apply_tail"], extra_cflags=["-O3"])


class ModelNew(nn.Module):
    def __init__(self, in_channels, out_channels, kernel_size):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size)

    def forward(self, x):
        return extension.apply_tail(self.conv(x))
