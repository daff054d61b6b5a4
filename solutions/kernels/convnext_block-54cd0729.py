"""A training step of a ConvNeXt block for Hopper, for any multiple of 32 channels up to 512, and of 64 above that.

The forward pass convolves on tensor cores, and meanwhile packs the MLP's weights for both passes: the norm's affine
part and the layer scale are folded in, and tiles are laid out as wgmma reads them. It saves the normalised pixels, and
GELU's result and slope. The MLP's backward pass is then the same two products with the transposed weights and the slope
in GELU's place, so both passes share their kernels. Which ones run depends on what fits in registers:

  up to 192 channels   `mlp` does both products, with the norm and the residual or the norm's gradient
  up to 512            `mlp` does the first product, and `gemm` the second
  wider                `tile_pixels`, then `gemm` twice

`correlate` makes the gradients of both folded matrices, and `unfold` gets those of the matrices, the norm and the layer
scale from them. Sums over pixels are kept for each block and added in a fixed order, so a step is deterministic.

Channels are shuffled within groups of 32, so that a thread's share of a wgmma fragment is 16 adjacent bytes of a
pixel. Activations therefore move between global memory and registers directly.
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
constexpr int HIDDEN = 4 * C;
constexpr bool FUSED = C <= 192, NORM_FUSED = C <= 512;
constexpr int CHUNK = 64;  // hidden channels in one step of `mlp`
constexpr int SHARED_LIMIT = 227 * 1024;

constexpr int SUMS = 51;  // for each channel and block of the convolution: 49 taps, their bias, the upstream gradient

struct Parameters { bf16 *taps, *tap_bias, *norm_weight, *norm_bias, *up, *up_bias, *down, *down_bias, *gamma; };

// Arrays of two have the forward pass's tensor first, and then the one that takes its place in the backward pass.
struct Block : Parameters {
    bf16 *x, *upstream;
    bf16* y;  // the convolution's result and later the block's, or the gradient of the convolution's result
    uint4 *first[2], *second[2];  // the packed weights of both products
    uint4 *rows[2], *hidden[2], *slopes;  // tiled: the left operands of both products, and GELU's slope
    float4 *up_shift, *down_shift;  // for each pair of shuffled columns (a, b): a, b, a, b, as accumulators hold them
    float *rstd, *matrix_sums, *shift_sums, *column_sums, *tap_sums;
    int batch, height, width, pixels, splits;
    int spans, parts[2];  // the convolution's strips, and the parts of each for its result and for its taps' gradient
    float eps;
};

// ---------------------------------------------------------------- small pieces

DEVICE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE float widen(bf16 value) { return low(value); }
DEVICE uint32_t narrow(float a, float b) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
    return pair;
}
template <int LANES> DEVICE float lane_sum(float v) {
    UNROLL for (int i = 1; i < LANES; i *= 2) v += __shfl_xor_sync(~0u, v, i);
    return v;
}
DEVICE void load(uint32_t* words, const void* from) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}
DEVICE uint4 gather(const uint32_t* words) { return make_uint4(words[0], words[1], words[2], words[3]); }
DEVICE int shuffled(int i) { return (i & ~30) | (i & 6) << 2 | (i & 24) >> 2; }  // its own inverse
// A value from `lane` (by default, the thread's own), which the compiler then keeps and doesn't derive again in loops.
DEVICE int kept(int value, int lane = threadIdx.x) { return __shfl_sync(~0u, value, lane); }
DEVICE int warp_index() { return kept(threadIdx.x / 32, 0); }

// Each kernel may start while the one before it drains, and touches no global memory until this returns.
DEVICE void await_previous_kernel() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
}
DEVICE void prefetch(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Takes x / 8 and gives gelu(x) / 4, with the slope between those two; the weights carry both factors. The polynomial
// is fitted to atanh(erf(x / sqrt 2)), which gives the exact GELU to 3e-5. Saturation stops it at |x| = 8.
DEVICE float gelu(float h, float& slope) {
    constexpr float A = 6.380063f, B = 18.94689f, D = -11.51851f;
    const float s = __saturatef(h * h), rise = fmaf(fmaf(5 * D, s, 3 * B), s, A);
    float t;
    asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(h * fmaf(fmaf(D, s, B), s, A)));
    const float share = 1 + t, result = h * share;
    slope = fmaf(result, fmaf(-t, rise, rise), share);
    return result;
}

// Four neighbouring lanes hold one pixel, as C / 8 pairs each.
DEVICE void load_pixel(uint32_t (&v)[C / 8], const bf16* tensor, int pixel) {
    UNROLL for (int i = 0; i < C / 32; ++i) load(v + 4 * i, tensor + (int64_t)pixel * C + threadIdx.x % 4 * 8 + 32 * i);
}

// Gives the reciprocals of the standard deviations too.
template <int ROWS> DEVICE void normalise(uint32_t (&v)[ROWS][C / 8], float (&rstd)[ROWS], float eps) {
    // Each pass unpacks the pixels in another way, so that the compiler doesn't keep them unpacked.
    auto unpacked = [](uint32_t pair, int half, uint32_t zeros) {
        float f;
        asm("prmt.b32 %0, %1, 0, %2;" : "=f"(f) : "r"(pair), "r"((half ? 0x3200 : 0x1000) | zeros));
        return f;
    };
    float mean[ROWS] = {}, squares[ROWS] = {}, shift[ROWS];
    UNROLL for (int i = 0; i < C / 8; ++i) UNROLL for (int r = 0; r < ROWS; ++r)
        mean[r] += low(v[r][i]) + high(v[r][i]);
    UNROLL for (int r = 0; r < ROWS; ++r) mean[r] = lane_sum<4>(mean[r]) * (1.f / C);
    UNROLL for (int i = 0; i < C / 8; ++i) UNROLL for (int r = 0; r < ROWS; ++r) {
        const float c = unpacked(v[r][i], 0, 0x44) - mean[r], d = unpacked(v[r][i], 1, 0x44) - mean[r];
        squares[r] += fmaf(c, c, d * d);
    }
    UNROLL for (int r = 0; r < ROWS; ++r)
        rstd[r] = rsqrtf(lane_sum<4>(squares[r]) * (1.f / C) + eps), shift[r] = -mean[r] * rstd[r];
    UNROLL for (int i = 0; i < C / 8; ++i) UNROLL for (int r = 0; r < ROWS; ++r)
        v[r][i] = narrow(fmaf(unpacked(v[r][i], 0, 0x55), rstd[r], shift[r]),
                         fmaf(unpacked(v[r][i], 1, 0x55), rstd[r], shift[r]));
}

// Packed weights are [row / TILE][column / 8][row % TILE] of 16-byte pieces: wgmma's layout without a swizzle.
template <int TILE, int COLUMNS> DEVICE int64_t packed(int row, int piece) {
    return ((int64_t)(row / TILE) * (COLUMNS / 8) + piece) * TILE + row % TILE;
}
template <int TILE> DEVICE uint64_t descriptor(uint32_t address, int step) {
    return uint64_t(8) << 32 | (address / 16 + (TILE << 16) + step * 2 * TILE);
}

// Tiled activations are [row / 64][column / 32][row % 64][4] of such pieces: wgmma's layout with a swizzle of 64 bytes.
// A warp's fragment is then 512 adjacent bytes. A thread's further pieces are 32 on for 8 rows, and 256 for 32 columns.
template <int COLUMNS> DEVICE int64_t tiled(int row, int piece) {
    return ((int64_t)(row / 64) * (COLUMNS / 32) + piece / 4) * 256 + row % 64 * 4 + ((piece ^ row / 2) & 3);
}
template <int COLUMNS = HIDDEN> DEVICE int64_t own_piece(uint32_t row, uint32_t column) {
    return tiled<COLUMNS>(row, column / 32 * 4 + threadIdx.x % 4);
}
template <bool TRANSPOSED> DEVICE uint64_t tile_descriptor(uint32_t address, int step) {
    const int offset = TRANSPOSED ? 64 * step : step / 2 * 256 + step % 2 * 2;
    return uint64_t(2) << 62 | uint64_t(32) << 32 | (address / 16 + (256 << 16) + offset);
}

// Makes pixels 8 rows apart the first product's operand. Rows beyond the last pixel get a gradient of zero.
template <bool BACK, int ROWS> DEVICE void prepare_pixels(uint32_t (&v)[ROWS][C / 8], const Block& p, int row) {
    float rstd[ROWS];
    if (!BACK) normalise(v, rstd, p.eps);
    UNROLL for (int r = 0; r < ROWS; ++r) {
        if (BACK) UNROLL for (int i = 0; i < C / 8; ++i) v[r][i] = row + 8 * r < p.pixels ? v[r][i] : 0;
        else p.rstd[row + 8 * r] = rstd[r];
    }
}

DEVICE void store_tiled(const uint32_t (&v)[C / 8], uint4* rows, int row) {
    UNROLL for (int i = 0; i < C / 32; ++i) rows[own_piece<C>(row, 0) + 256 * i] = gather(v + 4 * i);
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void mma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <int N>
DEVICE void pin(float (&d)[N]) {
    UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int N>
DEVICE void pin(uint32_t (&a)[N]) {
    UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

// d += a times the N x K tile at `address`. a[0] is the thread's upper row, and a[1] the one 8 below it.
template <int N, int K> DEVICE void multiply(float (&d)[N / 2], const uint32_t (&a)[2][K / 8], uint32_t address) {
    UNROLL for (int k = 0; k < K / 16; ++k)
        mma(d, a[0][2 * k], a[1][2 * k], a[0][2 * k + 1], a[1][2 * k + 1], descriptor<N>(address, k));
}

template <bool BACK, int N> DEVICE void start_from(float (&d)[N], const float4* shift) {
    UNROLL for (int j = 0; j < N / 4; ++j) {
        const float4 v = BACK ? float4{} : shift[4 * j + threadIdx.x % 4];
        d[4 * j] = v.x, d[4 * j + 1] = v.y, d[4 * j + 2] = v.z, d[4 * j + 3] = v.w;
    }
}

template <int N> DEVICE void load_residual(uint32_t (&v)[2][N], const bf16* x, int row, int pixels) {
    UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int i = 0; i < N / 4; ++i)
        load(v[r] + 4 * i, x + (int64_t)min(row + 8 * r, pixels - 1) * C + threadIdx.x % 4 * 8 + 32 * i);
}

template <int N> DEVICE void add_residual(float (&d)[4 * N], const uint32_t (&v)[2][N]) {
    UNROLL for (int j = 0; j < 2 * N; ++j) d[2 * j] += low(v[j % 2][j / 2]), d[2 * j + 1] += high(v[j % 2][j / 2]);
}

template <int N> DEVICE void store_result(const float (&d)[N], bf16* out, int row, int pixels) {
    UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int i = 0; i < N / 16; ++i) {
        uint32_t v[4];
        UNROLL for (int j = 0; j < 4; ++j) v[j] = narrow(d[16 * i + 4 * j + 2 * r], d[16 * i + 4 * j + 2 * r + 1]);
        if (row + 8 * r < pixels)
            *(uint4*)(out + (int64_t)(row + 8 * r) * C + threadIdx.x % 4 * 8 + 32 * i) = gather(v);
    }
}

// Takes the gradient of two normalised pixels `n` to that of the norm's input.
DEVICE void undo_norm(float (&d)[C / 2], const uint32_t (&n)[2][C / 8], const float (&rstd)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
        float mean = 0, dot = 0;
        UNROLL for (int i = 0; i < C / 8; ++i) {
            const float a = d[4 * i + 2 * r], b = d[4 * i + 2 * r + 1];
            mean += a + b, dot = fmaf(a, low(n[r][i]), fmaf(b, high(n[r][i]), dot));
        }
        mean = lane_sum<4>(mean) * (1.f / C), dot = lane_sum<4>(dot) * (-1.f / C);
        UNROLL for (int i = 0; i < C / 8; ++i) {
            const uint32_t swapped = __byte_perm(n[r][i], 0, 0x1032);  // unpacked again, to save registers
            float &a = d[4 * i + 2 * r], &b = d[4 * i + 2 * r + 1];
            a = fmaf(high(swapped), dot, a - mean) * rstd[r], b = fmaf(low(swapped), dot, b - mean) * rstd[r];
        }
    }
}

template <int N> DEVICE void load_tiled(uint32_t (&v)[2][N], const uint4* from) {
    UNROLL for (int i = 0; i < N / 4; ++i) UNROLL for (int r = 0; r < 2; ++r) {
        const uint4 piece = __ldcs(from + 256 * i + 32 * r);
        v[r][4 * i] = piece.x, v[r][4 * i + 1] = piece.y, v[r][4 * i + 2] = piece.z, v[r][4 * i + 3] = piece.w;
    }
}

// Applies GELU and stores its slope at `piece`, or in the backward pass applies the slope. Then stores the result.
template <bool BACK, int N>
DEVICE void activate(uint32_t (&g)[2][N / 4], const float (&h)[N], const uint32_t (&slopes)[2][N / 4], const Block& p,
                     int64_t piece) {
    UNROLL for (int i = 0; i < N / 16; ++i) UNROLL for (int r = 0; r < 2; ++r) {
        uint32_t found[4];
        UNROLL for (int j = 4 * i; j < 4 * i + 4; ++j) {
            float a = h[4 * j + 2 * r], b = h[4 * j + 2 * r + 1], c, d;
            if (BACK) a *= low(slopes[r][j]), b *= high(slopes[r][j]);
            else a = gelu(a, c), b = gelu(b, d), found[j % 4] = narrow(c, d);
            g[r][j] = narrow(a, b);
        }
        if (!BACK) __stcs(p.slopes + piece + 256 * i + 32 * r, gather(found));
        p.hidden[BACK][piece + 256 * i + 32 * r] = gather(g[r] + 4 * i);
    }
}

// Slots of shared memory that one thread fills with bulk copies, and that every computing warp reads in order.
template <int SLOTS, int BYTES> struct Ring {
    static constexpr int SIZE = SLOTS * BYTES + 512;
    uint32_t base;
    int slot = 0, phase = 0;

    DEVICE Ring(void* memory, int readers, int writers = 1) : base(kept(__cvta_generic_to_shared(memory), 0)) {
        if (threadIdx.x < SLOTS) {
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full(threadIdx.x)), "r"(writers));
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full(threadIdx.x) + 8), "r"(readers));
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        }
    }
    DEVICE uint32_t full(int i) const { return base + SLOTS * BYTES + 16 * i; }
    DEVICE uint32_t address(int i) const { return base + i * BYTES; }
    DEVICE int next(uint32_t barrier, int parity) {
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                     ::"r"(barrier), "r"(parity) : "memory");
        const int taken = slot;
        if (++slot == SLOTS) slot = 0, phase ^= 1;
        return taken;
    }
    DEVICE int next_empty() { return next(full(slot) + 8, phase ^ 1); }
    DEVICE int next_to_fill(int bytes = BYTES) {
        const int i = next_empty();
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(i)), "r"(bytes) : "memory");
        return i;
    }
    DEVICE void fill(int i, int offset, const uint4* from, int bytes) const {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(address(i) + offset), "l"(from), "r"(bytes), "r"(full(i)) : "memory");
    }
    DEVICE int next_full(bool filled_once = false) { return next(full(slot), filled_once ? 0 : phase); }
    DEVICE void arrive(uint32_t barrier) const {
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
    }
    DEVICE void release(int i) const { arrive(full(i) + 8); }
};

// The warpgroup that copies hands its registers to the GROUPS that compute.
template <int GROUPS>
DEVICE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 3 ? 32 : 40));
}
template <int GROUPS>
DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 3 ? 160 : 232));
}

// ---------------------------------------------------------------- packing and the depthwise convolution

// A warp packs 8 rows by C columns, as they are and transposed. In either, rows are always shuffled, and columns where
// they meet an operand in registers.
template <bool UP, int BATCH = C % 384 == 0 ? 12 : C % 256 == 0 ? 8 : C % 96 == 0 ? 3 : C % 64 == 0 ? 2 : 1>
DEVICE void pack(const Block& p, int index, int first) {
    constexpr int K = UP ? C : HIDDEN, FIRST_TILE = NORM_FUSED ? CHUNK : UP_TILE, TILE = UP ? FIRST_TILE : DOWN_TILE;
    const int row = (UP ? FUSED : NORM_FUSED) ? shuffled(index) : index, place = shuffled(row), quad = threadIdx.x % 4;
    const bf16* __restrict__ from = (UP ? p.up : p.down) + row * K + first + 8 * quad;
    uint4* __restrict__ to = (UP ? p.first : p.second)[0] + packed<TILE, K>(place, first / 8);
    const float factor = UP ? 0.125f : 4 * widen(p.gamma[row]);
    float dot = 0;
    #pragma unroll 1
    for (int start = 0; start < C / 32; start += BATCH) {
        uint32_t w[BATCH][4], scale[BATCH][4], shift[BATCH][4];
        UNROLL for (int i = 0; i < BATCH; ++i) {
            const int k = 32 * (start + i);
            load(w[i], from + k);
            if (UP) load(scale[i], p.norm_weight + k + 8 * quad), load(shift[i], p.norm_bias + k + 8 * quad);
        }
        UNROLL for (int i = 0; i < BATCH; ++i) {
            UNROLL for (int j = 0; j < 4; ++j) {
                float a = low(w[i][j]), b = high(w[i][j]);
                if (UP)
                    dot += a * low(shift[i][j]) + b * high(shift[i][j]), a *= low(scale[i][j]), b *= high(scale[i][j]);
                w[i][j] = narrow(a * factor, b * factor);
            }
            uint4* group = to + 4 * (start + i) * TILE;
            if (UP ? NORM_FUSED : FUSED) {
                UNROLL for (int j = 0; j < 4; ++j) ((uint32_t*)(group + j * TILE))[quad] = w[i][j];
            } else {
                group[quad * TILE] = gather(w[i]);
            }
            uint32_t* turned = (uint32_t*)((UP ? p.second : p.first)[1] +
                packed<UP ? DOWN_TILE : FIRST_TILE, UP ? HIDDEN : C>(first + 32 * (start + i), index / 8));
            UNROLL for (int j = 0; j < 4; ++j) {
                asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(w[i][j]));
                turned[32 * j + threadIdx.x % 32] = w[i][j];
            }
        }
    }
    const float bias =
        UP ? (lane_sum<4>(dot) + widen(p.up_bias[row])) * factor : widen(p.gamma[row]) * widen(p.down_bias[row]);
    if (quad < 2 && first == 0) ((float*)((UP ? p.up_shift : p.down_shift) + place / 2))[place % 2 + 2 * quad] = bias;
}

// A second product in its own launch has its weights packed during the first, by three spare warps of each block.
DEVICE void pack_down_meanwhile(const Block& p, int spare) {
    const int blocks = gridDim.x * gridDim.y;
    if (spare < 0) return;
    #pragma unroll 1
    for (int task = spare * blocks + blockIdx.y * gridDim.x + blockIdx.x; task < C / 2; task += 3 * blocks)
        pack<false, C % 64 ? 1 : 2>(p, task / 4 * 8 + threadIdx.x % 32 / 4, task % 4 * C);
}

// The convolution runs on tensor cores. For one channel and one row of taps, a banded 16 x 8 matrix turns 16 input
// columns into 8 outputs. The 16 rows of the other operand are both halves of a strip, in each of 8 images.
// A block walks down one strip of 32 channels, four to a warp, and keeps the partial sums of the seven output rows
// that an input row feeds. Tensor copies bring the rows with their padding, and clip the results.
constexpr int SPAN = 14, IMAGES = 8, OUTPUT_SLOTS = 8;
using InputRing = Ring<11, IMAGES * (SPAN + 6) * 64>;
using OutputRing = Ring<OUTPUT_SLOTS, IMAGES * SPAN * 64>;
using SideRing = Ring<7, IMAGES * SPAN * 64>;  // the upstream gradient, or that of the convolution's result

// Calls visit(image, top, bottom) for this block's even share of the rows of all groups of images.
template <class Visit> DEVICE void for_each_band(const Block& p, Visit visit) {
    const bool taps = blockIdx.z >= p.parts[0];
    const uint32_t part = blockIdx.z - (taps ? p.parts[0] : 0), parts = taps ? p.parts[1] : p.parts[0];
    const uint32_t rows = (p.batch + IMAGES - 1) / IMAGES * p.height, end = rows * (part + 1) / parts;
    for (uint32_t row = rows * part / parts; row < end;) {
        const int top = row % p.height, count = min(p.height - top, end - row);
        visit(row / p.height * IMAGES, top, top + count);
        row += count;
    }
}

// Brings a block's rows into a ring, with HALO more on every side.
template <int HALO, class Rows> DEVICE void stream_rows(const Block& p, Rows& ring, const CUtensorMap& map) {
    for_each_band(p, [&](int image, int top, int bottom) {
        for (int row = max(top - HALO, 0); row < min(bottom + HALO, p.height); ++row) {
            const int slot = ring.next_to_fill();
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                         ::"r"(ring.address(slot)), "l"(&map), "r"(32 * blockIdx.x), "r"(SPAN * blockIdx.y - HALO),
                           "r"(row), "r"(image), "r"(ring.full(slot)) : "memory");
        }
    });
}

// Where a warp's four channels of a pixel lie in a slot.
DEVICE int swizzled(int pixel, int warp) { return (64 * pixel + 8 * warp) ^ (pixel << 3 & 0x30); }
DEVICE void load_channels(uint32_t (&v)[2], uint32_t address) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "r"(address) : "memory");
}
DEVICE float channel_of(const uint32_t (&v)[2], int c) { return c % 2 ? high(v[c / 2]) : low(v[c / 2]); }
DEVICE uint32_t channel_of(const uint32_t (&a)[2], const uint32_t (&b)[2], int c) {
    return __byte_perm(a[c / 2], b[c / 2], c % 2 ? 0x7632 : 0x5410);
}
// d = s + a b, where the middle part of `a` serves both halves of a strip.
DEVICE void strip_mma(float (&d)[4], const uint32_t (&a)[3], const uint32_t (&b)[2], const float (&s)[4]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %5, %6}, {%7, %8}, {%9, %10, %11, %12};"
                 : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(b[0]), "r"(b[1]), "f"(s[0]), "f"(s[1]), "f"(s[2]), "f"(s[3]));
}
DEVICE float* tap_sums_of(const Block& p, int warp) {
    return p.tap_sums + ((blockIdx.z * gridDim.y + blockIdx.y) * C + 32 * blockIdx.x + 4 * warp) * SUMS;
}

// The backward pass flips the taps, and adds the upstream gradient from `beside`, which it also sums.
template <bool BACK>
DEVICE void convolve(const Block& p, const CUtensorMap& from, const CUtensorMap& to, const CUtensorMap& beside) {
    extern __shared__ __align__(1024) char memory[];
    InputRing in(memory, 8);
    OutputRing out(memory + InputRing::SIZE, 1, 8);
    SideRing side(memory + InputRing::SIZE + OutputRing::SIZE, 8);
    const int warp = warp_index(), g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    const int channel = 32 * blockIdx.x, left = SPAN * blockIdx.y;
    __syncthreads();
    await_previous_kernel();
    if (warp >= 8) {
        give_registers<2>();
        if (threadIdx.x == 256) stream_rows<3>(p, in, from);
        if (threadIdx.x == 320 && BACK) stream_rows<0>(p, side, beside);
        if (threadIdx.x == 288) {
            int sent = 0;
            for_each_band(p, [&](int image, int top, int bottom) {
                for (int row = top; row < bottom; ++row, ++sent) {
                    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
                                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 3;"
                                 ::"r"(out.address(out.next_full())), "l"(&to), "r"(channel), "r"(left), "r"(row),
                                   "r"(image) : "memory");
                    if (sent >= 3) out.release((sent - 3) % OUTPUT_SLOTS);  // the last three may still be read
                }
            });
            asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
        }
    } else {
        take_registers<2>();
        const bf16* taps = p.taps + (channel + 4 * warp) * 49;
        asm volatile("prefetch.global.L1 [%0];" ::"l"(taps + 6 * (threadIdx.x % 32)));
        float bias[4], total[4] = {};
        if (!BACK) {
            UNROLL for (int c = 0; c < 4; ++c) bias[c] = widen(p.tap_bias[channel + 4 * warp + c]);
            const int blocks = gridDim.x * gridDim.y * gridDim.z,
                      block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
            for (int task = warp * blocks + block; task < (FUSED ? C : C / 2); task += 8 * blocks) {
                if (task < C / 2) pack<true>(p, 8 * task + g, 0);
                else pack<false>(p, (task - C / 2) / 4 * 8 + g, task % 4 * C);
            }
        }

        // Of every 8 columns, a thread's pair is quad and quad + 4, in the input and in the output.
        uint32_t band[4][7][2];
        const int reach = quad - g / 2 - g % 2 * 4, tap[2] = {reach & 7, (reach + 4) & 7};
        const uint32_t near = (reach >= 0 ? 0xffff : 0) | (reach + 4 >= 0 ? 0xffff0000 : 0);
        UNROLL for (int c = 0; c < 4; ++c) UNROLL for (int y = 0; y < 7; ++y) {
            auto at = [&](int x) { return x < 7 ? taps[49 * c + (BACK ? 48 - 7 * y - x : 7 * y + x)] : 0u; };
            const uint32_t pair = at(tap[0]) | at(tap[1]) << 16;
            band[c][y][0] = pair & near, band[c][y][1] = pair & ~near;
        }
        const int source = kept(swizzled((SPAN + 6) * g + quad, warp)), target = kept(swizzled(SPAN * g + quad, warp));
        auto column = [](int first, int i) { return (first ^ i % 2 * 32) + 256 * i; };  // 4i pixels further on

        auto write_row = [&](const float (&sum)[4][4]) {
            uint32_t upstream[4][2] = {};
            const int taken = BACK ? side.next_full() : 0;
            UNROLL for (int i = 0; i < 4; ++i) if (BACK && 4 * i + quad < SPAN)
                load_channels(upstream[i], side.address(taken) + column(target, i));
            const int slot = out.next_empty();
            UNROLL for (int i = 0; i < 4; ++i) {
                if (BACK) UNROLL for (int c = 0; c < 4; ++c) total[c] += bias[c] = channel_of(upstream[i], c);
                if (4 * i + quad < SPAN) asm volatile(
                    "st.shared.v2.b32 [%0], {%1, %2};" ::"r"(out.address(slot) + column(target, i)),
                    "r"(narrow(sum[0][i] + bias[0], sum[1][i] + bias[1])),
                    "r"(narrow(sum[2][i] + bias[2], sum[3][i] + bias[3])) : "memory");
            }
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            __syncwarp();
            out.arrive(out.full(slot));
            if (BACK) side.release(taken);
        };
        for_each_band(p, [&](int, int top, int bottom) {
            const int last = min(bottom + 3, p.height);
            float sums[8][4][4] = {};  // once row r is in, sums[i] belongs to output row r - 3 + i; sums[7] stays zero
            #pragma unroll 1
            for (int row = max(top - 3, 0); row < last; ++row) {
                const int slot = in.next_full();
                uint32_t v[6][2] = {}, a[4][3];
                UNROLL for (int i = 0; i < 5; ++i) load_channels(v[i], in.address(slot) + column(source, i));
                UNROLL for (int c = 0; c < 4; ++c) UNROLL for (int i = 0; i < 3; ++i)
                    a[c][i] = channel_of(v[2 * i], v[2 * i + 1], c);
                UNROLL for (int i = 0; i < 7; ++i) UNROLL for (int c = 0; c < 4; ++c)
                    strip_mma(sums[i][c], a[c], band[c][6 - i], sums[i + 1][c]);
                in.release(slot);
                if (row - 3 >= top) write_row(sums[0]);
            }
            UNROLL for (int i = 1; i < 4; ++i) if (last - 4 + i >= top && last - 4 + i < bottom) write_row(sums[i]);
        });
        if (BACK) UNROLL for (int c = 0; c < 4; ++c) tap_sums_of(p, warp)[SUMS * c + 50] = lane_sum<32>(total[c]);
    }
}

// The taps' gradient. For one channel and one row of taps, a product sums over images and both halves of a strip, for
// every pair of 16 input and 8 output columns. A tap's gradient is the sum along one diagonal.
DEVICE void correlate_taps(const Block& p, const CUtensorMap& inputs, const CUtensorMap& outputs) {
    extern __shared__ __align__(1024) char memory[];
    InputRing in(memory, 8);
    Ring<14, IMAGES * SPAN * 64> side(memory + InputRing::SIZE, 8);
    const int warp = warp_index(), g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    __syncthreads();
    await_previous_kernel();
    if (warp >= 8) {
        give_registers<2>();
        if (threadIdx.x == 256) stream_rows<3>(p, in, inputs);
        if (threadIdx.x == 288) stream_rows<0>(p, side, outputs);
    } else {
        take_registers<2>();
        // A thread has columns g, g + 8 and g + 16 of images quad and quad + 4.
        const int source = kept(swizzled((SPAN + 6) * quad + g, warp)), target = kept(swizzled(SPAN * quad + g, warp));
        float sums[7][4][4] = {}, total[4] = {};
        for_each_band(p, [&](int, int top, int bottom) {
            uint32_t window[7][4][2] = {};  // window[y] is the gradient of output row `row + 3 - y`
            #pragma unroll 1
            for (int row = top - 3; row < min(bottom + 3, p.height); ++row) {
                uint32_t v[3][2][2] = {}, a[4][3];
                if (row + 3 < bottom) {
                    const int slot = side.next_full();
                    UNROLL for (int i = 0; i < 4; ++i) if (g + i / 2 * 8 < SPAN)
                        load_channels(v[i / 2][i % 2], side.address(slot) + target + i / 2 * 512 + i % 2 * 256 * SPAN);
                    UNROLL for (int i = 0; i < 16; ++i) total[i % 4] += channel_of(v[i / 8][i / 4 % 2], i % 4);
                    __syncwarp();
                    side.release(slot);
                }
                UNROLL for (int c = 0; c < 4; ++c) UNROLL for (int i = 0; i < 2; ++i) {
                    UNROLL for (int y = 6; y; --y) window[y][c][i] = window[y - 1][c][i];
                    window[0][c][i] = channel_of(v[i][0], v[i][1], c);
                }
                if (row < 0) continue;
                const int slot = in.next_full();
                UNROLL for (int i = 0; i < 6; ++i) if (g + i / 2 * 8 < SPAN + 6)
                    load_channels(v[i / 2][i % 2], in.address(slot) + source + i / 2 * 512 + i % 2 * 256 * (SPAN + 6));
                UNROLL for (int c = 0; c < 4; ++c) UNROLL for (int i = 0; i < 3; ++i)
                    a[c][i] = channel_of(v[i][0], v[i][1], c);
                UNROLL for (int c = 0; c < 4; ++c) UNROLL for (int y = 0; y < 7; ++y)
                    strip_mma(sums[y][c], a[c], window[y][c], sums[y][c]);
                in.release(slot);
            }
        });
        float* to = tap_sums_of(p, warp);
        UNROLL for (int c = 0; c < 4; ++c) {
            UNROLL for (int y = 0; y < 7; ++y) {
                float tap = 0;  // the lanes with this g gather diagonal g
                UNROLL for (int i = 0; i < 2; ++i) {
                    const float own = g >= 2 * quad + i ? sums[y][c][i] : sums[y][c][i + 2];
                    tap += __shfl_sync(~0u, own, (g + 2 * quad + i) % 8 * 4 + quad);
                }
                tap = lane_sum<4>(tap);
                if (quad == 0 && g < 7) to[SUMS * c + 7 * y + g] = tap;
            }
            to[SUMS * c + 49] = lane_sum<32>(total[c]);
        }
    }
}

struct Maps { CUtensorMap from, to, beside, inputs, outputs; };

// In the backward pass, some blocks make the input's gradient while the others make that of the taps.
template <bool BACK>
__global__ void __launch_bounds__(384, 1) depthwise(const Block p, const __grid_constant__ Maps maps) {
    if (BACK && blockIdx.z >= p.parts[0]) correlate_taps(p, maps.inputs, maps.outputs);
    else convolve<BACK>(p, maps.from, maps.to, maps.beside);
}

// ---------------------------------------------------------------- norm and MLP with the pixels in registers

constexpr int MLP_GROUPS = !FUSED && C <= 384 ? 3 : 2;
constexpr int CHUNKS = HIDDEN / CHUNK, CHUNK_BYTES = CHUNK * C * 2, SHIFT_BYTES = (HIDDEN + C) * 8;
constexpr int MLP_SLOTS = std::min({(SHARED_LIMIT - SHIFT_BYTES - 512) / CHUNK_BYTES, 2 * CHUNKS, 16});
[[maybe_unused]] constexpr bool RESIDENT = FUSED && MLP_SLOTS == 2 * CHUNKS;  // the weights are loaded once
using MlpRing = Ring<MLP_SLOTS, CHUNK_BYTES>;

// Left alone, warpgroups with one product each finish together and leave the tensor cores idle, so they take turns.
DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(group + 1) : "memory"); }
DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"((group + 1) % MLP_GROUPS + 1) : "memory"); }

// Warpgroups take 64 pixels each and share only the stream of weights, so one's GELU hides behind another's products.
// Tiles run backwards, since the convolution has left the last ones in L2. Few pixels split the chunks over blockIdx.y.
template <bool BACK, int GROUPS>
__global__ void __launch_bounds__(128 * GROUPS + 128, 1) mlp(const Block p, int groups) {
    extern __shared__ __align__(1024) char memory[];
    MlpRing ring(memory, 4 * groups);
    float4* shifts = (float4*)(memory + MlpRing::SIZE);
    const int warp = warp_index(), rows = FUSED ? 64 * groups : 64 * GROUPS,
              last_tile = (p.pixels - 1) / rows - blockIdx.x;
    const int begin = FUSED ? 0 : CHUNKS * blockIdx.y / gridDim.y,
              end = FUSED ? CHUNKS : CHUNKS * (blockIdx.y + 1) / gridDim.y;
    await_previous_kernel();
    if (!BACK)
        for (int i = threadIdx.x; i < (FUSED ? HIDDEN + C : HIDDEN) / 2; i += blockDim.x) shifts[i] = p.up_shift[i];
    __syncthreads();
    if (warp >= 4 * GROUPS) {
        give_registers<GROUPS>();
        if (!FUSED && !BACK) pack_down_meanwhile(p, warp - 4 * GROUPS - 1);
        if (threadIdx.x != 128 * GROUPS) return;
        for (int tile = last_tile; tile >= 0; tile -= gridDim.x) {
            #pragma unroll 1
            for (int chunk = begin; chunk < end; ++chunk) {
                ring.fill(ring.next_to_fill(), 0, p.first[BACK] + chunk * (CHUNK_BYTES / 16), CHUNK_BYTES);
                if (FUSED) ring.fill(ring.next_to_fill(), 0, p.second[BACK] + chunk * (CHUNK_BYTES / 16), CHUNK_BYTES);
            }
            if (RESIDENT) break;
        }
    } else {
        take_registers<GROUPS>();
        if (warp >= 4 * groups) return;
        const int group = warp / 4;
        if (!FUSED && group == GROUPS - 1) pass_turn(group);
        uint32_t a[2][C / 8];
        auto first_row = [&](int tile) { return tile * rows + 16 * warp + threadIdx.x % 32 / 4; };
        const bf16* source = BACK ? p.upstream : p.y;
        auto fetch = [&](int tile) {
            UNROLL for (int r = 0; r < 2; ++r) load_pixel(a[r], source, min(first_row(tile) + 8 * r, p.pixels - 1u));
        };
        // Starts a quarter of the warpgroup's slopes on their way to L2. Chunks past the end are the next tile's.
        auto prefetch_slopes = [&](int tile, int chunk) {
            if (chunk >= end) tile -= gridDim.x, chunk -= end - begin;
            if (BACK && threadIdx.x % 32 == 0 && tile >= 0 && chunk < end)
                prefetch(p.slopes + tiled<HIDDEN>(tile * rows + 64 * group, 8 * chunk) + warp % 4 * 128, 2048);
        };
        if (FUSED) fetch(last_tile);
        for (int tile = last_tile; tile >= 0; tile -= gridDim.x) {
            const int row = first_row(tile);
            const int64_t piece = own_piece(row, 0);
            float h[CHUNK / 2];
            uint32_t slopes[2][CHUNK / 8], g[2][CHUNK / 8];
            if (!FUSED) fetch(tile);
            if (FUSED && BACK) load_tiled(slopes, p.slopes + piece);
            if (threadIdx.x % 32 == 0 && tile >= gridDim.x) {
                const int64_t next = (int64_t)((tile - gridDim.x) * rows + 16 * warp) * C;
                prefetch(source + next, 32 * C);
                if (FUSED) prefetch(BACK ? (const bf16*)p.rows[0] + next : p.x + next, 32 * C);
            }
            prepare_pixels<BACK>(a, p, row), pin(a[0]), pin(a[1]);
            auto keep_rows = [&] { UNROLL for (int r = 0; r < 2; ++r) store_tiled(a[r], p.rows[BACK], row + 8 * r); };
            if constexpr (FUSED) {
                float sum[C / 2], rstd[2];
                uint32_t x[2][C / 8];
                // The first product for this chunk, then the second for the one before, which runs during GELU.
                auto step = [&](int chunk, bool second, bool first) {
                    if (first) prefetch_slopes(tile, chunk + 3);
                    if (first) start_from<BACK>(h, shifts + chunk * (CHUNK / 2)), pin(h);
                    if (second) pin(sum), pin(g[0]), pin(g[1]);
                    const int down = second ? ring.next_full(RESIDENT) : 0, up = first ? ring.next_full(RESIDENT) : 0;
                    mma_begin();
                    if (first) multiply<CHUNK, C>(h, a, ring.address(up));
                    if (first && second) mma_commit();
                    if (second) multiply<C, CHUNK>(sum, g, ring.address(down));
                    mma_commit();
                    first && second ? mma_wait<1>() : mma_wait<0>();
                    if (first && !RESIDENT) ring.release(up);
                    uint32_t fresh[2][CHUNK / 8];
                    if (first) pin(h), activate<BACK>(fresh, h, slopes, p, piece + 8 * CHUNK * chunk);
                    if (first && second) pin(fresh[0]), pin(fresh[1]), mma_wait<0>();
                    if (second && !RESIDENT) ring.release(down);
                    if (second) pin(sum), pin(g[0]), pin(g[1]);
                    if (first) UNROLL for (int i = 0; i < CHUNK / 4; ++i) g[i % 2][i / 2] = fresh[i % 2][i / 2];
                    if (BACK && chunk + 1 < CHUNKS) load_tiled(slopes, p.slopes + piece + 8 * CHUNK * (chunk + 1));
                };
                start_from<BACK>(sum, shifts + HIDDEN / 2);
                step(0, false, true);
                #pragma unroll 1
                for (int chunk = 1; chunk < CHUNKS; ++chunk) step(chunk, true, true);
                keep_rows();
                if (BACK) load_tiled(x, p.rows[0] + own_piece<C>(row, 0));
                else load_residual(x, p.x, row, p.pixels);
                if (BACK) rstd[0] = p.rstd[row], rstd[1] = p.rstd[row + 8];
                if (C <= 128 && tile >= gridDim.x) fetch(tile - gridDim.x);  // as soon as there are registers for it
                step(CHUNKS, true, false);
                if (C > 128 && tile >= gridDim.x) fetch(tile - gridDim.x);
                if (BACK) undo_norm(sum, x, rstd);
                else add_residual(sum, x);
                store_result(sum, p.y, row, p.pixels);
            } else {
                #pragma unroll 1
                for (int chunk = begin; chunk < end; ++chunk) {
                    prefetch_slopes(tile, chunk + 2);
                    if (BACK) load_tiled(slopes, p.slopes + piece + 8 * CHUNK * chunk);
                    start_from<BACK>(h, shifts + chunk * (CHUNK / 2));
                    pin(h);
                    const int up = ring.next_full();
                    await_turn(group);
                    mma_begin();
                    multiply<CHUNK, C>(h, a, ring.address(up));
                    mma_commit();
                    pass_turn(group);
                    mma_wait<0>();
                    ring.release(up);
                    pin(h);
                    activate<BACK>(g, h, slopes, p, piece + 8 * CHUNK * chunk);
                }
                if (blockIdx.y == 0) keep_rows();
            }
        }
        if (!FUSED && group == 0) await_turn(group);  // nothing is left pending on the barrier
    }
}

// ---------------------------------------------------------------- the same in separate steps, for wide blocks

template <bool BACK> __global__ void __launch_bounds__(64) tile_pixels(const Block p) {
    const int row = 16 * blockIdx.x + threadIdx.x / 4;
    uint32_t v[1][C / 8];
    await_previous_kernel();
    load_pixel(v[0], BACK ? p.upstream : p.y, min(row, p.pixels - 1));
    prepare_pixels<BACK>(v, p, row);
    store_tiled(v[0], p.rows[BACK], row);
}

// `undo_norm` in place, with 16 lanes for each pixel.
template <int PIECES> __global__ void __launch_bounds__(128) undo_wide_norm(const Block p) {
    constexpr int TURNS = (PIECES + 15) / 16;
    const int wanted = 8 * blockIdx.x + threadIdx.x / 16, row = min(wanted, p.pixels - 1), lane = threadIdx.x % 16;
    uint4* pixel = (uint4*)p.y + (int64_t)row * PIECES + lane;
    uint32_t d[4 * TURNS] = {}, n[4 * TURNS] = {};
    await_previous_kernel();
    UNROLL for (int i = 0; i < TURNS; ++i) if (16 * i + lane < PIECES)
        load(d + 4 * i, pixel + 16 * i), load(n + 4 * i, p.rows[0] + tiled<C>(row, 16 * i + lane));
    const float rstd = p.rstd[row];
    float mean = 0, dot = 0;
    UNROLL for (int i = 0; i < 4 * TURNS; ++i)
        mean += low(d[i]) + high(d[i]), dot = fmaf(low(d[i]), low(n[i]), fmaf(high(d[i]), high(n[i]), dot));
    mean = lane_sum<16>(mean) * (1.f / C), dot = lane_sum<16>(dot) * (-1.f / C);
    UNROLL for (int i = 0; i < 4 * TURNS; ++i)
        d[i] = narrow(fmaf(low(n[i]), dot, low(d[i]) - mean) * rstd, fmaf(high(n[i]), dot, high(d[i]) - mean) * rstd);
    UNROLL for (int i = 0; i < TURNS; ++i) if (16 * i + lane < PIECES && row == wanted)
        pixel[16 * i] = gather(d + 4 * i);
}

constexpr int GEMM_ROWS = 192;
template <int N> using GemmRing = Ring<(SHARED_LIMIT - 512) / ((GEMM_ROWS + N) * 128), (GEMM_ROWS + N) * 128>;

// The MLP's first product (UP) or its second, in tiles of 64 x N for each of `groups` warpgroups.
template <bool BACK, bool UP, int N> __global__ void __launch_bounds__(512, 1) gemm(const Block p, int groups) {
    constexpr int K = UP ? C : HIDDEN, ACROSS = (UP ? HIDDEN : C) / N;
    extern __shared__ __align__(1024) char memory[];
    GemmRing<N> ring(memory, 4 * groups);
    const int warp = warp_index(), rows = 64 * groups, tiles = (p.pixels + rows - 1) / rows * ACROSS;
    __syncthreads();
    await_previous_kernel();
    if (warp >= 12) {
        give_registers<3>();
        if (UP && !BACK) pack_down_meanwhile(p, warp - 13);
        if (threadIdx.x != 384) return;
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const uint4* a = (UP ? p.rows : p.hidden)[BACK] + tiled<K>(tile / ACROSS * rows, 0);
            const uint4* b = (UP ? p.first : p.second)[BACK] + packed<N, K>(tile % ACROSS * N, 0);
            #pragma unroll 1
            for (int k = K / 64 - 1; k >= 0; --k) {  // what was written last is still in L2
                const int slot = ring.next_to_fill(128 * (rows + N));
                ring.fill(slot, 128 * GEMM_ROWS, b + 8 * N * k, 128 * N);
                UNROLL for (int i = 0; i < 3; ++i) if (i < groups)
                    ring.fill(slot, 8192 * i, a + 8 * K * i + 512 * k, 8192);
            }
        }
    } else {
        take_registers<3>();
        if (warp >= 4 * groups) return;
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const int row = tile / ACROSS * rows + 16 * warp + threadIdx.x % 32 / 4, column = tile % ACROSS * N;
            float sum[N / 2];
            start_from<BACK>(sum, (UP ? p.up_shift : p.down_shift) + column / 2);
            uint32_t x[2][N / 8];  // the residual, or the slopes
            if (!UP && !BACK) load_residual(x, p.x + column, row, p.pixels);
            if (UP && BACK) load_tiled(x, p.slopes + own_piece(row, column));
            pin(sum);
            #pragma unroll 1
            for (int k = 0; k < K / 64; ++k) {
                const int slot = ring.next_full();
                const uint32_t a = ring.address(slot) + warp / 4 * 8192, b = ring.address(slot) + 128 * GEMM_ROWS;
                mma_begin();
                UNROLL for (int i = 0; i < 4; ++i) mma<0>(sum, tile_descriptor<false>(a, i), descriptor<N>(b, i));
                mma_commit();
                mma_wait<0>();
                ring.release(slot);
            }
            pin(sum);
            if (!UP && !BACK) add_residual(sum, x);
            if (UP) activate<BACK>(x, sum, x, p, own_piece(row, column));
            else store_result(sum, p.y + column, row, p.pixels);
        }
    }
}

// ---------------------------------------------------------------- the parameters' gradients

constexpr int SUM_GROUPS = HIDDEN % 192 ? 2 : 3, SUM_TILES = HIDDEN / (64 * SUM_GROUPS) * (C / DOWN_TILE);
constexpr int SUM_BYTES = 8192 * SUM_GROUPS + 128 * DOWN_TILE, SUM_SLOTS = (SHARED_LIMIT - 512) / (SUM_BYTES + 4096);
using SumRing = Ring<SUM_SLOTS, SUM_BYTES + 4096>;

// Sums a hidden layer times a first operand over every `gridDim.y`th tile of pixels: the hidden gradient times the
// normalised pixels, or at blockIdx.z = 1 GELU's result times the upstream gradient. wgmma reads the tiles transposed.
// Eight columns of ones after the right operand give the gradient of the first product's shift.
__global__ void __launch_bounds__(128 * SUM_GROUPS + 128, 1) correlate(const Block p) {
    extern __shared__ __align__(1024) char memory[];
    SumRing ring(memory, 4 * SUM_GROUPS);
    const int warp = warp_index(), top = blockIdx.x / (C / DOWN_TILE) * 64 * SUM_GROUPS;
    const int left = blockIdx.x % (C / DOWN_TILE) * DOWN_TILE;
    for (int i = threadIdx.x; i < 1024 * SUM_SLOTS; i += blockDim.x)
        ((uint32_t*)(memory + i / 1024 * (SUM_BYTES + 4096) + SUM_BYTES))[i % 1024] = narrow(1, 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    await_previous_kernel();
    if (warp >= 4 * SUM_GROUPS) {
        give_registers<SUM_GROUPS>();
        if (threadIdx.x != 128 * SUM_GROUPS) return;
        const uint4 *a = blockIdx.z ? p.hidden[0] : p.hidden[1], *b = blockIdx.z ? p.rows[1] : p.rows[0];
        for (int row = 64 * blockIdx.y; row < p.pixels; row += 64 * gridDim.y) {
            const int slot = ring.next_to_fill(SUM_BYTES);
            ring.fill(slot, 0, a + tiled<HIDDEN>(row, top / 8), 8192 * SUM_GROUPS);
            ring.fill(slot, 8192 * SUM_GROUPS, b + tiled<C>(row, left / 8), 128 * DOWN_TILE);
        }
    } else {
        take_registers<SUM_GROUPS>();
        float sum[DOWN_TILE / 2 + 4] = {};
        pin(sum);
        #pragma unroll 1
        for (int row = 64 * blockIdx.y; row < p.pixels; row += 64 * gridDim.y) {
            const int slot = ring.next_full();
            const uint32_t a = ring.address(slot) + warp / 4 * 8192, b = ring.address(slot) + 8192 * SUM_GROUPS;
            mma_begin();
            UNROLL for (int i = 0; i < 4; ++i) mma<1>(sum, tile_descriptor<true>(a, i), tile_descriptor<true>(b, i));
            mma_commit();
            mma_wait<0>();
            ring.release(slot);
        }
        pin(sum);
        const int first = (blockIdx.z * gridDim.y + blockIdx.y) * HIDDEN + top + 16 * warp + threadIdx.x % 32 / 4;
        UNROLL for (int r = 0; r < 2; ++r) {
            const int row = first + 8 * r;
            float2* to = (float2*)(p.matrix_sums + row * C + left) + threadIdx.x % 4;
            UNROLL for (int i = 0; i < DOWN_TILE / 8; ++i) to[4 * i] = {sum[4 * i + 2 * r], sum[4 * i + 2 * r + 1]};
            if (blockIdx.z == 0 && left == 0) p.shift_sums[row] = sum[DOWN_TILE / 2 + 2 * r];
        }
    }
}

constexpr int SPLITS_AT_ONCE = std::clamp(66 / SUM_TILES, 1, 17);

// Adds up 32 x 32 of a folded matrix's gradient, and gives the matrix's own and shares of the vectors'.
__global__ void __launch_bounds__(256, SPLITS_AT_ONCE > 4 ? 2 : 6) unfold(const Block p, const Parameters gradient) {
    constexpr int BATCH = SPLITS_AT_ONCE;
    __shared__ float tile[2][32][33], shift[32];
    const int left = 32 * blockIdx.x, top = 32 * blockIdx.y, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int line = threadIdx.x / 8, part = threadIdx.x % 8;
    const bool up = blockIdx.z == 0;
    await_previous_kernel();
    auto place = [&](int i) { return up ? (top + i) * C + left + lane : (left + i) * HIDDEN + top + lane; };
    float weight[4], sum[4] = {}, bias = 0;
    UNROLL for (int i = 0; i < 4; ++i) weight[i] = widen((up ? p.up : p.down)[place(warp + 8 * i)]);
    const float scale = widen((up ? p.norm_weight : p.gamma)[left + lane]), offset = widen(p.norm_bias[left + lane]);
    const float4* from = (float4*)(p.matrix_sums + (blockIdx.z * p.splits * HIDDEN + top + line) * C + left) + part;
    for (int first = 0; first < p.splits; first += BATCH) {
        float4 v[BATCH] = {};
        UNROLL for (int i = 0; i < BATCH; ++i) if (first + i < p.splits) v[i] = from[(first + i) * C * C];
        UNROLL for (int i = 0; i < BATCH; i += 8) if (up && i + part < BATCH && first + i + part < p.splits)
            bias += p.shift_sums[(first + i + part) * HIDDEN + top + line];
        UNROLL for (int i = 0; i < BATCH; ++i) sum[0] += v[i].x, sum[1] += v[i].y, sum[2] += v[i].z, sum[3] += v[i].w;
    }
    UNROLL for (int i = 0; i < 4; ++i) tile[0][line][4 * part + i] = sum[i] * (up ? 0.125f : 4.f);
    shift[line] = bias = lane_sum<8>(bias) * 0.125f;
    if (up && left == 0) gradient.up_bias[top + line] = narrow(bias, 0);
    __syncthreads();
    auto share = [&](int kind, int c) { return p.column_sums + ((left + c) * 3 + kind) * gridDim.y + blockIdx.y; };
    if (up) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const int j = warp + 8 * i;
            gradient.up[place(j)] = narrow(fmaf(tile[0][j][lane], scale, shift[j] * offset), 0);
            tile[0][j][lane] *= weight[i], tile[1][j][lane] = shift[j] * weight[i];
        }
        __syncthreads();
        if (warp >= 2) return;
        float total = 0;
        UNROLL for (int j = 0; j < 32; ++j) total += tile[warp][j][lane];
        *share(warp, lane) = total;
    } else {
        UNROLL for (int i = 0; i < 4; ++i) {
            const int c = warp + 8 * i;
            gradient.down[place(c)] = narrow(tile[0][lane][c] * __shfl_sync(~0u, scale, c), 0);
            *share(2, c) = lane_sum<32>(tile[0][lane][c] * weight[i]);
        }
    }
}

// Adds up all that is left of one channel's gradients.
__global__ void __launch_bounds__(160) finish(const Block p, const Parameters gradient) {
    __shared__ float upstream;
    const int c = blockIdx.x, t = threadIdx.x, kind = t / 32 - 2;
    float sum = 0;
    await_previous_kernel();
    if (t < SUMS) {
        const int first = t == 50 ? 0 : p.parts[0], end = first + (t == 50 ? p.parts[0] : p.parts[1]);
        #pragma unroll 6
        for (int share = first * p.spans; share < end * p.spans; ++share) sum += p.tap_sums[(share * C + c) * SUMS + t];
    } else if (kind >= 0) {
        for (int i = t % 32; i < HIDDEN / 32; i += 32) sum += p.column_sums[(c * 3 + kind) * (HIDDEN / 32) + i];
        sum = lane_sum<32>(sum);
    }
    if (t == 50) upstream = sum, gradient.down_bias[c] = narrow(sum * widen(p.gamma[c]), 0);
    __syncthreads();
    if (t < 49) gradient.taps[49 * c + t] = narrow(sum, 0);
    if (t == 49) gradient.tap_bias[c] = narrow(sum, 0);
    if (t == 64) gradient.norm_weight[c] = narrow(sum, 0);
    if (t == 96) gradient.norm_bias[c] = narrow(sum, 0);
    if (t == 128) gradient.gamma[c] = narrow(fmaf(upstream, widen(p.down_bias[c]), sum), 0);
}

// ---------------------------------------------------------------- host

static int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class... Arguments>
static void start(void (*kernel)(Arguments...), dim3 grid, int threads, int shared, cudaStream_t stream,
                  Arguments... arguments) {
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {grid, dim3(threads), (size_t)shared, stream, &overlap, 1};
    if (shared) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    cudaLaunchKernelEx(&config, kernel, arguments...);
}

// How many warpgroups of a block compute. Fewer make smaller tiles, which spread few pixels over more processors.
static int choose_groups(int most, int pixels, int across, int processors) {
    auto cost = [&](int groups) { return ceil_div(ceil_div(pixels, 64 * groups) * across, processors) * (groups + 1); };
    int best = most;
    for (int groups = most - 1; groups; --groups) if (cost(groups) < cost(best)) best = groups;
    return best;
}

template <bool BACK, bool UP, int N> static void start_gemm(const Block& p, int processors, cudaStream_t stream) {
    const int across = (UP ? HIDDEN : C) / N, groups = choose_groups(3, p.pixels, across, processors);
    const int blocks = std::min(ceil_div(p.pixels, 64 * groups) * across, processors);
    start(gemm<BACK, UP, N>, blocks, 512, GemmRing<N>::SIZE, stream, p, groups);
}

static bool describe(CUtensorMap* map, const Block& p, const bf16* tensor, cuuint32_t columns) {
    static const auto encode =
        (decltype(&cuTensorMapEncodeTiled))dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled");
    const cuuint64_t shape[] = {C, (cuuint64_t)p.width, (cuuint64_t)p.height, (cuuint64_t)p.batch};
    const cuuint64_t strides[] = {2 * C, 2 * C * shape[1], 2 * C * shape[1] * shape[2]};
    const cuuint32_t box[] = {32, columns, 1, IMAGES}, steps[] = {1, 1, 1, 1};
    return !encode(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, (void*)tensor, shape, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <bool BACK> static void start_mlp(const Block& p, int processors, cudaStream_t stream) {
    if constexpr (NORM_FUSED) {
        const int groups = FUSED ? choose_groups(MLP_GROUPS, p.pixels, 1, processors) : MLP_GROUPS;
        const int blocks = std::min(ceil_div(p.pixels, 64 * groups), processors);
        const dim3 grid(blocks, FUSED ? 1 : std::min(processors / blocks, CHUNKS));
        start(mlp<BACK, MLP_GROUPS>, grid, 128 * MLP_GROUPS + 128, MlpRing::SIZE + SHIFT_BYTES, stream, p, groups);
    } else {
        start(tile_pixels<BACK>, 4 * ceil_div(p.pixels, 64), 64, 0, stream, p);
        start_gemm<BACK, true, UP_TILE>(p, processors, stream);
    }
    if constexpr (!FUSED) start_gemm<BACK, false, DOWN_TILE>(p, processors, stream);
    if constexpr (!FUSED && BACK) start(undo_wide_norm<C / 8>, ceil_div(p.pixels, 8), 128, 0, stream, p);
}

struct Sizes { int batch, height, width, processors; };
enum Buffer { SAVED, FORWARD_SCRATCH, BACKWARD_SCRATCH };

// Fills in the sizes, and cuts the buffers into tensors. Each of `ends` moves from a buffer's start to its end.
static Block lay_out(const Sizes& s, uintptr_t (&ends)[3]) {
    Block p = {};
    p.batch = s.batch, p.height = s.height, p.width = s.width, p.pixels = s.batch * s.height * s.width;
    p.splits = std::clamp(s.processors / (2 * SUM_TILES), 1, ceil_div(p.pixels, 64));
    p.spans = ceil_div(s.width, SPAN), p.parts[0] = std::max(s.processors / (C / 32 * p.spans), 2);
    const int64_t rows = ceil_div(p.pixels, 64) * int64_t(64) + 128;  // a block's tile may reach past the last pixel
    auto take = [&](Buffer buffer, auto*& tensor, int64_t count) {
        tensor = (std::remove_reference_t<decltype(tensor)>)ends[buffer];
        ends[buffer] += (count * sizeof(*tensor) + 127) / 128 * 128;
    };
    take(FORWARD_SCRATCH, p.first[0], C * C / 2), take(FORWARD_SCRATCH, p.second[0], C * C / 2);
    take(FORWARD_SCRATCH, p.up_shift, (HIDDEN + C) / 2), p.down_shift = p.up_shift + HIDDEN / 2;
    take(SAVED, p.first[1], C * C / 2), take(SAVED, p.second[1], C * C / 2), take(SAVED, p.rstd, rows);
    take(SAVED, p.rows[0], rows * C / 8), take(SAVED, p.hidden[0], rows * C / 2), take(SAVED, p.slopes, rows * C / 2);
    take(BACKWARD_SCRATCH, p.rows[1], rows * C / 8), take(BACKWARD_SCRATCH, p.hidden[1], rows * C / 2);
    take(BACKWARD_SCRATCH, p.y, rows * C), take(BACKWARD_SCRATCH, p.tap_sums, p.spans * p.parts[0] * C * SUMS);
    take(BACKWARD_SCRATCH, p.matrix_sums, 2 * p.splits * HIDDEN * C);
    take(BACKWARD_SCRATCH, p.shift_sums, p.splits * HIDDEN), take(BACKWARD_SCRATCH, p.column_sums, 3 * C * HIDDEN / 32);
    return p;
}

extern "C" int64_t buffer_bytes(const Sizes& s, Buffer buffer) {
    uintptr_t ends[3] = {};
    lay_out(s, ends);
    return ends[buffer];
}

// Both passes' tensors begin alike.
struct Tensors {
    Parameters parameters;
    bf16 *x, *result;  // the block's, or the input's gradient
    uintptr_t saved, scratch;
    bf16* upstream;
    Parameters gradients;
};

static Block block_of(const Tensors& t, const Sizes& s) {
    int device;
    cudaGetDevice(&device), cudaSetDevice(device);  // a new thread has no context yet, and tensor maps need one
    uintptr_t ends[] = {t.saved, t.scratch, t.scratch};
    Block p = lay_out(s, ends);
    static_cast<Parameters&>(p) = t.parameters, p.x = t.x;
    return p;
}

template <bool BACK> static void start_depthwise(const Block& p, const Maps& maps, cudaStream_t stream) {
    const dim3 grid(C / 32, p.spans, p.parts[0] + p.parts[1]);
    start(depthwise<BACK>, grid, 384, InputRing::SIZE + OutputRing::SIZE + SideRing::SIZE, stream, p, maps);
}

extern "C" int forward(const Tensors& t, const Sizes& s, float eps, cudaStream_t stream) {
    Block p = block_of(t, s);
    p.y = t.result, p.eps = eps;
    Maps maps = {};
    if (!describe(&maps.from, p, p.x, SPAN + 6) || !describe(&maps.to, p, p.y, SPAN)) return cudaErrorInvalidValue;
    start_depthwise<false>(p, maps, stream);
    start_mlp<false>(p, s.processors, stream);
    return cudaGetLastError();
}

extern "C" int backward(const Tensors& t, const Sizes& s, bool frozen, cudaStream_t stream) {
    Block p = block_of(t, s);
    p.upstream = t.upstream;
    Maps maps;
    if (!describe(&maps.from, p, p.y, SPAN + 6) || !describe(&maps.to, p, t.result, SPAN) ||
        !describe(&maps.beside, p, p.upstream, SPAN) || !describe(&maps.inputs, p, p.x, SPAN + 6) ||
        !describe(&maps.outputs, p, p.y, SPAN))
        return cudaErrorInvalidValue;
    start_mlp<true>(p, s.processors, stream);
    if (!frozen) {
        p.parts[1] = (p.parts[0] + 1) / 2, p.parts[0] -= p.parts[1];
        start(correlate, dim3(SUM_TILES, p.splits, 2), 128 * SUM_GROUPS + 128, SumRing::SIZE, stream, p);
        start(unfold, dim3(C / 32, HIDDEN / 32, 2), 256, 0, stream, p, t.gradients);
    }
    start_depthwise<true>(p, maps, stream);
    if (!frozen) start(finish, C, 160, 0, stream, p, t.gradients);
    return cudaGetLastError();
}
"""

