"""A training step of a 3D U-Net's decoder stage on Hopper, for channels in multiples of 32.

A convolution's block owns 32 output channels of a column of 16 x 16 voxels, and marches through the planes. 32 channels
are too narrow for the tensor cores, so each input plane is multiplied with the weights of all three depths at once,
into the accumulators of three output planes. One warpgroup loads planes and applies the previous norm and activation,
and two multiply. More than 64 input channels take several passes. An input's gradient is the same convolution with
flipped weights. A weight's gradient marches in the same way, and reads both operands transposed from shared memory:
overlapping views of one plane give its taps, and three planes of the gradient give its depths.

Only the convolutions' results are saved, without their biases, which the norms remove. So those have no gradient.
A norm's backward pass reads twice, for its sums and for the gradient, and takes in that of a pool or a head on the way.
The variance comes from fp32 sums of values and squares, whose cancellation stays far below the values' bf16 rounding.
The transposed convolution and its gradients are cuBLAS products on data as it lies: nothing is shuffled.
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
from torch.autograd.function import once_differentiable

SOURCE = r"""
#include <cuda_runtime.h>
#include <stdint.h>

#define DEV __device__ __forceinline__
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

template <int TRANSPOSED> DEV void wide_mma(float (&d)[48], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {@NAMES@}, %48, %49, 1, 1, 1, %50, %50;"
               : @OUTPUTS@ : "l"(a), "l"(b), "n"(TRANSPOSED));
}
DEV void warp_mma(float *d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
// A matrix descriptor for rows of 32 channels with the 64-byte swizzle, and `pitch` bytes between groups of 8 rows.
// If the rows are summed over, the next 32 channels lie `next` bytes further on.
DEV u64 swizzled(u32 at, u64 pitch, u32 next = 16) {
  return 2ull << 62 | pitch / 16 << 32 | next / 16 << 16 | (at & 0x3ffff) >> 4;
}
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

DEV float element(const uint4 &v, int c) { return c % 2 ? high((&v.x)[c / 2]) : low((&v.x)[c / 2]); }
DEV uint4 pack(const float (&v)[8]) {
  return make_uint4(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7]));
}

constexpr int TILE = 16, SIDE = TILE + 2, SLICES = CHANNELS / 32, PIECES = CHANNELS / 8;

struct __align__(16) Norm {  // of one channel in one image
  float scale, shift, mean, inverse;
};
DEV Affine affine_of(const Norm *norms, int first) {
  const Norm *from = norms + blockIdx.z * CHANNELS + first;
  Affine affine;
#pragma unroll
  for (int i = 0; i < 4; i++, from += 2) affine.a[i] = {from[0].scale, from[0].shift, from[1].scale, from[1].shift};
  return affine;
}

struct Volume {
  int images, depth, height, width;
  __host__ __device__ int across() const { return (width + TILE - 1) / TILE; }
  __host__ __device__ u32 voxels() const { return depth * height * width; }
  dim3 grid(int slices, int length) const {
    return dim3(across() * ((height + TILE - 1) / TILE) * slices, (depth + length - 1) / length, images);
  }
};
struct Map {  // a channels-last tensor, or some of its channels
  u16 *at;
  int channels;
  int in_cells;  // the 8 voxels of each 2 x 2 x 2 cell lie together, as a transposed convolution's product has them
  DEV u16 *plane(int z, const Volume &size) const {
    const u64 number = (u64)blockIdx.z * size.depth + z, area = (u64)size.height * size.width;
    return at + (in_cells ? number / 2 * 2 * area + number % 2 * 4 : number * area) * channels;
  }
  DEV u32 place(u32 y, u32 x, const Volume &size) const {
    return (in_cells ? y / 2 * size.width * 4 + x / 2 * 8 + y % 2 * 2 + x % 2 : y * size.width + x) * channels;
  }
};
struct Input {  // of a convolution: `head` followed by `tail`, or `head` behind a norm and the activation
  Map head, tail;
  const Norm *norms;
  __host__ __device__ int channels() const { return head.channels + tail.channels; }
  __host__ __device__ Map chunk(int first) const {
    Map map = first < head.channels ? head : tail;
    map.at += first < head.channels ? first : first - head.channels;
    return map;
  }
};

