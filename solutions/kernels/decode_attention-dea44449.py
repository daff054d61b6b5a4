"""Three launches: the norm, projections, rotation and cache update; attention; the output projection and residual.

Decoding is bound by reading the weights, so the aim is that memory never rests. A block copies one tile of 16 rows
into shared memory and registers, and only then waits for the kernel before it (programmatic dependent launch). So the
next kernels' tiles arrive while this one's sums are finished. Long rows are split over a cluster. The sequences are the
8 columns of a tensor core product, which also gives the norm's sum of squares; its factor is applied to the results.
Attention reads only those entries of the cache that the mask lets through.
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
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <stdint.h>

using bf16 = __nv_bfloat16;
#define DEVICE __device__ __forceinline__

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int clamped(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

DEVICE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE uint32_t shared_address(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }

DEVICE void barrier_init(uint32_t barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
}
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void barrier_expect(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_wait(uint32_t barrier, int parity) {
    for (uint32_t done = 0; !done;) {
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done)
                     : "r"(barrier), "r"(parity)
                     : "memory");
    }
}

DEVICE void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// 32 terms of a sum, whose order is free: a lane holds 8 neighbours from two rows of A, and from one column of B.
DEVICE void mma32(float (&c)[4], uint4 top, uint4 bottom, uint4 b) {
    mma(c, top.x, bottom.x, top.y, bottom.y, b.x, b.y);
    mma(c, top.z, bottom.z, top.w, bottom.w, b.z, b.w);
}

int count_of_sms() {
    int device = 0, count = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
    return count;
}

// The kernel may start while the one before it runs. All ask for the same carve-out, so that they can share an SM.
template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), dim3 grid, int threads, unsigned cluster, int bytes,
                   cudaStream_t stream, Arguments... arguments) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {cluster, 1, 1};
    cudaLaunchConfig_t config = {grid, dim3(threads), (size_t)bytes, stream, attributes, cluster > 1 ? 2u : 1u};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// A job has the length K of its matrix's rows, says which 16 rows make a tile, and finishes rows r and r + 8 together.
// A block takes up to SPAN of their columns. If the job HOLDS, a quarter of those wait in registers.
template <class Job>
struct Plan {
    static constexpr int UNITS = Job::K / 32, PARTS = clamped(ceil_div(Job::K, Job::SPAN), 1, 8);
    static constexpr int SHARE = ceil_div(UNITS, PARTS), WARPS = clamped(ceil_div(SHARE, 8), 2, 8);
    static constexpr int HELD = Job::HOLDS ? SHARE / 4 / WARPS : 0, STAGED = SHARE - WARPS * HELD;
    static constexpr int PITCH = (STAGED | 1) * 64,
                         INPUT_PITCH = (SHARE | 1) * 64;  // odd, so that two rows cover all banks
    static constexpr int BYTES = 16 * PITCH + Job::NORMS * SHARE * 64;
    static constexpr int BYTES_A_ROW = INPUT_PITCH + (WARPS + PARTS - 1) * 128;
    static_assert(Job::K % 32 == 0, "widths must be multiples of 32");
};

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void copy_once(char* to, const bf16* from, int bytes, uint32_t barrier, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
        : "memory");
}
DEVICE uint4 load_once(const bf16* from, uint64_t policy) {
    uint4 x;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(from), "l"(policy)
                 : "memory");
    return x;
}

// x * scale as a rounded product, and what the rounding lost.
DEVICE void scale_exactly(uint32_t x, uint32_t scale, uint32_t& product, uint32_t& rest) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(x), "r"(scale));
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(rest) : "r"(x), "r"(scale), "r"(product ^ 0x80008000u));
}

// Into another block's shared memory, counted by its barrier. A cluster barrier would cost a fence over the whole GPU.
DEVICE void send(float4 x, float4* to, uint32_t barrier, int rank) {
    asm volatile(
        "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier];}" ::"r"(
            shared_address(to)),
        "r"(barrier), "r"(rank), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
        : "memory");
}

DEVICE void add_to(float4& sum, float4 term) { sum.x += term.x, sum.y += term.y, sum.z += term.z; }

// `wave` is the number of blocks that fit on the GPU at once.
template <class Job>
__global__ void __launch_bounds__(Plan<Job>::WARPS * 32, (Job::HOLDS ? 32 : 48) / Plan<Job>::WARPS)
    project(Job job, const bf16* x, int rows, int wave) {
    using P = Plan<Job>;
    extern __shared__ __align__(128) char tile[];
    __shared__ uint64_t barriers[5];  // one for each quarter of the tile's rows, and one for the cluster's sums
    char *scales = tile + 16 * P::PITCH, *inputs = tile + P::BYTES;
    float4* partial = (float4*)(inputs + rows * P::INPUT_PITCH);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int number = blockIdx.x / P::PARTS, part = blockIdx.x % P::PARTS;
    const int first = part * P::SHARE * 32;
    const int units = P::UNITS % P::PARTS ? min(P::SHARE, P::UNITS - part * P::SHARE) : P::SHARE;
    const int staged = units - P::WARPS * P::HELD, held = staged + warp * P::HELD;
    const uint32_t barrier = shared_address(barriers), received = barrier + 32;
    uint64_t once;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));

    if (!Job::FEEDS_ATTENTION) start_next_kernel();
    if (threadIdx.x == 0) {
        for (int i = 0; i < 5; i++) barrier_init(barrier + 8 * i);
        publish_barriers();
        for (int i = 0; i < 4; i++) barrier_expect(barrier + 8 * i, (4 * staged + (i == 0) * Job::NORMS * units) * 64);
        if (P::PARTS > 1 && part == 0) barrier_expect(received, (P::PARTS - 1) * rows * 128);
        if constexpr (Job::NORMS)
            asm volatile(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                    shared_address(scales)),
                "l"(job.scale + first), "r"(units * 64), "r"(barrier)
                : "memory");
    }
    __syncthreads();
    if (P::PARTS > 1) cluster_arrive();
    uint4 top[P::HELD + 1], bottom[P::HELD + 1];
    const bf16 *upper = job.row(number, g) + first + held * 32 + t * 8,
               *lower = job.row(number, g + 8) + first + held * 32 + t * 8;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        if (const int r = 4 * quarter + threadIdx.x; threadIdx.x < 4)
            copy_once(tile + r * P::PITCH, job.row(number, r) + first, staged * 64, barrier + 8 * quarter, once);
        __syncwarp();
#pragma unroll
        for (int step = quarter * P::HELD / 4; step < (quarter + 1) * P::HELD / 4; step++)
            top[step] = load_once(upper + step * 32, once), bottom[step] = load_once(lower + step * 32, once);
        if (quarter < 3 && Job::pauses_after(quarter, blockIdx.x < wave)) barrier_wait(barrier + 8 * quarter, 0);
    }
    if (P::PARTS > 1) cluster_wait();
    wait_for_previous_kernel();
    if (Job::FEEDS_ATTENTION) start_next_kernel();  // only now, so that it can trust all but this kernel's results

    for (int i = threadIdx.x; i < rows * units * 4; i += P::WARPS * 32) {
        const int row = i / (units * 4), piece = i % (units * 4);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                         shared_address(inputs + row * P::INPUT_PITCH + piece * 16)),
                     "l"(x + row * Job::K + first + piece * 8)
                     : "memory");
    }
    const int r = threadIdx.x % 8, sequence = threadIdx.x / 8;
    const bool finishes = sequence < rows;
    typename Job::Extra extra = {};
    if (finishes && part == 0) extra = job.fetch(number, r, sequence);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    for (int quarter = 0; quarter < 4; quarter++) barrier_wait(barrier + 8 * quarter, 0);

    float sums[4] = {}, rests[4] = {}, squares[4] = {};
    const char* own = inputs + min(g, rows - 1) * P::INPUT_PITCH + t * 16;
    const auto multiply = [&](int unit, uint4 top, uint4 bottom) {
        const uint4 raw = *(const uint4*)(own + unit * 64);
        uint4 input = raw;
        if constexpr (Job::NORMS) {
            mma32(squares, raw, uint4{}, raw);
            const uint4 scale = *(const uint4*)(scales + unit * 64 + t * 16);
            uint4 rest;
            scale_exactly(raw.x, scale.x, input.x, rest.x);
            scale_exactly(raw.y, scale.y, input.y, rest.y);
            scale_exactly(raw.z, scale.z, input.z, rest.z);
            scale_exactly(raw.w, scale.w, input.w, rest.w);
            if (Job::FEEDS_ATTENTION) mma32(rests, top, bottom, rest);  // a softmax magnifies errors
        }
        mma32(sums, top, bottom, input);
    };
#pragma unroll
    for (int step = 0; step < P::HELD; step++) multiply(held + step, top[step], bottom[step]);
#pragma unroll
    for (int step = 0; step < ceil_div(P::STAGED, P::WARPS); step++) {
        const int unit = warp + step * P::WARPS;
        if (P::UNITS % (P::PARTS * P::WARPS) && unit >= staged) break;
        const char* column = tile + unit * 64 + t * 16;
        multiply(unit, *(const uint4*)(column + g * P::PITCH), *(const uint4*)(column + (g + 8) * P::PITCH));
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float square = __shfl_sync(~0u, squares[i], 9 * t + 4 * i);  // from the diagonal
        if (2 * t + i < rows)
            partial[(warp * rows + 2 * t + i) * 8 + g] = {sums[i] + rests[i], sums[i + 2] + rests[i + 2], square, 0};
    }
    __syncthreads();
    if (!finishes) return;
    float4 total = {};
    for (int each = 0; each < P::WARPS; each++) add_to(total, partial[each * rows * 8 + threadIdx.x]);
    if constexpr (P::PARTS > 1) {
        float4* inbox = partial + P::WARPS * rows * 8 + threadIdx.x;
        if (part) return send(total, inbox + (part - 1) * rows * 8, received, 0);
        barrier_wait(received, 0);
        for (int each = 0; each < P::PARTS - 1; each++) add_to(total, inbox[each * rows * 8]);
    }
    const float factor = Job::NORMS ? rsqrtf(total.z / Job::K + EPS) : 1.f;
    job.finish(number, r, sequence, total.x * factor, total.y * factor, extra);
}

template <class Job>
cudaError_t run(Job job, const bf16* x, int rows, cudaStream_t stream) {
    using P = Plan<Job>;
    const int bytes = P::BYTES + rows * P::BYTES_A_ROW;
    const int wave = count_of_sms() * clamped(228 * 1024 / (bytes + 1280), 1, 48 / P::WARPS);
    return launch(project<Job>, Job::TILES * P::PARTS, P::WARPS * 32, P::PARTS, bytes, stream, job, x, rows, wave);
}

template <int LENGTH, int COLUMNS>
struct AddToResidual {
    static constexpr int K = LENGTH, TILES = WIDTH / 16, NORMS = 0, FEEDS_ATTENTION = 0;
    static constexpr int SPAN = COLUMNS, HOLDS = 1;
    static DEVICE bool pauses_after(int, bool) { return false; }
    struct Extra {
        bf16 top, bottom;
    };
    const bf16 *weight, *residual;
    bf16* out;

    DEVICE const bf16* row(int tile, int r) const { return weight + (size_t)(tile * 16 + r) * K; }
    DEVICE Extra fetch(int tile, int r, int sequence) const {
        const bf16* at = residual + sequence * WIDTH + tile * 16 + r;
        return {at[0], at[8]};
    }
    DEVICE void finish(int tile, int r, int sequence, float top, float bottom, Extra old) const {
        bf16* at = out + sequence * WIDTH + tile * 16 + r;
        at[0] = top + (float)old.top;
        at[8] = bottom + (float)old.bottom;
    }
};

DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Element j of two rows of four, as one register of a B fragment.
DEVICE uint32_t column_of(uint2 first, uint2 second, int j) {
    return __byte_perm(j < 2 ? first.x : first.y, j < 2 ? second.x : second.y, j % 2 ? 0x7632 : 0x5410);
}

DEVICE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}
DEVICE float quad_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

// The softmax's numerator. Subtracting before scaling keeps the largest score's at exactly 1.
DEVICE float weight_of(float score, float largest) {
    float power = (score - (largest == -INFINITY ? 0.f : largest)) * (SCALE * 1.44269504f);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    return power;
}

constexpr int GROUP = HEADS / KV_HEADS, HALF = HEAD_SIZE / 2, BLOCKS = HEAD_SIZE / 32;
static_assert(GROUP <= 8 && HEAD_SIZE % 32 == 0 && HEAD_SIZE <= 128, "unsupported heads");

// A tile is eight pairs of the features that rotate together.
struct QueryKeyValue {
    static constexpr int K = WIDTH, TILES = (HEADS + 2 * KV_HEADS) * HEAD_SIZE / 16, NORMS = 1, FEEDS_ATTENTION = 1;
    static constexpr int SPAN = 2048, HOLDS = 1;
    static DEVICE bool pauses_after(int, bool) { return false; }
    struct Extra {
        bf16 cos[2], sin[2], bias[2];
        int64_t place;
    };
    const bf16 *scale, *query, *key, *value, *query_bias, *key_bias, *value_bias, *cos, *sin;
    const int64_t* filled;
    float* queries;
    bf16 *keys, *values;
    int capacity;

    struct Place {
        int kind, head, feature;
        DEVICE Place(int tile, int r) {
            head = tile / (HALF / 8), feature = tile % (HALF / 8) * 8 + r % 8 + r / 8 * HALF;
            kind = (head >= HEADS) + (head >= HEADS + KV_HEADS);
            head -= kind ? HEADS + (kind - 1) * KV_HEADS : 0;
        }
        DEVICE int row() const { return head * HEAD_SIZE + feature; }
    };

    DEVICE const bf16* row(int tile, int r) const {
        const Place at(tile, r);
        return (at.kind == 0 ? query : at.kind == 1 ? key : value) + (size_t)at.row() * K;
    }
    DEVICE Extra fetch(int tile, int r, int sequence) const {
        const Place at(tile, r);
        Extra extra = {};
        for (int i = 0; i < 2; i++) {
            extra.cos[i] = cos[sequence * HEAD_SIZE + at.feature + i * HALF];
            extra.sin[i] = sin[sequence * HEAD_SIZE + at.feature + i * HALF];
            if (BIAS)
                extra.bias[i] = (at.kind == 0 ? query_bias : at.kind == 1 ? key_bias : value_bias)[at.row() + i * HALF];
        }
        extra.place = *filled;
        return extra;
    }
    DEVICE void finish(int tile, int r, int sequence, float top, float bottom, Extra extra) const {
        const Place at(tile, r);
        const float a = top + (float)extra.bias[0], b = bottom + (float)extra.bias[1];
        top = at.kind == 2 ? a : a * (float)extra.cos[0] - b * (float)extra.sin[0];
        bottom = at.kind == 2 ? b : b * (float)extra.cos[1] + a * (float)extra.sin[1];
        if (at.kind == 0) {
            float* to = queries + sequence * HEADS * HEAD_SIZE + at.row();
            to[0] = top, to[HALF] = bottom;
        } else {
            if ((uint64_t)extra.place >= (uint64_t)capacity) __trap();  // a full cache is an error in PyTorch too
            const size_t entry = (size_t)(sequence * KV_HEADS + at.head) * capacity + extra.place;
            bf16* to = (at.kind == 1 ? keys : values) + entry * HEAD_SIZE + at.feature;
            to[0] = top, to[HALF] = bottom;
        }
    }
};

DEVICE void split_exactly(float low, float high, uint32_t& rounded, uint32_t& rest) {
    rounded = pack(low, high);
    rest = pack(low - __uint_as_float(rounded << 16), high - __uint_as_float(rounded & 0xffff0000u));
}

// A cluster takes one head of the cache, and each warp 32 of its entries at a time, straight into fragments. Rows 0
// to 7 of the products are the group's queries, and rows 8 to 15 what rounding them lost.
template <int CLUSTER>
__global__ void __launch_bounds__(128, BLOCKS > 2 ? 2 : 3)
    attend(const float* queries, const bf16* keys, const bf16* values, const int64_t* filled, const uint8_t* mask,
           bf16* out, int capacity) {
    constexpr int SLOTS = 4 * CLUSTER, SLICE = HEAD_SIZE / CLUSTER;
    __shared__ __align__(16) float inbox[SLOTS][GROUP][SLICE];
    __shared__ float4 statistics[SLOTS][GROUP];
    __shared__ uint64_t barrier;
    const uint32_t received = shared_address(&barrier);
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, rank = blockIdx.x;
    const int slot = threadIdx.x / 32 * CLUSTER + rank, head = blockIdx.z * KV_HEADS + blockIdx.y;
    keys += (size_t)head * capacity * HEAD_SIZE, values += (size_t)head * capacity * HEAD_SIZE;
    mask += blockIdx.z * capacity;

    start_next_kernel();
    if (threadIdx.x == 0)
        barrier_init(received), publish_barriers(), barrier_expect(received, sizeof(inbox) + sizeof(statistics));
    const auto seen_from = [&](int start) { return __ballot_sync(~0u, start + lane < capacity && mask[start + lane]); };
    uint4 key[4][BLOCKS] = {};
    uint2 value[8][BLOCKS] = {};
    const auto load = [&](int start, uint32_t entries) {
#pragma unroll
        for (int c = 0; c < BLOCKS; c++) {
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (const int entry = 8 * j + g; entries >> entry & 1)
                    key[j][c] = *(const uint4*)(keys + (start + entry) * HEAD_SIZE + 32 * c + 8 * t);
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (const int entry = i / 2 * 8 + 2 * t + i % 2; entries >> entry & 1)
                    value[i][c] = *(const uint2*)(values + (start + entry) * HEAD_SIZE + 32 * c + 4 * g);
        }
    };

    // Only the queries and the newest entry have to wait for the projections.
    int start = slot * 32;
    const uint64_t newest = *filled - start;
    uint32_t seen = seen_from(start);
    const uint32_t pending = newest < 32 ? seen & 1u << newest : 0;
    load(start, seen ^ pending);
    for (int entry = start + SLOTS * 32 + lane; entry < capacity; entry += SLOTS * 32)
        if (mask[entry])
            for (int i = 0; i < HEAD_SIZE; i += 64) {
                asm volatile("prefetch.global.L2 [%0];" ::"l"(keys + entry * HEAD_SIZE + i));
                asm volatile("prefetch.global.L2 [%0];" ::"l"(values + entry * HEAD_SIZE + i));
            }
    __syncthreads();
    cluster_arrive(), cluster_wait();
    wait_for_previous_kernel();

    float4 wide[BLOCKS][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; i++)
        if (g < GROUP)
            wide[i / 2][i % 2] = ((const float4*)(queries + (head * GROUP + g) * HEAD_SIZE))[i / 2 * 8 + 2 * t + i % 2];
    if (pending) load(start, pending);
    uint4 query[BLOCKS], rest[BLOCKS];
#pragma unroll
    for (int c = 0; c < BLOCKS; c++) {
        split_exactly(wide[c][0].x, wide[c][0].y, query[c].x, rest[c].x);
        split_exactly(wide[c][0].z, wide[c][0].w, query[c].y, rest[c].y);
        split_exactly(wide[c][1].x, wide[c][1].y, query[c].z, rest[c].z);
        split_exactly(wide[c][1].z, wide[c][1].w, query[c].w, rest[c].w);
    }

    float largest = -INFINITY, total = 0, sums[BLOCKS][4][2] = {};
    for (;; seen = 0) {
        if (!seen) {
            while (!seen && (start += SLOTS * 32) < capacity) seen = seen_from(start);
            if (!seen) break;
            load(start, seen);
        }
        float scores[8], peak = largest;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            float product[4] = {};
#pragma unroll
            for (int c = 0; c < BLOCKS; c++) mma32(product, query[c], rest[c], key[j][c]);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                scores[2 * j + i] = seen >> (8 * j + 2 * t + i) & 1 ? product[i] + product[i + 2] : -INFINITY;
                peak = fmaxf(peak, scores[2 * j + i]);
            }
        }
        peak = quad_max(peak);
        const float fade = weight_of(largest, peak);
        largest = peak, total *= fade;
        uint32_t weights[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float low = weight_of(scores[2 * j], peak), high = weight_of(scores[2 * j + 1], peak);
            total += low + high, weights[j] = pack(low, high);
        }
#pragma unroll
        for (int n = 0; n < 4 * BLOCKS; n++) {
            const int c = n / 4, j = n % 4;
            float sum[4] = {sums[c][j][0] * fade, sums[c][j][1] * fade};
#pragma unroll
            for (int s = 0; s < 2; s++)
                mma(sum, weights[2 * s], 0, weights[2 * s + 1], 0, column_of(value[4 * s][c], value[4 * s + 1][c], j),
                    column_of(value[4 * s + 2][c], value[4 * s + 3][c], j));
            sums[c][j][0] = sum[0], sums[c][j][1] = sum[1];
        }
    }
    total = quad_sum(total);

    // Each block of the cluster collects one slice of the features from every warp.
    if (g < GROUP) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (4 * i < CLUSTER) send({largest, total, 0, 0}, &statistics[slot][g], received, 4 * i + t);
#pragma unroll
            for (int c = 0; c < BLOCKS; c++) {
                const int feature = 32 * c + 8 * t + 4 * i;
                send({sums[c][0][i], sums[c][1][i], sums[c][2][i], sums[c][3][i]},
                     (float4*)&inbox[slot][g][feature % SLICE], received, feature / SLICE);
            }
        }
    }
    barrier_wait(received, 0);
#pragma unroll
    for (int base = 0; base < GROUP * SLICE; base += 32) {
        const int item = base + threadIdx.x / 4, member = min(item / SLICE, GROUP - 1), feature = item % SLICE;
        float peak = -INFINITY, sum = 0, divisor = 0;
#pragma unroll
        for (int i = 0; i < SLOTS / 4; i++) peak = fmaxf(peak, statistics[4 * i + t][member].x);
        peak = quad_max(peak);
#pragma unroll
        for (int i = 0; i < SLOTS / 4; i++) {
            const float4 own = statistics[4 * i + t][member];
            const float weight = weight_of(own.x, peak);
            sum += weight * inbox[4 * i + t][member][feature], divisor += weight * own.y;
        }
        sum = quad_sum(sum), divisor = quad_sum(divisor);
        if (t == 0 && item < GROUP * SLICE)
            out[(head * GROUP + member) * HEAD_SIZE + rank * SLICE + feature] = divisor == 0 ? 0.f : sum / divisor;
    }
}

extern "C" int forward(bf16** tensors, int* sizes, cudaStream_t stream) {
    const bf16 *x = tensors[0], *cos = tensors[1], *sin = tensors[2], *scale = tensors[7], *out_weight = tensors[11];
    bf16 *keys = tensors[3], *values = tensors[4], **weights = tensors + 8, **biases = tensors + 12;
    bf16 *mixed = tensors[16], *out = tensors[17];
    float* queries = (float*)tensors[15];
    const int rows = sizes[0], capacity = sizes[1];
    const QueryKeyValue job = {scale,     weights[0], weights[1], weights[2], biases[0],
                               biases[1], biases[2],  cos,        sin,        (const int64_t*)tensors[5],
                               queries,   keys,       values,     capacity};
    if (auto error = run(job, x, rows, stream)) return error;
    const int cluster = rows * KV_HEADS <= 24 ? 8 : 4;
    if (auto error = launch(cluster == 8 ? attend<8> : attend<4>, dim3(cluster, KV_HEADS, rows), 128, cluster, 0,
                            stream, (const float*)queries, (const bf16*)keys, (const bf16*)values, job.filled,
                            (const uint8_t*)tensors[6], mixed, capacity))
        return error;
    return run(AddToResidual<HEADS * HEAD_SIZE, 512>{out_weight, x, out}, mixed, rows, stream);
}
"""


