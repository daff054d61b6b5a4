"""Two Swin blocks for Hopper: heads of 32, windows up to 8 x 8, and 64 to 1,536 channels.

`prepare` folds the norms' affine parts into the weights and tiles them as wgmma reads them. It also adds the position
bias to the mask, in the layout of the scores. A warpgroup then takes a whole window, so shifting and partitioning are
only addresses, and q, k, v and the scores never reach global memory. The rest depends on what fits in registers:

  up to 192 channels   `attention` does the norm too; `mlp` does the projection, the norm and both products
  up to 512            the same, but `gemm` does the MLP's second product
  wider                `norm` and `gemm` for everything, with attention at the end of the first product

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
constexpr int HIDDEN = 4 * C, HEADS = C / 32, TOKENS = WINDOW * WINDOW;
constexpr bool FUSED = C <= 192, WIDE = C > 512;
constexpr int CHUNK = 64;  // output channels in one step of `mlp`
constexpr int SHARED_LIMIT = 227 * 1024;

enum Layer { QKV, OUT, UP, DOWN };
template <Layer L> constexpr int INPUTS = L == DOWN ? HIDDEN : C;
template <Layer L> constexpr int OUTPUTS = L == QKV ? 3 * C : L == UP ? HIDDEN : C;
template <Layer L> constexpr int TILE_OF = L == QKV ? (WIDE ? 192 : 96)
                                         : L == UP ? (WIDE ? UP_TILE : CHUNK)
                                         : L == DOWN || WIDE || FUSED ? DOWN_TILE : CHUNK;

struct Affine { const bf16 *weight, *bias; };

struct Block {
    Affine norms[2], layers[4];
    const bf16 *table, *mask, *x;
    const int64_t* index;
    bf16 *attended, *middle, *y;  // before the projection, before the MLP, and after it
    uint4 *packed[4], *score_bias, *normalised, *hidden;
    float4* shifts[4];  // for each pair of shuffled columns (a, b): a, b, a, b, as accumulators hold them
    int batch, height, width, pixels, windows, roll;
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
DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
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

// Layer norm without its affine part, for a thread's two rows. Pairs of bf16 take a third of the instructions that
// floats do, and are accurate as long as a row's mean is small beside its spread. Other rows are centred first.
DEVICE void standardise(uint32_t (&v)[2][C / 8], float eps) {
    float mean[2], square[2];
    auto mean_of = [](const uint32_t (&parts)[4]) {
        const uint32_t total = add_pairs(add_pairs(parts[0], parts[1]), add_pairs(parts[2], parts[3]));
        return quad_sum(low(total) + high(total)) * (1.f / C);
    };
    #pragma unroll 1
    for (int pass = 0;; ++pass) {
        bool off_centre = false;
        UNROLL for (int r = 0; r < 2; ++r) {
            uint32_t sums[4], squares[4];
            UNROLL for (int i = 0; i < C / 8; ++i) {
                sums[i % 4] = i < 4 ? v[r][i] : add_pairs(sums[i % 4], v[r][i]);
                squares[i % 4] = fma_pairs(v[r][i], v[r][i], i < 4 ? 0 : squares[i % 4]);
            }
            mean[r] = mean_of(sums), square[r] = mean_of(squares);
            off_centre |= 5 * mean[r] * mean[r] > square[r];
        }
        if (pass == 2 || !__any_sync(~0u, off_centre)) break;
        UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int i = 0; i < C / 8; ++i)
            v[r][i] = add_pairs(v[r][i], narrow(-mean[r], -mean[r]));
    }
    UNROLL for (int r = 0; r < 2; ++r) {
        const float exact = rsqrtf(fmaxf(square[r] - mean[r] * mean[r], 0) + eps);
        const uint32_t scale = narrow(exact, exact), shift = narrow(-mean[r] * low(scale), -mean[r] * low(scale));
        UNROLL for (int i = 0; i < C / 8; ++i) v[r][i] = fma_pairs(v[r][i], scale, shift);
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
// It takes the K columns of a that begin at `first`.
template <int N, int K, int SUMS, int PAIRS>
DEVICE void multiply(float (&d)[SUMS], const uint32_t (&a)[2][PAIRS], uint32_t address, int first = 0) {
    UNROLL for (int k = 0; k < K / 16; ++k) {
        const int i = first / 8 + 2 * k;
        mma(d, a[0][i], a[1][i], a[0][i + 1], a[1][i + 1], descriptor<N>(address, k));
    }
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

    DEVICE Ring(void* memory, int readers) : base(kept(__cvta_generic_to_shared(memory), 0)) {
        if (threadIdx.x < SLOTS) {
            asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(full(threadIdx.x)));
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
    DEVICE int next_to_fill(int bytes = BYTES) {
        const int i = next(full(slot) + 8, phase ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(i)), "r"(bytes) : "memory");
        return i;
    }
    DEVICE void fill(int i, int offset, const uint4* from, int bytes) const {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(address(i) + offset), "l"(from), "r"(bytes), "r"(full(i)) : "memory");
    }
    DEVICE int next_full(bool filled_once = false) { return next(full(slot), filled_once ? 0 : phase); }
    DEVICE void release(int i) const {
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(full(i) + 8) : "memory");
    }
    DEVICE void send(const uint4* from, int bytes = BYTES) { fill(next_to_fill(bytes), 0, from, bytes); }
};

// The warpgroup that copies hands its registers to the GROUPS that compute.
template <int GROUPS>
DEVICE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 40 : 32));
}
template <int GROUPS>
DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 232 : GROUPS == 3 ? 160 : 112));
}

DEVICE void sync_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// Left alone, warpgroups with one product each finish together and leave the tensor cores idle, so they take turns.
DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(group + 5) : "memory"); }
template <int GROUPS> DEVICE void pass_turn(int group) {
    asm volatile("bar.arrive %0, 256;" ::"r"(group == GROUPS - 1 ? 5 : group + 6) : "memory");
}

// ---------------------------------------------------------------- what is derived from the weights

constexpr int KEYS = (TOKENS + 7) / 8 * 8, BIAS_PIECES = (KEYS + 15) / 16;

// A warp packs 8 rows by C columns. Rows are always shuffled, and columns where they meet an operand in registers.
// The rows of q, k and v are brought together for each head.
template <Layer L> DEVICE void pack(const Block& p, int task) {
    constexpr int K = INPUTS<L>, TILE = TILE_OF<L>, BATCH = C % 192 == 0 ? 6 : C % 128 == 0 ? 4 : C % 96 == 0 ? 3 : 1;
    constexpr bool NORMED = L == QKV || L == UP;
    const int place = task / (K / C) * 8 + threadIdx.x % 32 / 4, first = task % (K / C) * C, quad = threadIdx.x % 4;
    const int row = shuffled(L == QKV ? place % 96 / 32 * C + place / 96 * 32 + place % 32 : place);
    const bf16* __restrict__ from = p.layers[L].weight + row * K + first + 8 * quad;
    uint4* __restrict__ to = p.packed[L] + tiled<TILE, K>(place, first / 8);
    const float factor = L == UP ? 0.125f : L == DOWN ? 4 : L == QKV && row < C ? 0.17677669529f : 1;
    const Affine norm = p.norms[L == UP];
    float bias = quad ? 0 : widen(p.layers[L].bias[row]);
    #pragma unroll 1
    for (int start = 0; start < C / 32; start += BATCH) {
        uint32_t w[BATCH][4], scale[BATCH][4], shift[BATCH][4];
        UNROLL for (int i = 0; i < BATCH; ++i) {
            const int k = 32 * (start + i);
            load(w[i], from + k);
            if (NORMED) load(scale[i], norm.weight + k + 8 * quad), load(shift[i], norm.bias + k + 8 * quad);
        }
        UNROLL for (int i = 0; i < BATCH; ++i) {
            UNROLL for (int j = 0; j < 4; ++j) {
                float a = low(w[i][j]), b = high(w[i][j]);
                if (NORMED) bias += a * low(shift[i][j]) + b * high(shift[i][j]);
                if (NORMED) a *= low(scale[i][j]), b *= high(scale[i][j]);
                w[i][j] = narrow(a * factor, b * factor);
            }
            uint4* group = to + 4 * (start + i) * TILE;
            if (L == DOWN ? FUSED : !WIDE) {
                UNROLL for (int j = 0; j < 4; ++j) ((uint32_t*)(group + j * TILE))[quad] = w[i][j];
            } else {
                group[quad * TILE] = gather(w[i]);
            }
        }
    }
    bias = quad_sum(bias) * (NORMED ? factor : 1);
    if (quad < 2 && first == 0) ((float*)(p.shifts[L] + place / 2))[place % 2 + 2 * quad] = bias;
}

// What the scores of one head start from, at one window's place in the image. Keys beyond the window get -inf.
DEVICE void pack_score_bias(const Block& p, int task) {
    constexpr int ENTRIES = (2 * WINDOW - 1) * (2 * WINDOW - 1);
    const int piece = task % BIAS_PIECES, head = task / BIAS_PIECES % HEADS, place = task / BIAS_PIECES / HEADS;
    float v[8];
    UNROLL for (int i = 0; i < 8; ++i) {
        const int query = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
        const int key = 16 * piece + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const int at = min(query, TOKENS - 1) * TOKENS + min(key, TOKENS - 1), entry = p.index[at];
        v[i] = widen(p.table[min(uint32_t(entry < 0 ? entry + ENTRIES : entry), ENTRIES - 1) * HEADS + head]);
        if (p.mask) v[i] += widen(p.mask[place * TOKENS * TOKENS + at]);
        if (v[i] < -0x1p24f) v[i] = -0x1p24f;  // a row that is masked whole must not overflow in the softmax
        if (key >= TOKENS) v[i] = -INFINITY;
    }
    p.score_bias[128 * task + threadIdx.x] =
        make_uint4(narrow(v[0], v[1]), narrow(v[2], v[3]), narrow(v[4], v[5]), narrow(v[6], v[7]));
}

struct Pair { Block blocks[2]; };
constexpr int PACK_BLOCKS = 12 * C / 32;

__host__ DEVICE int score_bias_tasks(const Block& p) {
    return (p.mask ? p.windows / p.batch : 1) * HEADS * BIAS_PIECES;
}

__global__ void __launch_bounds__(128) prepare(const __grid_constant__ Pair pair) {
    const Block& p = pair.blocks[blockIdx.y];
    const int task = 4 * blockIdx.x + threadIdx.x / 32, rest = blockIdx.x - PACK_BLOCKS;
    await_previous_kernel();
    if (task < 3 * C / 8) pack<QKV>(p, task);
    else if (task < C / 2) pack<OUT>(p, task - 3 * C / 8);
    else if (task < C) pack<UP>(p, task - C / 2);
    else if (rest < 0) pack<DOWN>(p, task - C);
    else if (rest < score_bias_tasks(p)) pack_score_bias(p, rest);
}

// ---------------------------------------------------------------- attention within a window

// Windows are numbered by their place first and their image second, so that neighbours share a bias.
// Tokens beyond the window repeat its last one.
DEVICE int pixel_of(const Block& p, uint32_t window, int token) {
    const uint32_t place = window / p.batch, image = window % p.batch, across = p.width / WINDOW;
    token = min(token, TOKENS - 1);
    const int y = place / across * WINDOW + token / WINDOW + p.roll;
    const int x = place % across * WINDOW + token % WINDOW + p.roll;
    return (image * p.height + (y < p.height ? y : y - p.height)) * p.width + (x < p.width ? x : x - p.width);
}

// A thread's two tokens in a window, and where its share of the first head's bias lies.
struct Tokens {
    int pixels[2], bias;

    DEVICE Tokens(const Block& p, int window) {
        window = min(window, p.windows - 1);
        UNROLL for (int r = 0; r < 2; ++r) pixels[r] = pixel_of(p, window, token(r));
        bias = (p.mask ? uint32_t(window) / p.batch * (HEADS * BIAS_PIECES * 128) : 0) + threadIdx.x % 128;
    }
    static DEVICE int token(int r) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r; }
};

// Keys and transposed values pass through shared memory as tiles. Eight more rows of ones sum the probabilities.
constexpr int KEY_BYTES = 64 * 32 * 2, HEAD_BYTES = KEY_BYTES + 40 * 64 * 2;

DEVICE void write_ones(char* buffers, int groups) {
    for (int i = threadIdx.x; i < 256 * groups; i += blockDim.x)
        ((uint32_t*)(buffers + i / 256 * HEAD_BYTES + KEY_BYTES + i / 32 % 8 * 640 + 512))[i % 32] = 0x3f803f80;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Head {
    uint32_t q[2][4];
    float scores[KEYS / 2];

    // `d` has q, k and v from `first` on.
    template <int N> DEVICE Head(const float (&d)[N], int first, const uint4* bias, uint32_t buffer, int group) {
        uint32_t k[2][4], v[2][4], start[4 * BIAS_PIECES];
        UNROLL for (int j = 0; j < 8; ++j) {
            const float* pair = d + first + 2 * j;
            q[j % 2][j / 2] = narrow(pair[0], pair[1]);
            k[j % 2][j / 2] = narrow(pair[16], pair[17]);
            v[j % 2][j / 2] = narrow(pair[32], pair[33]);
        }
        pin(q[0]), pin(q[1]), pin(k[0]), pin(k[1]), pin(v[0]), pin(v[1]);
        const int lane = threadIdx.x % 32, warp = threadIdx.x % 128 / 32;
        sync_group(group);
        UNROLL for (int r = 0; r < 2; ++r) {
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         ::"r"(buffer + lane / 8 * 1024 + 256 * warp + lane % 8 * 16 + 128 * r),
                           "r"(k[r][0]), "r"(k[r][1]), "r"(k[r][2]), "r"(k[r][3]) : "memory");
            asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                         ::"r"(buffer + KEY_BYTES + 1280 * warp + 16 * lane + 640 * r),
                           "r"(v[r][0]), "r"(v[r][1]), "r"(v[r][2]), "r"(v[r][3]) : "memory");
        }
        UNROLL for (int i = 0; i < BIAS_PIECES; ++i) load(start + 4 * i, (const bf16*)(bias + 128 * i));
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        UNROLL for (int i = 0; i < KEYS / 4; ++i) scores[2 * i] = low(start[i]), scores[2 * i + 1] = high(start[i]);
        pin(scores);
        sync_group(group);
    }

    // Calls store(r, piece) with 8 channels of each of the thread's tokens that lies in the window.
    template <class Store> DEVICE void attend(uint32_t buffer, Store store) {
        constexpr float LOG2E = 1.44269504089f;
        mma_begin();
        multiply<64, 32>(scores, q, buffer);
        mma_commit();
        mma_wait<0>();
        pin(scores), pin(q[0]), pin(q[1]);
        uint32_t weights[2][2 * BIAS_PIECES] = {};
        UNROLL for (int r = 0; r < 2; ++r) {
            float top = scores[2 * r], e[KEYS / 4] = {};
            auto score = [&](int i) { return scores[i / 2 * 4 + 2 * r + i % 2]; };
            auto is_key = [](int i) { return i / 2 * 8 + i % 2 < TOKENS; };  // in any lane
            UNROLL for (int i = 1; i < KEYS / 4; ++i) if (is_key(i)) top = fmaxf(top, score(i));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 2)) * -LOG2E;
            UNROLL for (int i = 0; i < KEYS / 4; ++i) if (is_key(i))
                asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e[i]) : "f"(fmaf(score(i), LOG2E, top)));
            UNROLL for (int j = 0; j < KEYS / 8; ++j) weights[r][j] = narrow(e[2 * j], e[2 * j + 1]);
        }
        float sum[20];
        pin(weights[0]), pin(weights[1]);
        mma_begin();
        mma<0>(sum, weights[0][0], weights[1][0], weights[0][1], weights[1][1], descriptor<40>(buffer + KEY_BYTES, 0));
        multiply<40, 16 * BIAS_PIECES - 16>(sum, weights, buffer + KEY_BYTES + 40 * 32, 16);
        mma_commit();
        mma_wait<0>();
        pin(sum), pin(weights[0]), pin(weights[1]);
        UNROLL for (int r = 0; r < 2; ++r) {
            float scale;
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(scale) : "f"(sum[16 + 2 * r]));
            uint32_t v[4];
            UNROLL for (int j = 0; j < 4; ++j)
                v[j] = narrow(sum[4 * j + 2 * r] * scale, sum[4 * j + 2 * r + 1] * scale);
            if (Tokens::token(r) < TOKENS) store(r, gather(v));
        }
    }
};

constexpr int ATTENTION_GROUPS = C <= 96 ? 4 : C <= 384 ? 3 : 2, PARTS = FUSED ? 1 : 2;  // slots for a head's weights
[[maybe_unused]] constexpr bool TURNS = C > 96;
constexpr int PARKED = C > 320 && ATTENTION_GROUPS == 3 ? 64 : 0;  // channels in shared memory, for lack of registers
constexpr int PART_BYTES = 96 * C * 2 / PARTS, GROUP_BYTES = HEAD_BYTES + 128 * PARKED;
constexpr int ATTENTION_EXTRA = ATTENTION_GROUPS * GROUP_BYTES + 3 * C * 8;
constexpr int ATTENTION_SLOTS =
    std::min(C <= 128 ? HEADS : FUSED ? 4 : 5, (SHARED_LIMIT - ATTENTION_EXTRA - 512) / PART_BYTES);
constexpr bool HEADS_RESIDENT = ATTENTION_SLOTS == HEADS * PARTS;  // the weights are loaded once
using AttentionRing = Ring<ATTENTION_SLOTS, PART_BYTES>;

// A step is one head in GROUPS windows, and a block takes `share` steps in a row.
template <int GROUPS> __global__ void __launch_bounds__(128 * GROUPS + 128, 1) attention(const Block p, int share) {
    extern __shared__ __align__(1024) char memory[];
    AttentionRing ring(memory, 4 * GROUPS);
    float4* shifts = (float4*)(memory + AttentionRing::SIZE + GROUPS * GROUP_BYTES);
    const int warp = warp_index(), group = warp / 4;
    const int begin = blockIdx.x * share, end = min(begin + share, (p.windows + GROUPS - 1) / GROUPS * HEADS);
    write_ones(memory + AttentionRing::SIZE, GROUPS);
    await_previous_kernel();
    for (int i = threadIdx.x; i < 3 * C / 2; i += blockDim.x) shifts[i] = p.shifts[QKV][i];
    __syncthreads();
    if (group == GROUPS) {
        give_registers<GROUPS>();
        if (threadIdx.x != 128 * GROUPS) return;
        #pragma unroll 1
        for (int part = begin * PARTS; part < (HEADS_RESIDENT ? begin + HEADS : end) * PARTS; ++part)
            ring.send(p.packed[QKV] + part % (HEADS * PARTS) * (PART_BYTES / 16));
    } else {
        take_registers<GROUPS>();
        const uint32_t buffer = ring.base + AttentionRing::SIZE + group * HEAD_BYTES;
        const uint32_t parking = ring.base + AttentionRing::SIZE + GROUPS * HEAD_BYTES + group * 128 * PARKED;
        int window = begin / HEADS * GROUPS + group, head = begin % HEADS;
        Tokens tokens(p, window);
        uint32_t a[2][C / 8];
        UNROLL for (int r = 0; r < 2; ++r) load_pixel(a[r], p.x, tokens.pixels[r]);
        if (TURNS && group == GROUPS - 1) pass_turn<GROUPS>(group);
        auto pin_operand = [&] {
            UNROLL for (int i = PARKED / 4; i < C / 4; ++i) asm volatile("" : "+r"(a[i % 2][i / 2])::"memory");
        };
        #pragma unroll 1
        for (int step = begin; step < end; ++step) {
            if (step == begin || head == 0) {
                standardise(a, p.eps);
                UNROLL for (int i = 0; i < PARKED / 4; ++i)
                    asm volatile("st.shared.b32 [%0], %1;"
                                 ::"r"(parking + threadIdx.x % 4 * 4 + 16 * Tokens::token(i % 2) + i / 2 * 1024),
                                   "r"(a[i % 2][i / 2]) : "memory");
                if (PARKED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                if (PARKED) sync_group(group);
            }
            float d[48];
            int slots[PARTS];
            start_from(d, shifts + 48 * head);
            pin(d), pin_operand();
            UNROLL for (int i = 0; i < PARTS; ++i) slots[i] = ring.next_full(HEADS_RESIDENT);
            if (TURNS) await_turn(group);
            mma_begin();
            UNROLL for (int k = 0; k < C / 16; ++k) {
                const uint64_t b = descriptor<96>(ring.address(slots[k / (C / 16 / PARTS)]), k % (C / 16 / PARTS));
                if (16 * k < PARKED) mma(d, descriptor<64>(parking, k), b);
                else mma(d, a[0][2 * k], a[1][2 * k], a[0][2 * k + 1], a[1][2 * k + 1], b);
            }
            mma_commit();
            if (TURNS) pass_turn<GROUPS>(group);
            mma_wait<0>();
            pin(d), pin_operand();
            UNROLL for (int i = 0; i < PARTS; ++i) if (!HEADS_RESIDENT) ring.release(slots[i]);
            Head state(d, 0, p.score_bias + tokens.bias + head * (BIAS_PIECES * 128), buffer, group);
            const int pixels[2] = {tokens.pixels[0], tokens.pixels[1]}, column = 32 * head + threadIdx.x % 4 * 8;
            const bool exists = window < p.windows;
            auto advance = [&] {
                UNROLL for (int i = 0; i < PARKED / 4; ++i) a[i % 2][i / 2] = 0;  // or they would stay live
                if (++head < HEADS || step + 1 == end) return;
                head = 0, window += GROUPS, tokens = Tokens(p, window);
                UNROLL for (int r = 0; r < 2; ++r) load_pixel(a[r], p.x, tokens.pixels[r]);
            };
            if (!PARKED) advance();  // the next window arrives during the last head's softmax
            state.attend(buffer, [&](int r, uint4 piece) {
                if (exists) *(uint4*)(p.attended + (int64_t)pixels[r] * C + column) = piece;
            });
            if (PARKED) advance();
        }
        if (TURNS && group == 0) await_turn(group);  // nothing is left pending on the barrier
    }
}

// ---------------------------------------------------------------- projection, norm and MLP in registers

constexpr int MLP_GROUPS = C <= 96 || (!FUSED && C <= 384) ? 3 : 2;
constexpr int CHUNKS = HIDDEN / CHUNK, CHUNK_BYTES = CHUNK * C * 2, SHIFT_BYTES = 6 * C * 8;
constexpr int OUT_STEP = C % 64 == 0 ? 64 : C % 48 == 0 ? 48 : 32, OUT_SLOTS = C / OUT_STEP;
constexpr int MLP_SLOTS = std::min({(SHARED_LIMIT - SHIFT_BYTES - 512) / CHUNK_BYTES, OUT_SLOTS + 2 * CHUNKS, 16});
[[maybe_unused]] constexpr bool RESIDENT = FUSED && MLP_SLOTS == OUT_SLOTS + 2 * CHUNKS;
using MlpRing = Ring<MLP_SLOTS, CHUNK_BYTES>;

// Warpgroups take 64 pixels each and share only the stream of weights, so one's GELU hides behind another's products.
// Few pixels split the chunks over blockIdx.y, and each of those blocks repeats the projection.
template <int GROUPS> __global__ void __launch_bounds__(128 * GROUPS + 128, 1) mlp(const Block p, int groups) {
    extern __shared__ __align__(1024) char memory[];
    MlpRing ring(memory, 4 * groups);
    float4 *out_shifts = (float4*)(memory + MlpRing::SIZE), *shifts = out_shifts + C / 2;
    const int warp = warp_index(), rows = FUSED ? 64 * groups : 64 * GROUPS,
              last_tile = (p.pixels - 1) / rows - blockIdx.x;
    const int begin = FUSED ? 0 : CHUNKS * blockIdx.y / gridDim.y,
              end = FUSED ? CHUNKS : CHUNKS * (blockIdx.y + 1) / gridDim.y;
    await_previous_kernel();
    for (int i = threadIdx.x; i < 3 * C; i += blockDim.x) out_shifts[i] = p.shifts[OUT][i];
    __syncthreads();
    if (warp >= 4 * GROUPS) {
        give_registers<GROUPS>();
        if (threadIdx.x != 128 * GROUPS) return;
        for (int tile = last_tile; tile >= 0; tile -= gridDim.x) {
            #pragma unroll 1
            for (int i = 0; i < OUT_SLOTS; ++i) ring.send(p.packed[OUT] + i * (OUT_STEP * C / 8), OUT_STEP * C * 2);
            #pragma unroll 1
            for (int chunk = begin; chunk < end; ++chunk) {
                ring.send(p.packed[UP] + chunk * (CHUNK_BYTES / 16));
                if (FUSED) ring.send(p.packed[DOWN] + chunk * (CHUNK_BYTES / 16));
            }
            if (RESIDENT) break;
        }
    } else {
        take_registers<GROUPS>();
        if (warp >= 4 * groups) return;
        const int group = warp / 4;
        uint32_t a[2][C / 8];
        float h[CHUNK / 2];
        auto first_row = [&](int tile) { return tile * rows + 16 * warp + threadIdx.x % 32 / 4; };
        auto fetch = [&](const bf16* from, int tile) {
            UNROLL for (int r = 0; r < 2; ++r) load_pixel(a[r], from, min(first_row(tile) + 8 * r, p.pixels - 1u));
        };
        auto announce = [&](const bf16* from, int tile) {
            const int row = tile * rows + 16 * warp;
            if (threadIdx.x % 32 == 0 && tile >= 0 && row + 16 <= p.pixels) prefetch(from + (int64_t)row * C, 32 * C);
        };
        if constexpr (FUSED) {
            uint32_t g[2][CHUNK / 8], x[2][C / 8];
            fetch(p.attended, last_tile);
            load_residual(x, p.x, first_row(last_tile), p.pixels);
            for (int tile = last_tile; tile >= 0; tile -= gridDim.x) {
                const int next = tile - gridDim.x;
                announce(p.attended, next), announce(p.x, next);
                float sum[C / 2];
                int slots[OUT_SLOTS];
                start_from(sum, out_shifts);
                add_residual(sum, x);
                pin(sum), pin(a[0]), pin(a[1]);
                UNROLL for (int i = 0; i < OUT_SLOTS; ++i) slots[i] = ring.next_full(RESIDENT);
                mma_begin();
                UNROLL for (int i = 0; i < OUT_SLOTS; ++i)
                    multiply<C, OUT_STEP>(sum, a, ring.address(slots[i]), i * OUT_STEP);
                mma_commit();
                mma_wait<0>();
                pin(sum), pin(a[0]), pin(a[1]);
                UNROLL for (int i = 0; i < OUT_SLOTS; ++i) if (!RESIDENT) ring.release(slots[i]);
                to_operand(a, sum);
                standardise(a, p.eps);
                pin(a[0]), pin(a[1]);
                UNROLL for (int j = 0; j < C / 8; ++j) {
                    const float2 bias = *(const float2*)(shifts + HIDDEN / 2 + 4 * j + threadIdx.x % 4);
                    UNROLL for (int i = 0; i < 4; ++i) sum[4 * j + i] += i % 2 ? bias.y : bias.x;
                }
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
                step(0, false, true);
                #pragma unroll 1
                for (int chunk = 1; chunk < CHUNKS; ++chunk) step(chunk, true, true);
                fetch(p.attended, next < 0 ? tile : next);
                load_residual(x, p.x, first_row(next < 0 ? tile : next), p.pixels);
                step(CHUNKS, true, false);
                store_result(sum, p.y, first_row(tile), p.pixels);
            }
        } else {
            auto product = [&](const float4* shift, auto meanwhile) {
                start_from(h, shift);
                pin(h);
                const int slot = ring.next_full();
                await_turn(group);
                mma_begin();
                multiply<CHUNK, C>(h, a, ring.address(slot));
                mma_commit();
                pass_turn<GROUPS>(group);
                meanwhile();
                mma_wait<0>();
                ring.release(slot);
                pin(h);
            };
            if (group == GROUPS - 1) pass_turn<GROUPS>(group);
            for (int tile = last_tile; tile >= 0; tile -= gridDim.x) {
                const int row = first_row(tile);
                fetch(p.attended, tile);
                announce(p.x, tile), announce(p.attended, tile - gridDim.x);
                pin(a[0]), pin(a[1]);
                #pragma unroll 1
                for (int column = 0; column < C; column += CHUNK) {
                    uint32_t x[2][CHUNK / 8];
                    product(out_shifts + column / 2, [&] { load_residual(x, p.x + column, row, p.pixels); });
                    add_residual(h, x);
                    store_result(h, p.middle + column, row, p.pixels);
                }
                fetch(p.middle, tile);  // each thread reads back what it wrote itself
                standardise(a, p.eps);
                pin(a[0]), pin(a[1]);
                #pragma unroll 1
                for (int chunk = begin; chunk < end; ++chunk) {
                    product(shifts + chunk * (CHUNK / 2), [] {});
                    store_hidden(h, p.hidden, row, chunk * CHUNK);
                }
            }
            if (group == 0) await_turn(group);
        }
    }
}

// ---------------------------------------------------------------- the same in separate steps, for wide blocks

// Sixteen lanes take a row of the tiled input of layer L: a window's token for QKV, and otherwise a pixel.
template <Layer L> __global__ void __launch_bounds__(128) norm(const Block p) {
    const int row = blockIdx.x * 8 + threadIdx.x / 16, lane = threadIdx.x % 16;
    const int64_t pixel = L == QKV ? pixel_of(p, row / 64, row % 64) : min(row, p.pixels - 1);
    auto mean_of = [](float v) {
        UNROLL for (int i = 1; i < 16; i *= 2) v += __shfl_xor_sync(~0u, v, i);
        return v * (1.f / C);
    };
    uint32_t v[C / 32];
    await_previous_kernel();
    UNROLL for (int i = 0; i < C / 128; ++i)
        load(v + 4 * i, (L == QKV ? p.x : p.middle) + pixel * C + 128 * i + 8 * lane);
    float sum = 0, squares = 0;
    UNROLL for (int i = 0; i < C / 32; ++i) sum += low(v[i]) + high(v[i]);
    const float mean = mean_of(sum);
    UNROLL for (int i = 0; i < C / 32; ++i) {
        const float a = low(v[i]) - mean, b = high(v[i]) - mean;
        squares += a * a + b * b;
    }
    const float scale = rsqrtf(mean_of(squares) + p.eps);
    UNROLL for (int i = 0; i < C / 32; ++i) v[i] = narrow((low(v[i]) - mean) * scale, (high(v[i]) - mean) * scale);
    UNROLL for (int i = 0; i < C / 128; ++i) p.normalised[tiled<64, C>(row, 16 * i + lane)] = gather(v + 4 * i);
}

constexpr int GEMM_ROWS = 192;
template <Layer L> constexpr int GEMM_SLOT = (GEMM_ROWS + TILE_OF<L>) * 128;
template <Layer L> constexpr int GEMM_EXTRA = L == QKV ? 3 * HEAD_BYTES : 0;
template <Layer L> using GemmRing = Ring<(SHARED_LIMIT - 512 - GEMM_EXTRA<L>) / GEMM_SLOT<L>, GEMM_SLOT<L>>;
template <Layer L> __host__ DEVICE int rows_of(const Block& p) { return L == QKV ? 64 * p.windows : p.pixels; }

// A product of tiled matrices, in tiles of 64 x N for each of `groups` warpgroups. QKV ends in the attention of two
// heads, UP in GELU, and the others in the residual.
template <Layer L> __global__ void __launch_bounds__(512, 1) gemm(const Block p, int groups) {
    constexpr int K = INPUTS<L>, N = TILE_OF<L>, ACROSS = OUTPUTS<L> / N;
    extern __shared__ __align__(1024) char memory[];
    GemmRing<L> ring(memory, 4 * groups);
    const int warp = warp_index(), rows = 64 * groups, tiles = (rows_of<L>(p) + rows - 1) / rows * ACROSS;
    if (L == QKV) write_ones(memory + GemmRing<L>::SIZE, 3);
    __syncthreads();
    await_previous_kernel();
    if (warp >= 12) {
        give_registers<3>();
        if (threadIdx.x != 384) return;
        const uint4* input = L == DOWN ? p.hidden : L == OUT ? (const uint4*)p.attended : p.normalised;
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const uint4* a = input + tiled<64, K>(tile / ACROSS * rows, 0);
            const uint4* b = p.packed[L] + tiled<N, K>(tile % ACROSS * N, 0);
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
        const int group = warp / 4;
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const int row = tile / ACROSS * rows + 16 * warp + threadIdx.x % 32 / 4, column = tile % ACROSS * N;
            float sum[N / 2];
            start_from(sum, p.shifts[L] + column / 2);
            uint32_t x[2][N / 8];
            if (L == OUT || L == DOWN) load_residual(x, (L == OUT ? p.x : p.middle) + column, row, p.pixels);
            pin(sum);
            #pragma unroll 1
            for (int k = 0; k < K / 64; ++k) {
                const int slot = ring.next_full();
                const uint32_t a = ring.address(slot) + group * 8192, b = ring.address(slot) + 128 * GEMM_ROWS;
                mma_begin();
                UNROLL for (int i = 0; i < 4; ++i) mma(sum, descriptor<64>(a, i), descriptor<N>(b, i));
                mma_commit();
                mma_wait<0>();
                ring.release(slot);
            }
            pin(sum);
            if constexpr (L == QKV) {
                const uint32_t buffer = ring.base + GemmRing<L>::SIZE + group * HEAD_BYTES;
                const Tokens tokens(p, row / 64);
                UNROLL for (int i = 0; i < 2; ++i) {
                    const int head = column / 96 + i;
                    Head state(sum, 48 * i, p.score_bias + tokens.bias + head * (BIAS_PIECES * 128), buffer, group);
                    state.attend(buffer, [&](int r, uint4 piece) {
                        if (row / 64 < p.windows)
                            ((uint4*)p.attended)[tiled<64, C>(tokens.pixels[r], 4 * head + threadIdx.x % 4)] = piece;
                    });
                }
            } else if constexpr (L == UP) {
                store_hidden(sum, p.hidden, row, column);
            } else {
                add_residual(sum, x);
                store_result(sum, (L == OUT ? p.middle : p.y) + column, row, p.pixels);
            }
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

template <Layer L> static void start_gemm(const Block& p, int processors, cudaStream_t stream) {
    const int rows = rows_of<L>(p), across = OUTPUTS<L> / TILE_OF<L>;
    const int groups = choose_groups(3, rows, across, processors);
    const int blocks = std::min(ceil_div(rows, 64 * groups) * across, processors);
    start(gemm<L>, blocks, 512, GemmRing<L>::SIZE + GEMM_EXTRA<L>, stream, p, groups);
}

// A template, so that only the kernels for this width are built.
template <int WIDTH> static void run(const Block& p, int processors, cudaStream_t stream) {
    if constexpr (WIDTH > 512) {
        start(norm<QKV>, 8 * p.windows, 128, 0, stream, p);
        start_gemm<QKV>(p, processors, stream);
        start_gemm<OUT>(p, processors, stream);
        start(norm<UP>, ceil_div(p.pixels, 8), 128, 0, stream, p);
        start_gemm<UP>(p, processors, stream);
    } else {
        const int steps = ceil_div(p.windows, ATTENTION_GROUPS) * HEADS, unit = HEADS_RESIDENT ? HEADS : 1;
        const int share = ceil_div(steps, processors * unit) * unit;
        start(attention<ATTENTION_GROUPS>, ceil_div(steps, share), 128 * ATTENTION_GROUPS + 128,
              AttentionRing::SIZE + ATTENTION_EXTRA, stream, p, share);
        const int groups = FUSED ? choose_groups(MLP_GROUPS, p.pixels, 1, processors) : MLP_GROUPS;
        const int blocks = std::min(ceil_div(p.pixels, 64 * groups), processors);
        const dim3 grid(blocks, FUSED ? 1 : std::min(processors / blocks, CHUNKS));
        start(mlp<MLP_GROUPS>, grid, 128 * MLP_GROUPS + 128, MlpRing::SIZE + SHIFT_BYTES, stream, p, groups);
    }
    if constexpr (WIDTH > 192) start_gemm<DOWN>(p, processors, stream);
}

// Deals out the scratch memory, and returns how many bytes that takes. Tiled activations are padded to whole tiles.
static int64_t lay_out(Pair& pair, uint4* scratch) {
    int64_t used = 0;
    auto take = [&](int64_t pieces) { return scratch + std::exchange(used, used + (pieces + 7) / 8 * 8); };
    auto rows = [&](int count, int columns) { return take(ceil_div(count, 384) * int64_t(48) * columns); };
    Block& first = pair.blocks[0];
    uint4 *attended = rows(first.pixels, C), *middle = rows(first.pixels, FUSED ? 0 : C);
    uint4 *hidden = rows(first.pixels, FUSED ? 0 : HIDDEN), *normalised = rows(64 * first.windows, WIDE ? C : 0);
    for (Block& p : pair.blocks) {
        p.attended = (bf16*)attended, p.middle = (bf16*)middle, p.hidden = hidden, p.normalised = normalised;
        const int outputs[] = {3 * C, C, HIDDEN, C};
        for (int i = 0; i < 4; ++i) p.packed[i] = take((i == DOWN ? HIDDEN : outputs[i]) * C / 8);
        for (int i = 0; i < 4; ++i) p.shifts[i] = (float4*)take(outputs[i] / 2);
        p.score_bias = take(128 * int64_t(score_bias_tasks(p)));
    }
    return 16 * used;
}

// `t` has x, the mask, the result and the scratch memory, then 14 tensors for each block.
static Pair describe(bf16** t, int batch, int height, int width, int roll, float eps) {
    Pair pair;
    for (int i = 0; i < 2; ++i) {
        bf16** w = t + 4 + 14 * i;
        Block& p = pair.blocks[i] = {{{w[0], w[1]}, {w[2], w[3]}},
                                     {{w[4], w[5]}, {w[6], w[7]}, {w[8], w[9]}, {w[10], w[11]}},
                                     w[12], i ? t[1] : nullptr, t[2 * i], (const int64_t*)w[13]};
        p.y = t[2], p.batch = batch, p.height = height, p.width = width, p.roll = i * roll, p.eps = eps;
        p.pixels = batch * height * width, p.windows = p.pixels / TOKENS;
    }
    return pair;
}

extern "C" int64_t scratch_bytes(bf16** t, int batch, int height, int width) {
    Pair pair = describe(t, batch, height, width, 0, 0);
    return lay_out(pair, nullptr);
}

extern "C" int launch(bf16** t, int batch, int height, int width, int roll, float eps, int processors,
                      cudaStream_t stream) {
    Pair pair = describe(t, batch, height, width, roll, eps);
    lay_out(pair, (uint4*)t[3]);
    start(prepare, dim3(PACK_BLOCKS + score_bias_tasks(pair.blocks[1]), 2), 128, 0, stream, pair);
    for (const Block& p : pair.blocks) run<C>(p, processors, stream);
    return cudaGetLastError();
}
"""

