import triton
import triton.language as tl
from torch import nn

BLOCK_M, BLOCK_N, BLOCK_K = 128, 64, 32


@triton.jit
def linear_relu(x, w, bias, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):  # num_stages turns these loads into a pipeline of cp.async
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + m * K + k[None, :], (m < M) & (k[None, :] < K), 0)
        b = tl.load(w + n * K + k[:, None], (n < N) & (k[:, None] < K), 0)
        acc = tl.dot(a, b, acc)
    y = tl.maximum(acc + tl.load(bias + n, n < N, 0), 0)  # the epilogue stays in registers
    tl.store(out + m * N + n, y.to(out.dtype.element_ty), (m < M) & (n < N))


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        x, w = x.contiguous(), self.linear.weight.contiguous()
        (M, K), N = x.shape, len(w)
        out = x.new_empty(M, N)
        grid = (triton.cdiv(M, BLOCK_M), triton.cdiv(N, BLOCK_N))
        linear_relu[grid](x, w, self.linear.bias, out, M, N, K, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8, num_stages=4)
        return out
