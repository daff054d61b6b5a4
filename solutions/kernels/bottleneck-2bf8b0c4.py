"""ResNet's bottleneck block on Hopper, from the raw weights, for channels in multiples of 64.

`conv` is a persistent implicit matrix product. One thread feeds a ring of stages through the copy engine, whose im2col
mode does the padding and the stride. Each other warpgroup multiplies 64 pixels and applies batch norm, the shortcut and
ReLU. A projected shortcut is a second accumulator of the last convolution, so it never reaches memory. Where a
tile holds all the narrow channels, the 3x3 convolution multiplies its accumulators by the last weights itself.

`whole_block` serves the first stage (64 narrow channels, 256 out), where memory is the limit. All weights stay in
registers while image rows stream through shared memory, so the input is read once and only the output is written.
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
DEV u32 pack(float lo, float hi) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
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

// ---- one convolution

// How a convolution ends: by itself, with either kind of shortcut, or by expanding its result and adding the input.
enum Ending { PLAIN, IDENTITY, PROJECTED, EXPANDED };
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
  constexpr bool ADDS_INPUT = ENDING == IDENTITY || ENDING == EXPANDED;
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
      if constexpr (ENDING == EXPANDED)
#pragma unroll 1
        for (int column = 0; column < p.second.layer.outputs; column += 128)
#pragma unroll 1
          for (int k = 0; k < N; k += 128, advance()) {
            const u32 full = claim(32768);
            for (int i = 0; i < 2; i++) load_tile(stage() + i * 16384, p.second.weight, full, k + 64 * i, column);
          }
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
      } else if constexpr (ENDING == EXPANDED) {
        uint4 y[N / 16];  // accumulators have the layout of a left operand
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
          publish(norm[pass].affine(p.main.layer.eps));
          meet<128>(1 + group);
          const auto pair = [&](int i) { return relu_pack(normalised(d[pass], i).x, normalised(d[pass], i).y); };
#pragma unroll
          for (int j = 0; j < 8; j++)
            y[pass * 8 + j] = make_uint4(pair(4 * j), pair(4 * j + 1), pair(4 * j + 2), pair(4 * j + 3));
          meet<128>(1 + group);
        }
#pragma unroll 1
        for (int c = 0; c < p.second.layer.outputs; c += 128) {
          float e[64] = {};
          second_norm.load(p.second.layer, c + tid);
#pragma unroll
          for (int pass = 0; pass < PASSES; pass++) {
            begin_stage();
#pragma unroll
            for (int k = 0; k < 8; k++) mma(e, y[pass * 8 + k], swizzled(stage()) + k / 4 * 1024 + k % 4 * 2, pass + k);
            mma_commit();
            if (pass == 0 && tid == 0 && c > 0) request_input(c, row);
            __syncwarp();
            end_stage(pass == 0);
          }
          drain();
          pin(e);
          publish(second_norm.affine(p.second.layer.eps));
          finish(e, e, c, row);
        }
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

// ---- the first stage

// Images are cut into strips of at most 56 columns, halo included. The rows of all strips form one sequence, of which
// each block takes an equal run. Products are transposed: 64 channels by 56 pixels.
struct Block {
  CUtensorMap in, out;
  Layer reduce, spatial, expand, projection;
  int height, width, strips, strip_width, halo, rows;
};
constexpr int CHUNK = 56 * 128, ROW = 4 * CHUNK, SLOTS = 6;  // an output row replaces its input row
constexpr int Y1 = SLOTS * ROW, ZEROS = Y1 + 4 * 8192, Y2 = ZEROS + 8192, LOADED = Y2 + 2 * CHUNK;
constexpr int BLOCK_BYTES = LOADED + 64 + 1024;

// The first convolution's rows are kept unswizzled, [8 pieces][64 pixels][8 channels], so that a tap is an offset.
DEV u64 unswizzled(u32 at) { return 8ull << 32 | 64u << 16 | (at & 0x3ffff) >> 4; }

// Copies a matrix of weights into swizzled tiles of 64 by 64.
template <int ROWS, int COLUMNS> DEV void stage_weights(u32 to, const u16 *weight) {
#pragma unroll 2
  for (int i = threadIdx.x; i < ROWS * COLUMNS / 8; i += 256) {
    const int row = i / 8 % ROWS, tile = i / 8 / ROWS;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 ::"r"(to + i / 8 * 128 + ((i ^ row) & 7) * 16), "l"(weight + row * COLUMNS + tile * 64 + i % 8 * 8)
                 : "memory");
  }
}
template <int N> DEV void load_weights(uint4 (&w)[N], u32 from) {
  const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
#pragma unroll
  for (int i = 0; i < N; i++)
    w[i] = load_matrices(from + i / 4 * 8192 + row * 128 + ((i % 4 * 2 + lane / 16) ^ lane % 8) * 16);
}
DEV float4 load_affine(const Layer &layer, int channel) {  // of a thread's two channels
  Statistics first, second;
  first.load(layer, channel), second.load(layer, channel + 8);
  const float2 a = first.affine(layer.eps), b = second.affine(layer.eps);
  return make_float4(a.x, a.y, b.x, b.y);
}
DEV void fold(uint4 &w, const float4 &affine) {
  const auto times = [](u32 v, float scale) { return pack(low(v) * scale, high(v) * scale); };
  w = make_uint4(times(w.x, affine.x), times(w.y, affine.z), times(w.z, affine.x), times(w.w, affine.z));
}

// Norm, residual and ReLU of 64 channels by 56 pixels, stored by pixel. STEP is the distance of 16 pixels.
template <bool RESIDUAL, int STEP> DEV void finish(float (&d)[28], const float4 &n, u32 at, const u32 *keep = nullptr) {
  u32 r[14];
  pin(d);
  if constexpr (RESIDUAL) {
#pragma unroll
    for (int j = 0; j < 3; j++)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(r[4 * j]), "=r"(r[4 * j + 1]), "=r"(r[4 * j + 2]), "=r"(r[4 * j + 3]) : "r"(at + j * STEP)
                   : "memory");
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(r[12]), "=r"(r[13]) : "r"(at + 3 * STEP) : "memory");
  }
#pragma unroll
  for (int i = 0; i < 14; i++) {
    const float scale = i % 2 ? n.z : n.x, shift = i % 2 ? n.w : n.y;
    float lo = fmaf(d[2 * i], scale, shift), hi = fmaf(d[2 * i + 1], scale, shift);
    if constexpr (RESIDUAL) lo += low(r[i]), hi += high(r[i]);
    r[i] = relu_pack(lo, hi);
    if (keep) r[i] &= keep[i / 2];
  }
#pragma unroll
  for (int j = 0; j < 3; j++)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(at + j * STEP), "r"(r[4 * j]), "r"(r[4 * j + 1]), "r"(r[4 * j + 2]), "r"(r[4 * j + 3])
                 : "memory");
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};"
               ::"r"(at + 3 * STEP), "r"(r[12]), "r"(r[13]) : "memory");
}

// Step t loads row t + 2, reduces row t, convolves row t - 2, expands row t - 3 and stores row t - 4.
// The first and last rows of a run are only its halo.
template <bool PROJECT> __global__ void __launch_bounds__(256, 1) whole_block(const __grid_constant__ Block p) {
  constexpr int CHUNKS = PROJECT ? 1 : 4, INPUT = ROW - CHUNKS * CHUNK;
  constexpr int W2 = 2 * ROW, W3 = W2 + 9 * 8192, W1 = W3 + 4 * 8192, WP = W1 + 8192;
  extern __shared__ __align__(16) char raw[];
  const u32 base = ((u32)__cvta_generic_to_shared(raw) + 1023) & ~1023u;
  const int tid = threadIdx.x, lane = tid % 32, warp = tid % 128 / 32, group = __shfl_sync(~0u, tid >> 7, 0);
  const int first = (u64)p.rows * blockIdx.x / gridDim.x - 1;
  const int count = (u64)p.rows * (blockIdx.x + 1) / gridDim.x - first + 1;

  const auto locate = [&](int t) {  // first column, row, image
    const u32 row = min(max(first + t, 0), p.rows - 1), strip = row / p.height;
    return make_int3(strip % p.strips * p.strip_width, row % p.height, strip / p.strips);
  };
  const auto load_row = [&](int t) {
    if (t >= count) return;
    const int3 at = locate(t);
    const u32 bar = base + LOADED + t % SLOTS * 8;
    bar_expect(bar, CHUNKS * 128 * (p.strip_width + 2 * p.halo));
#pragma unroll
    for (int c = 0; c < CHUNKS; c++)
      asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, "
                   "%5, %6}], [%2];"
                   ::"r"(base + t % SLOTS * ROW + INPUT + c * CHUNK), "l"(&p.in), "r"(bar), "r"(c * 64),
                     "r"(at.x - p.halo), "r"(at.y), "r"(at.z) : "memory");
  };
  const auto store_row = [&](int t) {
    const int3 at = locate(t);
#pragma unroll
    for (int c = 0; c < 4; c++)
      asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
                   ::"l"(&p.out), "r"(base + t % SLOTS * ROW + c * CHUNK + p.halo * 128), "r"(c * 64), "r"(at.x),
                     "r"(at.y), "r"(at.z) : "memory");
    commit_stores();
  };
  const auto weights_arrive = [] {
    asm volatile("cp.async.wait_all;" ::: "memory");
    meet<256>(1);
  };
  const auto clear_rows = [&] {  // once the weights have left shared memory
    meet<256>(1);
    for (int at = Y1 + tid * 16; at < Y2; at += 4096)
      asm volatile("st.shared.v4.u32 [%0], {0,0,0,0};" ::"r"(base + at) : "memory");
    proxy_fence();
    meet<256>(1);
  };

  if (tid == 0) {
    for (int s = 0; s < SLOTS; s++) bar_init(base + LOADED + s * 8, 1);
    proxy_fence();
  }
  follow_previous_kernel();
  if (tid == 0) load_row(0), load_row(1);
  stage_weights<64, 64 * CHUNKS>(base + W1, p.reduce.weight);
  stage_weights<64, 576>(base + W2, p.spatial.weight);
  stage_weights<256, 64>(base + W3, p.expand.weight);
  if constexpr (PROJECT) stage_weights<256, 64>(base + WP, p.projection.weight);

  const int channel = warp * 16 + lane / 4, pixel = lane / 16 * 8 + lane % 8, piece = warp * 2 + lane / 8 % 2;
  const u32 mine = pixel * 128 + (piece ^ pixel % 8) * 16;
  if (group == 0) {
    const float4 n2 = load_affine(p.spatial, channel);
    uint4 w2[36];
    weights_arrive();
    load_weights(w2, base + W2);
    clear_rows();
    if (tid == 0)
      for (int t = 2; t < SLOTS; t++) load_row(t);
    int y = (first + 1) % p.height;
#pragma unroll 1
    for (int t = 0; t < count + 2; t++) {
      if (tid == 0 && t > 4) store_row(t - 4);
      __syncwarp();
      if (t > 2 && t <= count) {
        float d[28];
        mma_fence();
#pragma unroll
        for (int dy = 0; dy < 3; dy++) {
          const bool inside = (u32)(y + dy - 1) < p.height;
          const u64 row = unswizzled(base + (inside ? Y1 + (t + 1 + dy) % 4 * 8192 : ZEROS));
#pragma unroll
          for (int k = 0; k < 12; k++) mma(d, w2[dy * 12 + k], row + k / 4 + k % 4 * 128, dy + k);
        }
        mma_commit();
        mma_wait<0>();
        finish<false, 2048>(d, n2, base + Y2 + t % 2 * CHUNK + mine);
        proxy_fence();
        if (++y == p.height) y = 0;
      }
      if (tid == 0 && t >= 4) wait_stores_read(), load_row(t + 2);
      __syncwarp();
      meet<256>(1);
    }
    if (tid == 0) store_row(count - 2), wait_stores_read();
  } else {
    const float4 n1 = load_affine(p.reduce, channel);
    float4 n3[4], np[4];
#pragma unroll
    for (int m = 0; m < 4; m++) {
      n3[m] = load_affine(p.expand, m * 64 + channel);
      if constexpr (PROJECT) np[m] = load_affine(p.projection, m * 64 + channel);
    }
    uint4 w1[4 * CHUNKS], w3[16], wp[16];
    weights_arrive();
    load_weights(w1, base + W1);
    load_weights(w3, base + W3);
    if constexpr (PROJECT) {  // two products share an accumulator, so their scales go into the weights
      load_weights(wp, base + WP);
#pragma unroll
      for (int i = 0; i < 16; i++) fold(w3[i], n3[i / 4]), fold(wp[i], np[i / 4]);
#pragma unroll
      for (int m = 0; m < 4; m++) n3[m] = make_float4(1, n3[m].y + np[m].y, 1, n3[m].w + np[m].w);
    }
    clear_rows();
    float a[28] = {}, b[28] = {};
    u32 keep[7] = {};  // clears the columns outside the image
    int next_strip = 0;
#pragma unroll 1
    for (int t = 0; t < count + 2; t++) {
      if (t > 3) {
        const u32 row = base + (t - 3) % SLOTS * ROW;
        const u64 y2 = swizzled(base + Y2 + (t - 3) % 2 * CHUNK), x = swizzled(row + INPUT);
        const auto expand = [&](float (&d)[28], int m) {
          mma_fence();
#pragma unroll
          for (int k = 0; k < 4; k++) {
            mma(d, w3[m * 4 + k], y2 + 2 * k, k);
            if constexpr (PROJECT) mma(d, wp[m * 4 + k], x + 2 * k, 1);
          }
          mma_commit();
        };
        expand(a, 0);
        expand(b, 1);
        mma_wait<1>();
        finish<!PROJECT, 2048>(a, n3[0], row + mine);
        expand(a, 2);
        mma_wait<1>();
        finish<!PROJECT, 2048>(b, n3[1], row + mine + CHUNK);
        expand(b, 3);
        mma_wait<1>();
        finish<!PROJECT, 2048>(a, n3[2], row + mine + 2 * CHUNK);
        mma_wait<0>();
        if constexpr (PROJECT) meet<128>(2);  // the last chunk replaces what all four warps multiply
        finish<!PROJECT, 2048>(b, n3[3], row + mine + 3 * CHUNK);
      }
      if (t == next_strip) {
        const int3 at = locate(t);
        next_strip = t + p.height - at.y + (first + t < 0 ? 1 : 0);
#pragma unroll
        for (int j = 0; j < 7; j++) {
          const u32 column = at.x - p.halo + 8 * j + lane % 4 * 2;
          keep[j] = (column < p.width ? 0xffffu : 0) | (column + 1 < p.width ? 0xffff0000u : 0);
        }
      }
      if (t < count) {
        bar_wait(base + LOADED + t % SLOTS * 8, t / SLOTS % 2);
        const u64 x = swizzled(base + t % SLOTS * ROW + INPUT);
        mma_fence();
#pragma unroll
        for (int k = 0; k < 4 * CHUNKS; k++) mma(a, w1[k], x + k / 4 * (CHUNK / 16) + k % 4 * 2, k);
        mma_commit();
        mma_wait<0>();
        finish<false, 256>(a, n1, base + Y1 + t % 4 * 8192 + piece * 1024 + (pixel + 1) * 16, keep);
      }
      proxy_fence();
      meet<256>(1);
    }
  }
}

// ---- launches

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
static int launch(void (*kernel)(T), const T &p, int blocks, int threads, int bytes, cudaStream_t stream) {
  CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), (size_t)bytes, stream, &early, 1};
  return cudaLaunchKernelEx(&config, kernel, p);
}

extern "C" int run_conv(const Layer *layer, const Image *x, const Layer *second, const Image *skip, const Image *out,
                        Ending ending, int groups, int n, int backwards, int processors, cudaStream_t stream) {
  const int pixels = out->images * out->height * out->width, channels = (second ? second : layer)->outputs;
  Conv p = {};
  p.height = out->height, p.width = out->width, p.backwards = backwards, p.columns = layer->outputs / n;
  p.tiles = (pixels + 64 * groups - 1) / (64 * groups) * p.columns;
  CHECK(describe(p.main, *layer, *x, 64 * groups, n));
  CHECK(matrix_map(p.out, out->data, channels, pixels, 64));
  if (ending == PROJECTED) CHECK(describe(p.second, *second, *skip, 64 * groups, n));
  if (ending == IDENTITY || ending == EXPANDED) CHECK(matrix_map(p.residual, skip->data, channels, pixels, 64));
  if (ending == EXPANDED) {
    p.second.layer = *second;
    CHECK(matrix_map(p.second.weight, second->weight, n, channels, 128));
  }
#define TILE(GROUPS, N, ENDING)                                                                                     \
  if (groups == GROUPS && n == N && ending == ENDING)                                                               \
    return launch(conv<GROUPS, N, ENDING>, p, min(p.tiles, processors), 128 * GROUPS + 128, Plan<GROUPS, N>::BYTES, \
                  stream);
  TILE(3, 128, PLAIN)
  TILE(3, 64, PLAIN)
  TILE(2, 128, PLAIN)
  TILE(1, 128, PLAIN)
  TILE(1, 64, PLAIN)
  TILE(3, 128, IDENTITY)
  TILE(2, 128, IDENTITY)
  TILE(1, 64, IDENTITY)
  TILE(3, 128, PROJECTED)
  TILE(2, 128, PROJECTED)
  TILE(1, 64, PROJECTED)
  TILE(3, 256, EXPANDED)
  TILE(3, 128, EXPANDED)
  return cudaErrorInvalidValue;
}

extern "C" int run_whole_block(const Layer *reduce, const Layer *spatial, const Layer *expand, const Layer *projection,
                               const Image *x, const Image *out, int processors, cudaStream_t stream) {
  Block p = {{}, {}, *reduce, *spatial, *expand, projection ? *projection : Layer{}, x->height, x->width};
  p.halo = p.width > 56;
  p.strips = p.halo ? (p.width + 53) / 54 : 1;
  p.strip_width = (p.width + p.strips - 1) / p.strips;
  p.rows = x->images * p.strips * p.height;
  u64 sizes[] = {(u64)reduce->inputs, (u64)p.width, (u64)p.height, (u64)x->images};
  CHECK(tiled_map(p.in, x->data, 4, sizes, p.strip_width + 2 * p.halo));
  sizes[0] = 256;
  CHECK(tiled_map(p.out, out->data, 4, sizes, p.strip_width));
  return launch(projection ? whole_block<true> : whole_block<false>, p, min(p.rows, processors), 256, BLOCK_BYTES,
                stream);
}
"""