@functools.cache
def build(**constants):
    source = "".join(f"constexpr {type(value).__name__} {name} = {value!r};\n" for name, value in constants.items())
    source += SOURCE
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels")
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            code, built = Path(scratch, "kernels.cu"), Path(scratch, "kernels.so")
            code.write_text(source)
            flags = ["-gencode=arch=compute_90a,code=sm_90a", "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC"]
            subprocess.run(["nvcc", *flags, code, "-o", built], check=True)
            built.replace(library)
    return ctypes.CDLL(str(library))


def call(constants, tensors, sizes):
    pointers = (ctypes.c_void_p * len(tensors))(*[None if each is None else each.data_ptr() for each in tensors])
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if error := build(**constants).forward(pointers, (ctypes.c_int * len(sizes))(*sizes), stream):
        raise RuntimeError(f"CUDA error {error}")


class ModelNew(nn.Module):
    def __init__(self, width, heads, kv_heads, head_size, bias, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps)
        self.query = nn.Linear(width, heads * head_size, bias)
        self.key = nn.Linear(width, kv_heads * head_size, bias)
        self.value = nn.Linear(width, kv_heads * head_size, bias)
        self.out = nn.Linear(heads * head_size, width, bias=False)
        self.constants = {"WIDTH": width, "HEADS": heads, "KV_HEADS": kv_heads, "HEAD_SIZE": head_size}
        self.constants |= {"BIAS": int(bias), "EPS": float(eps), "SCALE": head_size**-0.5}

    def forward(self, x, cos, sin, keys, values, filled, mask):
        if not (keys.is_contiguous() and values.is_contiguous()):
            raise ValueError("the cache must be contiguous")
        x, cos, sin, mask = x.contiguous(), cos.contiguous(), sin.contiguous(), mask.contiguous()
        query, key, value = self.query, self.key, self.value
        weights = [self.norm.weight, query.weight, key.weight, value.weight, self.out.weight]
        queries = x.new_empty(len(x), query.out_features, dtype=torch.float32)
        mixed, out = x.new_empty(queries.shape), torch.empty_like(x)
        tensors = [x, cos, sin, keys, values, filled, mask, *weights, query.bias, key.bias, value.bias]
        call(self.constants, [*tensors, queries, mixed, out], [len(x), keys.shape[2]])
        return out