struct Column {  // a block's share: `length` planes of a tile, and one of `slices` times 32 channels
  int x, y, begin, end, channel;
  DEV Column(const Volume &size, int slices, int length)
      : x(blockIdx.x / slices % size.across() * TILE), y(blockIdx.x / slices / size.across() * TILE),
        begin(blockIdx.y * length), end(min(begin + length, size.depth)), channel(blockIdx.x % slices * 32) {}
};
DEV u64 block_number() { return ((u64)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }

// A block of 32 x 16 threads sums the `count` rows of 32 columns. Each thread passes its column.
DEV float column_sum(const float *column, int count, u64 pitch) {
  __shared__ float rows[16][32];
  float sum = 0;
#pragma unroll 8
  for (int i = threadIdx.y; i < count; i += 16) sum += column[i * pitch];
  __syncthreads();
  rows[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum = 0;
  for (int i = 0; i < 16; i++) sum += rows[i][threadIdx.x];
  return sum;
}

#define CHECK(call) \
  if (const int error = (call)) return error

template <class... T, class... U>
static int launch(void (*kernel)(T...), dim3 grid, dim3 threads, int bytes, cudaStream_t stream, U... arguments) {
  if (bytes) CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, threads, (size_t)bytes, stream, &early, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// The weights are dealt to a product's columns in this order, so that each thread gets 8 neighbouring channels.
DEV int channel_of(int column) { return column % 8 / 2 * 8 + column / 8 * 2 + column % 2; }

// The first 256 threads write a column plane by plane. Each has 4 voxels: in two rows, of the left and the right half.
struct Writer {
  u16 *at;
  u32 step, two_steps, row, half, inside = 0;
  float sum[8] = {}, squares[8] = {};
  DEV Writer(const Map &out, const Column &column, const Volume &size) {
    const int x = column.x + threadIdx.x % 32 / 4, y = column.y + threadIdx.x / 32 * 2;
    at = out.plane(column.begin, size);
    step = out.plane(column.begin + 1, size) - at, two_steps = 2 * size.height * size.width * out.channels;
    row = out.place(1, 0, size), half = out.place(0, 8, size);
    at += out.place(y, x, size) + column.channel + threadIdx.x % 4 * 8;
    for (int i = 0; i < 4; i++) inside |= (x + i / 2 * 8 < size.width && y + i % 2 < size.height) << i;
  }
  DEV uint4 *voxel(int i) const { return (uint4 *)(at + (i / 2 * half + i % 2 * row)); }
  template <int N> DEV void write(const float (&d)[2][N]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (!(inside >> i & 1)) continue;
      float v[8];
#pragma unroll
      for (int c = 0; c < 8; c++) v[c] = d[i / 2][c / 2 * 4 + i % 2 * 2 + c % 2];
      const uint4 rounded = pack(v);
      *voxel(i) = rounded;
#pragma unroll
      for (int c = 0; c < 8; c++) {  // in a flat region all values round alike, and the mean must follow them
        const float value = element(rounded, c);
        sum[c] += value, squares[c] = fmaf(value, value, squares[c]);
      }
    }
    at += step, step = two_steps - step;
  }
  DEV void finish(float2 *sums) {  // of the values and their squares, by image, column and channel
    if (!sums) return;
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
    sums[block_number() * 32 + threadIdx.x] = total;
  }
};

struct Pass {  // over one or two chunks of 32 input channels
  Map source[2], out;
  const u16 *weight;
  const Norm *norms;
  float2 *sums;
  Volume size;
  int length, first, in_channels;
};

constexpr int TAP = 96 * 64, HALO = 20992, BUFFERS = 4, TURN = 2;  // 18 x 18 voxels of a chunk, rounded up
constexpr int shared_bytes(int chunks) { return 1024 + chunks * 9 * TAP + BUFFERS * HALO; }

template <int CHUNKS> __global__ void __launch_bounds__(384, 1) march(const __grid_constant__ Pass p) {
  constexpr int INPUT = CHUNKS * 9 * TAP, STAGES = BUFFERS / CHUNKS;
  extern __shared__ __align__(16) char raw[];
  __shared__ Affine affine[CHUNKS * 4];
  __shared__ u64 barriers[2 * STAGES];
  const u32 start = __cvta_generic_to_shared(raw), base = (start + 1023) & ~1023u;
  const u32 full = __cvta_generic_to_shared(barriers), empty = full + 8 * STAGES;
  char *shared = raw + (base - start);
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0);
  const Column column(p.size, p.out.channels / 32, p.length);
  const int lowest = max(column.begin - 1, 0), planes = min(column.end + 1, p.size.depth) - lowest;
  if (threadIdx.x < 2 * STAGES)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(full + 8 * threadIdx.x), "r"(threadIdx.x < STAGES ? 128 : 8) : "memory");
  follow_previous_kernel();
  if (group < 2) {  // rows of 32 output channels for the planes below, at and above the input's
    const int piece = threadIdx.x % 4, row = threadIdx.x / 4 % 32;
    const u16 *from = p.weight + (column.channel + channel_of(row)) * 27 * p.in_channels + p.first + piece * 8;
#pragma unroll 9
    for (int i = group; i < 27 * CHUNKS; i += 2) {
      const int chunk = i % CHUNKS, tap = i / CHUNKS;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   ::"r"(base + (chunk * 9 + tap % 9) * TAP + swizzle((2 - tap / 9) * 32 + row, piece)),
                   "l"(from + tap * p.in_channels + chunk * 32) : "memory");
    }
  }
  if (p.norms && threadIdx.x < CHUNKS * 4) affine[threadIdx.x] = affine_of(p.norms, p.first + threadIdx.x * 8);
  __syncthreads();

  if (group == 2) {
    const int piece = threadIdx.x % 4, first = threadIdx.x % 128 / 4, width = p.size.width;
    u32 offsets[CHUNKS][11], inside = 0;
#pragma unroll
    for (int j = 0; j < 11; j++) {
      const u32 voxel = first + 32 * j, y = column.y - 1 + voxel / SIDE, x = column.x - 1 + voxel % SIDE;
      const bool ok = voxel < SIDE * SIDE && y < p.size.height && x < width;
      inside |= ok << j;
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) offsets[c][j] = (ok ? p.source[c].place(y, x, p.size) : 0) + piece * 8;
    }
