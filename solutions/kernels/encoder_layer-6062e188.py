"""A transformer encoder's layer on Hopper, from the raw weights, for widths in multiples of 128 and heads of 32 or 64.

`linear` is a persistent matrix product. One thread feeds a ring of stages through the copy engine, and two warpgroups
take turns at whole tiles, so that one's bias, activation and residual hide behind the other's products. Products are
transposed, which makes a tile's number of rows free to choose. Two blocks form a cluster and share their loads of those
rows. Queries, keys and values come from one launch, whether their weights are packed or separate.

`attention` gives each of four warpgroups 64 queries of one head, and streams that head's keys and values past them.
Queries arrive scaled, so a weight is one power of two. A warp subtracts a running maximum only once its scores need it.

Successive launches walk the rows in opposite directions, so each starts on what the last one left in the cache.
"""

import ctypes
import functools
import hashlib
import itertools
import math
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
#include <cuda.h>
#include <cuda_runtime.h>
#include <float.h>
#include <stdint.h>

#define DEV __device__ __forceinline__
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
constexpr int WIDTH = HEADS * HEAD, SHARED = 232448;

@WGMMA@

DEV float low(u32 v) { return __uint_as_float(v << 16); }
DEV float high(u32 v) { return __uint_as_float(v & 0xffff0000u); }
DEV u32 pack(float lo, float hi) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
template <int LANES> DEV float sum_over(float x) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}
DEV float activate(float x) {  // x times a gate, which is the tanh of an odd polynomial
  const float square = fminf(x * x, 49.f), half = 0.5f * x;
  float gate = x * fmaf(fmaf(GATE5, square, GATE3), square, GATE1);
  asm("tanh.approx.f32 %0, %0;" : "+f"(gate));
  return fmaf(half, gate, half);
}

// The descriptor of a matrix whose swizzled rows have 64 or 128 bytes.
template <int ROW> DEV u64 swizzled(u32 at, u32 offset = 0) {
  return (ROW == 128 ? 1ull : 2ull) << 62 | u64(ROW / 2) << 32 | ((at >> 4) + (offset >> 4) + (1u << 16));
}
template <int N> DEV void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}
DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> DEV void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }
DEV void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void meet(int group) { asm volatile("bar.sync %0, 128;" ::"r"(3 + group) : "memory"); }
DEV void take_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
DEV void give_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }
DEV int warp_in_group() { return __shfl_sync(~0u, threadIdx.x / 32 % 4, 0); }
DEV bool is_elected() {  // one thread of its warp, chosen so that the compiler knows that it is alone
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}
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
DEV void bar_arrive_in(u32 block, u32 bar, bool go) {
  asm volatile("{\n.reg .pred p;\n.reg .b32 a;\nsetp.ne.b32 p, %2, 0;\n@p mapa.shared::cluster.u32 a, %0, %1;\n"
               "@p mbarrier.arrive.shared::cluster.b64 _, [a];\n}" ::"r"(bar), "r"(block), "r"((int)go) : "memory");
}
DEV void bar_wait(u32 bar, u32 parity) {
  asm volatile("{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra AGAIN;\n}"
               ::"r"(bar), "r"(parity) : "memory");
}
template <int STAGES> struct Ring {
  u32 slot = 0, phase = 0;
  DEV void advance() {
    if (++slot == STAGES) slot = 0, phase ^= 1;
  }
};

DEV void prefetch(const CUtensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEV void load_tile(u32 to, const CUtensorMap &map, u32 bar, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(bar), "r"(column), "r"(row) : "memory");
}
DEV void load_tile_for_both(u32 to, const CUtensorMap &map, u32 bar, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(to), "l"(&map), "r"(bar), "r"(column), "r"(row), "h"((u16)3) : "memory");
}
DEV void load_tokens(u32 to, const CUtensorMap &map, u32 bar, int column, int token, int sequence) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(to), "l"(&map), "r"(bar), "r"(column), "r"(token), "r"(sequence) : "memory");
}
DEV void store_tile(const CUtensorMap &map, u32 from, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];\n"
               "cp.async.bulk.commit_group;" ::"l"(&map), "r"(from), "r"(column), "r"(row) : "memory");
}
DEV void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// ---- layer norm

struct Norm {
  const uint4 *x, *gain, *bias;
  uint4 *out;
  float eps;
  int rows;
};
constexpr int LANES = WIDTH % 256 ? 16 : 32, VECTORS = WIDTH / 8 / LANES;  // of one row

