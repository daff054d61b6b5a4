"""An inverted residual block in three launches that read the raw weights.

1. `expand_depthwise`. The output is cut into strips of 4 to 16 columns. A warp walks down eight strips (an octet) for
   8 channels. The expansion runs on tensor cores, with the pixels ordered so that each thread is left with one row of
   one strip, and its halo, for two channels. The depthwise filter runs on tensor cores too, straight from those
   registers: against block-diagonal weights, an mma gives each thread its own small product, from four neighbouring
   inputs to two outputs. Unfinished rows roll through the accumulators, and the expanded tensor is never stored.
2. `squeeze_excite` turns the strips' sums into one gate for each image and channel.
3. `project` is a matrix product that gates its left operand as it goes, and adds the norm and the residual.

An input of three channels is an image, and the expansion is then the network's stem: a 3x3 convolution of stride 2.

Between the launches, y is laid out as [octet, row, column in the strip, chunk of 8 channels, strip, 8 channels], so
each store of a warp fills one cache line, which is one 8x8 operand of the projection. Each launch starts while the one
before it drains.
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
#include <type_traits>

typedef uint32_t u32;
typedef uint16_t bf16;

struct Norm { const bf16 *weight, *bias, *mean, *variance; };

struct Arguments {
    const bf16 *x, *expand;
    Norm norm1;
    const bf16* depthwise;
    Norm norm2;
    const bf16 *squeeze, *squeeze_bias, *excite, *excite_bias, *project;
    Norm norm3;
    bf16* y;
    float* sums;
    bf16 *gate, *out;
    int batch, x_height, row_chunks;  // a chunk is 16 bytes
    int height, width;                // after the expansion
    int out_height, out_width;
    int columns, strips;   // the width of a strip, and the strips across an image
    int bands, band_rows;  // a block walks down one band of rows
    float eps;
    u32 zeros[2];  // see `filter`
};

template <bool VALUE> struct Flag { static constexpr bool value = VALUE; };
__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr int PAD = KERNEL / 2;
constexpr int GROUPS = WIDE / 8;

extern __shared__ __align__(1024) uint4 shared[];

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE float load(const bf16* from) { return low(__ldg(from)); }
DEVICE u32 address_of(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// Keeps a value in a register, where the compiler would compute it again in each step of a loop.
DEVICE u32 pinned(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE const uint4* pinned(const uint4* pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

DEVICE u32 multiply(u32 a, u32 b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

enum { SILU, RELU6, RELU, HARDSWISH };
constexpr float PRESCALE = ACTIVATION == SILU ? 0.5f : 1;  // folded into the norms

DEVICE float hard_sigmoid(float value) { return __saturatef(fmaf(value, 1.f / 6, 0.5f)); }

// The activation of h / PRESCALE.
DEVICE float activate(float h) {
    if (ACTIVATION == RELU6) return fminf(fmaxf(h, 0), 6);
    if (ACTIVATION == RELU) return fmaxf(h, 0);
    if (ACTIVATION == HARDSWISH) return h * hard_sigmoid(h);
    float t;
    asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(h));
    return fmaf(h, t, h);  // silu(2h) = h + h tanh(h)
}

DEVICE float sigmoid(float value) { return __fdividef(1, 1 + __expf(-value)); }

// A norm's scale and shift, times a factor.
DEVICE float2 fold(const Norm& norm, int channel, float eps, float factor) {
    const float scale = factor * load(norm.weight + channel) * rsqrtf(load(norm.variance + channel) + eps);
    return {scale, factor * load(norm.bias + channel) - load(norm.mean + channel) * scale};
}

DEVICE void copy16(u32 to, const void* from, bool real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }
DEVICE void await_previous_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void allow_next_launch() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

DEVICE void prefetch(const bf16* from, int count, int thread, int threads) {
    for (int i = thread * 64; i < count; i += threads * 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + i));
}

DEVICE void load_matrices(u32 (&m)[4], u32 from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(from) : "memory");
}

DEVICE void load_matrices(u32& first, u32& second, u32 from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(first), "=r"(second) : "r"(from) : "memory");
}

DEVICE void mma16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma8(float (&d)[4], u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b));
}

// ---- Expansion and depthwise convolution. Shared memory is counted in chunks. ----

constexpr int THREADS = 32 * WARPS, SLICES = ceil_div(GROUPS, WARPS), COPIERS = THREADS / 8;
constexpr int CHUNKS = STEM ? 4 : CHANNELS / 8;     // the depth of the expansion's product
constexpr int X_ROWS = STEM ? 3 : 1;                // rows of x for one expanded row
constexpr int PENDING = (KERNEL - 1) / STRIDE;      // output rows that are begun and not finished
constexpr int REACH = ceil_div(STRIDE + KERNEL, 2);  // pairs of inputs under a pair of outputs

// WHOLE: the strip is exactly the image, so its halo is all padding and is left out, and it needs no masks.
template <int COLUMNS, bool WHOLE> struct Strip {
    static constexpr int LEFT = WHOLE ? 0 : PAD;
    static constexpr int SLOTS = WHOLE ? COLUMNS * STRIDE : (COLUMNS - 1) * STRIDE + KERNEL;  // expanded columns
    static constexpr int COPIED = STEM ? ceil_div(3 * (SLOTS - LEFT) + 8, 4) : SLOTS * CHUNKS;
    static constexpr int SPAN = COPIED | 1;  // odd, against bank conflicts
    static constexpr int ROW = 8 * SPAN;
    static constexpr int STAGE = STRIDE * X_ROWS * ROW;
    static constexpr int BYTES = (STAGES * STAGE + CHUNKS) * 16;  // an odd last slot is read as one of a pair
};

// This lane's word of one chunk of the expansion's weights. In the stem, the nine values from a row of x start at an
// odd place. Chunks 0 to 2 hold the last eight of each row, and chunk 3 the first, beside a zero.
DEVICE u32 expansion_word(const Arguments& a, int channel, int chunk, int t) {
    if (!EXPANDS) return channel / 2 == chunk * 4 + t ? 0x3f80u << channel % 2 * 16 : 0;  // the identity
    if (!STEM) return __ldg((const u32*)a.expand + (channel * CHUNKS + chunk) * 4 + t);
    const bf16* filter = a.expand + channel * 27;
    if (chunk == 3) return t < 3 ? (u32)__ldg(filter + t * 9) << 16 : 0;
    return __ldg(filter + chunk * 9 + 2 * t + 1) | (u32)__ldg(filter + chunk * 9 + 2 * t + 2) << 16;
}

template <int COLUMNS, bool WHOLE>
__global__ void __launch_bounds__(THREADS, RESIDENT) expand_depthwise(const Arguments a) {
    using S = Strip<COLUMNS, WHOLE>;
    constexpr int IN_TILES = ceil_div(S::SLOTS, 2);
    // A tile of outputs is two columns from the strip's left half and two from its right half.
    constexpr int TILES = ceil_div(COLUMNS, 4), PAIRS = (TILES - 1) * STRIDE + REACH;
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int group = blockIdx.x % SLICES * WARPS + threadIdx.x / 32, task = blockIdx.x / SLICES;
    const int octet = task / a.bands, band = task % a.bands;
    const int top = band * a.band_rows, bottom = min(top + a.band_rows, a.out_height);
    const int strip = octet * 8 + g, left = WHOLE ? 0 : strip % a.strips * COLUMNS;

    // Each thread copies the same chunks of one strip from every row. Chunks outside the image are masked later, but
    // the stem needs them as its padding. Strips beyond the batch repeat its last image.
    const int copied_strip = threadIdx.x / COPIERS, copier = threadIdx.x % COPIERS;
    const int image = min(WHOLE ? octet * 8 + copied_strip : (octet * 8 + copied_strip) / a.strips, a.batch - 1);
    const int column = __shfl_sync(~0u, left, copied_strip * 4) * STRIDE;
    const int first_chunk = (STEM ? column / 4 * 3 - 2 : (column - S::LEFT) * CHUNKS) + copier;
    const uint4* x = (const uint4*)a.x + (int64_t)image * a.x_height * a.row_chunks + first_chunk;
    uint4* target = shared + copied_strip * S::SPAN + copier;
    auto in_span = [&](int i) { return i + COPIERS <= S::COPIED || i + copier < S::COPIED; };
    auto in_image = [&](int i) { return WHOLE || u32(first_chunk + i) < a.row_chunks; };
    if (STEM) UNROLL for (int i = 0; i < S::COPIED; i += COPIERS)
        if (in_span(i) && !in_image(i))
            UNROLL for (int r = 0; r < STAGES * STRIDE * X_ROWS; ++r) target[r * S::ROW + i] = {};

    // Step o takes the last STRIDE input rows of output row o, and so finishes it.
    auto input_row = [&](int o, int s) { return o * STRIDE + PAD + 1 - STRIDE + s; };
    const int first_row = max(top * STRIDE - PAD, 0), first_step = max(top - PENDING, -(PAD / STRIDE));
    const int end_row = min(input_row(bottom, 0), a.height);
    auto needed = [&](int row) { return row >= first_row && row < end_row; };
    auto fetch = [&](int o, int stage) {
        UNROLL for (int s = 0; s < STRIDE; ++s) {
            if (!needed(input_row(o, s))) continue;
            UNROLL for (int r = 0; r < X_ROWS; ++r) {
                const u32 row = STEM ? 2 * input_row(o, s) - 1 + r : input_row(o, s);
                const bool real = !STEM || row < a.x_height;
                const uint4* from = pinned(x + (real ? row * a.row_chunks : 0));
                const u32 to = pinned(address_of(target) + (stage * S::STAGE + (s * X_ROWS + r) * S::ROW) * 16);
                UNROLL for (int i = 0; i < S::COPIED; i += COPIERS)
                    if (in_span(i) && in_image(i)) copy16(to + i * 16, from + i, real);
            }
        }
        commit_copies();
    };

    if (task == 0 && group < GROUPS) {
        if (EXPANDS) prefetch(a.expand + group * 8 * CHANNELS, 8 * CHANNELS, lane, 32);
        prefetch(a.depthwise + group * 8 * KERNEL * KERNEL, 8 * KERNEL * KERNEL, lane, 32);
    }
    await_previous_launch();
    allow_next_launch();
    UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) fetch(first_step + stage, stage);

    int stage = 0;
    auto await_stage = [&](int o) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(o + STAGES - 1, stage ? stage - 1 : STAGES - 1);
        const int offset = stage * S::STAGE;
        stage = stage + 1 < STAGES ? stage + 1 : 0;
        return offset;
    };
    if (GROUPS % WARPS && group >= GROUPS) {  // a spare warp only copies
        _Pragma("unroll 1") for (int o = first_step; o < bottom; ++o) await_stage(o);
        return;
    }

    const int channel = group * 8 + 2 * t;
    u32 weights[CHUNKS], raw_taps[KERNEL * KERNEL], taps[2][KERNEL][REACH];
    float2 norm1[2], norm2[2];
    UNROLL for (int k = 0; k < CHUNKS; ++k) weights[k] = expansion_word(a, group * 8 + g, k, t);
    UNROLL for (int i = 0; i < KERNEL * KERNEL; ++i)
        raw_taps[i] = g / 2 == t ? __ldg((const u32*)(a.depthwise + channel * KERNEL * KERNEL) + i) : 0;
    UNROLL for (int c = 0; c < 2; ++c) {
        if (EXPANDS) norm1[c] = fold(a.norm1, channel + c, a.eps, PRESCALE);
        norm2[c] = fold(a.norm2, channel + c, a.eps, PRESCALE);
        // Column g of the block-diagonal operand makes output g % 2 of the threads with t = g / 2.
        UNROLL for (int ky = 0; ky < KERNEL; ++ky) UNROLL for (int r = 0; r < REACH; ++r) {
            auto tap = [&](int kx) -> u32 {
                const int i = (c * KERNEL + ky) * KERNEL + kx;
                return kx < 0 || kx >= KERNEL ? 0 : raw_taps[i / 2] >> i % 2 * 16 & 0xffff;
            };
            auto pair = [&](int kx) { return tap(kx) | tap(kx + 1) << 16; };
            taps[c][ky][r] = pinned(g % 2 ? pair(2 * r - STRIDE) : pair(2 * r));
        }
    }

    u32 masks[IN_TILES];
    if (!WHOLE) UNROLL for (int j = 0; j < IN_TILES; ++j) {
        const u32 column = left * STRIDE - PAD + 2 * j;
        masks[j] = pinned((column < a.width ? 0xffff : 0) | (column + 1 < a.width ? 0xffff0000 : 0));
    }

    // Rows g and g + 8 of tile j are slots 2j and 2j + 1 of strip g.
    const u32 pixels_at = address_of(shared) + (lane % 8 * S::SPAN + lane / 8 % 2 * CHUNKS + lane / 16) * 16;
    auto expand = [&](float (&e)[IN_TILES][4], int offset) {
        UNROLL for (int first = 0; first < IN_TILES; first += TOGETHER) UNROLL for (int k = 0; k < CHUNKS; k += 2)
            UNROLL for (int j = first; j < first + TOGETHER && j < IN_TILES; ++j) {
                u32 m[4];
                if (STEM) {
                    UNROLL for (int i = 0; i < 4; ++i) {
                        const int chunk = k + i / 2;
                        const int place = chunk < 3 ? chunk * S::ROW * 4 + t + 1 : min(t, 2) * S::ROW * 4;
                        m[i] = ((const u32*)(shared + offset + g * S::SPAN))[place + 3 * (2 * j + i % 2 - PAD) + 6];
                    }
                } else if (k + 1 < CHUNKS) {
                    load_matrices(m, pixels_at + (offset + 2 * j * CHUNKS + k) * 16);
                } else {
                    load_matrices(m[0], m[1], pixels_at + (offset + 2 * j * CHUNKS + k) * 16);
                }
                if (k + 1 < CHUNKS) mma16(e[j], m, weights[k], weights[k + 1]);
                else mma8(e[j], m[0], m[1], weights[k]);
            }
        if (EXPANDS) UNROLL for (int j = 0; j < IN_TILES; ++j) UNROLL for (int i = 0; i < 4; ++i)
            e[j][i] = activate(fmaf(e[j][i], norm1[i % 2].x, norm1[i % 2].y));
    };

    float rows[PENDING + 1][2][TILES][4] = {}, totals[2] = {};
    auto filter = [&](const float (&e)[IN_TILES][4], int c, int s) {
        auto value = [&](int slot) { return slot < 0 || slot >= S::SLOTS ? 0 : e[slot / 2][slot % 2 * 2 + c]; };
        // Pairs of inputs, from the left half and from the right. An operand is a run of registers, and ptxas copies
        // the whole run before each use if one of its values is constant or also stands in another run. Zeros that it
        // cannot see through make each value a new one.
        u32 inputs[PAIRS][2], again[PAIRS][2];
        UNROLL for (int i = 0; i < PAIRS; ++i) UNROLL for (int half = 0; half < 2; ++half) {
            const int slot = 2 * (i + half * TILES * STRIDE) - PAD + S::LEFT;
            u32 pair = pack(value(slot), value(slot + 1));
            if (slot < -1 || slot >= S::SLOTS) pair = __float_as_uint(value((2 * i + half) % S::SLOTS)) & a.zeros[0];
            else if (!WHOLE) pair &= masks[slot / 2];
            inputs[i][half] = half && i < PAIRS - TILES * STRIDE ? pair ^ a.zeros[0] : pair;
            again[i][half] = STRIDE == 1 && REACH == 3 && i < TILES ? inputs[i][half] ^ a.zeros[1] : inputs[i][half];
        }
        UNROLL for (int d = 0; d <= PENDING; ++d) {
            const int ky = KERNEL - STRIDE + s - d * STRIDE;
            if (ky < 0) continue;
            UNROLL for (int j = 0; j < TILES; ++j) {
                const auto *m = inputs + j * STRIDE, *n = again + j * STRIDE;
                const u32* w = taps[c][ky];
                auto one = [&](int r) { mma8(rows[d][c][j], m[r][0], m[r][1], w[r]); };
                auto two = [&](int r, int q) {
                    mma16(rows[d][c][j], {m[r][0], m[r][1], n[q][0], n[q][1]}, w[r], w[q]);
                };
                if (REACH == 4) two(0, 1), two(2, 3);
                else if (REACH == 3 && STRIDE == 2) two(0, 1), one(2);
                else if (REACH == 3) two(0, 2), one(1);
                else if (j % 2 == 0) two(0, 1);
                else one(0), one(1);
            }
        }
    };

    u32* y = (u32*)a.y + (((int64_t)octet * a.out_height + top) * COLUMNS * GROUPS + group) * 32 + lane;
    const int real_columns = a.out_width - left;
    auto step = [&](int o, auto at_edge, bool emits) {
        const int offset = await_stage(o);
        UNROLL for (int s = 0; s < STRIDE; ++s) {
            // With a stride of 1, a step at the edge has no input row at all.
            if (at_edge.value && (STRIDE == 1 || !needed(input_row(o, s)))) continue;
            float e[IN_TILES][4] = {};
            expand(e, offset + s * X_ROWS * S::ROW);
            UNROLL for (int c = 0; c < 2; ++c) filter(e, c, s);
        }
        if (emits) {
            UNROLL for (int p = 0; p < COLUMNS; ++p) {
                float values[2];
                UNROLL for (int c = 0; c < 2; ++c) {
                    const float filtered = rows[0][c][p / 2 % TILES][p / 2 / TILES * 2 + p % 2];
                    values[c] = activate(fmaf(filtered, norm2[c].x, norm2[c].y));
                    if (WHOLE || p < real_columns) totals[c] += values[c];
                }
                y[p * GROUPS * 32] = pack(values[0], values[1]);
            }
            y += COLUMNS * GROUPS * 32;
        }
        UNROLL for (int d = 0; d <= PENDING; ++d) UNROLL for (int c = 0; c < 2; ++c)
            UNROLL for (int j = 0; j < TILES; ++j) UNROLL for (int i = 0; i < 4; ++i)
                rows[d][c][j][i] = d < PENDING ? rows[d + 1][c][j][i] : 0;
    };

    // Steps in the middle have all their input rows inside the image.
    const int middle_end = min(bottom, (a.height - PAD + STRIDE - 1) / STRIDE);
    int o = first_step;
    _Pragma("unroll 1") for (; o < min(top, middle_end); ++o) step(o, Flag<(STRIDE > 1)>(), false);
    _Pragma("unroll 1") for (; o < middle_end; ++o) step(o, Flag<false>(), true);
    _Pragma("unroll 1") for (; o < bottom; ++o) step(o, Flag<true>(), o >= top);
    if (SQUEEZED) *(float2*)(a.sums + ((int64_t)strip * a.bands + band) * WIDE + channel) = {totals[0], totals[1]};
}

// ---- Squeeze and excitation: one block for each image. ----

#if HAS_GATE
constexpr int GATE_THREADS = WIDE > 256 ? 512 : 256;
template <int COUNT> struct alignas(2 * COUNT) Vector { bf16 values[COUNT]; };

template <int LANES> DEVICE float sum_of_lanes(float value) {
    UNROLL for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

template <int COUNT> DEVICE float dot(const bf16* weights, const float* values, float total) {
    const Vector<COUNT> vector = *(const Vector<COUNT>*)weights;
    UNROLL for (int i = 0; i < COUNT; ++i) total = fmaf(low(vector.values[i]), values[i], total);
    return total;
}

__global__ void __launch_bounds__(GATE_THREADS, 1024 / GATE_THREADS) squeeze_excite(const Arguments a) {
    constexpr int SHARES = GATE_THREADS > WIDE / 4 ? GATE_THREADS / (WIDE / 4) : 1;
    constexpr int GATE_WARPS = GATE_THREADS / 32, UNITS = ceil_div(SQUEEZED, GATE_WARPS);
    __shared__ alignas(16) float shares[SHARES][WIDE], hidden[SQUEEZED];
    const int thread = threadIdx.x, lane = thread % 32, everyone = gridDim.x * GATE_THREADS;
    prefetch(a.squeeze, WIDE * SQUEEZED, blockIdx.x * GATE_THREADS + thread, everyone);
    prefetch(a.excite, WIDE * SQUEEZED, blockIdx.x * GATE_THREADS + thread, everyone);
    prefetch(a.project, WIDE * OUT, blockIdx.x * GATE_THREADS + thread, everyone);
    prefetch(a.excite_bias, WIDE, blockIdx.x * GATE_THREADS + thread, everyone);
    prefetch(a.squeeze_bias, SQUEEZED, blockIdx.x * GATE_THREADS + thread, everyone);
    await_previous_launch();
    allow_next_launch();  // only now, so that the projection may read y before it waits

    const int parts = a.strips * a.bands;
    const float4* sums = (const float4*)(a.sums + (int64_t)blockIdx.x * parts * WIDE);
    for (int i = thread; i < SHARES * WIDE / 4; i += GATE_THREADS) {
        float4 total = {};
        for (int part = i / (WIDE / 4); part < parts; part += SHARES) {
            const float4 more = __ldcg(sums + part * (WIDE / 4) + i % (WIDE / 4));
            total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
        }
        ((float4*)shares)[i] = total;
    }
    __syncthreads();
    if (SHARES > 1) {
        for (int c = thread; c < WIDE; c += GATE_THREADS)
            UNROLL for (int share = 1; share < SHARES; ++share) shares[0][c] += shares[share][c];
        __syncthreads();
    }

    float totals[UNITS] = {};
    auto unit_of = [&](int u) { return min(u * GATE_WARPS + thread / 32, SQUEEZED - 1); };
    UNROLL for (int first = 0; first < WIDE; first += 128) {
        const int c = first + lane * 4;
        if (c < WIDE)
            UNROLL for (int u = 0; u < UNITS; ++u)
                totals[u] = dot<4>(a.squeeze + unit_of(u) * WIDE + c, shares[0] + c, totals[u]);
    }
    UNROLL for (int u = 0; u < UNITS; ++u) {
        const float mean = sum_of_lanes<32>(totals[u]) / (a.out_height * a.out_width);
        const float value = mean + load(a.squeeze_bias + unit_of(u));
        if (lane == 0 && u * GATE_WARPS + thread / 32 < SQUEEZED)
            hidden[unit_of(u)] = ACTIVATION == SILU ? value * sigmoid(value) : fmaxf(value, 0);
    }
    __syncthreads();

    constexpr int VECTOR = SQUEEZED % 8 == 0 ? 8 : SQUEEZED % 4 == 0 ? 4 : SQUEEZED % 2 == 0 ? 2 : 1;
    constexpr int LANES = SQUEEZED > 32 ? 2 : 1, PASSES = ceil_div(WIDE * LANES, GATE_THREADS);
    float logits[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const int c = min((pass * GATE_THREADS + thread) / LANES, WIDE - 1);
        logits[pass] = thread % LANES ? 0 : load(a.excite_bias + c);
        UNROLL for (int first = 0; first < SQUEEZED; first += LANES * VECTOR) {
            const int u = first + thread % LANES * VECTOR;
            if (u < SQUEEZED) logits[pass] = dot<VECTOR>(a.excite + c * SQUEEZED + u, hidden + u, logits[pass]);
        }
    }
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const int c = (pass * GATE_THREADS + thread) / LANES;
        const float logit = sum_of_lanes<LANES>(logits[pass]);
        const float gate = ACTIVATION == SILU ? sigmoid(logit) : hard_sigmoid(logit);
        if (c < WIDE && thread % LANES == 0) a.gate[(int64_t)blockIdx.x * WIDE + c] = pack(gate, 0);
    }
}
#endif

// ---- Projection. A line is one pixel from each strip of an octet. A block takes a run of an octet's lines. ----

constexpr int LINES = TEAMS_M * TILES_M * 8, BLOCK_N = TEAMS_N * TILE_N;  // a team is a warpgroup
constexpr int PROJECT_THREADS = 128 * TEAMS_M * TEAMS_N, N_BLOCKS = ceil_div(OUT, BLOCK_N);
constexpr int K_STEPS = ceil_div(GROUPS, STEP), BUFFERS = K_STEPS < PROJECT_STAGES ? K_STEPS : PROJECT_STAGES;
constexpr int OUT_PITCH = LINES * BLOCK_N / 8 + 1, GATE_PITCH = K_STEPS * STEP + 1;
constexpr int WEIGHTS_AT = LINES * STEP * 8, BUFFER = WEIGHTS_AT + BLOCK_N * 8;
constexpr int GATES_AT = BUFFERS * BUFFER, AFTER_GATES = GATES_AT + 8 * GATE_PITCH;
// Without a residual to fetch early, the output can be staged over the operands.
constexpr int OUT_AT = RESIDUAL ? AFTER_GATES : 0;
constexpr int PROJECT_BYTES = (OUT_AT + 8 * OUT_PITCH > AFTER_GATES ? OUT_AT + 8 * OUT_PITCH : AFTER_GATES) * 16;

DEVICE void show_copies_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// d += a b, where b has a row of 128 bytes for each n, swizzled.
DEVICE void product(float (&d)[TILE_N / 2], const u32 (&a)[4], u32 b) {
    const uint64_t descriptor = 1ull << 62 | 64ull << 32 | 1 << 16 | (b & 0x3ffff) >> 4;
    asm volatile(WGMMA : WGMMA_OUTPUTS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor) : "memory");
}

// Calls `body(i)` for the block's share of i < COUNT.
template <int COUNT, class Body> DEVICE void spread(Body body) {
    UNROLL for (int first = 0; first < COUNT; first += PROJECT_THREADS)
        if (first + PROJECT_THREADS <= COUNT || first + threadIdx.x < COUNT) body(first + threadIdx.x);
}

__global__ void __launch_bounds__(PROJECT_THREADS) project(const Arguments a) {
    __shared__ int pixel_of[8 * LINES];
    __shared__ alignas(16) float2 norms[BLOCK_N];
    const int lane = threadIdx.x % 32, team = __shfl_sync(~0u, threadIdx.x / 128, 0);
    const int warp_line = team % TEAMS_M * TILES_M * 8 + threadIdx.x / 32 % 4 * 2, team_n = team / TEAMS_M * TILE_N;
    const u32 block = gridDim.x - 1 - blockIdx.x;  // backwards: the end of y is still in the cache
    const u32 octet_lines = a.out_height * a.columns, runs = (octet_lines + LINES - 1) / LINES;
    const u32 run_lines = (octet_lines + runs - 1) / runs, first_n = block % N_BLOCKS * BLOCK_N;
    const u32 octet = block / N_BLOCKS / runs, first_line = block / N_BLOCKS % runs * run_lines;
    const u32 lines = min(run_lines, octet_lines - first_line), base = address_of(shared);

    if (!SQUEEZED) await_previous_launch();
    const uint4* y = (const uint4*)a.y + ((int64_t)octet * octet_lines + first_line) * GROUPS * 8;
    auto fetch = [&](int k, int buffer) {
        if (k < K_STEPS) {
            const u32 to = base + buffer * BUFFER * 16;
            spread<LINES * STEP * 8>([&](u32 i) {
                const u32 line = i / (STEP * 8), place = k * STEP * 8 + i % (STEP * 8);
                const bool real = GROUPS % STEP == 0 || place < GROUPS * 8;
                if (line < lines) copy16(to + i * 16, y + (real ? place : 0) + line * GROUPS * 8, real);
            });
            spread<BLOCK_N * STEP>([&](u32 i) {
                const u32 n = i / STEP, chunk = i % STEP, row = OUT % BLOCK_N ? min(first_n + n, OUT - 1) : first_n + n;
                const bool real = GROUPS % STEP == 0 || k * STEP + chunk < GROUPS;
                const uint4* from = (const uint4*)a.project + (real ? k * STEP + chunk : 0) + row * GROUPS;
                copy16(to + (WEIGHTS_AT + n * 8 + (chunk ^ n % 8)) * 16, from, real);
            });
        }
        commit_copies();
    };
    _Pragma("unroll 1") for (int k = 0; k < BUFFERS; ++k) fetch(k, k);

    spread<8 * LINES>([&](u32 i) {
        const u32 strip = octet * 8 + i / LINES, image = strip / a.strips, line = first_line + i % LINES;
        const u32 column = strip % a.strips * a.columns + line % a.columns;
        const bool real = i % LINES < lines && image < a.batch && column < a.out_width;
        pixel_of[i] = real ? int((image * a.out_height + line / a.columns) * a.out_width + column) : -1;
    });
    // Visits the output's chunks strip by strip, which is their order in memory.
    auto each_chunk = [&](auto body) {
        spread<LINES * BLOCK_N>([&](u32 i) {
            const int pixel = pixel_of[i / (BLOCK_N / 8)], n = first_n + i % (BLOCK_N / 8) * 8;
            if (pixel >= 0 && (OUT % BLOCK_N == 0 || n < OUT))
                body(shared + OUT_AT + i + i / (OUT_PITCH - 1), (int64_t)pixel * OUT + n);
        });
    };
    if (RESIDUAL) {
        __syncthreads();
        each_chunk([&](uint4* chunk, int64_t offset) { copy16(address_of(chunk), a.x + offset); });
    }

    await_previous_launch();
    allow_next_launch();
    if (SQUEEZED) for (int i = threadIdx.x / 32; i < 8; i += PROJECT_THREADS / 32) {
        const bf16* gate = a.gate + (int64_t)min((octet * 8 + i) / a.strips, a.batch - 1) * WIDE;
        for (int chunk = lane; chunk < K_STEPS * STEP; chunk += 32)
            copy16(base + (GATES_AT + i * GATE_PITCH + chunk) * 16, gate + min(chunk, GROUPS - 1) * 8);
    }
    commit_copies();
    spread<BLOCK_N>([&](u32 n) { norms[n] = fold(a.norm3, min(first_n + n, OUT - 1), a.eps, 1); });
    await_copies<0>();

    const u32 gates_at = base + (GATES_AT + lane % 8 * GATE_PITCH + lane / 8 % 2) * 16;
    const u32 lines_at = base + (((warp_line + lane / 8 % 2) * STEP + lane / 16) * 8 + lane % 8) * 16;
    float totals[TILES_M][TILE_N / 2] = {};
    _Pragma("unroll 1") for (int k = 0, buffer = 0; k < K_STEPS; ++k) {
        if constexpr (K_STEPS > BUFFERS) await_copies<BUFFERS - 2>();
        show_copies_to_products();
        __syncthreads();
        u32 left[STEP / 2][TILES_M][4];
        UNROLL for (int j = 0; j < STEP / 2; ++j) {
            u32 gate[2];
            if (SQUEEZED) load_matrices(gate[0], gate[1], gates_at + (k * STEP + 2 * j) * 16);
            UNROLL for (int i = 0; i < TILES_M; ++i) {
                load_matrices(left[j][i], lines_at + (buffer * BUFFER + (i * 8 * STEP + 2 * j) * 8) * 16);
                if (SQUEEZED) UNROLL for (int r = 0; r < 4; ++r)
                    left[j][i][r] = pinned(multiply(left[j][i][r], gate[r / 2]));
            }
        }
        begin_products();
        UNROLL for (int j = 0; j < STEP / 2; ++j) UNROLL for (int i = 0; i < TILES_M; ++i)
            product(totals[i], left[j][i], base + (buffer * BUFFER + WEIGHTS_AT + team_n * 8 + 2 * j) * 16);
        commit_products();
        if (K_STEPS > BUFFERS && k) fetch(k + BUFFERS - 1, buffer ? buffer - 1 : BUFFERS - 1);
        await_products();
        UNROLL for (int i = 0; i < TILES_M; ++i) UNROLL for (int j = 0; j < TILE_N / 2; ++j)
            asm volatile("" : "+f"(totals[i][j])::"memory");  // they are read only after the wait
        buffer = buffer + 1 < BUFFERS ? buffer + 1 : 0;
    }

    if (!RESIDUAL) __syncthreads();
    u32* staged = (u32*)(shared + OUT_AT + lane / 4 * OUT_PITCH + (warp_line * BLOCK_N + team_n) / 8) + lane % 4;
    UNROLL for (int j = 0; j < TILE_N / 8; ++j) {
        const float4 norm = *(const float4*)(norms + team_n + j * 8 + lane % 4 * 2);
        UNROLL for (int i = 0; i < 2 * TILES_M; ++i) {
            u32& pair = staged[((i / 2 * 8 + i % 2) * BLOCK_N / 8 + j) * 4];
            float first = fmaf(totals[i / 2][j * 4 + i % 2 * 2], norm.x, norm.y);
            float second = fmaf(totals[i / 2][j * 4 + i % 2 * 2 + 1], norm.z, norm.w);
            if (RESIDUAL) first += low(pair), second += high(pair);
            pair = pack(first, second);
        }
    }
    __syncthreads();
    each_chunk([&](uint4* chunk, int64_t offset) { *(uint4*)(a.out + offset) = *chunk; });
}

// ---- Launches. ----

static cudaError_t start(void (*kernel)(Arguments), int blocks, int threads, int bytes, const Arguments& a,
                         cudaStream_t stream) {
    if (cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes))
        return error;
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), (size_t)bytes, stream, &early, 1};
    return cudaLaunchKernelEx(&config, kernel, a);
}

template <int COLUMNS, bool WHOLE> static cudaError_t start_first(const Arguments& a, int octets, cudaStream_t stream) {
    const int blocks = octets * a.bands * SLICES;
    return start(expand_depthwise<COLUMNS, WHOLE>, blocks, THREADS, Strip<COLUMNS, WHOLE>::BYTES, a, stream);
}

extern "C" int launch(const Arguments* arguments, bool whole, cudaStream_t stream) {
    const Arguments& a = *arguments;
    const int octets = ceil_div(a.batch * a.strips, 8), runs = ceil_div(a.out_height * a.columns, LINES);
    auto first = start_first<STRIP_COLUMNS, false>;
    if constexpr (WHOLE_COLUMNS > 0)
        if (whole) first = start_first<WHOLE_COLUMNS, true>;
    cudaError_t error = first(a, octets, stream);
#if HAS_GATE
    if (!error) error = start(squeeze_excite, a.batch, GATE_THREADS, 0, a, stream);
#endif
    if (!error) error = start(project, octets * runs * N_BLOCKS, PROJECT_THREADS, PROJECT_BYTES, a, stream);
    return error;
}
"""

