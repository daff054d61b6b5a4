"""A 3D U-Net's encoder stage on Hopper, from the raw weights, for channels in multiples of 32.

A block owns 32 output channels of a column of 16 x 16 voxels, keeps its weights in shared memory, and marches through
the planes. 32 channels are too narrow for the tensor cores, so each input plane is multiplied with the weights of all
three depths at once, into the accumulators of three output planes, which then move up by one. One warpgroup loads
planes and applies the previous norm and activation. Two take turns at multiplying, and write finished planes and
their sums straight from registers. More than 64 input channels take several passes, which add to the output.

The variance comes from fp32 sums of values and squares, whose cancellation stays far below the values' bf16 rounding.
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
#include <cuda_runtime.h>
#include <stdint.h>

#define DEV __device__ __forceinline__
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

DEV void wide_mma(float (&d)[48], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {@NAMES@}, %48, %49, 1, 1, 1, 0, 0;"
               : @OUTPUTS@ : "l"(a), "l"(b));
}
DEV void warp_mma(float *d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
// A matrix descriptor for rows of 32 channels with the 64-byte swizzle, and `pitch` bytes between groups of 8 rows.
DEV u64 swizzled(u32 at, u64 pitch) { return 2ull << 62 | pitch / 16 << 32 | 1u << 16 | (at & 0x3ffff) >> 4; }
DEV u32 swizzle(u32 row, u32 piece) { return row * 64 + (piece ^ row / 2 % 4) * 16; }
DEV void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void meet(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEV void signal(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }
DEV void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}
DEV void bar_arrive(u32 bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
DEV void bar_wait(u32 bar, u32 parity) {
  asm volatile("{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra AGAIN;\n}"
               ::"r"(bar), "r"(parity) : "memory");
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
DEV u32 larger(u32 a, u32 b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEV u32 activate(u32 v, float4 a) {
  u32 leaked;
  v = pack(fmaf(low(v), a.x, a.y), fmaf(high(v), a.z, a.w));
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(leaked) : "r"(v), "r"(pack(SLOPE, SLOPE)));
  return larger(v, leaked);
}
struct Affine {  // the scales and shifts of 8 channels
  float4 a[4];
  DEV uint4 operator()(uint4 v) const {
    return make_uint4(activate(v.x, a[0]), activate(v.y, a[1]), activate(v.z, a[2]), activate(v.w, a[3]));
  }
};

constexpr int TILE = 16, SIDE = TILE + 2, SLICES = CHANNELS / 32;

struct Layer {  // a convolution and the norm after it, which removes its bias
  const u16 *weight, *gain, *offset;
  float2 *sums;  // of the values and their squares, by image, block and channel
  int length;    // of a block's column, in planes
  float eps;
};
struct Volume {
  int images, depth, height, width;
  __host__ __device__ int across() const { return (width + TILE - 1) / TILE; }
  __host__ __device__ int tiles() const { return across() * ((height + TILE - 1) / TILE); }
  __host__ __device__ int columns(const Layer &layer) const { return (depth + layer.length - 1) / layer.length; }
  dim3 grid(const Layer &layer) const { return dim3(tiles() * SLICES, columns(layer), images); }
};

// A whole block turns the sums of COUNT channels into scales and shifts.
template <int COUNT, int THREADS>
DEV void join(const Layer &layer, const Volume &size, int first, Affine *affine, float2 *scratch) {
  constexpr int ROWS = THREADS / COUNT;
  const int parts = size.tiles() * size.columns(layer), channel = first + threadIdx.x % COUNT;
  const float2 *from = layer.sums + (u64)blockIdx.z * parts * CHANNELS + channel;
  float sum = 0, squares = 0;
#pragma unroll 8
  for (int i = threadIdx.x / COUNT; i < parts; i += ROWS) {
    const float2 part = from[i * CHANNELS];
    sum += part.x, squares += part.y;
  }
  scratch[threadIdx.x] = make_float2(sum, squares);
  __syncthreads();
  if (threadIdx.x < COUNT) {
    for (int i = 1; i < ROWS; i++)
      sum += scratch[i * COUNT + threadIdx.x].x, squares += scratch[i * COUNT + threadIdx.x].y;
    const float count = (float)size.depth * size.height * size.width, mean = sum / count;
    const float scale = low(layer.gain[channel]) * rsqrtf(fmaxf(squares / count - mean * mean, 0) + layer.eps);
    ((float2 *)affine)[threadIdx.x] = make_float2(scale, low(layer.offset[channel]) - mean * scale);
  }
  __syncthreads();
}

struct Column {  // a block's share of the output
  int x, y, begin, end, channel;
  DEV Column(const Layer &layer, const Volume &size)
      : x(blockIdx.x / SLICES % size.across() * TILE), y(blockIdx.x / SLICES / size.across() * TILE),
        begin(blockIdx.y * layer.length), end(min(begin + layer.length, size.depth)),
        channel(blockIdx.x % SLICES * 32) {}
};
// The weights are dealt to a product's columns in this order, so that each thread gets 8 neighbouring channels.
DEV int channel_of(int column) { return column % 8 / 2 * 8 + column / 8 * 2 + column % 2; }

// The first 256 threads write a column plane by plane. Each has 4 voxels: in two rows, of the left and the right half.
struct Writer {
  u16 *at;
  u64 plane;
  int row, inside = 0;
  float sum[8] = {}, squares[8] = {};
  DEV Writer(u16 *out, const Column &column, const Volume &size) {
    const int x = column.x + threadIdx.x % 32 / 4, y = column.y + threadIdx.x / 32 * 2;
    row = size.width * CHANNELS, plane = (u64)size.height * row;
    at = out + ((u64)blockIdx.z * size.depth + column.begin) * plane + (u64)y * row + x * CHANNELS + column.channel +
         threadIdx.x % 4 * 8;
    for (int i = 0; i < 4; i++) inside |= (x + i / 2 * 8 < size.width && y + i % 2 < size.height) << i;
  }
  DEV uint4 *voxel(int i) const { return (uint4 *)(at + i / 2 * 8 * CHANNELS + i % 2 * row); }
  template <int N> DEV void write(const float (&d)[2][N]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (!(inside >> i & 1)) continue;
      float v[8];
#pragma unroll
      for (int c = 0; c < 8; c++) {
        v[c] = d[i / 2][c / 2 * 4 + i % 2 * 2 + c % 2];
        sum[c] += v[c], squares[c] = fmaf(v[c], v[c], squares[c]);
      }
      *voxel(i) = make_uint4(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7]));
    }
    at += plane;
  }
  DEV void finish(float2 *sums) {
    __shared__ float2 warps[8][32];
#pragma unroll
    for (int c = 0; c < 8; c++) {
      for (int step = 4; step < 32; step *= 2)
        sum[c] += __shfl_xor_sync(~0u, sum[c], step), squares[c] += __shfl_xor_sync(~0u, squares[c], step);
      if (threadIdx.x % 32 < 4) warps[threadIdx.x / 32][threadIdx.x % 4 * 8 + c] = make_float2(sum[c], squares[c]);
    }
    meet(1);
    if (threadIdx.x >= 32) return;
    float2 total = {};
    for (int w = 0; w < 8; w++) total.x += warps[w][threadIdx.x].x, total.y += warps[w][threadIdx.x].y;
    sums[(((u64)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 32 + threadIdx.x] = total;
  }
};

struct Source {
  const u16 *at;
  int channels;
  bool in_cells;  // the 8 voxels of each 2 x 2 x 2 cell lie together, as a transposed convolution's product has them
};
struct Pass {  // over one or two chunks of 32 input channels
  Source source[2];
  Layer layer, before;
  Volume size;
  u16 *out;
  int first, in_channels;
};

constexpr int TAP = 96 * 64, HALO = 20992, BUFFERS = 4, TURN = 2;  // 18 x 18 voxels of a chunk, rounded up
constexpr int shared_bytes(int chunks) { return 1024 + chunks * 9 * TAP + BUFFERS * HALO; }

template <int CHUNKS, bool NORMED> __global__ void __launch_bounds__(384, 1) march(const __grid_constant__ Pass p) {
  constexpr int INPUT = CHUNKS * 9 * TAP, STAGES = BUFFERS / CHUNKS;
  extern __shared__ __align__(16) char raw[];
  __shared__ Affine affine[CHUNKS * 4];
  __shared__ u64 barriers[2 * STAGES];
  const u32 start = __cvta_generic_to_shared(raw), base = (start + 1023) & ~1023u;
  const u32 full = __cvta_generic_to_shared(barriers), empty = full + 8 * STAGES;
  char *shared = raw + (base - start);
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0);
  const Column column(p.layer, p.size);
  const int lowest = max(column.begin - 1, 0), planes = min(column.end + 1, p.size.depth) - lowest;
  if (threadIdx.x < 2 * STAGES)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(full + 8 * threadIdx.x), "r"(threadIdx.x < STAGES ? 128 : 8) : "memory");
  follow_previous_kernel();
  if (group < 2) {  // rows of 32 output channels for the planes below, at and above the input's
    const int piece = threadIdx.x % 4, row = threadIdx.x / 4 % 32;
    const u16 *from = p.layer.weight + (column.channel + channel_of(row)) * 27 * p.in_channels + p.first + piece * 8;
#pragma unroll 9
    for (int i = group; i < 27 * CHUNKS; i += 2) {
      const int chunk = i % CHUNKS, tap = i / CHUNKS;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   ::"r"(base + (chunk * 9 + tap % 9) * TAP + swizzle((2 - tap / 9) * 32 + row, piece)),
                   "l"(from + tap * p.in_channels + chunk * 32) : "memory");
    }
  }
  if constexpr (NORMED) join<CHUNKS * 32, 384>(p.before, p.size, p.first, affine, (float2 *)(shared + INPUT));
  else __syncthreads();

  if (group == 2) {
    const int piece = threadIdx.x % 4, first = threadIdx.x % 128 / 4, width = p.size.width;
    u32 offsets[CHUNKS][11], inside = 0;
#pragma unroll
    for (int j = 0; j < 11; j++) {
      const u32 voxel = first + 32 * j, y = column.y - 1 + voxel / SIDE, x = column.x - 1 + voxel % SIDE;
      const bool ok = voxel < SIDE * SIDE && y < p.size.height && x < width;
      inside |= ok << j;
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) {
        const u32 place = p.source[c].in_cells ? y / 2 * width * 4 + x / 2 * 8 + y % 2 * 2 + x % 2 : y * width + x;
        offsets[c][j] = (ok ? place * p.source[c].channels : 0) + piece * 8;
      }
    }
#pragma unroll 1
    for (int k = 0; k < planes; k++) {
      const u64 z = (u64)blockIdx.z * p.size.depth + lowest + k, area = (u64)p.size.height * width;
      const int stage = k % STAGES;
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) {
        const Source &source = p.source[c];
        const u16 *from = source.at + (source.in_cells ? z / 2 * 2 * area + z % 2 * 4 : z * area) * source.channels;
        uint4 v[11];
#pragma unroll
        for (int j = 0; j < 11; j++) v[j] = load(from + offsets[c][j]);
        __syncwarp();
        if constexpr (NORMED) {
          const Affine norm = affine[c * 4 + piece];
#pragma unroll
          for (int j = 0; j < 11; j++) v[j] = norm(v[j]);
        }
        if (c == 0) bar_wait(empty + 8 * stage, (k / STAGES + 1) % 2);
        char *to = shared + INPUT + (stage * CHUNKS + c) * HALO + swizzle(first, piece);
#pragma unroll
        for (int j = 0; j < 11; j++)
          if (j < 10 || first < 4) *(uint4 *)(to + j * 2048) = inside >> j & 1 ? v[j] : uint4{};
      }
      proxy_fence();
      bar_arrive(full + 8 * stage);
    }
    return;
  }

  Writer writer(p.out, column, p.size);
  float d[2][48] = {};
  asm volatile("cp.async.wait_all;" ::: "memory");
  proxy_fence();
  meet(1);
  if (group == 1) signal(TURN);
#pragma unroll 1
  for (int k = 0; lowest + k <= column.end; k++) {
    const bool writes = lowest + k > column.begin, adds = writes && p.first;
    uint4 earlier[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (adds && writer.inside >> i & 1) earlier[i] = load(writer.voxel(i));
    if (k < planes) {
      const int stage = k % STAGES;
      const u64 a = swizzled(base + INPUT + stage * CHUNKS * HALO + group * 8 * SIDE * 64, SIDE * 64);
      const u64 b = swizzled(base, 512);
      bar_wait(full + 8 * stage, k / STAGES % 2);
      meet(TURN + group);
#pragma unroll
      for (int j = 0; j < 96; j++) asm volatile("" : "+f"(d[j / 48][j % 48])::"memory");
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int step = 0; step < 18 * CHUNKS; step++) {
        const int chunk = step / 18, tap = step / 2 % 9, half = step % 2;
#pragma unroll
        for (int side = 0; side < 2; side++)
          wide_mma(d[side], a + (chunk * HALO / 16 + (tap / 3 * SIDE + tap % 3 + side * 8) * 4 + half * 2),
                   b + (step / 2 * TAP / 16 + half * 2));
      }
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      if (k + group < planes) signal(TURN + 1 - group);
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
      for (int j = 0; j < 96; j++) asm volatile("" : "+f"(d[j / 48][j % 48])::"memory");
      if (threadIdx.x % 32 == 0) bar_arrive(empty + 8 * stage);
    }
    if (adds) {
#pragma unroll
      for (int j = 0; j < 16; j++) {
        const u32 pair = (&earlier[j / 4].x)[j % 4];
        float *to = d[j / 8] + j % 4 * 4 + j / 4 % 2 * 2;
        to[0] += low(pair), to[1] += high(pair);
      }
    }
    if (writes) writer.write(d);
#pragma unroll
    for (int j = 0; j < 96; j++) {  // ptxas would merge plain moves, and then need every accumulator twice
      float *to = d[j / 48] + j % 48;
      if (j % 48 < 32) asm volatile("add.ftz.f32 %0, %1, 0f00000000;" : "=f"(to[0]) : "f"(to[16]));
      else *to = 0;
    }
  }
  writer.finish(p.layer.sums);
}

constexpr int PIECES = CHANNELS / 8, CELLS = 320 / PIECES;

// Norm and activation in place. A thread takes 8 channels of a 2 x 2 x 2 cell, and writes its maximum if asked to.
__global__ void __launch_bounds__(CELLS * PIECES, 2) normalise(u16 *x, u16 *pooled, Layer layer, Volume size) {
  __shared__ Affine affine[PIECES];
  __shared__ float2 scratch[CELLS * PIECES];
  follow_previous_kernel();
  join<CHANNELS, CELLS * PIECES>(layer, size, 0, affine, scratch);
  const Affine norm = affine[threadIdx.x % PIECES];
  const int depth = size.depth, height = size.height, width = size.width;
  const u32 across = (width + 1) / 2, down = (height + 1) / 2, cells = (depth + 1) / 2 * down * across;
  x += (u64)blockIdx.z * depth * height * width * CHANNELS + threadIdx.x % PIECES * 8;
  for (u32 done = blockIdx.x * CELLS + threadIdx.x / PIECES; done < cells; done += gridDim.x * CELLS) {
    const u32 cell = cells - 1 - done;  // the last planes are still in the cache
    const int plane = cell / across / down, row = cell / across % down, place = cell % across;
    const bool deep = 2 * plane + 1 < depth, tall = 2 * row + 1 < height, wide = 2 * place + 1 < width;
    u16 *corner = x + (((u64)2 * plane * height + 2 * row) * width + 2 * place) * CHANNELS;
    const auto voxel = [&](int i) {  // a cell that is cut off repeats its voxels
      return (uint4 *)(corner + (((i & 4 && deep) * height + (i & 2 && tall)) * width + (i & 1 && wide)) * CHANNELS);
    };
    uint4 v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = *voxel(i);
#pragma unroll
    for (int i = 0; i < 8; i++) *voxel(i) = v[i] = norm(v[i]);
    if (!(pooled && deep && tall && wide)) continue;
    uint4 most = v[0];
#pragma unroll
    for (int i = 1; i < 8; i++)
      most = {larger(most.x, v[i].x), larger(most.y, v[i].y), larger(most.z, v[i].z), larger(most.w, v[i].w)};
    const u64 at = (((u64)blockIdx.z * (depth / 2) + plane) * (height / 2) + row) * (width / 2) + place;
    ((uint4 *)pooled)[at * PIECES + threadIdx.x % PIECES] = most;
  }
}

// The first convolution, for an input of a few channels: all its taps make one short product.
template <int IN> __global__ void __launch_bounds__(256) stem(const u16 *x, u16 *out, Layer layer, Volume size) {
  constexpr int TAPS = 27 * IN, STEPS = (TAPS + 15) / 16;
  __shared__ u16 halo[SIDE * SIDE * SIDE * IN];
  follow_previous_kernel();
  const Column column(layer, size);
  x += (u64)blockIdx.z * size.depth * size.height * size.width * IN;
#pragma unroll 12
  for (u32 i = threadIdx.x; i < SIDE * SIDE * SIDE * IN; i += 256) {
    const u32 plane = column.begin - 1 + i / (SIDE * SIDE * IN), row = column.y - 1 + i / (SIDE * IN) % SIDE;
    const u32 place = (column.x - 1) * IN + i % (SIDE * IN);
    const bool ok = plane < size.depth && row < size.height && place < size.width * IN;
    halo[i] = ok ? x[((u64)plane * size.height + row) * size.width * IN + place] : 0;
  }
  u32 weights[STEPS][4][2] = {}, offsets[STEPS][4];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; i++) {
    const int k = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, tap = k / IN;
    offsets[i / 4][i % 4] = k < TAPS ? ((tap / 9 * SIDE + tap / 3 % 3) * SIDE + tap % 3) * IN + k % IN : 0;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const int channel = column.channel + channel_of(j * 8 + threadIdx.x % 32 / 4);
      if (k < TAPS) weights[i / 4][j][i / 2 % 2] |= (u32)layer.weight[channel * TAPS + k] << i % 2 * 16;
    }
  }
  Writer writer(out, column, size);
  __syncthreads();
#pragma unroll 2
  for (int z = 0; z < column.end - column.begin; z++) {
    float d[2][16] = {};
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
      const int side = i % 2, step = i / 2;
      const u16 *at = halo + ((z * SIDE + threadIdx.x / 32 * 2) * SIDE + side * 8 + threadIdx.x % 32 / 4) * IN;
      u32 a[4];
#pragma unroll
      for (int r = 0; r < 4; r++)
        a[r] = __byte_perm(at[r % 2 * SIDE * IN + offsets[step][r / 2 * 2]],
                           at[r % 2 * SIDE * IN + offsets[step][r / 2 * 2 + 1]], 0x5410);
#pragma unroll
      for (int j = 0; j < 4; j++)
        warp_mma(d[side] + 4 * j, a[0], a[1], a[2], a[3], weights[step][j][0], weights[step][j][1]);
    }
    writer.write(d);
  }
  writer.finish(layer.sums);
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

// The input is `head` followed by `tail`. With NORMED, the norm of the layer `before` is applied to it.
template <int IN, bool NORMED>
static int convolve(Source head, Source tail, Layer layer, Layer before, Volume size, u16 *out, cudaStream_t stream) {
  const auto chunk = [&](int first) {
    Source source = first < head.channels ? head : tail;
    source.at += first < head.channels ? first : first - head.channels;
    return source;
  };
  for (int first = 0; first < IN; first += 64) {
    const Pass p = {{chunk(first), chunk(first + 32)}, layer, before, size, out, first, IN};
    if constexpr (IN >= 64)
      if (first + 64 <= IN) CHECK(launch(march<2, NORMED>, size.grid(layer), 384, shared_bytes(2), stream, p));
    if constexpr (IN % 64)
      if (first + 64 > IN) CHECK(launch(march<1, NORMED>, size.grid(layer), 384, shared_bytes(1), stream, p));
  }
  return 0;
}

template <int IN> static int convolve_input(const u16 *x, Layer layer, Volume size, u16 *out, cudaStream_t stream) {
  if constexpr (IN < 32) return launch(stem<IN>, size.grid(layer), 256, 0, stream, x, out, layer, size);
  else return convolve<IN, false>({x, IN}, {x, IN}, layer, layer, size, out, stream);
}

extern "C" int run(Layer first, Layer second, Volume size, int blocks, cudaStream_t stream, const u16 *x, u16 *middle,
                   u16 *out, u16 *pooled) {
  CHECK(convolve_input<IN_CHANNELS>(x, first, size, middle, stream));
  CHECK((convolve<CHANNELS, true>({middle, CHANNELS}, {middle, CHANNELS}, second, first, size, out, stream)));
  return launch(normalise, dim3(blocks, 1, size.images), CELLS * PIECES, 0, stream, out, pooled, second, size);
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


class Layer(ctypes.Structure):
    _fields_ = [("tensors", ctypes.c_void_p * 4), ("length", ctypes.c_int), ("eps", ctypes.c_float)]


class Volume(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("images", "depth", "height", "width")]


@functools.cache
def library(**constants):
    source = "".join(f"#define {name} {value}\n" for name, value in constants.items()) + SOURCE
    source = source.replace("@NAMES@", ",".join(f"%{i}" for i in range(48)))
    return build(source.replace("@OUTPUTS@", ",".join(f'"+f"(d[{i}])' for i in range(48))))


def dense(tensor):
    """The tensor as the kernels need it: channels last, and aligned."""
    tensor = tensor.contiguous(memory_format=torch.channels_last_3d)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@functools.cache
def column_length(columns, depth, processors):
    """Short columns fill the GPU, but each costs two planes of halo and about two more to start."""
    lengths = {-(-depth // pieces) for pieces in range(1, depth + 1)}
    return min(lengths, key=lambda length: -(-columns * -(-depth // length) // processors) * (length + 4))


def layer(conv, norm, size, processors):
    images, depth, height, width = size
    channels, tiles = conv.out_channels, images * -(-height // 16) * -(-width // 16)
    length = 16 if conv.in_channels < 32 else column_length(tiles * channels // 32, depth, processors)
    sums = conv.weight.new_empty(tiles * -(-depth // length), channels, 2, dtype=torch.float32)
    tensors = (dense(conv.weight), norm.weight, norm.bias, sums)
    described = Layer(tuple(tensor.data_ptr() for tensor in tensors), length, norm.eps)
    described.alive = tensors
    return described


def run_stage(stage, size, tensors):
    device = tensors[0].device
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    layers = layer(stage.conv1, stage.norm1, size, processors), layer(stage.conv2, stage.norm2, size, processors)
    stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
    pointers = [None if tensor is None else ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    blocks = max(2 * processors // size[0], 1)
    if error := library(**stage.constants).run(*layers, Volume(*size), blocks, stream, *pointers):
        raise RuntimeError(f"CUDA error {error}")


class ModelNew(nn.Module):
    def __init__(self, in_channels, channels, pooled, slope, eps):
        super().__init__()
        if (in_channels > 4 and in_channels % 32) or channels % 32 or channels > 320 or not 0 <= slope <= 1:
            raise ValueError("channels must be a multiple of 32 up to 320, or at most 4 in the input; slope 0 to 1")
        self.conv1 = nn.Conv3d(in_channels, channels, 3, padding=1)
        self.norm1 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.conv2 = nn.Conv3d(channels, channels, 3, padding=1)
        self.norm2 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.pooled = pooled
        self.constants = {"IN_CHANNELS": in_channels, "CHANNELS": channels, "SLOPE": f"{float(slope)}f"}
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, x):
        (images, _, *sides), channels = x.shape, self.conv1.out_channels
        middle, out = (x.new_empty(images, *sides, channels) for _ in range(2))
        pooled = x.new_empty(images, *(side // 2 for side in sides), channels) if self.pooled else None
        run_stage(self, (images, *sides), (dense(x), middle, out, pooled))
        out = out.permute(0, 4, 1, 2, 3)
        return (out, pooled.permute(0, 4, 1, 2, 3)) if self.pooled else out