__global__ void __launch_bounds__(256) norm(const __grid_constant__ Norm p) {
  const auto unpack = [](float *to, uint4 v) {
    const u32 pairs[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 4; i++) to[2 * i] = low(pairs[i]), to[2 * i + 1] = high(pairs[i]);
  };
  const int lane = threadIdx.x % LANES, row = (blockIdx.x * 256 + threadIdx.x) / LANES;
  const u64 start = (u64)min(row, p.rows - 1) * (WIDTH / 8) + lane;
  float x[8 * VECTORS], sum = 0, squares = 0;
  follow_previous_kernel();
#pragma unroll
  for (int j = 0; j < VECTORS; j++) unpack(x + 8 * j, __ldcg(p.x + start + j * LANES));
#pragma unroll
  for (int i = 0; i < 8 * VECTORS; i++) sum += x[i];
  const float mean = sum_over<LANES>(sum) * (1.f / WIDTH);
#pragma unroll
  for (int i = 0; i < 8 * VECTORS; i++) x[i] -= mean, squares = fmaf(x[i], x[i], squares);
  const float scale = rsqrtf(sum_over<LANES>(squares) * (1.f / WIDTH) + p.eps);
  if (row >= p.rows) return;
#pragma unroll
  for (int j = 0; j < VECTORS; j++) {
    float gain[8], bias[8];
    unpack(gain, p.gain[lane + j * LANES]), unpack(bias, p.bias[lane + j * LANES]);
    const auto y = [&](int i) { return fmaf(x[8 * j + i] * scale, gain[i], bias[i]); };
    p.out[start + j * LANES] = make_uint4(pack(y(0), y(1)), pack(y(2), y(3)), pack(y(4), y(5)), pack(y(6), y(7)));
  }
}

// ---- linear layers

enum Ending { PROJECTED, ACTIVATED, RESIDUAL };
struct Linear {  // its output's features are up to three parts, each with weights of its own
  CUtensorMap x, weights[3], out, residual;
  const u16 *biases[3];
  int steps, part, columns, tiles, cluster, backwards;
};

template <int ROWS> struct Plan {  // a tile has 128 features, in two halves
  static constexpr int HALF = ROWS * 128, STAGE = 16384 + HALF, STAGES = (SHARED - 256 - 2 * HALF) / STAGE;
  static constexpr int OUT = STAGES * STAGE, FULL = OUT + 2 * HALF, EMPTY = FULL + 8 * STAGES;
  static constexpr int READY = EMPTY + 8 * STAGES, BYTES = READY + 16;
};

