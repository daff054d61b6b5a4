"""A ConvNeXt block for Hopper, for any multiple of 32 channels up to 512, and of 64 above that.

The first launch does the depthwise convolution on tensor cores. While its first rows arrive it packs the MLP's weights:
the norm's affine part and the layer scale are folded in, and tiles are laid out as wgmma reads them, so that plain bulk
copies can fetch them. The rest depends on what fits in registers:

  up to 192 channels   `mlp` does norm, both products and the residual; the hidden layer never leaves registers
  up to 512            `mlp` does the norm and the first product, and `gemm` the second
  wider                `norm`, then `gemm` twice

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

struct Block {
    const bf16 *x, *taps, *tap_bias, *norm_weight, *norm_bias, *up, *up_bias, *down, *down_bias, *gamma;
    bf16* y;  // the convolution's result, and later the block's
    uint4 *packed_up, *packed_down, *normalised, *hidden;
    float4 *up_shift, *down_shift;  // for each pair of shuffled columns (a, b): a, b, a, b, as accumulators hold them
    int batch, height, width, pixels;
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
DEVICE float quad_sum(float v) {
    v += __shfl_xor_sync(~0u, v, 1);
    return v + __shfl_xor_sync(~0u, v, 2);
}
DEVICE void load(uint32_t* words, const bf16* from) {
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

// Takes x / 8 and gives gelu(x) / 4; the weights carry both factors. The polynomial is fitted to
// atanh(erf(x / sqrt 2)), which gives the exact GELU to 3e-5. Saturation stops it at |x| = 8, where tanh is 1.
DEVICE float gelu(float h) {
    const float s = __saturatef(h * h);
    float t;
    asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(h * fmaf(fmaf(-11.51851f, s, 18.94689f), s, 6.380063f)));
    return fmaf(h, t, h);
}

// Four neighbouring lanes hold one pixel, as C / 8 pairs each.
DEVICE void load_pixel(uint32_t (&v)[C / 8], const bf16* tensor, int pixel) {
    UNROLL for (int i = 0; i < C / 32; ++i) load(v + 4 * i, tensor + (int64_t)pixel * C + threadIdx.x % 4 * 8 + 32 * i);
}

DEVICE void normalise(uint32_t (&v)[C / 8], float eps) {
    // Wide pixels are unpacked again in each pass, in a way that the compiler can't merge, to save registers.
    float a = 0, b = 0;
    UNROLL for (int i = 0; i < C / 8; ++i) a += low(v[i]), b += high(v[i]);
    const float mean = quad_sum(a + b) * (1.f / C);
    a = b = 0;
    UNROLL for (int i = 0; i < C / 8; ++i) {
        if (!FUSED) v[i] = __byte_perm(v[i], 0, 0x1032);
        const float c = low(v[i]) - mean, d = high(v[i]) - mean;
        a = fmaf(c, c, a), b = fmaf(d, d, b);
    }
    const float scale = rsqrtf(quad_sum(a + b) * (1.f / C) + eps);
    const float shift = -mean * scale;
    UNROLL for (int i = 0; i < C / 8; ++i) {
        const float c = fmaf(low(v[i]), scale, shift), d = fmaf(high(v[i]), scale, shift);
        v[i] = FUSED ? narrow(c, d) : narrow(d, c);
    }
}

// A tiled matrix is [row / TILE][column / 8][row % TILE] of 16-byte pieces: wgmma's layout without a swizzle.
template <int TILE, int COLUMNS> DEVICE int64_t tiled(int row, int piece) {
    return ((int64_t)(row / TILE) * (COLUMNS / 8) + piece) * TILE + row % TILE;
}
template <int TILE> DEVICE uint64_t descriptor(uint32_t address, int step) {
    return uint64_t(8) << 32 | (address / 16 + (TILE << 16) + step * 2 * TILE);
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

template <int N> DEVICE void start_from(float (&d)[N], const float4* shift) {
    UNROLL for (int j = 0; j < N / 4; ++j) {
        const float4 v = shift[4 * j + threadIdx.x % 4];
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

template <int N> DEVICE void activate(float (&h)[N]) { UNROLL for (int i = 0; i < N; ++i) h[i] = gelu(h[i]); }

template <int N> DEVICE void to_operand(uint32_t (&g)[2][N / 4], const float (&h)[N]) {
    UNROLL for (int j = 0; j < N / 2; ++j) g[j % 2][j / 2] = narrow(h[2 * j], h[2 * j + 1]);
}

template <int N> DEVICE void store_hidden(float (&h)[N], uint4* hidden, int row, int column) {
    uint32_t g[2][N / 4];
    activate(h);
    to_operand(g, h);
    uint4* to = hidden + tiled<64, HIDDEN>(row, column / 8 + threadIdx.x % 4);
    UNROLL for (int i = 0; i < N / 16; ++i) UNROLL for (int r = 0; r < 2; ++r) to[4 * 64 * i + 8 * r] =
        gather(g[r] + 4 * i);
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

// A warp packs 8 rows by C columns. Rows are always shuffled, and columns where they meet an operand in registers.
template <bool UP, int BATCH = C % 384 == 0 ? 12 : C % 256 == 0 ? 8 : C % 96 == 0 ? 3 : C % 64 == 0 ? 2 : 1>
DEVICE void pack(const Block& p, int place, int first) {
    constexpr int K = UP ? C : HIDDEN, TILE = UP ? (NORM_FUSED ? CHUNK : UP_TILE) : DOWN_TILE;
    const int row = shuffled(place), quad = threadIdx.x % 4;
    const bf16* __restrict__ from = (UP ? p.up : p.down) + row * K + first + 8 * quad;
    uint4* __restrict__ to = (UP ? p.packed_up : p.packed_down) + tiled<TILE, K>(place, first / 8);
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
        }
    }
    const float bias =
        UP ? (quad_sum(dot) + widen(p.up_bias[row])) * factor : widen(p.gamma[row]) * widen(p.down_bias[row]);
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
using InputRing = Ring<14, IMAGES * (SPAN + 6) * 64>;
using OutputRing = Ring<OUTPUT_SLOTS, IMAGES * SPAN * 64>;

// Calls visit(image, top, bottom) for this block's even share of the rows of all groups of images.
template <class Visit> DEVICE void for_each_band(const Block& p, Visit visit) {
    const uint32_t rows = (p.batch + IMAGES - 1) / IMAGES * p.height, end = rows * (blockIdx.z + 1) / gridDim.z;
    for (uint32_t row = rows * blockIdx.z / gridDim.z; row < end;) {
        const int top = row % p.height, count = min(p.height - top, end - row);
        visit(row / p.height * IMAGES, top, top + count);
        row += count;
    }
}

__global__ void __launch_bounds__(384, 1)
convolve(const Block p, const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to) {
    extern __shared__ __align__(1024) char memory[];
    InputRing in(memory, 8);
    OutputRing out(memory + InputRing::SIZE, 1, 8);
    const int warp = warp_index(), g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    const int channel = 32 * blockIdx.x, left = SPAN * blockIdx.y;
    __syncthreads();
    await_previous_kernel();
    if (warp >= 8) {
        give_registers<2>();
        if (threadIdx.x == 256) for_each_band(p, [&](int image, int top, int bottom) {
            for (int row = max(top - 3, 0); row < min(bottom + 3, p.height); ++row) {
                const int slot = in.next_to_fill();
                asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                             "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                             ::"r"(in.address(slot)), "l"(&from), "r"(channel), "r"(left - 3), "r"(row), "r"(image),
                               "r"(in.full(slot)) : "memory");
            }
        });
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
        float bias[4];
        UNROLL for (int c = 0; c < 4; ++c) bias[c] = widen(p.tap_bias[channel + 4 * warp + c]);
        const int blocks = gridDim.x * gridDim.y * gridDim.z,
                  block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        for (int task = warp * blocks + block; task < (FUSED ? C : C / 2); task += 8 * blocks) {
            if (task < C / 2) pack<true>(p, 8 * task + g, 0);
            else pack<false>(p, (task - C / 2) / 4 * 8 + g, task % 4 * C);
        }

        // Of every 8 columns, a thread's pair is quad and quad + 4, in the input and in the output.
        uint32_t band[4][7][2];
        const int reach = quad - g / 2 - g % 2 * 4, tap[2] = {reach & 7, (reach + 4) & 7};
        const uint32_t near = (reach >= 0 ? 0xffff : 0) | (reach + 4 >= 0 ? 0xffff0000 : 0);
        UNROLL for (int c = 0; c < 4; ++c) UNROLL for (int y = 0; y < 7; ++y) {
            const bf16* line = taps + 49 * c + 7 * y;
            const uint32_t pair = (tap[0] < 7 ? line[tap[0]] : 0) | (tap[1] < 7 ? line[tap[1]] : 0) << 16;
            band[c][y][0] = pair & near, band[c][y][1] = pair & ~near;
        }
        auto swizzled = [&](int pixel) { return (64 * pixel + 8 * warp) ^ (pixel << 3 & 0x30); };
        const int source = kept(swizzled((SPAN + 6) * g + quad)), target = kept(swizzled(SPAN * g + quad));
        auto column = [](int first, int i) { return (first ^ i % 2 * 32) + 256 * i; };  // 4i pixels further on

        auto write_row = [&](const float (&sum)[4][4]) {
            const int slot = out.next_empty();
            UNROLL for (int i = 0; i < 4; ++i) if (4 * i + quad < SPAN) asm volatile(
                "st.shared.v2.b32 [%0], {%1, %2};" ::"r"(out.address(slot) + column(target, i)),
                "r"(narrow(sum[0][i] + bias[0], sum[1][i] + bias[1])),
                "r"(narrow(sum[2][i] + bias[2], sum[3][i] + bias[3])) : "memory");
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            __syncwarp();
            out.arrive(out.full(slot));
        };
        for_each_band(p, [&](int, int top, int bottom) {
            const int last = min(bottom + 3, p.height);
            float sums[8][4][4] = {};  // once row r is in, sums[i] belongs to output row r - 3 + i; sums[7] stays zero
            #pragma unroll 1
            for (int row = max(top - 3, 0); row < last; ++row) {
                const int slot = in.next_full();
                uint32_t v[6][2] = {}, a[4][3];
                UNROLL for (int i = 0; i < 5; ++i)
                    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                                 : "=r"(v[i][0]), "=r"(v[i][1]) : "r"(in.address(slot) + column(source, i)) : "memory");
                UNROLL for (int c = 0; c < 4; ++c) UNROLL for (int i = 0; i < 3; ++i)
                    a[c][i] = __byte_perm(v[2 * i][c / 2], v[2 * i + 1][c / 2], c % 2 ? 0x7632 : 0x5410);
                UNROLL for (int i = 0; i < 7; ++i) UNROLL for (int c = 0; c < 4; ++c) {
                    float *d = sums[i][c], *s = sums[i + 1][c];
                    asm volatile(
                        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                        "{%0, %1, %2, %3}, {%4, %5, %5, %6}, {%7, %8}, {%9, %10, %11, %12};"
                        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
                        : "r"(a[c][0]), "r"(a[c][1]), "r"(a[c][2]), "r"(band[c][6 - i][0]), "r"(band[c][6 - i][1]),
                          "f"(s[0]), "f"(s[1]), "f"(s[2]), "f"(s[3]));
                }
                in.release(slot);
                if (row - 3 >= top) write_row(sums[0]);
            }
            UNROLL for (int i = 1; i < 4; ++i) if (last - 4 + i >= top && last - 4 + i < bottom) write_row(sums[i]);
        });
    }
}

// ---------------------------------------------------------------- norm and MLP with the pixels in registers

constexpr int MLP_GROUPS = C <= 96 || (!FUSED && C <= 384) ? 3 : 2;
constexpr int CHUNKS = HIDDEN / CHUNK, CHUNK_BYTES = CHUNK * C * 2, SHIFT_BYTES = (HIDDEN + C) * 8;
constexpr int MLP_SLOTS = std::min({(SHARED_LIMIT - SHIFT_BYTES - 512) / CHUNK_BYTES, 2 * CHUNKS, 16});
[[maybe_unused]] constexpr bool RESIDENT = FUSED && MLP_SLOTS == 2 * CHUNKS;  // the weights are loaded once
using MlpRing = Ring<MLP_SLOTS, CHUNK_BYTES>;

// Left alone, warpgroups with one product each finish together and leave the tensor cores idle, so they take turns.
DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(group + 1) : "memory"); }
DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"((group + 1) % MLP_GROUPS + 1) : "memory"); }

// Warpgroups take 64 pixels each and share only the stream of weights, so one's GELU hides behind another's products.
// Tiles run backwards, since the convolution has left the last ones in L2. Few pixels split the chunks over blockIdx.y.
template <int GROUPS> __global__ void __launch_bounds__(128 * GROUPS + 128, 1) mlp(const Block p, int groups) {
    extern __shared__ __align__(1024) char memory[];
    MlpRing ring(memory, 4 * groups);
    float4* shifts = (float4*)(memory + MlpRing::SIZE);
    const int warp = warp_index(), rows = FUSED ? 64 * groups : 64 * GROUPS,
              last_tile = (p.pixels - 1) / rows - blockIdx.x;
    const int begin = FUSED ? 0 : CHUNKS * blockIdx.y / gridDim.y,
              end = FUSED ? CHUNKS : CHUNKS * (blockIdx.y + 1) / gridDim.y;
    await_previous_kernel();
    for (int i = threadIdx.x; i < (FUSED ? HIDDEN + C : HIDDEN) / 2; i += blockDim.x) shifts[i] = p.up_shift[i];
    __syncthreads();
    if (warp >= 4 * GROUPS) {
        give_registers<GROUPS>();
        if (!FUSED) pack_down_meanwhile(p, warp - 4 * GROUPS - 1);
        if (threadIdx.x != 128 * GROUPS) return;
        for (int tile = last_tile; tile >= 0; tile -= gridDim.x) {
            #pragma unroll 1
            for (int chunk = begin; chunk < end; ++chunk) {
                ring.fill(ring.next_to_fill(), 0, p.packed_up + chunk * (CHUNK_BYTES / 16), CHUNK_BYTES);
                if (FUSED) ring.fill(ring.next_to_fill(), 0, p.packed_down + chunk * (CHUNK_BYTES / 16), CHUNK_BYTES);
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
        auto fetch = [&](int tile) {
            UNROLL for (int r = 0; r < 2; ++r) load_pixel(a[r], p.y, min(first_row(tile) + 8 * r, p.pixels - 1u));
        };
        if (FUSED) fetch(last_tile);
        for (int tile = last_tile; tile >= 0; tile -= gridDim.x) {
            const int row = first_row(tile);
            float h[CHUNK / 2];
            if (!FUSED) fetch(tile);
            if (threadIdx.x % 32 == 0 && tile >= gridDim.x) {
                const int64_t next = (int64_t)((tile - gridDim.x) * rows + 16 * warp) * C;
                prefetch(p.y + next, 32 * C);
                if (FUSED) prefetch(p.x + next, 32 * C);
            }
            if constexpr (FUSED) {
                float sum[C / 2];
                uint32_t g[2][CHUNK / 8], x[2][C / 8];
                UNROLL for (int r = 0; r < 2; ++r) normalise(a[r], p.eps), pin(a[r]);
                // The first product for this chunk, then the second for the one before, which runs during GELU.
                auto step = [&](int chunk, bool second, bool first) {
                    if (first) start_from(h, shifts + chunk * (CHUNK / 2)), pin(h);
                    if (second) pin(sum), pin(g[0]), pin(g[1]);
                    const int down = second ? ring.next_full(RESIDENT) : 0, up = first ? ring.next_full(RESIDENT) : 0;
                    mma_begin();
                    if (first) multiply<CHUNK, C>(h, a, ring.address(up));
                    if (first && second) mma_commit();
                    if (second) multiply<C, CHUNK>(sum, g, ring.address(down));
                    mma_commit();
                    first && second ? mma_wait<1>() : mma_wait<0>();
                    if (first && !RESIDENT) ring.release(up);
                    if (first) pin(h), activate(h);
                    if (first && second) pin(h), mma_wait<0>();
                    if (second && !RESIDENT) ring.release(down);
                    if (second) pin(sum), pin(g[0]), pin(g[1]);
                    if (first) to_operand(g, h);
                };
                start_from(sum, shifts + HIDDEN / 2);
                step(0, false, true);
                #pragma unroll 1
                for (int chunk = 1; chunk < CHUNKS; ++chunk) step(chunk, true, true);
                load_residual(x, p.x, row, p.pixels);
                if (tile >= gridDim.x) fetch(tile - gridDim.x);
                step(CHUNKS, true, false);
                add_residual(sum, x);
                store_result(sum, p.y, row, p.pixels);
            } else {
                UNROLL for (int r = 0; r < 2; ++r) normalise(a[r], p.eps), pin(a[r]);
                #pragma unroll 1
                for (int chunk = begin; chunk < end; ++chunk) {
                    start_from(h, shifts + chunk * (CHUNK / 2));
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
                    store_hidden(h, p.hidden, row, chunk * CHUNK);
                }
            }
        }
        if (!FUSED && group == 0) await_turn(group);  // nothing is left pending on the barrier
    }
}

// ---------------------------------------------------------------- the same in separate steps, for wide blocks

template <int ROWS> __global__ void __launch_bounds__(4 * ROWS) norm(const Block p) {
    const int row = blockIdx.x * ROWS + threadIdx.x / 4;
    uint32_t v[C / 8];
    await_previous_kernel();
    load_pixel(v, p.y, min(row, p.pixels - 1));
    normalise(v, p.eps);
    UNROLL for (int i = 0; i < C / 32; ++i) p.normalised[tiled<64, C>(row, 4 * i + threadIdx.x % 4)] =
        gather(v + 4 * i);
}

constexpr int GEMM_ROWS = 192;
template <int N> using GemmRing = Ring<(SHARED_LIMIT - 512) / ((GEMM_ROWS + N) * 128), (GEMM_ROWS + N) * 128>;

// A product of tiled matrices, in tiles of 64 x N for each of `groups` warpgroups. UP ends in GELU, and the other in
// the residual.
template <bool UP, int N> __global__ void __launch_bounds__(512, 1) gemm(const Block p, int groups) {
    constexpr int K = UP ? C : HIDDEN, ACROSS = (UP ? HIDDEN : C) / N;
    extern __shared__ __align__(1024) char memory[];
    GemmRing<N> ring(memory, 4 * groups);
    const int warp = warp_index(), rows = 64 * groups, tiles = (p.pixels + rows - 1) / rows * ACROSS;
    __syncthreads();
    await_previous_kernel();
    if (warp >= 12) {
        give_registers<3>();
        if (UP) pack_down_meanwhile(p, warp - 13);
        if (threadIdx.x != 384) return;
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const uint4* a = (UP ? p.normalised : p.hidden) + tiled<64, K>(tile / ACROSS * rows, 0);
            const uint4* b = (UP ? p.packed_up : p.packed_down) + tiled<N, K>(tile % ACROSS * N, 0);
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
            start_from(sum, (UP ? p.up_shift : p.down_shift) + column / 2);
            uint32_t x[2][N / 8];
            if (!UP) load_residual(x, p.x + column, row, p.pixels);
            pin(sum);
            #pragma unroll 1
            for (int k = 0; k < K / 64; ++k) {
                const int slot = ring.next_full();
                const uint32_t a = ring.address(slot) + warp / 4 * 8192, b = ring.address(slot) + 128 * GEMM_ROWS;
                mma_begin();
                UNROLL for (int i = 0; i < 4; ++i) mma(sum, descriptor<64>(a, i), descriptor<N>(b, i));
                mma_commit();
                mma_wait<0>();
                ring.release(slot);
            }
            pin(sum);
            if (UP) store_hidden(sum, p.hidden, row, column);
            else add_residual(sum, x), store_result(sum, p.y + column, row, p.pixels);
        }
    }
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

template <bool UP, int N> static void start_gemm(const Block& p, int processors, cudaStream_t stream) {
    const int across = (UP ? HIDDEN : C) / N, groups = choose_groups(3, p.pixels, across, processors);
    const int blocks = std::min(ceil_div(p.pixels, 64 * groups) * across, processors);
    start(gemm<UP, N>, blocks, 512, GemmRing<N>::SIZE, stream, p, groups);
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

// A template, so that only the kernels for this width are built.
template <int WIDTH> static int run(const Block& p, int processors, cudaStream_t stream) {
    int device;
    cudaGetDevice(&device), cudaSetDevice(device);  // a new thread has no context yet, and tensor maps need one
    CUtensorMap from, to;
    if (!describe(&from, p, p.x, SPAN + 6) || !describe(&to, p, p.y, SPAN)) return cudaErrorInvalidValue;
    const int spans = ceil_div(p.width, SPAN);
    const dim3 shares(C / 32, spans, std::max(processors / (C / 32 * spans), 1));
    start(convolve, shares, 384, InputRing::SIZE + OutputRing::SIZE, stream, p, from, to);
    if constexpr (WIDTH <= 512) {
        const int groups = FUSED ? choose_groups(MLP_GROUPS, p.pixels, 1, processors) : MLP_GROUPS;
        const int blocks = std::min(ceil_div(p.pixels, 64 * groups), processors);
        const dim3 grid(blocks, FUSED ? 1 : std::min(processors / blocks, CHUNKS));
        start(mlp<MLP_GROUPS>, grid, 128 * MLP_GROUPS + 128, MlpRing::SIZE + SHIFT_BYTES, stream, p, groups);
    } else {
        start(norm<16>, ceil_div(p.pixels, 16), 64, 0, stream, p);
        start_gemm<true, UP_TILE>(p, processors, stream);
    }
    if constexpr (WIDTH > 192) start_gemm<false, DOWN_TILE>(p, processors, stream);
    return cudaGetLastError();
}

// In 16-byte pieces: both packed weights, both shifts, and the tiled activations with their rows padded to whole tiles.
static int64_t padded(int pixels) { return ceil_div(pixels, 384) * int64_t(384); }
extern "C" int64_t scratch_bytes(int pixels) {
    return 16 * (C * C + SHIFT_BYTES / 16 + padded(pixels) * ((FUSED ? 0 : HIDDEN) + (NORM_FUSED ? 0 : C)) / 8);
}

extern "C" int launch(bf16** t, int batch, int height, int width, float eps, int processors, cudaStream_t stream) {
    Block p = {t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9], t[10], (uint4*)t[11]};
    p.batch = batch, p.height = height, p.width = width, p.pixels = batch * height * width, p.eps = eps;
    p.packed_down = p.packed_up + C * C / 2;
    p.up_shift = (float4*)(p.packed_down + C * C / 2);
    p.down_shift = p.up_shift + HIDDEN / 2;
    p.hidden = (uint4*)(p.down_shift + C / 2);
    p.normalised = p.hidden + padded(p.pixels) * HIDDEN / 8;
    return run<C>(p, processors, stream);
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
DEVICE void mma(float (&d)[{n}], uint64_t a, uint64_t b) {{
    asm volatile("{opcode} {{{sums}}}, %{n}, %{n + 1}, 1, 1, 1, 0, 0;" : {outputs} : "l"(a), "l"(b));
}}
"""