#pragma unroll 1
    for (int k = 0; k < planes; k++) {
      const int stage = k % STAGES;
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) {
        const u16 *from = p.source[c].plane(lowest + k, p.size);
        uint4 v[11];
#pragma unroll
        for (int j = 0; j < 11; j++) v[j] = load(from + offsets[c][j]);
        __syncwarp();
        if (p.norms) {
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
          wide_mma<0>(d[side], a + (chunk * HALO / 16 + (tap / 3 * SIDE + tap % 3 + side * 8) * 4 + half * 2),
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
  writer.finish(p.sums);
}

template <int IN> DEV void load_box(u16 *halo, const u16 *x, const Column &column, const Volume &size) {
  x += (u64)blockIdx.z * size.depth * size.height * size.width * IN;
#pragma unroll 12
  for (u32 i = threadIdx.x; i < SIDE * SIDE * SIDE * IN; i += 256) {
    const u32 plane = column.begin - 1 + i / (SIDE * SIDE * IN), row = column.y - 1 + i / (SIDE * IN) % SIDE;
    const u32 place = (column.x - 1) * IN + i % (SIDE * IN);
    const bool ok = plane < size.depth && row < size.height && place < size.width * IN;
    halo[i] = ok ? x[((u64)plane * size.height + row) * size.width * IN + place] : 0;
  }
}

// The first convolution, for an input of a few channels: all its taps make one short product.
template <int IN>
__global__ void __launch_bounds__(256) stem(const u16 *x, const u16 *weight, Map out, float2 *sums, Volume size) {
  constexpr int TAPS = 27 * IN, STEPS = (TAPS + 15) / 16;
  __shared__ u16 halo[SIDE * SIDE * SIDE * IN];
  follow_previous_kernel();
  const Column column(size, SLICES, TILE);
  load_box<IN>(halo, x, column, size);
  u32 weights[STEPS][4][2] = {}, offsets[STEPS][4];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; i++) {
    const int k = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, tap = k / IN;
    offsets[i / 4][i % 4] = k < TAPS ? ((tap / 9 * SIDE + tap / 3 % 3) * SIDE + tap % 3) * IN + k % IN : 0;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const int channel = column.channel + channel_of(j * 8 + threadIdx.x % 32 / 4);
      if (k < TAPS) weights[i / 4][j][i / 2 % 2] |= (u32)weight[channel * TAPS + k] << i % 2 * 16;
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
  writer.finish(sums);
}


extern "C" int convolve(cudaStream_t stream, Volume size, Input in, const u16 *weight, Map out, float2 *sums,
                        int length) {
  const dim3 grid = size.grid(out.channels / 32, length);
#if IN_CHANNELS < 32
  if (in.channels() < 32) return launch(stem<IN_CHANNELS>, grid, 256, 0, stream, in.head.at, weight, out, sums, size);
#endif
  for (int first = 0; first < in.channels(); first += 64) {
    const Map one = in.chunk(first), other = in.chunk(first + 32);
    const Pass p = {{one, other}, out, weight, in.norms, sums, size, length, first, in.channels()};
    const bool both = first + 64 <= in.channels();
    CHECK(launch(both ? march<2> : march<1>, grid, 384, shared_bytes(1 + both), stream, p));
  }
  return 0;
}

// The weights of the convolution that gives the input's gradient, with zeros for the channels that fill up a slice.
__global__ void flip(const u16 *weight, u16 *flipped, int in_channels) {
  __shared__ u16 tile[32][34];
  follow_previous_kernel();
  const int in = blockIdx.x * 32, out = blockIdx.y * 32, tap = blockIdx.z, lane = threadIdx.x;
#pragma unroll
  for (int row = threadIdx.y; row < 32; row += 8)
    tile[row][lane] = in + lane < in_channels ? weight[((out + row) * 27 + tap) * in_channels + in + lane] : 0;
  __syncthreads();
  for (int row = threadIdx.y; row < 32; row += 8)
    flipped[((in + row) * 27 + 26 - tap) * CHANNELS + out + lane] = tile[lane][row];
}

extern "C" int flip_weight(cudaStream_t stream, const u16 *weight, u16 *flipped, int in_channels) {
  return launch(flip, dim3((in_channels + 31) / 32, SLICES, 27), dim3(32, 8), 0, stream, weight, flipped, in_channels);
}

struct Correlation {
  Input in;
  const u16 *gradient;
  float *parts;  // a whole weight for each column
  Volume size;
  int length;
};
// The gradient's planes lie in a ring. Its first two slots are repeated at its end, so any three are evenly spaced.
constexpr int PLANE = TILE * TILE * 64, SLOTS = BUFFERS + 2, RING = (SLOTS + 2) * PLANE;

// Rows are two taps of a plane times 32 input channels, and columns are three depths times 32 output channels.
template <int FIRST, int PAIRS>
DEV void multiply(u32 base, u32 full, u32 empty, int planes, float *to, int in_channels) {
  const auto place = [](int tap) { return tap < 9 ? tap / 3 * SIDE + tap % 3 : 2 * SIDE + 3; };
  float d[PAIRS][48] = {};
#pragma unroll 1
  for (int k = 0; k < planes; k++) {
    const int stage = k % BUFFERS;
    const u64 a = swizzled(base + RING + stage * HALO, 512, 0), b = swizzled(base + k % SLOTS * PLANE, 512, PLANE);
    bar_wait(full + 8 * stage, k / BUFFERS % 2);
#pragma unroll
    for (int j = 0; j < 48 * PAIRS; j++) asm volatile("" : "+f"(d[j / 48][j % 48])::"memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int row = 0; row < TILE; row++)
#pragma unroll
      for (int i = 0; i < PAIRS; i++) {
        const int one = place(2 * (FIRST + i)), other = place(2 * (FIRST + i) + 1);
        wide_mma<1>(d[i], a + (((other - one) << 16) + row * SIDE + one) * 4, b + row * TILE * 4);
      }
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int j = 0; j < 48 * PAIRS; j++) asm volatile("" : "+f"(d[j / 48][j % 48])::"memory");
    if (threadIdx.x % 32 == 0) bar_arrive(empty + 8 * stage);
  }
  const int warp = threadIdx.x / 32 % 4;
  to += (threadIdx.x % 4 * 2 * 27 + 2 * FIRST + warp / 2) * in_channels + warp % 2 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int j = 0; j < 48 * PAIRS; j++) {
    const int i = j / 48, depth = 2 - j % 48 / 16, channel = j % 16 / 4 * 8 + j % 2;
    if (2 * (FIRST + i) + warp / 2 < 9)
      to[(channel * 27 + depth * 9 + 2 * i) * in_channels + j / 2 % 2 * 8] = d[i][j % 48];
  }
}

// A block sums the products of 32 input and 32 output channels over a column, for all 27 taps.
__global__ void __launch_bounds__(512, 1) correlate(const __grid_constant__ Correlation p) {
  extern __shared__ __align__(16) char raw[];
  __shared__ u64 barriers[2 * BUFFERS];
  const u32 start = __cvta_generic_to_shared(raw), base = (start + 1023) & ~1023u;
  const u32 full = __cvta_generic_to_shared(barriers), empty = full + 8 * BUFFERS;
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0), in_channels = p.in.channels();
  const Column column(p.size, in_channels / 32 * SLICES, p.length);
  const int in = column.channel / CHANNELS * 32, out = column.channel % CHANNELS, planes = column.end - column.begin;
  if (threadIdx.x < 2 * BUFFERS)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(full + 8 * threadIdx.x), "r"(threadIdx.x < BUFFERS ? 128 : 12) : "memory");
  follow_previous_kernel();
  __syncthreads();
  if (group < 3) {
    float *to = p.parts + (block_number() / (in_channels / 32 * SLICES) * CHANNELS + out) * 27 * in_channels + in;
    if (group == 0) multiply<0, 2>(base, full, empty, planes, to, in_channels);
    else if (group == 1) multiply<2, 2>(base, full, empty, planes, to, in_channels);
    else multiply<4, 1>(base, full, empty, planes, to, in_channels);
    return;
  }

  const int piece = threadIdx.x % 4, first = threadIdx.x % 128 / 4;
  const Map source = p.in.chunk(in), gradient = {(u16 *)p.gradient + out + piece * 8, CHANNELS};
  const Affine norm = p.in.norms ? affine_of(p.in.norms, in + piece * 8) : Affine{};
  u32 offsets[11], inside = 0;