template <int ROWS, Ending ENDING> __global__ void __launch_bounds__(384, 1) linear(const __grid_constant__ Linear p) {
  using P = Plan<ROWS>;
  extern __shared__ __align__(1024) char shared[];
  const u32 base = __cvta_generic_to_shared(shared);
  const int group = __shfl_sync(~0u, threadIdx.x >> 7, 0), tid = threadIdx.x & 127, lane = tid & 31;
  if (threadIdx.x == 0) {
    for (int s = 0; s < P::STAGES; s++)
      bar_init(base + P::FULL + 8 * s, 1), bar_init(base + P::EMPTY + 8 * s, 4 * p.cluster);
    bar_init(base + P::READY, 1), bar_init(base + P::READY + 8, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (threadIdx.x == 32) prefetch(p.x), prefetch(p.weights[0]), prefetch(p.out);
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  follow_previous_kernel();

  const auto corner = [&](int tile) {  // first feature, first row
    if (p.backwards) tile = p.tiles - 1 - tile;
    return make_int2(tile % p.columns * 128, tile / p.columns * ROWS);
  };
  Ring<P::STAGES> ring;

  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp_in_group() != 0 || !is_elected()) return;
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      const int2 at = corner(tile);
      const int part = at.x / p.part, mine = blockIdx.x % 2;
#pragma unroll 1
      for (int k = 0; k < 64 * p.steps; k += 64, ring.advance()) {
        const u32 stage = base + ring.slot * P::STAGE, full = base + P::FULL + 8 * ring.slot;
        bar_wait(base + P::EMPTY + 8 * ring.slot, ring.phase ^ 1);
        bar_expect(full, P::STAGE);
        if (p.cluster == 2)
          load_tile_for_both(stage + 16384 + mine * (P::HALF / 2), p.x, full, k, at.y + mine * (ROWS / 2));
        else
          load_tile(stage + 16384, p.x, full, k, at.y);
        load_tile(stage, p.weights[part], full, k, at.x - part * p.part);
      }
    }
    // The other block arrives at these barriers, so they must outlive its last products.
    for (int s = 0; s < P::STAGES; s++, ring.advance()) bar_wait(base + P::EMPTY + 8 * ring.slot, ring.phase ^ 1);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    // The warpgroups share one buffer for results. Whoever is done with it fills it with the next residual.
    const auto hand_over = [&](int to, int tile) {
      const u32 ready = base + P::READY + 8 * to;
      if constexpr (ENDING == RESIDUAL) {
        const int2 at = corner(tile);
        bar_expect(ready, 2 * P::HALF);
        for (int h = 0; h < 2; h++) load_tile(base + P::OUT + h * P::HALF, p.residual, ready, at.x + 64 * h, at.y);
      } else {
        bar_arrive(ready, true);
      }
    };
    const u32 mine = base + P::OUT + (lane / 16 * 8 + lane % 8) * 128 + ((tid / 32 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll 1
    for (int turn = group, tile; (tile = blockIdx.x + turn * gridDim.x) < p.tiles; turn += 2) {
      const int2 at = corner(tile);
      const int part = at.x / p.part;
      const bool is_last = tile + gridDim.x >= p.tiles;
      u16 biases[4] = {};
      const int feature = at.x - part * p.part + tid / 32 * 16 + lane / 4;
      if (const u16 *bias = p.biases[part])
#pragma unroll
        for (int i = 0; i < 4; i++) biases[i] = bias[feature + i / 2 * 64 + i % 2 * 8];

      float d[2][ROWS / 2];
      u32 previous = 0;
      ring.slot = turn * p.steps % P::STAGES, ring.phase = turn * p.steps / P::STAGES % 2;
      if (turn) {
        take_turn(group);
      } else {
        bar_wait(base + P::FULL, 0);  // so that the residual does not delay the first operands
        if (tid == 0) hand_over(0, tile);
        __syncwarp();
      }
#pragma unroll 1
      for (int step = 0; step < p.steps; step++, ring.advance()) {
        const u64 w = swizzled<128>((base & 0x3ffff) + ring.slot * P::STAGE);
        bar_wait(base + P::FULL + 8 * ring.slot, ring.phase);
        if (step == p.steps - 1 && !is_last) give_turn(group ^ 1);
        mma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++) {
#pragma unroll
          for (int h = 0; h < 2; h++) mma(d[h], w + 512 * h + 2 * k, w + 1024 + 2 * k, k ? 1 : step);
          if (k == 0) mma_commit(), mma_wait<1>(), bar_arrive_in(lane, previous, step && lane < p.cluster);
        }
        mma_commit();
        previous = base + P::EMPTY + 8 * ring.slot;
      }
      mma_wait<0>();
      bar_arrive_in(lane, previous, lane < p.cluster);
      pin(d[0]), pin(d[1]);

      const float scale = ENDING == PROJECTED && part == 0 ? QUERY_SCALE : 1.f;
      bar_wait(base + P::READY + 8 * group, turn / 2 % 2);
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float shifts[] = {low(biases[2 * h]) * scale, low(biases[2 * h + 1]) * scale};
#pragma unroll
        for (int j = 0; j < ROWS / 16; j++) {
          const u32 place = mine + h * P::HALF + j * 2048;
          u32 v[4];
          if constexpr (ENDING == RESIDUAL)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(place) : "memory");
#pragma unroll
          for (int i = 0; i < 4; i++) {
            float a = fmaf(d[h][8 * j + 2 * i], scale, shifts[i % 2]);
            float b = fmaf(d[h][8 * j + 2 * i + 1], scale, shifts[i % 2]);
            if constexpr (ENDING == ACTIVATED) a = activate(a), b = activate(b);
            if constexpr (ENDING == RESIDUAL) a += low(v[i]), b += high(v[i]);
            v[i] = pack(a, b);
          }
          asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                       ::"r"(place), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
        }
        proxy_fence();
        meet(group);
        if (tid == 0) {
          store_tile(p.out, base + P::OUT + h * P::HALF, at.x + 64 * h, at.y);
          if (h == 1) wait_stores_read();
          if (h == 1 && !is_last) hand_over(group ^ 1, tile + gridDim.x);
        }
        __syncwarp();
      }
    }
  }
}