def source(channels):
    up, down = (max(n for n in range(32, 193, 32) if total % n == 0) for total in (4 * channels, channels))
    constants = f"constexpr int C = {channels}, UP_TILE = {up}, DOWN_TILE = {down};\n"
    return HEADER + constants + "".join(map(mma_source, sorted({64, up, down}))) + SOURCE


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
    built.scratch_bytes.restype = ctypes.c_int64
    built.launch.argtypes = [ctypes.c_void_p, *[ctypes.c_int] * 3, ctypes.c_float, ctypes.c_int, ctypes.c_void_p]
    return built


def dense(tensor, memory_format=torch.contiguous_format):
    """The tensor as the kernels read it: without gaps, and aligned to 16 bytes."""
    if tensor.dtype != torch.bfloat16:
        raise TypeError(f"These kernels take bfloat16, not {tensor.dtype}")
    tensor = tensor.contiguous(memory_format=memory_format)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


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
        x = dense(x, torch.channels_last)
        batch, channels, height, width = x.shape
        kernels = library(channels)
        layers = (self.depthwise, self.norm, self.up, self.down)
        weights = [dense(tensor) for layer in layers for tensor in (layer.weight, layer.bias)]
        out = torch.empty_like(x)
        scratch = x.new_empty(kernels.scratch_bytes(batch * height * width), dtype=torch.uint8)
        tensors = [x, *weights, dense(self.gamma), out, scratch]
        pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        with torch.cuda.device(x.device):
            stream = torch.cuda.current_stream().cuda_stream
            if error := kernels.launch(pointers, batch, height, width, self.norm.eps, processors, stream):
                raise RuntimeError(f"CUDA error {error}")
        return out