HEADER = """
#include <algorithm>
#include <cstdint>
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
using bf16 = uint16_t;
"""


def mma_source(columns):
    """wgmma for 64 x `columns` x 16, with the left operand in registers or in shared memory."""
    n = columns // 2
    sums = ", ".join(f"%{i}" for i in range(n))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(n))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16"
    return f"""
DEVICE void mma(float (&d)[{n}], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b) {{
    asm volatile("{opcode} {{{sums}}}, {{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, 1, 1, 1, 0;"
                 : {outputs} : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b));
}}
template <int TRANSPOSED> DEVICE void mma(float (&d)[{n}], uint64_t a, uint64_t b) {{
    asm volatile("{opcode} {{{sums}}}, %{n}, %{n + 1}, 1, 1, 1, %{n + 2}, %{n + 2};"
                 : {outputs} : "l"(a), "l"(b), "n"(TRANSPOSED));
}}
"""


def source(channels):
    up, down = (max(n for n in range(32, 193, 32) if total % n == 0) for total in (4 * channels, channels))
    constants = f"constexpr int C = {channels}, UP_TILE = {up}, DOWN_TILE = {down};\n"
    return HEADER + constants + "".join(map(mma_source, sorted({64, up, down, down + 8}))) + SOURCE


def build(text):
    """Compile without torch's headers, once for each source."""
    command = ["nvcc", "-gencode=arch=compute_90a,code=sm_90a", "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC"]
    key = hashlib.sha256(repr((text, command)).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", key)
    if not (folder / "kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            code, built = Path(private, "kernels.cu"), Path(private, "kernels.so")
            code.write_text(text)
            subprocess.run([*command, code, "-o", built], check=True)
            built.replace(folder / "kernels.so")
    return ctypes.CDLL(str(folder / "kernels.so"))


@functools.cache
def library(channels):
    built = build(source(channels))
    pointer = ctypes.c_void_p
    built.buffer_bytes.restype, built.buffer_bytes.argtypes = ctypes.c_int64, [pointer, ctypes.c_int]
    built.forward.argtypes = [pointer, pointer, ctypes.c_float, pointer]
    built.backward.argtypes = [pointer, pointer, ctypes.c_bool, pointer]
    return built


def dense(tensor, memory_format=torch.contiguous_format):
    """The tensor as the kernels read it: without gaps, and aligned to 16 bytes."""
    if tensor.dtype != torch.bfloat16:
        raise TypeError(f"These kernels take bfloat16, not {tensor.dtype}")
    tensor = tensor.contiguous(memory_format=memory_format)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


SAVED, FORWARD_SCRATCH, BACKWARD_SCRATCH = range(3)


def sizes_of(x):
    batch, _, height, width = x.shape
    return (ctypes.c_int * 4)(batch, height, width, torch.cuda.get_device_properties(x.device).multi_processor_count)


def new_buffer(x, kind):
    return x.new_empty(library(x.shape[1]).buffer_bytes(sizes_of(x), kind), dtype=torch.uint8)


def launch(function, x, tensors, option):
    pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    with torch.cuda.device(x.device):
        if error := function(pointers, sizes_of(x), option, torch.cuda.current_stream().cuda_stream):
            raise RuntimeError(f"CUDA error {error}")


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps, *parameters):
        x, parameters = dense(x, torch.channels_last), [dense(parameter) for parameter in parameters]
        out, saved = torch.empty_like(x), new_buffer(x, SAVED)
        launch(library(x.shape[1]).forward, x, [*parameters, x, out, saved, new_buffer(x, FORWARD_SCRATCH)], eps)
        ctx.save_for_backward(x, saved, *parameters)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        x, saved, *parameters = ctx.saved_tensors
        frozen = not any(ctx.needs_input_grad[2:])
        dx, gradients = torch.empty_like(x), [torch.empty_like(parameter) for parameter in parameters]
        scratch, upstream = new_buffer(x, BACKWARD_SCRATCH), dense(upstream, torch.channels_last)
        launch(library(x.shape[1]).backward, x, [*parameters, x, dx, saved, scratch, upstream, *gradients], frozen)
        return dx, None, *(None if frozen else gradient for gradient in gradients)


class ModelNew(nn.Module):
    def __init__(self, channels, eps=1e-6):
        super().__init__()
        if channels % (32 if channels <= 512 else 64):
            raise ValueError(f"channels must be a multiple of 32, and of 64 above 512, not {channels}")
        self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=eps)
        self.up, self.down = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        self.gamma = nn.Parameter(torch.ones(channels))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        layers = (self.depthwise, self.norm, self.up, self.down)
        parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        return Block.apply(x, self.norm.eps, *parameters, self.gamma)