// ---- attention

constexpr int GROUPS = 4, QUERIES = 64 * GROUPS, KEYS = 96, ROW = 2 * HEAD, KEY_BYTES = KEYS * ROW;
constexpr int PAIRS = 2 * QUERIES * ROW, DEPTH = (SHARED - 512 - PAIRS) / (2 * KEY_BYTES);
constexpr int PAIRS_FULL = PAIRS + DEPTH * 2 * KEY_BYTES, PAIRS_EMPTY = PAIRS_FULL + 8 * DEPTH;
constexpr int QUERIES_FULL = PAIRS_EMPTY + 8 * DEPTH, QUERIES_EMPTY = QUERIES_FULL + 16;

struct Attention {
  CUtensorMap queries, keys;  // the same tensor, in tiles of two sizes
  u16 *out;
  const u8 *mask;
  u32 *bits;  // of the mask: [sequence][step of keys][query][the four threads that share its scores]
  int length, steps, chunks, items;
};

__global__ void __launch_bounds__(4 * QUERIES) pack_mask(const __grid_constant__ Attention p) {
  const int query = blockIdx.x * QUERIES + threadIdx.x / 4, first = blockIdx.y * KEYS + threadIdx.x % 4 * 2;
  const u8 *row = p.mask + (u64(blockIdx.z) * p.length + min(query, p.length - 1)) * p.length;
  u32 bits = 0;
  follow_previous_kernel();
#pragma unroll
  for (int i = 0; i < KEYS / 4; i++) {
    const int key = first + i / 2 * 8 + i % 2;
    bits |= ((row[min(key, p.length - 1)] != 0) & (key < p.length)) << i;
  }
  p.bits[((blockIdx.z * p.steps + blockIdx.y) * p.chunks + blockIdx.x) * 4 * QUERIES + threadIdx.x] = bits;
}

struct Mixture {  // a thread's share of two queries
  float values[HEAD / 2] = {}, peak[2] = {}, total[2] = {};
  bool shifts = false;

  template <int N> static DEV float largest(const float (&s)[N], int r) {
    float even = s[2 * r], odd = s[2 * r + 1];
#pragma unroll
    for (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
    return fmaxf(even, odd);
  }
  // Whether the weights of a query's scores can neither overflow nor all vanish without a shift.
  template <bool HIDES, int N> static DEV bool is_moderate(const float (&s)[N], int r) {
    if constexpr (HIDES) return fabsf(largest(s, r)) < 60.f || largest(s, r) == -INFINITY;
    // Integers compare three at a time. That finds the largest score or, if all are negative, the smallest.
    int top = max(__float_as_int(s[2 * r]), __float_as_int(s[2 * r + 1]));
#pragma unroll
    for (int i = 4 + 2 * r; i < N; i += 4) top = __vimax3_s32(top, __float_as_int(s[i]), __float_as_int(s[i + 1]));
    return fabsf(__int_as_float(top)) < 60.f;
  }
  template <int N> DEV void shift(float (&s)[N]) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      if (!shifts && sum_over<4>(total[r]) == 0) peak[r] = -FLT_MAX;
      float higher = fmaxf(largest(s, r), peak[r]);
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1));
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 2));
      const float factor = power_of_two(peak[r] - higher);
      peak[r] = higher, total[r] *= factor;
#pragma unroll
      for (int i = 2 * r; i < HEAD / 2; i += 4) values[i] *= factor, values[i + 1] *= factor;