#pragma unroll
  for (int j = 0; j < 11; j++) {
    const u32 voxel = first + 32 * j, y = column.y - 1 + voxel / SIDE, x = column.x - 1 + voxel % SIDE;
    const bool ok = voxel < SIDE * SIDE && y < p.size.height && x < p.size.width;
    inside |= ok << j;
    offsets[j] = (ok ? source.place(y, x, p.size) : 0) + piece * 8;
  }
  const auto copy_gradient = [&](int number) {
    const u32 z = column.begin - 1 + number, y = column.y + first / TILE, x = column.x + first % TILE;
    const u32 to = base + number % SLOTS * PLANE + swizzle(first, piece);
    const u16 *from = gradient.plane(z < p.size.depth ? z : 0, p.size);
#pragma unroll
    for (int j = 0; j < 8; j++) {
      const bool ok = z < p.size.depth && y + 2 * j < p.size.height && x < p.size.width;
      const u16 *at = from + (ok ? gradient.place(y + 2 * j, x, p.size) : 0);
#pragma unroll
      for (int repeat = 0; repeat < 2; repeat++)
        if (!repeat || (number >= SLOTS && number % SLOTS < 2))
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                       ::"r"(to + repeat * SLOTS * PLANE + j * 2048), "l"(at), "r"(ok ? 16 : 0) : "memory");
    }
  };
  copy_gradient(0), copy_gradient(1);
#pragma unroll 1
  for (int k = 0; k < planes; k++) {
    const int stage = k % BUFFERS;
    const u16 *from = source.plane(column.begin + k, p.size);
    uint4 v[11];
#pragma unroll
    for (int j = 0; j < 11; j++) v[j] = load(from + offsets[j]);
    bar_wait(empty + 8 * stage, (k / BUFFERS + 1) % 2);
    copy_gradient(k + 2);
    if (p.in.norms) {
#pragma unroll
      for (int j = 0; j < 11; j++) v[j] = norm(v[j]);
    }
    char *to = raw + (base - start) + RING + stage * HALO + swizzle(first, piece);
#pragma unroll
    for (int j = 0; j < 11; j++)
      if (j < 10 || first < 4) *(uint4 *)(to + j * 2048) = inside >> j & 1 ? v[j] : uint4{};
    asm volatile("cp.async.wait_all;" ::: "memory");
    proxy_fence();
    bar_arrive(full + 8 * stage);
  }
}

// The same for an input of a few channels. A warp takes a row of 16 voxels at a time, and all taps are its columns.
template <int IN>
__global__ void __launch_bounds__(256) correlate_stem(const u16 *x, const u16 *gradient, float *parts, Volume size) {
  constexpr int TAPS = 27 * IN, GROUPS = (TAPS + 7) / 8;
  __shared__ __align__(16) u16 halo[SIDE * SIDE * SIDE * IN];
  follow_previous_kernel();
  const Column column(size, SLICES, TILE);
  load_box<IN>(halo, x, column, size);
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
  const Map map = {(u16 *)gradient + column.channel + row * 4, CHANNELS};
  int offsets[GROUPS];
#pragma unroll
  for (int j = 0; j < GROUPS; j++) {
    const int k = min(j * 8 + row, TAPS - 1), tap = k / IN;
    offsets[j] = ((tap / 9 * SIDE + tap / 3 % 3 + warp * 2) * SIDE + tap % 3 + lane) * IN + k % IN;
  }
  float d[GROUPS][8] = {};
  __syncthreads();
#pragma unroll 2
  for (int z = 0; z < column.end - column.begin; z++) {
    const u16 *from = map.plane(column.begin + z, size);
    uint2 g[2][4];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int y = column.y + warp * 2 + i / 4, place = column.x + lane + i % 4 * 4;
      const bool ok = y < size.height && place < size.width;
      g[i / 4][i % 4] = ok ? *(const uint2 *)(from + map.place(y, place, size)) : uint2{};
    }
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const int y = i / GROUPS, j = i % GROUPS;
      const u16 *at = halo + (z * SIDE + y) * SIDE * IN + offsets[j];
      const u32 b0 = __byte_perm(at[0], at[4 * IN], 0x5410), b1 = __byte_perm(at[8 * IN], at[12 * IN], 0x5410);
      const auto product = [&](float *to, u32 v0, u32 v1, u32 v2, u32 v3) {
        warp_mma(to, __byte_perm(v0, v1, 0x5410), __byte_perm(v0, v1, 0x7632), __byte_perm(v2, v3, 0x5410),
                 __byte_perm(v2, v3, 0x7632), b0, b1);
      };
      product(d[j], g[y][0].x, g[y][1].x, g[y][2].x, g[y][3].x);
      product(d[j] + 4, g[y][0].y, g[y][1].y, g[y][2].y, g[y][3].y);
    }
  }
  float *sums = (float *)halo;
  for (int turn = 0; turn < 8; turn++) {
    __syncthreads();
    if (warp != turn) continue;
#pragma unroll
    for (int i = 0; i < 8 * GROUPS; i++) {
      const int k = i / 8 * 8 + lane * 2 + i % 2, at = (row * 4 + i % 8 / 2) * TAPS + k;
      if (k < TAPS) sums[at] = d[i / 8][i % 8] + (turn ? sums[at] : 0);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 32 * TAPS; i += 256) parts[block_number() * 32 * TAPS + i] = sums[i];
}

__global__ void join_weight(const float *parts, int count, u16 *out) {
  follow_previous_kernel();
  const int at = blockIdx.x * 32 + threadIdx.x;
  const float sum = column_sum(parts + at, count, gridDim.x * 32);
  if (!threadIdx.y) out[at] = pack(sum, 0);
}

extern "C" int weight_gradient(cudaStream_t stream, Volume size, Input in, const u16 *gradient, float *parts, u16 *out,
                               int length) {
  const dim3 grid = size.grid((in.channels() + 31) / 32 * SLICES, length), columns = size.grid(1, length);
#if IN_CHANNELS < 32
  if (in.channels() < 32)
    CHECK(launch(correlate_stem<IN_CHANNELS>, grid, 256, 0, stream, in.head.at, gradient, parts, size));
#endif
  const Correlation p = {in, gradient, parts, size, length};
  if (in.channels() >= 32) CHECK(launch(correlate, grid, 512, 1024 + RING + BUFFERS * HALO, stream, p));
  const int count = columns.x * columns.y * columns.z;
  return launch(join_weight, SLICES * 27 * in.channels(), dim3(32, 16), 0, stream, parts, count, out);
}