# Cycles for 64 input channels, by a tile's warpgroups and output channels.
STEP_CYCLES = {(3, 128): 830, (3, 64): 560, (2, 128): 580, (1, 128): 380, (1, 64): 280}
SHORTCUT_TILES = [(3, 128), (2, 128), (1, 64)]
PLAIN, IDENTITY, PROJECTED, EXPANDED = range(4)


def wgmma(n, from_registers):
    """C++ for one product of 64 x 16 by 16 x n, which names every accumulator."""
    r = n // 2
    if from_registers:
        kind, left, flags = "const uint4 &", f"{{%{r + 2},%{r + 3},%{r + 4},%{r + 5}}}", "0"
        operands = '"r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)'
    else:
        kind, left, flags, operands = "u64 ", f"%{r + 2}", "0, 0", '"l"(a)'
    names, outputs = ",".join(f"%{i}" for i in range(r)), ",".join(f'"+f"(d[{i}])' for i in range(r))
    return f"""DEV void mma(float (&d)[{r}], {kind}a, u64 b, int add) {{
      asm volatile("{{.reg .pred p; setp.ne.b32 p, %{r + 1}, 0; wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 "
                   "{{{names}}}, {left}, %{r}, p, 1, 1, {flags};}}"
                   : {outputs} : "l"(b), "r"(add), {operands} : "memory");
    }}\n"""