#pragma unroll
      for (int i = 2 * r; i < N; i += 4) s[i] -= higher, s[i + 1] -= higher;
    }
    shifts = true;
  }

  // Takes in N keys and their values. If RAGGED, only `count` of them exist, which is over N - 16.
  template <int N, bool RAGGED> DEV void add(u32 queries, u32 keys, int count, uint2 allowed) {
    float s[N / 2];
    mma_fence();
    mma_first(s, swizzled<ROW>(queries), swizzled<ROW>(keys));
#pragma unroll
    for (int k = 1; k < HEAD / 16; k++) mma(s, swizzled<ROW>(queries, 32 * k), swizzled<ROW>(keys, 32 * k), 1);
    mma_commit();
    mma_wait<0>();
    pin(s);
    count -= threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
      if (MASKED && !((i & 2 ? allowed.y : allowed.x) & 1 << (i / 4 * 2 + i % 2))) s[i] = -INFINITY;
      if (!MASKED && RAGGED && i >= N / 2 - 8 && i / 4 * 8 + i % 2 >= count) s[i] = -INFINITY;
    }
    constexpr bool HIDES = MASKED || RAGGED;
    if (shifts || !__all_sync(~0u, is_moderate<HIDES>(s, 0) & is_moderate<HIDES>(s, 1))) shift(s);
    u32 weights[N / 4];
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
      const float a = power_of_two(s[2 * i]), b = power_of_two(s[2 * i + 1]);
      total[i % 2] += a + b;
      weights[i] = pack(a, b);
      asm volatile("" : "+r"(weights[i]));
    }
    pin(values);
    mma_fence();
#pragma unroll
    for (int k = 0; k < N / 16; k++)
      mma_weighted(values, weights + 4 * k, swizzled<ROW>(keys, KEY_BYTES + 16 * ROW * k));
    mma_commit();
    mma_wait<0>();
    pin(values);
  }
  template <int N = KEYS> DEV void add_last(u32 queries, u32 keys, int count, uint2 allowed) {
    if constexpr (N > 16)
      if (count <= N - 16) return add_last<N - 16>(queries, keys, count, allowed);
    add<N, true>(queries, keys, count, allowed);
  }
};

__global__ void __launch_bounds__(128 * GROUPS + 128, 1) attention(const __grid_constant__ Attention p) {
  extern __shared__ __align__(1024) char shared[];
  const u32 base = __cvta_generic_to_shared(shared);
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) {
    for (int s = 0; s < DEPTH; s++)
      bar_init(base + PAIRS_FULL + 8 * s, 1), bar_init(base + PAIRS_EMPTY + 8 * s, 4 * GROUPS);
    for (int s = 0; s < 2; s++)
      bar_init(base + QUERIES_FULL + 8 * s, 1), bar_init(base + QUERIES_EMPTY + 8 * s, 4 * GROUPS);
    proxy_fence();
  }
  if (threadIdx.x == 32) prefetch(p.queries), prefetch(p.keys);
  __syncthreads();
  follow_previous_kernel();

  const auto locate = [&](u32 item) {  // first column, first token, sequence
    const u32 head = item / p.chunks;
    return make_int3(head % HEADS * HEAD, (item - head * p.chunks) * QUERIES, head / HEADS);
  };
  Ring<DEPTH> ring;
  u32 round = 0;

  if (group == GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp_in_group() != 0 || !is_elected()) return;
    for (int item = blockIdx.x; item < p.items; item += gridDim.x, round++) {
      const int3 at = locate(item);
      const u32 arrived = base + QUERIES_FULL + round % 2 * 8;
      bar_wait(base + QUERIES_EMPTY + round % 2 * 8, round / 2 % 2 ^ 1);
      bar_expect(arrived, QUERIES * ROW);
      load_tokens(base + round % 2 * QUERIES * ROW, p.queries, arrived, at.x, at.y, at.z);
#pragma unroll 1
      for (int key = 0; key < p.length; key += KEYS, ring.advance()) {
        const u32 stage = base + PAIRS + ring.slot * 2 * KEY_BYTES, full = base + PAIRS_FULL + 8 * ring.slot;
        bar_wait(base + PAIRS_EMPTY + 8 * ring.slot, ring.phase ^ 1);
        bar_expect(full, 2 * KEY_BYTES);
        load_tokens(stage, p.keys, full, WIDTH + at.x, key, at.z);
        load_tokens(stage + KEY_BYTES, p.keys, full, 2 * WIDTH + at.x, key, at.z);
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
#pragma unroll 1
    for (int item = blockIdx.x; item < p.items; item += gridDim.x, round++) {
      const u32 queries = base + (round % 2 * QUERIES + group * 64) * ROW;
      const int3 at = locate(item);
      u32 word = (at.z * p.steps * p.chunks * QUERIES + at.y) * 4 + threadIdx.x / 32 * 64 + threadIdx.x % 32;
      uint2 allowed = {};
      const auto next_keys = [&] {
        if (MASKED) allowed = make_uint2(p.bits[word], p.bits[word + 32]), word += p.chunks * QUERIES * 4;
        bar_wait(base + PAIRS_FULL + 8 * ring.slot, ring.phase);
        return base + PAIRS + ring.slot * 2 * KEY_BYTES;
      };
      const auto release_keys = [&] {
        bar_arrive(base + PAIRS_EMPTY + 8 * ring.slot, threadIdx.x % 32 == 0);
        ring.advance();
      };
      Mixture mixture;
      bar_wait(base + QUERIES_FULL + round % 2 * 8, round / 2 % 2);
      int left = p.length;
      u32 keys = next_keys();
#pragma unroll 1
      for (; left > KEYS; left -= KEYS, keys = next_keys())
        mixture.add<KEYS, false>(queries, keys, KEYS, allowed), release_keys();
      mixture.add_last(queries, keys, left, allowed), release_keys();

      // Each warp turns its results into whole rows, in the place of its own queries.
      u32 tid;  // read anew, or the addresses below would occupy registers throughout
      asm volatile("mov.u32 %0, %%tid.x;" : "=r"(tid));
      const int lane = tid % 32, first = tid % 128 / 32 * 16;
      const auto place = [&](int row, int piece) {
        const u32 offset = (first + row) * ROW + piece * 16;
        return queries + (offset ^ (offset >> 7) % (HEAD / 8) * 16);
      };
      float scales[2];
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const float total = sum_over<4>(mixture.total[r]);
        scales[r] = total == 0 ? 0 : __fdividef(1.f, total);  // a query with no keys gets zeros, as in PyTorch
      }
#pragma unroll
      for (int j = 0; j < HEAD / 16; j++) {
        const float *d = mixture.values + 8 * j;
        const auto pair = [&](int i) { return pack(d[2 * i] * scales[i % 2], d[2 * i + 1] * scales[i % 2]); };
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                     ::"r"(place(lane % 16, 2 * j + lane / 16)), "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                     : "memory");
      }
      __syncwarp();
      uint4 v[HEAD / 16];
#pragma unroll
      for (int j = 0; j < HEAD / 16; j++)
        asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v[j].x), "=r"(v[j].y), "=r"(v[j].z), "=r"(v[j].w)
                     : "r"(place((32 * j + lane) / (HEAD / 8), lane % (HEAD / 8))) : "memory");
      proxy_fence();
      __syncwarp();
      bar_arrive(base + QUERIES_EMPTY + round % 2 * 8, lane == 0);