SHARED_BYTES = 220 * 1024  # for a block, beside its small static arrays


class Arguments(ctypes.Structure):
    _fields_ = [
        ("tensors", ctypes.c_void_p * 24),
        ("sizes", ctypes.c_int * 11),
        ("eps", ctypes.c_float),
        ("zeros", ctypes.c_int * 2),
    ]


def ceil_div(a, b):
    return -(-a // b)


def expansion_tiles(channels, kernel_size, stride):
    """Wide strips repeat less of the halo, and cost registers and shared memory."""
    if channels == 3:
        columns = 16 if (kernel_size, stride) == (3, 1) else 8  # the stem's strips must start on a chunk
    elif channels <= 16 and stride == 2:
        columns = 8
    elif stride == 1:
        columns = 14 if channels < (256 if kernel_size == 3 else 64) else 7
    else:
        columns = 7 if channels <= 208 else 4

    if channels >= 64:
        warps, resident = (12, 1) if stride == 2 else (4, 2)  # a larger block copies x less often
    elif kernel_size == 5:
        warps, resident = 4, 2 if stride == 1 else 3
    else:
        warps, resident = 4, 3 if stride == 1 else 4
    return {
        "WARPS": warps,
        "RESIDENT": resident,  # blocks on a multiprocessor
        "STRIP_COLUMNS": columns,
        "WHOLE_COLUMNS": 0 if channels < 64 else 7 if channels >= 160 or stride == 2 else 14,
        "STAGES": 3 if channels * stride <= 48 else 2,
        "TOGETHER": 4 if channels >= 40 else 1,  # tiles whose products are interleaved
    }


def projection_tiles(wide, out_channels, residual):
    """Narrow outputs belong to large images, and get tall tiles."""
    n_blocks = ceil_div(out_channels, 192)
    block_n = 8 * ceil_div(out_channels, 8 * n_blocks)
    if block_n <= 128:
        teams_m, teams_n, tiles_m, step = 2, 1, 4 if block_n <= 16 else 2, 4 if wide <= 32 else 6
    elif n_blocks == 1:
        teams_m, teams_n, tiles_m, step = 1, 2, 1, 8
    else:
        teams_m, teams_n, tiles_m, step = 2, 1, 1, 8
    tile_n = 8 * ceil_div(block_n, 8 * teams_n)
    rows, columns = 64 * teams_m * tiles_m, teams_n * tile_n
    room = SHARED_BYTES - 16 * wide - residual * 2 * rows * columns
    stages = min(3 if block_n <= 48 else 4 if n_blocks == 1 else 5, room // (16 * step * rows + 128 * columns))
    return {
        "TEAMS_M": teams_m,
        "TEAMS_N": teams_n,
        "TILES_M": tiles_m,
        "TILE_N": tile_n,
        "STEP": step,  # chunks of k in a stage, at most 8
        "PROJECT_STAGES": stages,
    }


@functools.cache
def choose_constants(channels, wide, squeezed, out_channels, kernel_size, stride, activation):
    """What the source is built with."""
    stem, residual = channels == 3, stride == 1 and out_channels == channels
    if (channels % 8 and not stem) or wide % 8 or out_channels % 8:
        raise ValueError("this kernel needs channels in multiples of 8")
    if kernel_size not in (3, 5) or stride not in (1, 2):
        raise ValueError("this kernel needs a kernel size of 3 or 5, and a stride of 1 or 2")
    return {
        "CHANNELS": channels,
        "WIDE": wide,
        "SQUEEZED": squeezed,
        "OUT": out_channels,
        "KERNEL": kernel_size,
        "STRIDE": stride,
        "ACTIVATION": activation,
        "STEM": int(stem),
        "EXPANDS": int(wide != channels),
        "RESIDUAL": int(residual),
        **expansion_tiles(channels, kernel_size, stride),
        **projection_tiles(wide, out_channels, residual),
    }


def preamble(constants):
    """The constants, and a wgmma instruction as wide as the projection's tile."""
    count = constants["TILE_N"] // 2
    totals, left = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, count + 4)))
    shape = f"m64n{2 * count}k16.f32.bf16.bf16"
    lines = [f"constexpr int {name} = {value};" for name, value in constants.items()]
    operands = f"{{{totals}}}, {{{left}}}, %{count + 4}, 1, 1, 1, 0"
    lines += [f'#define WGMMA "wgmma.mma_async.sync.aligned.{shape} {operands};"']
    lines += [f"#define HAS_GATE {constants['SQUEEZED']}"]
    lines += ["#define WGMMA_OUTPUTS " + ", ".join(f'"+f"(d[{i}])' for i in range(count))]
    return "\n".join(lines)


