import triton
import triton.language as tl
from torch import nn
from triton.tools.tensor_descriptor import TensorDescriptor

BLOCK_M, BLOCK_N, BLOCK_K = 128, 128, 64


@triton.jit
def linear_relu(x, w, bias, out, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    m, n = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):  # TMA reads zeros beyond the edges, so there are no masks
        acc = tl.dot(x.load([m, k]), w.load([n, k]).T, acc)
    columns = n + tl.arange(0, BLOCK_N)
    y = tl.maximum(acc + tl.load(bias + columns, columns < N, 0)[None, :], 0)  # the epilogue stays in registers
    out.store([m, n], y.to(out.dtype))


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        (M, K), N = x.shape, self.linear.out_features
        out = x.new_empty(M, N)
        # TMA needs each row to start at a multiple of 16 bytes. A descriptor costs the host some microseconds.
        a = TensorDescriptor.from_tensor(x.contiguous(), [BLOCK_M, BLOCK_K])
        b = TensorDescriptor.from_tensor(self.linear.weight.detach().contiguous(), [BLOCK_N, BLOCK_K])
        c = TensorDescriptor.from_tensor(out, [BLOCK_M, BLOCK_N])
        grid = (triton.cdiv(M, BLOCK_M), triton.cdiv(N, BLOCK_N))
        linear_relu[grid](a, b, self.linear.bias, c, N, K, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=4, num_stages=3)
        return out
