"""The image decoder's residual block on Hopper, from the raw weights, for channels in multiples of 128.

Each convolution is one persistent kernel over tiles of 32 x 8 pixels by 128 output channels. One warpgroup loads a
tile with its halo, 64 channels at a time, and applies group norm and SiLU on the way into shared memory, where each of
the nine taps is only an offset. Two more warpgroups multiply, with the weights arriving through the copy engine. The
first warpgroup also writes finished tiles out, adding the shortcut or gathering the next norm's statistics.

Statistics are kept as (mean, squared deviations, count) of small parts, and `join` turns them into a scale and a shift.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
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
template <int THREADS> DEV void meet(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
DEV void signal(int id) { asm volatile("bar.arrive %0, 384;" ::"r"(id) : "memory"); }
DEV void follow_previous_kernel() {
  asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
}
DEV void bar_wait(u32 bar, u32 parity) {
  asm volatile("{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra AGAIN;\n}"
               ::"r"(bar), "r"(parity) : "memory");
}
DEV void fetch_weights(u32 to, const CUtensorMap &map, u32 bar, int column, int row, bool go) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], 8192;\n"
               "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%3, %4}], [%2];\n}"
               ::"r"(to), "l"(&map), "r"(bar), "r"(column), "r"(row), "r"((int)go) : "memory");
}
DEV uint4 load(const void *from) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

DEV float low(u32 v) { return __uint_as_float(v << 16); }
DEV float high(u32 v) { return __uint_as_float(v & 0xffff0000u); }
DEV u32 pack(float lo, float hi) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV u32 add_pairs(u32 a, u32 b) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEV float silu(float half) {  // of twice the argument
  float t;
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(half));
  return fmaf(half, t, half);
}
DEV u32 activate(u32 v, float4 a) { return pack(silu(fmaf(low(v), a.x, a.y)), silu(fmaf(high(v), a.z, a.w))); }

// Sums for a thread's two quads of channels, about their first values. Lanes 16 apart hold the same channels.
struct Moments {
  float shift[2], sum[2] = {}, squares[2] = {};
  DEV explicit Moments(uint4 first) : shift{low(first.x), low(first.z)} {}
  DEV void add_quad(int i, u32 a, u32 b) {
    const float w = low(a) - shift[i], x = high(a) - shift[i], y = low(b) - shift[i], z = high(b) - shift[i];
    sum[i] += (w + x) + (y + z);
    squares[i] = fmaf(w, w, fmaf(x, x, fmaf(y, y, fmaf(z, z, squares[i]))));
  }
  DEV void add(uint4 v) { add_quad(0, v.x, v.y), add_quad(1, v.z, v.w); }
  // Writes one part of each of a warp's 32 quads, which lie `parts` apart.
  DEV void write(float4 *to, int parts, int pixels) const {
    const int lane = threadIdx.x % 32;
    const float n = 4 * pixels, other = __shfl_xor_sync(~0u, n, 16), share = other / fmaxf(n + other, 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float centre = sum[i] / fmaxf(n, 1), mean = pixels ? shift[i] + centre : 0;
      const float deviations = fmaxf(squares[i] - sum[i] * centre, 0), gap = __shfl_xor_sync(~0u, mean, 16) - mean;
      const float joined = deviations + __shfl_xor_sync(~0u, deviations, 16) + gap * share * gap * n;
      if (lane < 16) to[(u64)(lane * 2 + i) * parts] = make_float4(mean + gap * share, joined, n + other, 0);
    }
  }
};

// Eight parts for each 512 pixels and 128 channels. The grid is (pixels, channels, images).
__global__ void __launch_bounds__(256) gather(const u16 *x, float4 *stats, int pixels) {
  follow_previous_kernel();
  const int channels = gridDim.y * 128, parts = gridDim.x * 8, first = blockIdx.x * 512 + threadIdx.x / 16;
  x += (u64)blockIdx.z * pixels * channels + blockIdx.y * 128 + threadIdx.x % 16 * 8;
  const auto read = [&](int i) { return load(x + (u64)min(first + 16 * i, pixels - 1) * channels); };
  const int count = min(max(pixels - first + 15, 0) / 16, 32);
  Moments moments(read(0));
#pragma unroll 1
  for (int i = 0; i < count; i += 8) {
    uint4 v[8];
#pragma unroll
    for (int j = 0; j < 8; j++) v[j] = read(i + j);
#pragma unroll
    for (int j = 0; j < 8; j++)
      if (i + j < count) moments.add(v[j]);
  }
  moments.write(stats + (u64)(blockIdx.z * gridDim.y + blockIdx.y) * 32 * parts + blockIdx.x * 8 + threadIdx.x / 32,
                parts, count);
}

DEV float block_sum(float v) {
  __shared__ float sums[32];
  for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
  __syncthreads();
  sums[threadIdx.x / 32] = v;
  __syncthreads();
  v = sums[threadIdx.x % 32];
  for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
  return v;
}

struct Layer {  // a norm and the convolution after it
  const u16 *gain, *offset, *weight, *bias;
  float eps;
};

// One block for each image and group, of `size` channels. Scale and shift are halved for `silu`.
__global__ void __launch_bounds__(1024)
    join(const float4 *stats, Layer layer, float2 *affine, int parts, int size, float share) {
  follow_previous_kernel();
  parts *= size / 4;
  stats += (u64)blockIdx.x * parts;
  float sum = 0, squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < parts; i += 1024) sum += stats[i].x * (stats[i].z * share);
  const float mean = block_sum(sum);
#pragma unroll 4
  for (int i = threadIdx.x; i < parts; i += 1024) {
    const float4 part = stats[i];
    squares += (part.y + (part.x - mean) * (part.x - mean) * part.z) * share;
  }
  const float variance = block_sum(squares);
  if (threadIdx.x < size) {
    const int channel = blockIdx.x % 32 * size + threadIdx.x;
    const float scale = low(layer.gain[channel]) * rsqrtf(variance + layer.eps);
    affine[blockIdx.x * size + threadIdx.x] = make_float2(scale / 2, (low(layer.offset[channel]) - mean * scale) / 2);
  }
}

constexpr int STAGES = 4, HALO = 44032, PITCH = 272;  // 34 x 10 pixels of input; a padded pixel of output
constexpr int INPUT = 2 * STAGES * 8192, OUTPUT = INPUT + 2 * HALO, BARS = OUTPUT + 256 * PITCH,
              BYTES = BARS + 128 + 1024;
enum Barrier { FULL = 1, EMPTY = 3, OUT_FULL = 5, OUT_EMPTY = 6, GROUP = 7 };

struct Conv {
  CUtensorMap weight;
  const u16 *in, *bias, *shortcut;
  const float2 *affine;
  u16 *out;
  float4 *stats;
  int height, width, across, down, tiles, backwards;
};
struct Tile {
  int image, y, x, channel, index;
};

template <int IN, bool SECOND> __global__ void __launch_bounds__(384, 1)
    norm_silu_conv(const __grid_constant__ Conv p) {
  constexpr int CHUNKS = IN / 64, STEPS = 9 * CHUNKS, COLUMNS = CHANNELS / 128;
  extern __shared__ __align__(16) char raw[];
  const u32 start = __cvta_generic_to_shared(raw), base = (start + 1023) & ~1023u;
  char *shared = raw + (base - start);
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0), tid = threadIdx.x & 127, lane = tid & 31, warp = tid >> 5;
  const int count = (p.tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
  // The grid is a multiple of COLUMNS, so a block keeps its output channels.
  const int first_channel = blockIdx.x % COLUMNS * 128;
  const auto locate = [&](int i) {
    u32 t = (blockIdx.x + i * gridDim.x) / COLUMNS;
    if (p.backwards) t = p.tiles / COLUMNS - 1 - t;
    const int index = t % (p.across * p.down);
    return Tile{(int)t / (p.across * p.down), index / p.across * 32, index % p.across * 8, first_channel, index};
  };
  if (threadIdx.x == 0) {
    for (int s = 0; s < 2 * STAGES; s++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + BARS + 8 * s) : "memory");
    proxy_fence();
  }
  __syncthreads();
  follow_previous_kernel();

  if (group < 2) {  // 64 output channels by 256 pixels each
    asm volatile("setmaxnreg.dec.sync.aligned.u32 160;");
    const u32 ring = base + group * STAGES * 8192, bars = base + BARS + group * STAGES * 8;
    const int row = first_channel + group * 64;
    const auto fetch = [&](u32 k) {
      const u32 step = k % STEPS, slot = k % STAGES;
      fetch_weights(ring + slot * 8192, p.weight, bars + 8 * slot, step % 9 * IN + step / 9 * 64, row,
                    tid == 0 && k < count * STEPS);
    };
    for (int k = 0; k < STAGES - 1; k++) fetch(k);
    const float bias[2] = {low(p.bias[row + warp * 16 + lane / 4]), low(p.bias[row + warp * 16 + lane / 4 + 8])};
    const u32 mine =
        base + OUTPUT + (lane / 16 * 8 + lane % 8) * PITCH + (group * 64 + warp * 16 + lane / 8 % 2 * 8) * 2;
    u32 k = 0;
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      float d[128];
#pragma unroll 1
      for (u32 step = 0; step < STEPS; step++, k++) {
        const u32 chunk = step / 9, tap = step % 9, slot = k % STAGES;
        if (tap == 0) meet<384>(FULL + chunk % 2);
        bar_wait(bars + 8 * slot, k / STAGES % 2);
        const u64 a = swizzled(ring + slot * 8192, 1024);
        const u64 b = swizzled(base + INPUT + chunk % 2 * HALO + (tap + tap / 3 * 7) * 128, 1280);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int c = 0; c < 4; c++) mma(d, a + 2 * c, b + 2 * c, c ? 1 : step);
        asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (tap == 0 && chunk > 0 && (i + 1 < count || chunk + 1 < CHUNKS)) signal(EMPTY + (chunk - 1) % 2);
        meet<128>(GROUP + group);  // the previous step's weights are free
        fetch(k + STAGES - 1);
        __syncwarp();
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
      for (int j = 0; j < 128; j++) asm volatile("" : "+f"(d[j])::"memory");
      if (i + 1 < count) signal(EMPTY + 1);
      if (i > 0) meet<384>(OUT_EMPTY);
#pragma unroll
      for (int j = 0; j < 16; j++) {
        const auto pair = [&](int r) {
          return pack(d[8 * j + 2 * r] + bias[r % 2], d[8 * j + 2 * r + 1] + bias[r % 2]);
        };
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                     ::"r"(mine + j * 16 * PITCH), "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3)) : "memory");
      }
      signal(OUT_FULL);
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
  const auto produce = [&](const Tile &t, int chunk, bool reused) {
    const int piece = tid % 8, first = tid / 8;
    const u16 *from = p.in + (u64)t.image * p.height * p.width * IN + chunk * 64 + piece * 8;
    const float4 *affine = (const float4 *)(p.affine + t.image * IN + chunk * 64 + piece * 8);
    const float4 a0 = affine[0], a1 = affine[1], a2 = affine[2], a3 = affine[3];
    uint4 v[22];
    u32 inside = 0;
#pragma unroll
    for (int j = 0; j < 22; j++) {
      const u32 pixel = first + 16 * (j % 5), y = t.y - 1 + pixel / 10 + 8 * (j / 5), x = t.x - 1 + pixel % 10;
      const bool ok = (y < p.height) & (x < p.width) & (j < 21 || first < 4);
      v[j] = load(from + (u64)(ok ? y * p.width + x : 0) * IN);
      inside |= ok << j;
    }
    asm volatile("" : "+r"(inside));
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 22; j++) {  // in registers, while the buffer is still in use
      const u32 keep = (int)(inside << (31 - j)) >> 31;
      v[j].x = activate(v[j].x, a0) & keep, v[j].y = activate(v[j].y, a1) & keep;
      v[j].z = activate(v[j].z, a2) & keep, v[j].w = activate(v[j].w, a3) & keep;
      asm volatile("" : "+r"(v[j].x), "+r"(v[j].y), "+r"(v[j].z), "+r"(v[j].w));
    }
    if (reused) meet<384>(EMPTY + chunk % 2);
    char *to = shared + INPUT + chunk % 2 * HALO + first * 128 + (piece ^ first % 8) * 16;
#pragma unroll
    for (int j = 0; j < 22; j++)
      if (j < 21 || first < 4) *(uint4 *)(to + j * 2048) = v[j];
    proxy_fence();
    __syncwarp();
    signal(FULL + chunk % 2);
  };
  const auto write_out = [&](const Tile &t) {  // a thread takes 8 channels of one column
    const int x = t.x + tid / 16, rows = x < p.width ? min(p.height - t.y, 32) : 0;
    const u64 at =
        (((u64)t.image * p.height + t.y) * p.width + min(x, p.width - 1)) * CHANNELS + t.channel + tid % 16 * 8;
    const u32 pitch = p.width * CHANNELS;
    const auto finished = [&](int y) {
      return *(const uint4 *)(shared + OUTPUT + (y * 8 + tid / 16) * PITCH + tid % 16 * 16);
    };
    if constexpr (SECOND) {
      const auto shortcut = [&](int y) { return load(p.shortcut + at + (y < rows ? y * pitch : 0)); };
      uint4 r[16];
#pragma unroll
      for (int y = 0; y < 16; y++) r[y] = shortcut(y);
      meet<384>(OUT_FULL);
#pragma unroll
      for (int y = 0; y < 32; y++) {
        const uint4 a = finished(y), b = r[y % 16];
        const uint4 v = make_uint4(add_pairs(a.x, b.x), add_pairs(a.y, b.y), add_pairs(a.z, b.z), add_pairs(a.w, b.w));
        if (y < 16) r[y] = shortcut(y + 16);
        if (y < rows) *(uint4 *)(p.out + at + y * pitch) = v;
      }
    } else {
      meet<384>(OUT_FULL);
      Moments moments(finished(0));
#pragma unroll 1
      for (int top = 0; top < rows; top += 8) {
        uint4 v[8];
#pragma unroll
        for (int y = 0; y < 8; y++) v[y] = finished(top + y);
#pragma unroll
        for (int y = 0; y < 8; y++)
          if (top + y < rows) *(uint4 *)(p.out + at + (top + y) * pitch) = v[y], moments.add(v[y]);
      }
      const int parts = p.across * p.down * 4;
      moments.write(p.stats + (u64)(t.image * CHANNELS + t.channel) / 4 * parts + t.index * 4 + warp, parts, rows);
    }
    __syncwarp();
  };
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    const Tile t = locate(i);
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      produce(t, chunk, i > 0 || chunk > 1);
      if (chunk == 1 && i > 0) write_out(locate(i - 1)), signal(OUT_EMPTY);
    }
  }
  write_out(locate(count - 1));
}

#define CHECK(call) \
  if (const int error = (call)) return error

template <class... T>
static int launch(void (*kernel)(T...), dim3 grid, int threads, int bytes, cudaStream_t stream, T... arguments) {
  if (bytes) CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, dim3(threads), (size_t)bytes, stream, &early, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Joins the statistics of the input, of which each quad has `parts`, and convolves.
template <int IN, bool SECOND>
static int convolve(Conv p, const Layer &layer, int parts, int images, int processors, cudaStream_t stream) {
  static void *encode = nullptr;
  if (!encode) CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault));
  const u64 sizes[] = {9 * IN, CHANNELS}, strides[] = {18 * IN};
  const u32 box[] = {64, 64}, steps[] = {1, 1};
  CHECK(((decltype(cuTensorMapEncodeTiled) *)encode)(
      &p.weight, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, (void *)layer.weight, sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  p.bias = layer.bias;
  p.backwards = !SECOND;  // each pass starts on what the one before it left in the cache
  const float share = 32.0 / ((double)IN * p.height * p.width);
  CHECK(launch(join, images * 32, 1024, 0, stream, (const float4 *)p.stats, layer, (float2 *)p.affine, parts, IN / 32,
               share));
  const int blocks = min(p.tiles, processors - processors % (CHANNELS / 128));
  return launch(norm_silu_conv<IN, SECOND>, blocks, 384, BYTES, stream, p);
}

extern "C" int run(const Layer *first, const Layer *second, const u16 *x, const u16 *shortcut, u16 *middle, u16 *out,
                   float4 *stats, float2 *affine, int images, int height, int width, int processors,
                   cudaStream_t stream) {
  const int runs = (height * width + 511) / 512, across = (width + 7) / 8, down = (height + 31) / 32;
  CHECK(launch(gather, dim3(runs, IN_CHANNELS / 128, images), 256, 0, stream, x, stats, height * width));
  Conv p = {{},    x,      nullptr, shortcut, affine, middle,
            stats, height, width,   across,   down,   images * across * down * (CHANNELS / 128)};
  CHECK((convolve<IN_CHANNELS, false>(p, *first, runs * 8, images, processors, stream)));
  p.in = middle, p.out = out;
  return convolve<CHANNELS, true>(p, *second, across * down * 4, images, processors, stream);
}
"""