constexpr int CELLS = 256 / PIECES, THREADS = CELLS * PIECES;
enum Ending { PLAIN, POOL, HEAD };  // what follows an activation

__global__ void join(const float *sums, int parts, const u16 *gain, const u16 *offset, float eps, float count,
                     Norm *norms) {
  follow_previous_kernel();
  const int channel = blockIdx.x * 32 + threadIdx.x;
  sums += ((u64)blockIdx.z * parts * CHANNELS + channel) * 2;
  const float mean = column_sum(sums, parts, 2 * CHANNELS) / count;
  const float inverse = rsqrtf(fmaxf(column_sum(sums + 1, parts, 2 * CHANNELS) / count - mean * mean, 0) + eps);
  const float scale = low(gain[channel]) * inverse;
  if (threadIdx.y) return;
  norms[blockIdx.z * CHANNELS + channel] = {scale, low(offset[channel]) - mean * scale, mean, inverse};
}

extern "C" int find_norms(cudaStream_t stream, Volume size, const float *sums, int parts, const u16 *gain,
                          const u16 *offset, float eps, Norm *norms) {
  return launch(join, dim3(SLICES, 1, size.images), dim3(32, 16), 0, stream, sums, parts, gain, offset, eps,
                (float)size.voxels(), norms);
}

// Norm and activation. A thread takes 8 channels of a 2 x 2 x 2 cell. With a pool it also writes their maxima, and
// in 4 bits each the voxels that have them.
__global__ void __launch_bounds__(THREADS, 2)
    normalise(const u16 *x, const Norm *norms, u16 *out, u16 *pooled, u32 *choices, Volume size) {
  follow_previous_kernel();
  const Affine norm = affine_of(norms, threadIdx.x % PIECES * 8);
  const int depth = size.depth, height = size.height, width = size.width;
  const u32 across = (width + 1) / 2, down = (height + 1) / 2, cells = (depth + 1) / 2 * down * across;
  const u64 image = (u64)blockIdx.z * size.voxels() * CHANNELS + threadIdx.x % PIECES * 8;
  for (u32 done = blockIdx.x * CELLS + threadIdx.x / PIECES; done < cells; done += gridDim.x * CELLS) {
    const u32 cell = cells - 1 - done;  // the last planes are still in the cache
    const int plane = cell / across / down, row = cell / across % down, place = cell % across;
    const bool deep = 2 * plane + 1 < depth, tall = 2 * row + 1 < height, wide = 2 * place + 1 < width;
    const u64 corner = image + (((u64)2 * plane * height + 2 * row) * width + 2 * place) * CHANNELS;
    const auto voxel = [&](int i) {  // a cell that is cut off repeats its voxels
      return corner + (((i & 4 && deep) * height + (i & 2 && tall)) * width + (i & 1 && wide)) * CHANNELS;
    };
    uint4 v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = load(x + voxel(i));
#pragma unroll
    for (int i = 0; i < 8; i++) *(uint4 *)(out + voxel(i)) = norm(v[i]);
    if (!(ENDING == POOL && deep && tall && wide)) continue;
    float best[8];
    u32 chosen = 0;
#pragma unroll
    for (int c = 0; c < 8; c++) {
      const float scale = c % 2 ? norm.a[c / 2].z : norm.a[c / 2].x, sign = (scale > 0) - (scale < 0);
      u32 choice = 0;
      best[c] = element(v[0], c);
#pragma unroll
      for (int i = 1; i < 8; i++) {
        const float value = element(v[i], c);
        if (value * sign > best[c] * sign || value != value) best[c] = value, choice = i;
      }
      chosen |= choice << 4 * c;
    }
    const u64 at = (((u64)blockIdx.z * (depth / 2) + plane) * (height / 2) + row) * (width / 2) + place;
    ((uint4 *)pooled)[at * PIECES + threadIdx.x % PIECES] = norm(pack(best));
    choices[at * PIECES + threadIdx.x % PIECES] = chosen;
  }
}

extern "C" int write_output(cudaStream_t stream, Volume size, const u16 *x, const Norm *norms, u16 *out, u16 *pooled,
                            u32 *choices, int blocks) {
  return launch(normalise, dim3(blocks, 1, size.images), THREADS, 0, stream, x, norms, out, pooled, choices, size);
}

struct Upstream {
  const u16 *gradient;  // of the activation, or of the head's scores
  const u16 *extra;     // the gradient of the maxima, or the head's weight
  const u32 *choices;
};
struct Small {  // gradients that are sums over all voxels. That of the convolution's bias is zero
  u16 *conv_bias, *offset, *gain, *head_bias, *head_weight;
};
// Rows of sums, in the order of `Small` from the offset on.
__host__ __device__ constexpr int sum_rows(Ending ending) { return ending == HEAD ? 3 + CLASSES : 2; }