@functools.cache
def library():
    source = SOURCE.replace("@WGMMA@", wgmma(56, True) + wgmma(128, True) + "".join(wgmma(n, False) for n in (64, 128)))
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
    built.run_whole_block.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_int, ctypes.c_void_p]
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

    if ending == EXPANDED:
        return 3, channels
    built = STEP_CYCLES if ending == PLAIN else SHORTCUT_TILES
    return min((tile for tile in built if channels % tile[1] == 0), key=cycles)


def convolve(conv, norm, x, processors, stream, ending=PLAIN, second=None, skip=None, backwards=False):
    out = torch.empty_like(skip) if ending == EXPANDED else empty(x, conv.out_channels, conv.stride[0])
    tile = choose_tile(out.numel() // out.shape[1], conv.out_channels, ending, processors)
    operands = (layer(conv, norm), image(x), second, None if skip is None else image(skip), image(out))
    check(library().run_conv(*operands, ending, *tile, backwards, processors, stream))
    return out


class ModelNew(nn.Module):
    def __init__(self, in_channels, channels, narrow, stride, eps):
        super().__init__()
        if in_channels % 64 or channels % 64 or narrow % 64:
            raise ValueError("every number of channels must be a multiple of 64")
        self.conv1, self.norm1 = nn.Conv2d(in_channels, narrow, 1, bias=False), nn.BatchNorm2d(narrow, eps)
        self.conv2, self.norm2 = nn.Conv2d(narrow, narrow, 3, stride, 1, bias=False), nn.BatchNorm2d(narrow, eps)
        self.conv3, self.norm3 = nn.Conv2d(narrow, channels, 1, bias=False), nn.BatchNorm2d(channels, eps)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != channels:
            self.shortcut.append(nn.Conv2d(in_channels, channels, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(channels, eps))
        self.to(memory_format=torch.channels_last)
        self.first_stage = in_channels in (64, 256) and (channels, narrow, stride) == (256, 64, 1)
        self.can_expand = not self.shortcut and narrow in (128, 256) and channels % 128 == 0

    def forward(self, x):
        x = dense(x)
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        stream = torch.cuda.current_stream(x.device).cuda_stream
        projection = layer(*self.shortcut) if self.shortcut else None
        if self.first_stage and x.shape[3] >= 16:  # narrower rows would leave most of each product idle
            out = empty(x, 256)
            layers = layer(self.conv1, self.norm1), layer(self.conv2, self.norm2), layer(self.conv3, self.norm3)
            check(library().run_whole_block(*layers, projection, image(x), image(out), processors, stream))
            return out
        # Going backwards starts on what the last block left in the cache, and ends on what the shortcut needs first.
        y = convolve(self.conv1, self.norm1, x, processors, stream, backwards=True)
        tiles = -(-y.numel() // (192 * y.shape[1]))
        busy = tiles / (processors * -(-tiles // processors))
        if self.can_expand and busy > 0.75:
            return convolve(self.conv2, self.norm2, y, processors, stream, EXPANDED, layer(self.conv3, self.norm3), x)
        y = convolve(self.conv2, self.norm2, y, processors, stream)
        ending = PROJECTED if self.shortcut else IDENTITY
        return convolve(self.conv3, self.norm3, y, processors, stream, ending, projection, x)