@functools.cache
def library(in_channels, channels):
    source = f"constexpr int IN_CHANNELS = {in_channels}, CHANNELS = {channels};\n{SOURCE}"
    source = source.replace("@NAMES@", ",".join(f"%{i}" for i in range(128)))
    source = source.replace("@OUTPUTS@", ",".join(f'"+f"(d[{i}])' for i in range(128)))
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
    built = ctypes.CDLL(str(path))
    built.run.argtypes = [ctypes.c_void_p] * 8 + [ctypes.c_int] * 4 + [ctypes.c_void_p]
    return built


class Layer(ctypes.Structure):
    _fields_ = [("tensors", ctypes.c_void_p * 4), ("eps", ctypes.c_float)]


def dense(tensor):
    """The tensor as the kernels need it: channels last, and aligned."""
    tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def layer(norm, conv):
    tensors = (norm.weight, norm.bias, dense(conv.weight), conv.bias)
    described = Layer(tuple(tensor.data_ptr() for tensor in tensors), norm.eps)
    described.alive = tensors
    return ctypes.byref(described)


class ModelNew(nn.Module):
    def __init__(self, in_channels, channels, eps):
        super().__init__()
        if in_channels % 128 or channels % 128:
            raise ValueError("every number of channels must be a multiple of 128")
        self.norm1, self.conv1 = nn.GroupNorm(32, in_channels, eps), nn.Conv2d(in_channels, channels, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(32, channels, eps), nn.Conv2d(channels, channels, 3, padding=1)
        self.shortcut = nn.Identity() if in_channels == channels else nn.Conv2d(in_channels, channels, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = dense(x)
        (images, in_channels, height, width), channels = x.shape, self.conv1.out_channels
        middle = x.new_empty(images, height, width, channels)
        if in_channels == channels:
            shortcut, out = x, torch.empty_like(middle)
        else:
            shortcut = out = F.linear(x.permute(0, 2, 3, 1), self.shortcut.weight.flatten(1), self.shortcut.bias)
        widest, parts = max(in_channels, channels), 4 * -(-height // 32) * -(-width // 8) + 8
        stats = x.new_empty(images * widest * parts, dtype=torch.float32)
        affine = x.new_empty(images * widest * 2, dtype=torch.float32)
        layers = layer(self.norm1, self.conv1), layer(self.norm2, self.conv2)
        pointers = [tensor.data_ptr() for tensor in (x, shortcut, middle, out, stats, affine)]
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        stream = torch.cuda.current_stream(x.device).cuda_stream
        if error := library(in_channels, channels).run(*layers, *pointers, images, height, width, processors, stream):
            raise RuntimeError(f"CUDA error {error}")
        return out.permute(0, 3, 1, 2)