// Runs twice. The first time it writes each block's sums. With their totals it then writes the gradient of `x`,
// from the end, which is still in the cache. A thread takes 8 channels of several voxels at a time.
template <Ending KIND, bool WRITES> __global__ void __launch_bounds__(THREADS, KIND == HEAD && !WRITES ? 1 : 2)
    through_norm(Upstream up, const u16 *x, const Norm *norms, float *sums, u16 *dx, Volume size) {
  constexpr int ROWS = sum_rows(KIND), LABELS = KIND == HEAD ? CLASSES : 1, AT_ONCE = KIND == HEAD && !WRITES ? 8 : 4;
  follow_previous_kernel();
  const int piece = threadIdx.x % PIECES;
  const u32 voxels = size.voxels(), runs = (voxels + AT_ONCE * CELLS - 1) / (AT_ONCE * CELLS);
  const u64 image = (u64)blockIdx.z * voxels * CHANNELS + piece * 8;
  norms += blockIdx.z * CHANNELS + piece * 8;
  float scale[8], shift[8], slope[8], level[8], weight[LABELS][8], total[ROWS][8] = {};
#pragma unroll
  for (int c = 0; c < 8; c++) {
    const Norm norm = norms[c];
    scale[c] = norm.scale, shift[c] = norm.shift, level[c] = norm.mean;
    if constexpr (WRITES) {  // the two means that the norm takes away make a line in x
      const float *from = sums + blockIdx.z * 2 * CHANNELS + piece * 8 + c;
      slope[c] = -norm.scale * (norm.inverse * (from[CHANNELS] / voxels));
      level[c] = -norm.scale * (from[0] / voxels) - slope[c] * norm.mean;
    }
    if constexpr (KIND == HEAD)
#pragma unroll
      for (int k = 0; k < LABELS; k++) weight[k][c] = low(up.extra[k * CHANNELS + piece * 8 + c]);
  }
  for (u32 run = blockIdx.x; run < runs; run += gridDim.x) {
    const u32 first = (WRITES ? runs - 1 - run : run) * AT_ONCE * CELLS + threadIdx.x / PIECES;
    uint4 values[AT_ONCE], given[AT_ONCE], maxima[AT_ONCE];
    u32 misses[AT_ONCE];  // 4 zero bits for each channel whose maximum is here
    u16 scores[AT_ONCE][LABELS];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const u32 voxel = min(first + i * CELLS, voxels - 1);
      values[i] = load(x + image + (u64)voxel * CHANNELS);
      if constexpr (KIND == HEAD) {
#pragma unroll
        for (int k = 0; k < LABELS; k++) scores[i][k] = up.gradient[((u64)blockIdx.z * LABELS + k) * voxels + voxel];
      } else {
        given[i] = load(up.gradient + image + (u64)voxel * CHANNELS);
      }
      if constexpr (KIND == POOL) {
        const u32 place = voxel % size.width, row = voxel / size.width % size.height;
        const u32 plane = voxel / size.width / size.height;
        const u32 deep = size.depth / 2, down = size.height / 2, across = size.width / 2;
        const bool pooled = plane / 2 < deep && row / 2 < down && place / 2 < across;
        const u64 cell = pooled ? ((blockIdx.z * deep + plane / 2) * down + row / 2) * across + place / 2 : 0;
        maxima[i] = load(up.extra + cell * CHANNELS + piece * 8);
        const u32 corner = pooled ? plane % 2 * 4 + row % 2 * 2 + place % 2 : 8;
        misses[i] = up.choices[cell * PIECES + piece] ^ corner * 0x11111111u;
      }
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      if (first + i * CELLS >= voxels) continue;
      float result[8];
#pragma unroll
      for (int c = 0; c < 8; c++) {
        const float value = element(values[i], c), z = fmaf(value, scale[c], shift[c]), leak = z > 0 ? 1 : SLOPE;
        float g = 0;
        if constexpr (KIND == HEAD) {
#pragma unroll
          for (int k = 0; k < LABELS; k++) {
            g = fmaf(low(scores[i][k]), weight[k][c], g);
            total[3 + k][c] = fmaf(low(scores[i][k]), z * leak, total[3 + k][c]);
          }
          if (c < LABELS) total[2][c] += low(scores[i][c % LABELS]);
        } else {
          g = element(given[i], c);
          if (KIND == POOL && !(misses[i] & 15u << 4 * c)) g += element(maxima[i], c);
        }
        g *= leak;
        if constexpr (WRITES) result[c] = fmaf(g, scale[c], fmaf(value, slope[c], level[c]));
        else total[0][c] += g, total[1][c] = fmaf(g, value - level[c], total[1][c]);
      }
      if constexpr (WRITES) *(uint4 *)(dx + image + (u64)(first + i * CELLS) * CHANNELS) = pack(result);
    }
  }
  if constexpr (!WRITES) {
    __shared__ float scratch[CELLS * CHANNELS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      __syncthreads();
#pragma unroll
      for (int c = 0; c < 8; c++) scratch[threadIdx.x * 8 + c] = total[row][c] * (row == 1 ? norms[c].inverse : 1);
      __syncthreads();
      for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
        float sum = 0;
        for (int i = 0; i < CELLS; i++) sum += scratch[i * CHANNELS + channel];
        sums[(block_number() * ROWS + row) * CHANNELS + channel] = sum;
      }
    }
  }
}

__global__ void join_gradients(const float *sums, int parts, int images, float *totals, Small out) {
  follow_previous_kernel();
  const int channel = blockIdx.x * 32 + threadIdx.x, row = blockIdx.y, pitch = gridDim.y * CHANNELS;
  float all = 0;
  for (int image = 0; image < images; image++) {
    const float sum = column_sum(sums + (u64)image * parts * pitch + row * CHANNELS + channel, parts, pitch);
    if (row < 2 && !threadIdx.y) totals[(image * 2 + row) * CHANNELS + channel] = sum;
    all += sum;
  }
  if (threadIdx.y) return;
  const u16 rounded = pack(all, 0);
  if (row == 0) out.offset[channel] = rounded, out.conv_bias[channel] = 0;
  else if (row == 1) out.gain[channel] = rounded;
  else if (row > 2) out.head_weight[(row - 3) * CHANNELS + channel] = rounded;
  else if (channel < CLASSES) out.head_bias[channel] = rounded;
}

// `scratch` takes the totals, and then the blocks' sums.
template <Ending KIND> static int both_runs(cudaStream_t stream, Volume size, Upstream up, const u16 *x,
                                            const Norm *norms, float *scratch, Small small, u16 *dx, int blocks) {
  const dim3 grid(blocks, 1, size.images);
  float *sums = scratch + size.images * 2 * CHANNELS;
  CHECK(launch(through_norm<KIND, false>, grid, THREADS, 0, stream, up, x, norms, sums, dx, size));
  CHECK(launch(join_gradients, dim3(SLICES, sum_rows(KIND)), dim3(32, 16), 0, stream, sums, blocks, size.images,
               scratch, small));
  return launch(through_norm<KIND, true>, grid, THREADS, 0, stream, up, x, norms, scratch, dx, size);
}

extern "C" int norm_gradient(cudaStream_t stream, Volume size, Upstream up, const u16 *x, const Norm *norms,
                             float *scratch, Small small, u16 *dx, int blocks) {
  return (up.extra ? both_runs<ENDING> : both_runs<PLAIN>)(stream, size, up, x, norms, scratch, small, dx, blocks);
}

