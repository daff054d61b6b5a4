"""Two launches: the norm with the gate and up projections, then the down projection with the residual.

Decoding is bound by reading the weights, so the aim is that memory never rests. A block copies one tile of 16 rows
into shared memory and registers, and only then waits for the kernel before it (programmatic dependent launch). So the
next kernels' tiles arrive while this one's sums are finished. Long rows are split over a cluster. The sequences are the
8 columns of a tensor core product, which also gives the norm's sum of squares; its factor is applied to the results.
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

struct GateAndUp {
    static constexpr int K = WIDTH, TILES = HIDDEN / 8, NORMS = 1, FEEDS_ATTENTION = 0;
    static constexpr int SPAN = 2048, HOLDS = 0;
    // The first wave loads while attention runs. If it asked for everything at once, attention's loads would queue.
    static DEVICE bool pauses_after(int, bool is_first_wave) { return is_first_wave; }
    struct Extra {};
    const bf16 *scale, *gate, *up;
    bf16* out;

    DEVICE const bf16* row(int tile, int r) const { return (r < 8 ? gate : up) + (size_t)(tile * 8 + r % 8) * K; }
    DEVICE Extra fetch(int, int, int) const { return {}; }
    DEVICE void finish(int tile, int r, int sequence, float gated, float value, Extra) const {
        out[sequence * HIDDEN + tile * 8 + r] = gated / (1 + __expf(-gated)) * value;
    }
};

extern "C" int forward(bf16** tensors, int* sizes, cudaStream_t stream) {
    const bf16 *x = tensors[0], *scale = tensors[1], *gate = tensors[2], *up = tensors[3], *down = tensors[4];
    bf16 *hidden = tensors[5], *out = tensors[6];
    if (auto error = run(GateAndUp{scale, gate, up, hidden}, x, sizes[0], stream)) return error;
    return run(AddToResidual<HIDDEN, 4096>{down, x, out}, hidden, sizes[0], stream);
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
    def __init__(self, width, hidden, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.constants = {"WIDTH": width, "HIDDEN": hidden, "EPS": float(eps)}

    def forward(self, x):
        x = x.contiguous()
        weights = [self.norm.weight, self.gate.weight, self.up.weight, self.down.weight]
        hidden, out = x.new_empty(len(x), self.up.out_features), torch.empty_like(x)
        call(self.constants, [x, *weights, hidden, out], [len(x)])
        return out