#pragma unroll
      for (int j = 0; j < HEAD / 16; j++) {
        const int token = at.y + group * 64 + first + (32 * j + lane) / (HEAD / 8);
        uint4 *row = (uint4 *)(p.out + u64(at.z * p.length + token) * WIDTH + at.x);
        if (token < p.length) row[lane % (HEAD / 8)] = v[j];
      }
    }
  }
}

// ---- launches

#define CHECK(call) \
  if (const int error = (call)) return error

// Of a matrix, or of one for each sequence.
static int describe(CUtensorMap &map, const void *data, u64 columns, u64 rows, u32 box_rows, u64 sequences = 0) {
  static const auto encode = [] {
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return (decltype(cuTensorMapEncodeTiled) *)function;
  }();
  const u64 sizes[] = {columns, rows, sequences}, strides[] = {2 * columns, 2 * columns * rows};
  const u32 box[] = {sequences ? HEAD : 64u, box_rows, 1}, steps[] = {1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, sequences ? 3 : 2, (void *)data, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <class T> static int launch(void (*kernel)(T), const T &p, cudaStream_t stream, dim3 blocks, int threads,
                                     int bytes = 0, u32 cluster = 0) {
  CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  cudaLaunchAttribute options[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                   {cudaLaunchAttributeClusterDimension}};
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config = {blocks, dim3(threads), (size_t)bytes, stream, options, cluster ? 2u : 1u};
  return cudaLaunchKernelEx(&config, kernel, p);
}

struct Weights {
  const u16 *weight, *bias;
};
struct Call {
  Weights projections[3], mix, up, down, norm1, norm2;
  u16 *x, *out, *narrow, *wide;
  const u8 *mask;
  u32 *bits;
  cudaStream_t stream;
  int sequences, length, processors;
  float eps;
};

static int run_norm(const Call &c, Weights w, const u16 *x, u16 *out) {
  const int rows = c.sequences * c.length;
  const Norm p = {(const uint4 *)x, (const uint4 *)w.weight, (const uint4 *)w.bias, (uint4 *)out, c.eps, rows};
  return launch(norm, p, c.stream, (rows * LANES + 255) / 256, 256);
}

// The rows of the tile that leaves the busiest processor with the least work.
static int choose_tile(int rows, int columns, int processors) {
  const auto cost = [&](int tile_rows, int cycles_for_64_inputs) {
    return ((rows + tile_rows - 1) / tile_rows * columns + processors - 1) / processors * cycles_for_64_inputs;
  };
  const int large = cost(192, 790), middle = cost(128, 560), small = cost(64, 340);
  return large <= middle && large <= small ? 192 : middle <= small ? 128 : 64;
}

template <Ending ENDING> static int run_linear(const Call &c, const Weights *w, const u16 *x, int inputs, u16 *out,
                                               int part, const u16 *residual, bool backwards) {
  const int parts = ENDING == PROJECTED ? 3 : 1, rows = c.sequences * c.length;
  Linear p = {};
  p.steps = inputs / 64, p.part = part, p.columns = parts * part / 128, p.backwards = backwards;
  const int n = choose_tile(rows, p.columns, c.processors);
  p.tiles = (rows + n - 1) / n * p.columns, p.cluster = p.columns % 2 ? 1 : 2;
  CHECK(describe(p.x, x, inputs, rows, n / p.cluster));
  CHECK(describe(p.out, out, parts * part, rows, n));
  if (ENDING == RESIDUAL) CHECK(describe(p.residual, residual, part, rows, n));
  for (int i = 0; i < parts; i++) {
    CHECK(describe(p.weights[i], w[i].weight, inputs, part, 128));
    p.biases[i] = w[i].bias;
  }
  const auto kernel = n == 192 ? linear<192, ENDING> : n == 128 ? linear<128, ENDING> : linear<64, ENDING>;
  const int bytes = n == 192 ? Plan<192>::BYTES : n == 128 ? Plan<128>::BYTES : Plan<64>::BYTES;
  return launch(kernel, p, c.stream, min(p.tiles, c.processors / p.cluster * p.cluster), 384, bytes, p.cluster);
}

static int run_attention(const Call &c) {
  const int steps = (c.length + KEYS - 1) / KEYS, chunks = (c.length + QUERIES - 1) / QUERIES;
  Attention p = {{}, {}, c.narrow, c.mask, c.bits, c.length, steps, chunks, c.sequences * HEADS * chunks};
  CHECK(describe(p.queries, c.wide, 3 * WIDTH, c.length, QUERIES, c.sequences));
  CHECK(describe(p.keys, c.wide, 3 * WIDTH, c.length, KEYS, c.sequences));
  if (MASKED) CHECK(launch(pack_mask, p, c.stream, dim3(chunks, steps, c.sequences), 4 * QUERIES));
  return launch(attention, p, c.stream, min(p.items, c.processors), 128 * GROUPS + 128, QUERIES_EMPTY + 16);
}

extern "C" int run_layer(const Call &c) {
  u16 *normed = NORM_FIRST ? c.narrow : c.out;
  if (NORM_FIRST) CHECK(run_norm(c, c.norm1, c.x, normed));
  CHECK(run_linear<PROJECTED>(c, c.projections, NORM_FIRST ? normed : c.x, WIDTH, c.wide, WIDTH, nullptr, true));
  CHECK(run_attention(c));
  CHECK(run_linear<RESIDUAL>(c, &c.mix, c.narrow, WIDTH, c.out, WIDTH, c.x, true));
  CHECK(run_norm(c, NORM_FIRST ? c.norm2 : c.norm1, c.out, normed));
  CHECK(run_linear<ACTIVATED>(c, &c.up, normed, WIDTH, c.wide, HIDDEN, nullptr, true));
  CHECK(run_linear<RESIDUAL>(c, &c.down, c.wide, HIDDEN, c.out, WIDTH, c.out, false));
  return NORM_FIRST ? 0 : run_norm(c, c.norm2, c.out, c.out);
}
"""

# The gate's coefficients of x, x^3 and x^5. GELU's are fitted to the error function, and leave an error of 3e-5.
GATES = {
    "gelu": (0.797507884, 0.037005646, -0.000351516788),
    "gelu_tanh": (0.797884561, 0.035677408, 0.0),
    "quick_gelu": (0.851, 0.0, 0.0),
    "silu": (0.5, 0.0, 0.0),
}


def wgmma(name, n, arguments, operands, inputs, adds="1", access="+f"):
    """C++ for one product of 64 x 16 by 16 x n, which names every accumulator. `operands` counts inputs from 0."""
    r = n // 2
    names, outputs = ",".join(f"%{i}" for i in range(r)), ",".join(f'"{access}"(d[{i}])' for i in range(r))
    operands = operands.format(*(f"%{r + 1 + i}" for i in range(5)))
    return f"""DEV void {name}(float (&d)[{r}], {arguments}) {{
      asm volatile("{{.reg .pred p; setp.ne.b32 p, %{r}, 0; wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 "
                   "{{{names}}}, {operands};}}" : {outputs} : "r"({adds}), {inputs} : "memory");
    }}\n"""


def products(head):
    from_shared = "{0}, {1}, p, 1, 1, 0, 0", '"l"(a), "l"(b)'
    from_registers = "{{{0},{1},{2},{3}}}, {4}, p, 1, 1, 1", '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'
    lines = [wgmma("mma_weighted", head, "const u32 *a, u64 b", *from_registers)]
    for n in (16, 32, 48, 64, 80, 96, 128, 192):
        lines.append(wgmma("mma", n, "u64 a, u64 b, int adds", *from_shared, adds="adds"))
        lines.append(wgmma("mma_first", n, "u64 a, u64 b", *from_shared, adds="0", access="=f"))
    return "".join(lines)


def source_of(heads, head, hidden, norm_first, activation, masked):
    constants = {"HEADS": heads, "HEAD": head, "HIDDEN": hidden, "NORM_FIRST": int(norm_first), "MASKED": int(masked)}
    constants["QUERY_SCALE"] = f"{math.log2(math.e) / math.sqrt(head)}f"
    constants |= {f"GATE{2 * i + 1}": f"{value}f" for i, value in enumerate(GATES[activation])}
    definitions = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return definitions + SOURCE.replace("@WGMMA@", products(head))


@functools.cache
def library(*constants):
    source = source_of(*constants)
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


class Call(ctypes.Structure):
    _fields_ = [("pointers", ctypes.c_void_p * 23), ("sizes", ctypes.c_int * 3), ("eps", ctypes.c_float)]


def dense(tensor):
    """The tensor as the copy engine needs it: contiguous, and aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, width, heads, hidden, eps, norm_first, projections, activation):
        super().__init__()
        if width % 128 or hidden % 128 or width not in (32 * heads, 64 * heads):
            raise ValueError("widths must be multiples of 128, and a head must have 32 or 64 features")
        self.heads, self.norm_first, self.projections, self.activation = heads, norm_first, projections, activation
        if projections == "packed":
            self.qkv = nn.Linear(width, 3 * width)
        else:
            self.query = nn.Linear(width, width)
            self.key = nn.Linear(width, width, bias=projections != "scaled")
            self.value = nn.Linear(width, width)
        self.mix, self.up, self.down = nn.Linear(width, width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)

    def forward(self, x, mask=None):
        (batch, length, width), hidden = x.shape, self.up.out_features
        built = library(self.heads, width // self.heads, hidden, self.norm_first, self.activation, mask is not None)
        layers = [self.mix, self.up, self.down, self.norm1, self.norm2]
        if self.projections == "packed":
            tensors = list(itertools.chain(*zip(self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True)))
        else:
            tensors, layers = [], [self.query, self.key, self.value, *layers]
        tensors += [tensor for layer in layers for tensor in (layer.weight, layer.bias)]

        out, narrow = x.new_empty(x.shape), x.new_empty(x.shape)
        wide = x.new_empty(batch, length, max(3 * width, hidden))
        steps, chunks = -(-length // 96), -(-length // 256)  # of keys, and of queries
        bits = None if mask is None else x.new_empty(batch, steps, chunks, 1024, dtype=torch.int32)
        tensors = [None if tensor is None else dense(tensor) for tensor in (*tensors, x, out, narrow, wide, mask, bits)]
        addresses = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
        stream = torch.cuda.current_stream(x.device).cuda_stream
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        call = Call((*addresses, stream), (batch, length, processors), self.norm1.eps)
        if error := built.run_layer(ctypes.byref(call)):
            raise RuntimeError(f"CUDA error {error}")
        return out