#if CLASSES
// Norm, activation and the product with the head's weights, into one volume for each class.
__global__ void __launch_bounds__(512, 2)
    classify(const u16 *x, const Norm *norms, const u16 *weight, const u16 *bias, u16 *scores, Volume size) {
  __shared__ Affine affine[PIECES];
  follow_previous_kernel();
  if (threadIdx.x < PIECES) affine[threadIdx.x] = affine_of(norms, threadIdx.x * 8);
  __syncthreads();
  const int piece = threadIdx.x % 4, row = threadIdx.x % 32 / 4, voxels = size.depth * size.height * size.width;
  const int runs = (voxels + 31) / 32;
  x += (u64)blockIdx.z * voxels * CHANNELS + piece * 8;
  scores += (u64)blockIdx.z * voxels * CLASSES;
  for (int run = runs - 1 - (blockIdx.x * 16 + threadIdx.x / 32); run >= 0; run -= gridDim.x * 16) {
    const int first = run * 32 + row;
    float d[8] = {};
#pragma unroll
    for (int chunk = 0; chunk < SLICES; chunk++) {
      uint4 v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = load(x + (u64)min(first + 8 * i, voxels - 1) * CHANNELS + chunk * 32);
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = affine[chunk * 4 + piece](v[i]);
      const uint4 w = load(weight + min(row, CLASSES - 1) * CHANNELS + chunk * 32 + piece * 8);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        warp_mma(d + 2 * i, v[i].x, v[i + 1].x, v[i].y, v[i + 1].y, w.x, w.y);
        warp_mma(d + 2 * i, v[i].z, v[i + 1].z, v[i].w, v[i + 1].w, w.z, w.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int label = piece * 2 + i % 2, voxel = first + i / 2 * 8;
      if (label < CLASSES && voxel < voxels)
        scores[(u64)label * voxels + voxel] = pack(d[i] + low(__ldg(bias + label)), 0);
    }
  }
}


extern "C" int write_scores(cudaStream_t stream, Volume size, const u16 *x, const Norm *norms, const u16 *weight,
                            const u16 *bias, u16 *scores, int blocks) {
  return launch(classify, dim3(blocks, 1, size.images), 512, 0, stream, x, norms, weight, bias, scores, size);
}
#endif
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


LAYOUT = torch.channels_last_3d


class Volume(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("images", "depth", "height", "width")]


class Map(ctypes.Structure):
    _fields_ = [("at", ctypes.c_void_p), ("channels", ctypes.c_int), ("in_cells", ctypes.c_int)]


class Input(ctypes.Structure):
    _fields_ = [("head", Map), ("tail", Map), ("norms", ctypes.c_void_p)]


class Upstream(ctypes.Structure):
    _fields_ = [("tensors", ctypes.c_void_p * 3)]


class Small(ctypes.Structure):
    _fields_ = [("tensors", ctypes.c_void_p * 5)]


@functools.cache
def library(**constants):
    source = "".join(f"#define {name} {value}\n" for name, value in constants.items()) + SOURCE
    source = source.replace("@NAMES@", ",".join(f"%{i}" for i in range(48)))
    return build(source.replace("@OUTPUTS@", ",".join(f'"+f"(d[{i}])' for i in range(48))))


def dense(tensor):
    """The tensor as the kernels need it: channels last, and aligned."""
    tensor = tensor.contiguous(memory_format=LAYOUT)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def addresses(*tensors):
    return tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors)


def map_of(tensor, in_cells=False):
    return Map(tensor.data_ptr(), tensor.shape[1], in_cells)


