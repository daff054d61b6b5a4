"""ResNet's basic block on Hopper, from the raw weights, for channels in multiples of 64.

Each convolution is a persistent implicit matrix product. One thread feeds a ring of stages through the copy engine,
whose im2col mode does the padding and the stride. Each other warpgroup multiplies 64 pixels and applies batch norm, the
shortcut and ReLU. A projected shortcut is a second accumulator of the last convolution, so it never reaches memory.

`whole_block` serves the first stage, whose 64 channels are too narrow for that. A block keeps all weights in shared
memory and marches down a strip of the image, with a warpgroup for each convolution. Each input row is multiplied with
the weights of all three kernel rows at once, into the accumulators of three output rows, which then move up by one.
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

struct Layer {  // a convolution and its batch norm
  const u16 *weight, *gain, *bias, *mean, *variance;
  float eps;
  int inputs, outputs, side, stride;
};

@WGMMA@

DEV float low(u32 v) { return __uint_as_float(v << 16); }
DEV float high(u32 v) { return __uint_as_float(v & 0xffff0000u); }
DEV u32 relu_pack(float lo, float hi) {
  u32 r;
  asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
struct Statistics {  // of one channel; loading is apart from use, so that other work can hide it
  u16 gain, bias, mean, variance;
  DEV void load(const Layer &l, int c) {
    gain = l.gain[c], bias = l.bias[c], mean = l.mean[c], variance = l.variance[c];
  }
  DEV float2 affine(float eps) const {
    const float scale = low(gain) * rsqrtf(low(variance) + eps);
    return make_float2(scale, low(bias) - low(mean) * scale);
  }
};

// Matrix descriptors for rows of 64 channels with the 128-byte swizzle.
DEV u64 swizzled(u32 at) { return 1ull << 62 | 64ull << 32 | 1u << 16 | (at & 0x3ffff) >> 4; }
template <int N> DEV void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}
DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> DEV void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }
DEV void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int THREADS> DEV void meet(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
DEV void follow_previous_kernel() {
  asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
}

DEV void bar_init(u32 bar, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_expect(u32 bar, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_arrive(u32 bar, bool go) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
               ::"r"(bar), "r"((int)go) : "memory");
}
DEV void bar_wait(u32 bar, u32 parity) {
  asm volatile("{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra AGAIN;\n}"
               ::"r"(bar), "r"(parity) : "memory");
}

DEV void load_tile(u32 to, const CUtensorMap &map, u32 bar, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(bar), "r"(column), "r"(row) : "memory");
}
DEV void load_tap(u32 to, const CUtensorMap &map, u32 bar, int c, int x, int y, int image, u16 dx, u16 dy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(to), "l"(&map), "r"(bar), "r"(c), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy) : "memory");
}
DEV void store_tile(const CUtensorMap &map, u32 from, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(&map), "r"(from), "r"(column), "r"(row) : "memory");
}
DEV void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEV void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

DEV uint4 load_matrices(u32 at) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at) : "memory");
  return v;
}
DEV void store_matrices(u32 at, const u32 (&v)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(at), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}

// How a convolution ends: by itself, or with either kind of shortcut.
enum Ending { PLAIN, IDENTITY, PROJECTED };
struct Product {
  CUtensorMap image, weight;
  Layer layer;
};
struct Conv {
  Product main, second;
  CUtensorMap out, residual;
  int height, width, columns, tiles, backwards;
};

template <int GROUPS, int N> struct Plan {
  static constexpr int PIXELS = GROUPS * 8192, STAGE = PIXELS + N * 128;
  static constexpr int PASS = N < 128 ? N : 128;  // the channels that a warpgroup multiplies or stores at a time
  static constexpr int REST = GROUPS * (PASS * 128 + N * 12) + 256 + 1024;
  static constexpr int STAGES = (232448 - REST) / STAGE;
  static constexpr int OUT = STAGES * STAGE, AFFINE = OUT + GROUPS * PASS * 128, FULL = AFFINE + GROUPS * N * 12;
  static constexpr int EMPTY = FULL + 8 * STAGES, RESIDUAL = EMPTY + 8 * STAGES, BYTES = OUT + REST;
};

template <int GROUPS, int N, Ending ENDING> __global__ void __launch_bounds__(128 * GROUPS + 128, 1)
    conv(const __grid_constant__ Conv p) {
  using P = Plan<GROUPS, N>;
  constexpr int PASS = P::PASS, PASSES = N / PASS;
  constexpr bool ADDS_INPUT = ENDING == IDENTITY;
  extern __shared__ __align__(16) char raw[];
  const u32 start = __cvta_generic_to_shared(raw), base = (start + 1023) & ~1023u;
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0), tid = threadIdx.x & 127, lane = tid & 31;
  if (threadIdx.x == 0) {
    for (int s = 0; s < P::STAGES; s++)
      bar_init(base + P::FULL + 8 * s, 1), bar_init(base + P::EMPTY + 8 * s, 4 * GROUPS);
    for (int g = 0; g < GROUPS; g++) bar_init(base + P::RESIDUAL + 8 * g, 1);
    proxy_fence();
  }
  __syncthreads();
  follow_previous_kernel();

  const auto corner = [&](int tile) {  // first channel, first pixel
    if (p.backwards) tile = p.tiles - 1 - tile;
    return make_int2(tile % p.columns * N, tile / p.columns * 64 * GROUPS);
  };
  u32 slot = 0, phase = 0;
  const auto stage = [&] { return base + slot * P::STAGE; };
  const auto advance = [&] {
    if (++slot == P::STAGES) slot = 0, phase ^= 1;
  };

  if (group == GROUPS) {
    if constexpr (GROUPS == 3) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (tid != 0) return;
    const auto claim = [&](int bytes) {
      bar_wait(base + P::EMPTY + 8 * slot, phase ^ 1);
      bar_expect(base + P::FULL + 8 * slot, bytes);
      return base + P::FULL + 8 * slot;
    };
    const auto feed = [&](const Product &q, int2 at) {
      const int side = q.layer.side, stride = q.layer.stride, row = at.y / p.width;
      const int x = at.y % p.width * stride - side / 2, y = row % p.height * stride - side / 2, image = row / p.height;
#pragma unroll 1
      for (int dy = 0, k = 0; dy < side; dy++)
#pragma unroll 1
        for (int dx = 0; dx < side; dx++)
#pragma unroll 1
          for (int c = 0; c < q.layer.inputs; c += 64, k += 64, advance()) {
            const u32 full = claim(P::STAGE);
            if (side * stride == 1)
              load_tile(stage(), q.image, full, c, at.y);
            else
              load_tap(stage(), q.image, full, c, x, y, image, dx, dy);
            load_tile(stage() + P::PIXELS, q.weight, full, k, at.x);
          }
    };
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      feed(p.main, corner(tile));
      if constexpr (ENDING == PROJECTED) feed(p.second, corner(tile));
    }
  } else {
    if constexpr (GROUPS == 3) asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    const u32 out = base + P::OUT + group * PASS * 128, arrived = base + P::RESIDUAL + 8 * group;
    const u32 mine = out + (tid / 32 * 16 + lane % 16) * 128 + ((lane / 16 ^ lane % 8) << 4);
    // For each pair of channels two scales and two shifts, then the projection's scales.
    float *affine = (float *)(raw + (base - start) + P::AFFINE) + group * N * 3;
    u32 previous = 0, parity = 0;

    const auto begin_stage = [&] { bar_wait(base + P::FULL + 8 * slot, phase), mma_fence(); };
    const auto end_stage = [&](bool first) {  // its products stay in flight, and the stage before is handed back
      mma_wait<1>();
      bar_arrive(previous, !first && lane == 0);
      previous = base + P::EMPTY + 8 * slot;
      advance();
    };
    const auto drain = [&] { mma_wait<0>(), bar_arrive(previous, lane == 0); };
    const auto multiply = [&](auto &d, const Layer &layer, auto meanwhile) {
      const int steps = layer.side * layer.side * layer.inputs / 64;
#pragma unroll 1
      for (int step = 0; step < steps; step++) {
        const u64 a = swizzled(stage() + group * 8192), b = swizzled(stage() + P::PIXELS);
        begin_stage();
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
          for (int i = 0; i < PASSES; i++) mma(d[i], a + 2 * k, b + 1024 * i + 2 * k, k ? 1 : step);
        mma_commit();
        meanwhile(step);
        end_stage(step == 0);
      }
      drain();
#pragma unroll
      for (int i = 0; i < PASSES; i++) pin(d[i]);
    };
    const auto publish = [&](float2 a) {
      if (tid < PASS) affine[tid / 2 * 4 + tid % 2] = a.x, affine[tid / 2 * 4 + tid % 2 + 2] = a.y;
    };
    const auto normalised = [&](const float *d, int i) {  // the thread's pair number i
      const float4 a = ((const float4 *)affine)[i / 2 * 4 + lane % 4];
      return make_float2(fmaf(d[2 * i], a.x, a.z), fmaf(d[2 * i + 1], a.y, a.w));
    };
    const auto request_input = [&](int column, int row) {
      wait_stores_read();
      bar_expect(arrived, PASS * 128);
      for (int c = 0; c < PASS; c += 64) load_tile(out + c * 128, p.residual, arrived, column + c, row);
    };
    const auto finish = [&](const float *d, const float *projected, int column, int row) {
      if constexpr (ADDS_INPUT)
        bar_wait(arrived, parity), parity ^= 1;
      else if (tid == 0)
        wait_stores_read();
      __syncwarp();
      meet<128>(1 + group);
#pragma unroll
      for (int j = 0; j < PASS / 16; j++) {
        const u32 place = (mine ^ j % 4 * 32) + j / 4 * 8192;
        uint4 matrices = {};
        if constexpr (ADDS_INPUT) matrices = load_matrices(place);
        u32 v[4] = {matrices.x, matrices.y, matrices.z, matrices.w};
#pragma unroll
        for (int i = 4 * j; i < 4 * j + 4; i++) {
          float2 y = normalised(d, i);
          if constexpr (ADDS_INPUT) y.x += low(v[i % 4]), y.y += high(v[i % 4]);
          if constexpr (ENDING == PROJECTED) {
            const float2 scale = ((const float2 *)affine)[N + i / 2 * 4 + lane % 4];
            y.x = fmaf(projected[2 * i], scale.x, y.x), y.y = fmaf(projected[2 * i + 1], scale.y, y.y);
          }
          v[i % 4] = relu_pack(y.x, y.y);
        }
        store_matrices(place, v);
      }
      proxy_fence();
      meet<128>(1 + group);
      if (tid == 0) {
        for (int c = 0; c < PASS; c += 64) store_tile(p.out, out + c * 128, column + c, row);
        commit_stores();
      }
      __syncwarp();
    };

    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      const int column = corner(tile).x, row = corner(tile).y + group * 64;
      Statistics norm[PASSES], second_norm;
#pragma unroll
      for (int i = 0; i < PASSES; i++) norm[i].load(p.main.layer, column + i * PASS + tid % PASS);
      if constexpr (ENDING == PROJECTED) second_norm.load(p.second.layer, column + tid % N);

      float d[PASSES][PASS / 2] = {};
      multiply(d, p.main.layer, [&](int step) {
        if (ADDS_INPUT && tid == 0 && step == 0) request_input(column, row);
        __syncwarp();
      });

      if constexpr (ENDING == PROJECTED) {
        float e[1][N / 2] = {};
        multiply(e, p.second.layer, [](int) {});
        const float2 a = norm[0].affine(p.main.layer.eps), b = second_norm.affine(p.second.layer.eps);
        publish(make_float2(a.x, a.y + b.y));
        if (tid < N) affine[2 * N + tid] = b.x;
        finish(d[0], e[0], column, row);
      } else {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
          publish(norm[pass].affine(p.main.layer.eps));
          finish(d[pass], d[pass], column + pass * PASS, row);
        }
      }
    }
    if (tid == 0) wait_stores_read();
  }
}

struct Block {
  CUtensorMap in;
  Layer layers[2];
  const u16 *x;
  u16 *out;
  int height, width, length;
};
constexpr int STRIP = 62, TAP = 192 * 128, ROW = 9216, SLOTS = 4;  // a row has the strip and 2 pixels on either side
constexpr int INPUT = 6 * TAP, MIDDLE = INPUT + SLOTS * ROW, LOADED = MIDDLE + 2 * ROW;
constexpr int BLOCK_BYTES = LOADED + 64 + 1024;
enum Barrier { GROUP = 1, WRITTEN = 3, READ = 5 };
DEV void signal(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

// The grid is (strips, runs of `length` rows, images).
__global__ void __launch_bounds__(256, 1) whole_block(const __grid_constant__ Block p) {
  extern __shared__ __align__(16) char raw[];
  const u32 start = __cvta_generic_to_shared(raw), base = (start + 1023) & ~1023u;
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0), tid = threadIdx.x & 127, quad = tid % 4;
  const int halo = 1 - group, left = blockIdx.x * STRIP, top = blockIdx.y * p.length;
  const int begin = max(top - halo, 0), end = min(top + p.length + halo, p.height);
  const int lowest = max(begin - 1, 0), rows = min(end + 1, p.height) - lowest;
  const Layer &layer = p.layers[group];
  // A thread's results make two pieces of 8 channels, placed to suit the banks or else the sectors of memory.
  const auto piece_of = [&](int quad, int half) { return group ? half * 4 + quad : quad * 2 + half; };
  const auto load_row = [&](int k) {
    if (threadIdx.x == 0 && k < rows) {
      const u32 bar = base + LOADED + k % SLOTS * 8;
      bar_expect(bar, (STRIP + 4) * 128);
      asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                   "[%0], [%1, {%3, %4, %5, %6}], [%2];"
                   ::"r"(base + INPUT + k % SLOTS * ROW), "l"(&p.in), "r"(bar), "r"(0), "r"(left - 2), "r"(lowest + k),
                   "r"(blockIdx.z) : "memory");
    }
    __syncwarp();
  };
  if (threadIdx.x == 0) {
    for (int s = 0; s < SLOTS; s++) bar_init(base + LOADED + s * 8, 1);
    proxy_fence();
  }
  follow_previous_kernel();
  for (int k = 0; k < SLOTS; k++) load_row(k);
  const u32 weights = base + group * 3 * TAP;
#pragma unroll 1
  for (int row = tid / 8; row < 64; row += 16) {
    const int channel = piece_of(row % 8 / 2, row / 32) * 8 + row / 8 % 4 * 2 + row % 2;
#pragma unroll
    for (int tap = 0; tap < 9; tap++)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   ::"r"(weights + tap % 3 * TAP + ((2 - tap / 3) * 64 + row) * 128 + (tid ^ row) % 8 * 16),
                   "l"(layer.weight + (channel * 9 + tap) * 64 + tid % 8 * 8) : "memory");
  }
  float2 affine[16];
#pragma unroll
  for (int c = 0; c < 16; c++) {
    Statistics norm;
    norm.load(layer, piece_of(quad, c / 8) * 8 + c % 8);
    affine[c] = norm.affine(layer.eps);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  proxy_fence();
  meet<128>(GROUP + group);

  const int pixel = tid / 32 * 16 + tid % 32 / 4;  // and the one 8 further
  const auto inside = [&](int i) {
    return (u32)(left - halo + pixel + i / 2 * 8) < p.width && (halo || pixel + i / 2 * 8 < STRIP);
  };
  float d[96] = {};
  int written = 0;
#pragma unroll 1
  for (int k = 0; lowest + k <= end; k++) {
    const bool writes = lowest + k > begin;
    const u64 at = (((u64)blockIdx.z * p.height + lowest + k - 1) * p.width + left + pixel) * 64 + quad * 8;
    uint4 v[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (group && writes && inside(i)) v[i] = *(const uint4 *)(p.x + at + i / 2 * 512 + i % 2 * 32);
    // A row is handed over once the next one's products are under way, so that the warpgroups take turns.
    const auto hand_over = [&] {
      if (written) signal(WRITTEN + (written - 1) % 2);
    };
    if (k < rows) {
      if (group) meet<256>(WRITTEN + k % 2);
      else bar_wait(base + LOADED + k % SLOTS * 8, k / SLOTS % 2);
      const u64 a = swizzled(base + (group ? MIDDLE + k % 2 * ROW : INPUT + k % SLOTS * ROW)), b = swizzled(weights);
      pin(d), mma_fence();
#pragma unroll
      for (int i = 0; i < 12; i++) mma(d, a + i / 4 * 8 + i % 4 * 2, b + i / 4 * (TAP / 16) + i % 4 * 2, 1);
      mma_commit();
      hand_over();
      mma_wait<0>(), pin(d);
      if (!group) meet<128>(GROUP), load_row(k + SLOTS);
      else if (k + 2 < rows) signal(READ + k % 2);
    } else {
      hand_over();
    }
    if (writes) {
#pragma unroll
      for (int j = 0; j < 16; j++) {
        u32 &pair = (&v[j / 4].x)[j % 4];
        const float *sums = d + j % 8 * 4 + j / 8 * 2;
        const float2 a = affine[j % 8 * 2], b = affine[j % 8 * 2 + 1];
        pair = relu_pack(fmaf(sums[0], a.x, a.y) + low(pair), fmaf(sums[1], b.x, b.y) + high(pair));
      }
      if (group) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          if (inside(i)) *(uint4 *)(p.out + at + i / 2 * 512 + i % 2 * 32) = v[i];
      } else {
        if (written >= 2) meet<256>(READ + written % 2);
        char *to = raw + (base - start) + MIDDLE + written++ % 2 * ROW + pixel * 128;
#pragma unroll
        for (int i = 0; i < 4; i++)
          *(uint4 *)(to + i / 2 * 1024 + (piece_of(quad, i % 2) ^ pixel % 8) * 16) = inside(i) ? v[i] : uint4{};
        proxy_fence();
      }
    }
#pragma unroll
    for (int j = 0; j < 96; j++) {  // ptxas would merge plain moves, and then need every accumulator twice
      if (j < 64) asm volatile("add.ftz.f32 %0, %1, 0f00000000;" : "=f"(d[j]) : "f"(d[j + 32]));
      else d[j] = 0;
    }
  }
  if (!group) signal(WRITTEN + (written - 1) % 2);
}

#define CHECK(call) \
  if (const int error = (call)) return error

template <class F> static F *driver(const char *name) {
  void *function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return (F *)function;
}
static int tiled_map(CUtensorMap &map, const void *data, int rank, const u64 *sizes, u32 rows) {
  static const auto encode = driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  u64 strides[3] = {sizes[0] * 2};
  for (int i = 1; i < rank - 1; i++) strides[i] = strides[i - 1] * sizes[i];
  const u32 box[] = {64, rows, 1, 1}, steps[] = {1, 1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, rank, (void *)data, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}
static int matrix_map(CUtensorMap &map, const void *data, u64 columns, u64 rows, u32 box_rows) {
  const u64 sizes[] = {columns, rows};
  return tiled_map(map, data, 2, sizes, box_rows);
}
struct Image {
  void *data;
  int images, height, width;
};
static int describe(Product &q, const Layer &l, const Image &x, int pixels, int channels) {
  static const auto encode = driver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  q.layer = l;
  CHECK(matrix_map(q.weight, l.weight, l.side * l.side * l.inputs, l.outputs, channels));
  const u64 sizes[] = {(u64)l.inputs, (u64)x.width, (u64)x.height, (u64)x.images};
  if (l.side * l.stride == 1) return matrix_map(q.image, x.data, l.inputs, sizes[1] * sizes[2] * sizes[3], pixels);
  const u64 strides[] = {sizes[0] * 2, sizes[0] * sizes[1] * 2, sizes[0] * sizes[1] * sizes[2] * 2};
  const int corner[] = {-(l.side / 2), -(l.side / 2)};
  const u32 steps[] = {1, (u32)l.stride, (u32)l.stride, 1};
  CHECK(encode(&q.image, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, x.data, sizes, strides, corner, corner, 64, pixels, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. CUTLASS clears it too.
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version <= 13010 && strides[2] * x.images < 131072) ((u64 *)&q.image)[1] &= ~(1ull << 21);
  return 0;
}
template <class T>
static int launch(void (*kernel)(T), const T &p, dim3 blocks, int threads, int bytes, cudaStream_t stream) {
  CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {blocks, dim3(threads), (size_t)bytes, stream, &early, 1};
  return cudaLaunchKernelEx(&config, kernel, p);
}

extern "C" int run_conv(const Layer *layer, const Image *x, const Layer *second, const Image *skip, const Image *out,
                        Ending ending, int groups, int n, int backwards, int processors, cudaStream_t stream) {
  const int pixels = out->images * out->height * out->width, channels = layer->outputs;
  Conv p = {};
  p.height = out->height, p.width = out->width, p.backwards = backwards, p.columns = layer->outputs / n;
  p.tiles = (pixels + 64 * groups - 1) / (64 * groups) * p.columns;
  CHECK(describe(p.main, *layer, *x, 64 * groups, n));
  CHECK(matrix_map(p.out, out->data, channels, pixels, 64));
  if (ending == PROJECTED) CHECK(describe(p.second, *second, *skip, 64 * groups, n));
  if (ending == IDENTITY) CHECK(matrix_map(p.residual, skip->data, channels, pixels, 64));
#define TILE(GROUPS, N, ENDING)                                                                                     \
  if (groups == GROUPS && n == N && ending == ENDING)                                                               \
    return launch(conv<GROUPS, N, ENDING>, p, min(p.tiles, processors), 128 * GROUPS + 128, Plan<GROUPS, N>::BYTES, \
                  stream);
  TILE(3, 128, PLAIN)
  TILE(3, 64, PLAIN)
  TILE(2, 128, PLAIN)
  TILE(1, 64, PLAIN)
  TILE(3, 128, IDENTITY)
  TILE(3, 64, IDENTITY)
  TILE(2, 128, IDENTITY)
  TILE(1, 64, IDENTITY)
  TILE(3, 128, PROJECTED)
  TILE(2, 128, PROJECTED)
  TILE(1, 64, PROJECTED)
  return cudaErrorInvalidValue;
}

extern "C" int run_whole_block(const Layer *first, const Layer *second, const Image *x, const Image *out,
                               int processors, cudaStream_t stream) {
  const int strips = (x->width + STRIP - 1) / STRIP, runs = max(processors / (strips * x->images), 1);
  const int length = (x->height + runs - 1) / runs;
  Block p = {{}, {*first, *second}, (const u16 *)x->data, (u16 *)out->data, x->height, x->width, length};
  const u64 sizes[] = {64, (u64)x->width, (u64)x->height, (u64)x->images};
  CHECK(tiled_map(p.in, x->data, 4, sizes, STRIP + 4));
  return launch(whole_block, p, dim3(strips, (x->height + length - 1) / length, x->images), 256, BLOCK_BYTES, stream);
}
"""