@functools.cache
def build(block):
    """Compile without torch's headers, once for each set of constants."""
    command = ["nvcc", "-O3", "-std=c++17", "-shared", "-gencode=arch=compute_90a,code=sm_90a", "-Xcompiler=-fPIC"]
    source = preamble(choose_constants(*block)) + SOURCE
    key = hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", key)
    if not (folder / "kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            code, built = Path(private, "kernels.cu"), Path(private, "kernels.so")
            code.write_text(source)
            subprocess.run([*command, code, "-o", built], check=True)
            built.replace(folder / "kernels.so")
    library = ctypes.CDLL(str(folder / "kernels.so"))
    library.launch.argtypes = [ctypes.POINTER(Arguments), ctypes.c_bool, ctypes.c_void_p]
    return library


def choose_band_rows(blocks, resident, height, overhead, device):
    """The rows for each block that finish soonest, when a block also spends `overhead` rows' time on starting."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count

    def time(rows):
        waves, rest = divmod(ceil_div(blocks * ceil_div(height, rows), processors), resident)
        return (waves + (0.5 + 0.5 * rest / resident if rest else 0)) * (rows + overhead)

    return min({ceil_div(height, bands) for bands in range(1, height + 1)}, key=time)


@functools.lru_cache(4096)
def plan(block, shape, device):
    """The sizes for `Arguments`, whether one strip covers the image, the scratch's parts and the output's shape."""
    c = choose_constants(*block)
    batch, channels, x_height, x_width = shape
    height, width = (ceil_div(x_height, 2), ceil_div(x_width, 2)) if c["STEM"] else (x_height, x_width)
    row_chunks = ceil_div(x_width, 8) * 3 if c["STEM"] else x_width * channels // 8
    out_height, out_width = ceil_div(height, c["STRIDE"]), ceil_div(width, c["STRIDE"])
    whole = width == c["WHOLE_COLUMNS"] * c["STRIDE"]
    columns = c["WHOLE_COLUMNS" if whole else "STRIP_COLUMNS"]
    strips = ceil_div(out_width, columns)
    octets = ceil_div(batch * strips, 8)

    blocks = octets * ceil_div(c["WIDE"], 8 * c["WARPS"])
    overhead = 2 + channels // 64 + (c["KERNEL"] - 1) // c["STRIDE"]
    band_rows = choose_band_rows(blocks, c["RESIDENT"], out_height, overhead, device)
    bands = ceil_div(out_height, band_rows)
    sizes = batch, x_height, row_chunks, height, width, out_height, out_width, columns, strips, bands, band_rows

    # The scratch holds y, the sums and the gates. These are their ends, in bytes.
    y_end = octets * 8 * out_height * columns * c["WIDE"] * 2
    sums_end = y_end + octets * 8 * bands * c["WIDE"] * 4
    ends = y_end, sums_end, sums_end + batch * c["WIDE"] * 2
    return sizes, whole, ends, (batch, c["OUT"], out_height, out_width)


def dense(tensor):
    """The tensor with channels last, on a 16-byte boundary."""
    if tensor is None:
        return None
    tensor = tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def statistics(norm):
    return [norm.weight, norm.bias, norm.running_mean, norm.running_var]


class ModelNew(nn.Module):
    def __init__(self, channels, wide, squeezed, out_channels, kernel_size, stride, activation, eps):
        super().__init__()
        if wide != channels:
            self.expand = nn.Conv2d(channels, wide, *((3, 2, 1) if channels == 3 else (1, 1, 0)), bias=False)
            self.norm1 = nn.BatchNorm2d(wide, eps)
        self.depthwise = nn.Conv2d(wide, wide, kernel_size, stride, kernel_size // 2, groups=wide, bias=False)
        self.norm2 = nn.BatchNorm2d(wide, eps)
        if squeezed:
            self.squeeze, self.excite = nn.Conv2d(wide, squeezed, 1), nn.Conv2d(squeezed, wide, 1)
        self.project, self.norm3 = nn.Conv2d(wide, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels, eps)
        self.to(memory_format=torch.channels_last)
        self.block = channels, wide, squeezed, out_channels, kernel_size, stride, activation

    def forward(self, x):
        channels, wide, squeezed = self.block[:3]
        sizes, whole, (y_end, sums_end, gates_end), out_shape = plan(self.block, x.shape, x.device)
        if channels == 3 and x.shape[3] % 8:  # rows are copied in aligned chunks
            x = nn.functional.pad(x, (0, -x.shape[3] % 8))

        tensors = [x] + ([self.expand.weight, *statistics(self.norm1)] if wide != channels else [None] * 5)
        tensors += [self.depthwise.weight, *statistics(self.norm2)]
        if squeezed:
            squeeze, excite = self.squeeze, self.excite
            tensors += [squeeze.weight, squeeze.bias, excite.weight, excite.bias]
        else:
            tensors += [None] * 4
        tensors += [self.project.weight, *statistics(self.norm3)]
        tensors = [dense(tensor) for tensor in tensors]
        scratch = x.new_empty(gates_end // 2)
        out = torch.empty(out_shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)

        y = scratch.data_ptr()
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        arguments = Arguments((*pointers, y, y + y_end, y + sums_end, out.data_ptr()), sizes, self.norm2.eps)
        with torch.cuda.device(x.device):
            error = build(self.block).launch(arguments, whole, torch.cuda.current_stream().cuda_stream)
        if error:
            raise RuntimeError(f"CUDA error {error}")
        return out