@functools.cache
def column_length(columns, depth, processors):
    """Short columns fill the GPU, but each costs two planes of halo and about two more to start."""
    lengths = {-(-depth // pieces) for pieces in range(1, depth + 1)}
    return min(lengths, key=lambda length: -(-columns * -(-depth // length) // processors) * (length + 4))


class Launches:
    """The steps of one pass, on volumes of the size of `like`."""

    def __init__(self, stage, like):
        (self.images, _, *self.sides), self.like = like.shape, like
        self.stage, self.library, self.channels = stage, library(**stage.constants), stage.constants["CHANNELS"]
        self.size = Volume(self.images, *self.sides)
        self.stream = ctypes.c_void_p(torch.cuda.current_stream(like.device).cuda_stream)
        self.processors = torch.cuda.get_device_properties(like.device).multi_processor_count
        self.blocks = max(2 * self.processors // self.images, 1)

    def call(self, name, *arguments):
        arguments = [ctypes.c_void_p(each.data_ptr()) if torch.is_tensor(each) else each for each in arguments]
        if error := getattr(self.library, name)(self.stream, *arguments):
            raise RuntimeError(f"CUDA error {error} in {name}")

    def empty(self, *shape):
        return torch.empty(shape, dtype=self.like.dtype, device=self.like.device, memory_format=LAYOUT)

    def volume(self, channels):
        return self.empty(self.images, channels, *self.sides)

    def floats(self, *shape):
        return self.like.new_empty(shape, dtype=torch.float32)

    def columns(self, in_channels, slices):
        """Their length, and their number in an image."""
        depth, height, width = self.sides
        tiles = -(-height // 16) * -(-width // 16)
        length = 16 if in_channels < 32 else column_length(self.images * tiles * slices, depth, self.processors)
        return length, tiles * -(-depth // length)

    def convolve(self, source, weight, summed=False, in_cells=False):
        channels, in_channels = weight.shape[:2]
        length, columns = self.columns(in_channels, channels // 32)
        out, sums = self.volume(channels), self.floats(self.images * columns, channels, 2) if summed else None
        self.call("convolve", self.size, source, weight, map_of(out, in_cells), sums, length)
        return out, sums

    def layer(self, source, weight, gain, offset):
        """The convolution without its bias, which the norm removes, and that norm's coefficients."""
        out, sums = self.convolve(source, dense(weight), summed=True)
        norms, eps = self.floats(self.images, self.channels, 4), ctypes.c_float(self.stage.eps)
        self.call("find_norms", self.size, sums, len(sums) // self.images, gain, offset, eps, norms)
        return out, norms

    def flipped(self, weight):
        flipped = self.empty(max(weight.shape[1], 32), self.channels, 3, 3, 3)
        self.call("flip_weight", dense(weight), flipped, weight.shape[1])
        return flipped

    def weight_gradient(self, source, gradient):
        in_channels = source.head.channels + source.tail.channels
        length, columns = self.columns(in_channels, in_channels // 32 * self.channels // 32)
        out = self.empty(self.channels, in_channels, 3, 3, 3)
        parts = self.floats(self.images * columns, out.numel())
        self.call("weight_gradient", self.size, source, gradient, parts, out, length)
        return out

    def norm_gradient(self, upstream, x, norms, out, head=(None, None)):
        """Writes the gradient of `x` to `out`, and returns those of the convolution's bias, the gain and the offset."""
        bias, gain, offset = (x.new_empty(self.channels) for _ in range(3))
        scratch = self.floats(self.images * (2 + self.blocks * (3 + self.stage.constants["CLASSES"])), self.channels)
        given, small = Upstream(addresses(*upstream)), Small(addresses(bias, offset, gain, *head))
        self.call("norm_gradient", self.size, given, x, norms, scratch, small, out, self.blocks)
        return bias, gain, offset

    def both_layers(self, source, weights):
        first, first_norms = self.layer(source, weights[0], *weights[2:4])
        middle = Input(map_of(first), norms=first_norms.data_ptr())
        return first, first_norms, *self.layer(middle, weights[4], *weights[6:8])

    def both_gradients(self, upstream, source, layers, second_weight, needs, head=(None, None)):
        """Those of the first convolution's result, and of the eight weights. `needs` is of these too."""
        first, first_norms, second, second_norms = layers
        gradient, middle = self.volume(self.channels), Input(map_of(first), norms=first_norms.data_ptr())
        small = self.norm_gradient(upstream, second, second_norms, gradient, head)
        later = self.weight_gradient(middle, gradient) if needs[4] else None, *small
        gradient, _ = self.convolve(Input(map_of(gradient)), self.flipped(second_weight))
        small = self.norm_gradient([gradient], first, first_norms, gradient)
        return gradient, (self.weight_gradient(source, gradient) if needs[0] else None, *small, *later)


def layer_weights(stage):
    modules = stage.conv1, stage.norm1, stage.conv2, stage.norm2
    return [tensor for module in modules for tensor in (module.weight, module.bias)]


def as_rows(tensor):
    return tensor.permute(0, 2, 3, 4, 1).flatten(0, 3)


def joined(grown, skip):
    return Input(Map(grown.data_ptr(), skip.shape[1], True), map_of(skip))


def bias_gradient(total, gradient, weight):
    """A norm's gradient sums to zero, so only the borders count in `total`. This takes out what rounding left over."""
    channels = len(total)
    leftover = as_rows(gradient).view(-1, 8 * channels).sum(0, dtype=total.dtype).view(8, channels, 1).sum(0)
    return (total - (weight.sum((2, 3, 4), dtype=total.dtype) * leftover).sum(0)).to(weight.dtype)


class Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx, stage, x, skip, grow_weight, grow_bias, head_weight, head_bias, *weights):
        run, x, skip = Launches(stage, skip), dense(x), dense(skip)
        grown = torch.addmm(grow_bias.repeat(8), as_rows(x), as_rows(grow_weight).reshape(x.shape[1], -1))
        layers = run.both_layers(joined(grown, skip), weights)
        if stage.head:
            out = x.new_empty(run.images, len(head_bias), *run.sides)
            run.call("write_scores", run.size, *layers[2:], dense(head_weight), head_bias, out, run.blocks)
        else:
            out = run.volume(run.channels)
            run.call("write_output", run.size, *layers[2:], out, None, None, run.blocks)
        ctx.save_for_backward(x, skip, grown, grow_weight, head_weight, weights[0], weights[4], *layers)
        ctx.stage = stage
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, upstream):
        x, skip, grown, grow_weight, head_weight, first_weight, second_weight, *layers = ctx.saved_tensors
        run, needs, head = Launches(ctx.stage, skip), ctx.needs_input_grad, (None, None)
        if ctx.stage.head:
            head = x.new_empty(len(head_weight)), run.empty(*head_weight.shape)
        upstream = [upstream.contiguous(), dense(head_weight)] if ctx.stage.head else [dense(upstream)]
        gradient, weights = run.both_gradients(upstream, joined(grown, skip), layers, second_weight, needs[7:], head)
        source, flipped = Input(map_of(gradient)), run.flipped(first_weight)
        dx = dweight = dbias = None
        if needs[1] or needs[3] or needs[4]:
            cells, sums = run.convolve(source, flipped[: run.channels], summed=True, in_cells=True)
            cells = as_rows(cells).view(grown.shape)
            if needs[4]:
                dbias = bias_gradient(sums[..., 0].sum(0), gradient, first_weight[:, : run.channels])
            if needs[1]:
                dx = run.empty(*x.shape)
                torch.mm(cells, as_rows(grow_weight).reshape(x.shape[1], -1).t(), out=as_rows(dx))
            if needs[3]:
                dweight = (as_rows(x).t() @ cells).view(-1, 2, 2, 2, run.channels).permute(0, 4, 1, 2, 3)
            del cells
        dskip = run.convolve(source, flipped[run.channels :])[0] if needs[2] else None
        return None, dx, dskip, dweight, dbias, head[1], head[0], *weights


class ModelNew(nn.Module):
    def __init__(self, in_channels, channels, classes, slope, eps):
        super().__init__()
        if channels % 32 or channels > 320 or classes > 8 or not 0 <= slope <= 1:
            raise ValueError("channels must be a multiple of 32 up to 320, classes at most 8, and slope from 0 to 1")
        self.grow = nn.ConvTranspose3d(in_channels, channels, 2, 2)
        self.conv1 = nn.Conv3d(2 * channels, channels, 3, padding=1)
        self.norm1 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.conv2 = nn.Conv3d(channels, channels, 3, padding=1)
        self.norm2 = nn.InstanceNorm3d(channels, eps, affine=True)
        self.head, self.eps = nn.Conv3d(channels, classes, 1) if classes else None, eps
        self.constants = {"IN_CHANNELS": 2 * channels, "CHANNELS": channels, "CLASSES": classes}
        self.constants |= {"SLOPE": f"{float(slope)}f", "ENDING": "HEAD" if classes else "PLAIN"}
        self.to(memory_format=LAYOUT)

    def forward(self, x, skip):
        head = (self.head.weight, self.head.bias) if self.head else (None, None)
        return Up.apply(self, x, skip, self.grow.weight, self.grow.bias, *head, *layer_weights(self))