# Cycles for 64 input channels, by a tile's warpgroups and output channels.
STEP_CYCLES = {(3, 128): 830, (3, 64): 560, (2, 128): 580, (1, 64): 280}
PLAIN, IDENTITY, PROJECTED = range(3)


def wgmma(n):
    """C++ for one product of 64 x 16 by 16 x n, which names every accumulator."""
    r = n // 2
    names, outputs = ",".join(f"%{i}" for i in range(r)), ",".join(f'"+f"(d[{i}])' for i in range(r))
    return f"""DEV void mma(float (&d)[{r}], u64 a, u64 b, int add) {{
      asm volatile("{{.reg .pred p; setp.ne.b32 p, %{r + 1}, 0; wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 "
                   "{{{names}}}, %{r + 2}, %{r}, p, 1, 1, 0, 0;}}"
                   : {outputs} : "l"(b), "r"(add), "l"(a) : "memory");
    }}\n"""


@functools.cache
def library():
    source = SOURCE.replace("@WGMMA@", wgmma(64) + wgmma(128) + wgmma(192))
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
    built.run_conv.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int] * 5 + [ctypes.c_void_p]
    built.run_whole_block.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int, ctypes.c_void_p]
    return built


class Layer(ctypes.Structure):
    _fields_ = [("tensors", ctypes.c_void_p * 5), ("eps", ctypes.c_float), ("shape", ctypes.c_int * 4)]