HEADER = """
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cuda_runtime.h>
#include <utility>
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
template <int ADD = 1>
DEVICE void mma(float (&d)[{n}], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b) {{
    asm volatile("{opcode} {{{sums}}}, {{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, %{n + 5}, 1, 1, 0;"
                 : {outputs} : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "n"(ADD));
}}
DEVICE void mma(float (&d)[{n}], uint64_t a, uint64_t b) {{
    asm volatile("{opcode} {{{sums}}}, %{n}, %{n + 1}, 1, 1, 1, 0, 0;" : {outputs} : "l"(a), "l"(b));
}}
"""


def source(channels, window):
    up, down = (max(n for n in range(32, 193, 32) if total % n == 0) for total in (4 * channels, channels))
    constants = f"constexpr int C = {channels}, WINDOW = {window}, UP_TILE = {up}, DOWN_TILE = {down};\n"
    widths = {40, 64, 96, 192, up, down, (window * window + 7) // 8 * 8}
    return HEADER + constants + "".join(map(mma_source, sorted(widths))) + SOURCE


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
def library(channels, window):
    built = build(source(channels, window))
    integer, pointer = ctypes.c_int, ctypes.c_void_p
    built.scratch_bytes.argtypes, built.scratch_bytes.restype = [pointer, *[integer] * 3], ctypes.c_int64
    built.launch.argtypes = [pointer, *[integer] * 4, ctypes.c_float, integer, pointer]
    return built


def dense(tensor, dtype=torch.bfloat16):
    """The tensor as the kernels read it: without gaps, and aligned to 16 bytes."""
    if tensor.dtype != dtype:
        raise TypeError(f"These kernels take {dtype}, not {tensor.dtype}")
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class Block(nn.Module):
    def __init__(self, channels, window, eps):
        super().__init__()
        self.norm, self.mlp_norm = nn.LayerNorm(channels, eps=eps), nn.LayerNorm(channels, eps=eps)
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.up, self.down = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        self.table = nn.Parameter(torch.randn((2 * window - 1) ** 2, channels // 32))

    def tensors(self, index):
        layers = (self.norm, self.mlp_norm, self.qkv, self.out, self.up, self.down)
        weights = [dense(tensor) for layer in layers for tensor in (layer.weight, layer.bias)]
        return [*weights, dense(self.table), dense(index, torch.int64)]


class ModelNew(nn.Module):
    def __init__(self, channels, window, shift, eps):
        super().__init__()
        if channels % (32 if channels <= 192 else 64 if channels <= 512 else 128):
            raise ValueError(f"channels must be a multiple of 32, of 64 above 192 and of 128 above 512, not {channels}")
        if not 0 <= shift < window <= 8:
            raise ValueError(f"window must be at most 8 and above shift, not {window} with a shift of {shift}")
        self.window, self.shift = window, shift
        self.first, self.second = Block(channels, window, eps), Block(channels, window, eps)

    def forward(self, x, first_index, second_index, mask=None):
        x, mask = dense(x), None if mask is None else dense(mask)
        *sizes, channels = x.shape
        kernels, out = library(channels, self.window), torch.empty_like(x)
        tensors = [x, mask, out, None, *self.first.tensors(first_index), *self.second.tensors(second_index)]
        pointers = (ctypes.c_void_p * len(tensors))(*(None if each is None else each.data_ptr() for each in tensors))
        scratch = x.new_empty(kernels.scratch_bytes(pointers, *sizes), dtype=torch.uint8)
        pointers[3] = scratch.data_ptr()
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        with torch.cuda.device(x.device):
            stream = torch.cuda.current_stream().cuda_stream
            if error := kernels.launch(pointers, *sizes, self.shift, self.first.norm.eps, processors, stream):
                raise RuntimeError(f"CUDA error {error}")
        return out
