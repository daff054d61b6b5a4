"""Upsampling folded into its convolution on Hopper, for input channels in multiples of 64 and others of 128.

After each pixel is repeated, a 3 x 3 window sees only 2 x 2 different pixels. So each of the four places in a 2 x 2
cell of the output is a 2 x 2 convolution of the small image, with sums of the weights: 4/9 of the work. `fold` adds up
those weights on every call. A persistent kernel then takes tiles of 32 x 8 pixels by 128 channels for one place. The
copy engine loads a tile with its halo, 64 channels at a time, in which each tap is only an offset. It also streams the
weights, and scatters the results. Two warpgroups multiply.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
#include <cuda.h>
#include <cuda_runtime.h>
#include <stdint.h>

#define DEV __device__ __forceinline__
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

DEV void mma(float (&d)[128], u64 a, u64 b, int add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %130, 0;"
               "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {@NAMES@}, %128, %129, p, 1, 1, 0, 0;}"
               : @OUTPUTS@ : "l"(a), "l"(b), "r"(add));
}
// A matrix descriptor for rows of 64 channels with the 128-byte swizzle, and `pitch` bytes between groups of 8 rows.
DEV u64 swizzled(u32 at, u64 pitch) { return 1ull << 62 | pitch / 16 << 32 | 1u << 16 | (at & 0x3ffff) >> 4; }
DEV void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void meet(int id) { asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory"); }
DEV void bar_arrive(u32 bar, bool go) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
               ::"r"(bar), "r"((int)go) : "memory");
}
DEV void bar_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(u32 bar, u32 parity) {
  asm volatile("{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra AGAIN;\n}"
               ::"r"(bar), "r"(parity) : "memory");
}
DEV float low(u32 v) { return __uint_as_float(v << 16); }
DEV float high(u32 v) { return __uint_as_float(v & 0xffff0000u); }
DEV u32 pack(float lo, float hi) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}

// From [output, 3, 3, input] to [place, output, 2, 2, input]. A thread takes two input channels.
__global__ void __launch_bounds__(256) fold(const u32 *weight, u32 *folded) {
  constexpr int PAIRS = IN_CHANNELS / 2;
  asm volatile("griddepcontrol.launch_dependents;");
  const int thread = blockIdx.x * 256 + threadIdx.x, channel = thread / PAIRS, pair = thread % PAIRS;
  u32 w[9];
#pragma unroll
  for (int i = 0; i < 9; i++) w[i] = weight[(channel * 9 + i) * PAIRS + pair];
#pragma unroll
  for (int place = 0; place < 4; place++)
#pragma unroll
    for (int tap = 0; tap < 4; tap++) {
      float lo = 0, hi = 0;
#pragma unroll
      for (int i = 0; i < 9; i++)
        if ((i / 3 + 1 - place / 2) / 2 == tap / 2 && (i % 3 + 1 - place % 2) / 2 == tap % 2)
          lo += low(w[i]), hi += high(w[i]);
      folded[((place * CHANNELS + channel) * 4 + tap) * PAIRS + pair] = pack(lo, hi);
    }
}

constexpr int CHUNKS = IN_CHANNELS / 64, COLUMNS = CHANNELS / 128, STAGES = 5;
constexpr int WEIGHTS = 128 * 128, HALO = 33 * 9 * 128, BUFFER = (HALO + 1023) / 1024 * 1024;
constexpr int INPUT = STAGES * WEIGHTS, OUTPUT = INPUT + 2 * BUFFER, BARS = OUTPUT + 65536, BYTES = BARS + 128 + 1024;

struct Conv {
  CUtensorMap in, weight, out;
  const u16 *bias;
  int across, down, tiles;
};
struct Tile {
  int channel, place, x, y, image;
  DEV Tile(const Conv &p, u32 i) : channel(i % COLUMNS * 128), place(i / COLUMNS % 4) {
    i /= COLUMNS * 4;
    x = i % p.across * 8, y = i / p.across % p.down * 32, image = i / p.across / p.down;
  }
};

__global__ void __launch_bounds__(288, 1) convolve(const __grid_constant__ Conv p) {
  extern __shared__ __align__(16) char raw[];
  const u32 base = (__cvta_generic_to_shared(raw) + 1023) & ~1023u;
  // The weights' barriers come first, and then the input's two.
  const auto full = [&](u32 slot) { return base + BARS + 16 * slot; };
  const auto empty = [&](u32 slot) { return full(slot) + 8; };
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0), tid = threadIdx.x & 127, lane = tid & 31, warp = tid >> 5;
  if (threadIdx.x < 2 * (STAGES + 2))
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(base + BARS + 8 * threadIdx.x), "r"(threadIdx.x % 2 ? 8 : 1) : "memory");
  proxy_fence();
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");
  u32 k = 0;  // counts taps

  if (group == 2) {
    if (tid) return;
    for (int i = blockIdx.x; i < p.tiles; i += gridDim.x) {
      const Tile t(p, i);
#pragma unroll 1
      for (int step = 0; step < 4 * CHUNKS; step++, k++) {
        const u32 slot = k % STAGES, buffer = k / 4 % 2;
        if (step % 4 == 0) {
          bar_wait(empty(STAGES + buffer), (k / 8 + 1) % 2);
          bar_expect(full(STAGES + buffer), HALO);
          asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                       "[%0], [%1, {%3, %4, %5, %6}], [%2];"
                       ::"r"(base + INPUT + buffer * BUFFER), "l"(&p.in), "r"(full(STAGES + buffer)), "r"(step * 16),
                       "r"(t.x - 1 + t.place % 2), "r"(t.y - 1 + t.place / 2), "r"(t.image) : "memory");
        }
        bar_wait(empty(slot), (k / STAGES + 1) % 2);
        bar_expect(full(slot), WEIGHTS);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%3, %4}], [%2];"
                     ::"r"(base + slot * WEIGHTS), "l"(&p.weight), "r"(full(slot)),
                     "r"(step % 4 * IN_CHANNELS + step / 4 * 64), "r"(t.place * CHANNELS + t.channel) : "memory");
      }
    }
    return;
  }

  const u32 staged = base + OUTPUT + group * 32768;  // 256 pixels by this warpgroup's 64 channels
  const u32 mine = staged + (lane / 16 * 8 + lane % 8) * 128 + (warp * 2 + lane / 8 % 2 ^ lane % 8) * 16;
  const auto release = [&](u32 done, bool go) {
    bar_arrive(empty(done % STAGES), go && lane == 0);
    bar_arrive(empty(STAGES + done / 4 % 2), go && lane == 0 && done % 4 == 3);
  };
  for (int i = blockIdx.x; i < p.tiles; i += gridDim.x) {
    const Tile t(p, i);
    const int channel = t.channel + group * 64;
    const u16 *biases = p.bias + channel + warp * 16 + lane / 4;
    const float bias[2] = {low(biases[0]), low(biases[8])};
    float d[128];
#pragma unroll 1
    for (int step = 0; step < 4 * CHUNKS; step++, k++) {
      const u32 slot = k % STAGES, buffer = k / 4 % 2, tap = step % 4;
      if (tap == 0) bar_wait(full(STAGES + buffer), k / 8 % 2);
      bar_wait(full(slot), k / STAGES % 2);
      const u64 a = swizzled(base + slot * WEIGHTS + group * 8192, 1024);
      const u64 b = swizzled(base + INPUT + buffer * BUFFER + (tap / 2 * 9 + tap % 2) * 128, 9 * 128);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int c = 0; c < 4; c++) mma(d, a + 2 * c, b + 2 * c, c ? 1 : step);
      asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
      release(k - 1, step > 0);
    }
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    meet(1 + group);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int j = 0; j < 128; j++) asm volatile("" : "+f"(d[j])::"memory");
    release(k - 1, true);
#pragma unroll
    for (int j = 0; j < 16; j++) {
      const auto pair = [&](int r) {
        return pack(d[8 * j + 2 * r] + bias[r % 2], d[8 * j + 2 * r + 1] + bias[r % 2]);
      };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                   ::"r"(mine + j * 2048), "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3)) : "memory");
    }
    proxy_fence();
    meet(1 + group);
    if (tid == 0)
      asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];\n"
                   "cp.async.bulk.commit_group;"
                   ::"l"(&p.out), "r"(staged), "r"(t.place % 2 * CHANNELS + channel), "r"(t.x), "r"(t.place / 2),
                   "r"(t.y), "r"(t.image) : "memory");
    __syncwarp();
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

#define CHECK(call) \
  if (const int error = (call)) return error

// Of a dense tensor, innermost dimension first.
template <int RANK>
static int describe(CUtensorMap &map, const void *at, const int (&shape)[RANK], const u32 (&box)[RANK]) {
  static void *encode = nullptr;
  if (!encode) CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault));
  u64 sizes[RANK], strides[RANK], stride = 2;
  for (int i = 0; i < RANK; i++) sizes[i] = shape[i], strides[i] = stride *= shape[i];
  const u32 steps[] = {1, 1, 1, 1, 1};
  return ((decltype(cuTensorMapEncodeTiled) *)encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, RANK, (void *)at, sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

extern "C" int run(const u16 *x, const u32 *weight, const u16 *bias, u32 *folded, u16 *out, cudaStream_t stream,
                   int images, int height, int width, int processors) {
  fold<<<CHANNELS * IN_CHANNELS / 512, 256, 0, stream>>>(weight, folded);
  CHECK(cudaGetLastError());
  const int across = (width + 7) / 8, down = (height + 31) / 32;
  Conv p = {{}, {}, {}, bias, across, down, images * across * down * 4 * COLUMNS};
  CHECK(describe(p.in, x, {IN_CHANNELS, width, height, images}, {64, 9, 33, 1}));
  CHECK(describe(p.weight, folded, {4 * IN_CHANNELS, 4 * CHANNELS}, {64, 128}));
  CHECK(describe(p.out, out, {2 * CHANNELS, width, 2, height, images}, {64, 8, 1, 32, 1}));
  CHECK(cudaFuncSetAttribute(convolve, cudaFuncAttributeMaxDynamicSharedMemorySize, BYTES));
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(min(p.tiles, processors)), dim3(288), BYTES, stream, &early, 1};
  return cudaLaunchKernelEx(&config, convolve, p);
}
"""


