"""A candidate for conv2d_relu_hardswish in the form that models write most: `load_inline`, with all of torch's headers."""

import torch.nn as nn
from torch.utils.cpp_extension import load_inline

CUDA = """
#include <torch/extension.h>

__global__ void tail_kernel(float* values, long count) {
    long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i >= count) return;
    float x = fmaxf(values[i], 0.f);
    values[i] = x * fminf((x + 3.f) / 6.f, 1.f);
}

torch::Tensor apply_tail(torch::Tensor x) {
    x = x.contiguous();
    tail_kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), x.numel());
    return x;
}
"""
extension = load_inline("tail", "torch::Tensor apply_tail(torch::Tensor x);", CUDA, functions=["apply_tail"])


class ModelNew(nn.Module):
    def __init__(self, in_channels, out_channels, kernel_size):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size)

    def forward(self, x):
        return extension.apply_tail(self.conv(x))