class Image(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("shape", ctypes.c_int * 3)]


def dense(tensor):
    """The tensor as the copy engine needs it: channels last, and aligned."""
    tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def layer(conv, norm):
    tensors = (dense(conv.weight), norm.weight, norm.bias, norm.running_mean, norm.running_var)
    shape = (conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0])
    described = Layer(tuple(tensor.data_ptr() for tensor in tensors), norm.eps, shape)
    described.alive = tensors
    return ctypes.byref(described)


def image(x):
    return ctypes.byref(Image(x.data_ptr(), (x.shape[0], x.shape[2], x.shape[3])))


def empty(x, channels, stride=1):
    shape = (x.shape[0], channels, -(-x.shape[2] // stride), -(-x.shape[3] // stride))
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def check(error):
    if error:
        raise RuntimeError(f"CUDA error {error}")


@functools.lru_cache(maxsize=1024)
def choose_tile(pixels, channels, ending, processors):
    """The tile that leaves the busiest processor with the least work."""

    def cycles(tile):
        tiles = -(-pixels // (64 * tile[0])) * (channels // tile[1])
        return -(-tiles // processors) * STEP_CYCLES[tile]

    built = [tile for tile in STEP_CYCLES if (ending, tile) != (PROJECTED, (3, 64))]
    return min((tile for tile in built if channels % tile[1] == 0), key=cycles)


def convolve(conv, norm, x, processors, stream, ending=PLAIN, second=None, skip=None, backwards=False):
    out = empty(x, conv.out_channels, conv.stride[0])
    tile = choose_tile(out.numel() // out.shape[1], conv.out_channels, ending, processors)
    operands = (layer(conv, norm), image(x), second, None if skip is None else image(skip), image(out))
    check(library().run_conv(*operands, ending, *tile, backwards, processors, stream))
    return out


class ModelNew(nn.Module):
    def __init__(self, in_channels, channels, stride, eps):
        super().__init__()
        if in_channels % 64 or channels % 64:
            raise ValueError("every number of channels must be a multiple of 64")
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(channels, eps), nn.BatchNorm2d(channels, eps)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != channels:
            self.shortcut.append(nn.Conv2d(in_channels, channels, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(channels, eps))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = dense(x)
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        stream = torch.cuda.current_stream(x.device).cuda_stream
        strips = -(-x.shape[3] // 62)
        if x.shape[1] == 64 and not self.shortcut and x.shape[3] >= 40 * strips:  # else most of a strip would be idle
            out, layers = empty(x, 64), (layer(self.conv1, self.norm1), layer(self.conv2, self.norm2))
            check(library().run_whole_block(*layers, image(x), image(out), processors, stream))
            return out
        projection = layer(*self.shortcut) if self.shortcut else None
        # Going backwards starts on what the last block left in the cache, and ends on what the shortcut needs first.
        y = convolve(self.conv1, self.norm1, x, processors, stream, backwards=True)
        ending = PROJECTED if self.shortcut else IDENTITY
        return convolve(self.conv2, self.norm2, y, processors, stream, ending, projection, x)