def build(source):
    command = ["nvcc", "-O3", "-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"]
    key = hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24]
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", f"{key}.so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "kernels.cu").write_text(source)
            environment = {**os.environ, "TMPDIR": folder}
            subprocess.run([*command, "kernels.cu", "-o", "kernels.so"], check=True, cwd=folder, env=environment)
            Path(folder, "kernels.so").replace(path)
    return ctypes.CDLL(str(path))


@functools.cache
def library(in_channels, channels):
    source = f"constexpr int IN_CHANNELS = {in_channels}, CHANNELS = {channels};\n{SOURCE}"
    source = source.replace("@NAMES@", ",".join(f"%{i}" for i in range(128)))
    built = build(source.replace("@OUTPUTS@", ",".join(f'"+f"(d[{i}])' for i in range(128))))
    built.run.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_int] * 4
    return built


def dense(tensor):
    """The tensor as the kernels need it: channels last, and aligned."""
    tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, in_channels, channels):
        super().__init__()
        if in_channels % 64 or channels % 128:
            raise ValueError("in_channels must be a multiple of 64, and channels of 128")
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        (images, in_channels, height, width), channels = x.shape, self.conv.out_channels
        out = x.new_empty(images, 2 * height, 2 * width, channels)
        tensors = dense(x), dense(self.conv.weight), self.conv.bias, x.new_empty(16, channels, in_channels), out
        pointers = [tensor.data_ptr() for tensor in tensors]
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        stream = torch.cuda.current_stream(x.device).cuda_stream
        if error := library(in_channels, channels).run(*pointers, stream, images, height, width, processors):
            raise RuntimeError(f"CUDA error {error}")
        return out.permute(0, 3, 1, 2)
