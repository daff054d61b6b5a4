// Right kernels for the built-in problems, as plain loops. mutation.py seeds mistakes into them, one at a time.
// A candidate gets the top of this file and the sections that it calls, so no mistake lands in dead code.
#include <math.h>
#include <string.h>

static inline float keep_bits(float value, int mantissa) {
    unsigned bits, step = 1u << (23 - mantissa);
    memcpy(&bits, &value, 4);
    bits = (bits + step / 2) & -step;
    memcpy(&value, &bits, 4);
    return value;
}
static inline float bf16(float value) { return keep_bits(value, 7); }
static inline float tf32(float value) { return keep_bits(value, 10); }
#define EACH(i, n) for (long i = 0; i < (n); ++i)
#define KERNEL extern "C" void

// == matmul
// y[b] = x[b] @ w[b].T + bias
KERNEL matmul(float* y, float* x, float* w, float* bias, long batch, long M, long N, long K) {
    EACH(b, batch) EACH(m, M) EACH(n, N) {
        float sum = 0;
        EACH(k, K) sum += x[(b * M + m) * K + k] * w[(b * N + n) * K + k];
        y[(b * M + m) * N + n] = sum + (bias ? bias[n] : 0);
    }
}

// == conv
// Three spatial dimensions, of which the first may have size 1. A transposed convolution gathers from its input.
KERNEL conv(float* y, float* x, float* w, float* bias, long batch, long C, long F, long groups, long transposed,
            long* in, long* out, long* size, long* stride, long* pad, long* dilation) {
    long depth = C / groups, taps = size[0] * size[1] * size[2];
    EACH(b, batch) EACH(f, F) EACH(d, out[0]) EACH(h, out[1]) EACH(v, out[2]) {
        float sum = 0;
        EACH(tap, taps) {
            long to[] = {d, h, v}, by[] = {tap / size[2] / size[1], tap / size[2] % size[1], tap % size[2]}, at[3];
            bool inside = true;
            EACH(i, 3) {
                long shift = by[i] * dilation[i] - pad[i];
                at[i] = transposed ? (to[i] - shift) / stride[i] : to[i] * stride[i] + shift;
                inside &= !transposed || (to[i] - shift) % stride[i] == 0;
                inside &= at[i] >= 0 && at[i] < in[i];
            }
            if (inside) EACH(c, depth) {
                long plane = b * C + f / (F / groups) * depth + c;
                float value = x[((plane * in[0] + at[0]) * in[1] + at[1]) * in[2] + at[2]];
                sum += value * w[(transposed ? c * F + f : f * depth + c) * taps + tap];
            }
        }
        y[(((b * F + f) * out[0] + d) * out[1] + h) * out[2] + v] = sum + (bias ? bias[f] : 0);
    }
}

// == max_pool
KERNEL max_pool(float* y, float* x, long planes, long* in, long* out, long* size, long* stride, long* pad) {
    EACH(plane, planes) EACH(d, out[0]) EACH(h, out[1]) EACH(v, out[2]) {
        float best = -INFINITY;
        EACH(i, size[0]) EACH(j, size[1]) EACH(k, size[2]) {
            long z = d * stride[0] + i - pad[0], row = h * stride[1] + j - pad[1], column = v * stride[2] + k - pad[2];
            if (row >= 0 && row < in[1] && column >= 0 && column < in[2])
                best = fmaxf(best, x[((plane * in[0] + z) * in[1] + row) * in[2] + column]);
        }
        y[((plane * out[0] + d) * out[1] + h) * out[2] + v] = best;
    }
}

// == mean
// Of each whole window in each row.
KERNEL mean(float* y, float* x, long rows, long length, long window) {
    EACH(row, rows) EACH(w, length / window) {
        float total = 0;
        EACH(i, window) total += x[row * length + w * window + i];
        y[row * (length / window) + w] = total / window;
    }
}

// == norm
// Layer, group and batch norm: x is [outer, groups, inner], and each group is normalised.
KERNEL norm(float* y, float* x, float* gamma, float* beta, long outer, long groups, long inner, long channels,
            long pixels, double eps) {
    EACH(g, groups) {
        auto at = [&](long i) { return (i / inner * groups + g) * inner + i % inner; };
        long n = outer * inner;
        float origin = x[at(0)], shifted = 0, squares = 0;
        EACH(i, n) shifted += x[at(i)] - origin;
        float centre = origin + shifted / n;
        EACH(i, n) squares += (x[at(i)] - centre) * (x[at(i)] - centre);
        float variance = squares / n;
        EACH(i, n) {
            long c = at(i) / pixels % channels;
            y[at(i)] = (x[at(i)] - centre) / sqrtf(variance + eps) * gamma[c] + beta[c];
        }
    }
}

// == rms_norm
KERNEL rms_norm(float* y, float* x, float* weight, long rows, long n, double eps) {
    EACH(row, rows) {
        float power = 0;
        EACH(i, n) power += x[row * n + i] * x[row * n + i];
        EACH(j, n) y[row * n + j] = x[row * n + j] / sqrtf(power / n + eps) * weight[j];
    }
}

// == softmax cross_entropy
// One pass for a row's maximum and its sum of exponentials.
static void online(float* x, long n, long step, float& top, float& mass) {
    top = -INFINITY, mass = 0;
    EACH(i, n) {
        float higher = fmaxf(top, x[i * step]);
        if (higher == -INFINITY) continue;
        mass = mass * expf(top - higher) + expf(x[i * step] - higher);
        top = higher;
    }
}

// == softmax
KERNEL softmax(float* y, float* x, long outer, long n, long inner) {
    EACH(o, outer) EACH(j, inner) {
        float top, mass;
        long start = o * n * inner + j;
        online(x + start, n, inner, top, mass);
        EACH(k, n) y[start + k * inner] = expf(x[start + k * inner] - top) / mass;
    }
}

// == cross_entropy
KERNEL cross_entropy(float* y, float* x, long* targets, long rows, long n) {
    float loss = 0;
    EACH(row, rows) {
        float top, mass;
        online(x + row * n, n, 1, top, mass);
        loss += top - x[row * n + targets[row]] + logf(mass);
    }
    *y = loss / rows;
}

// == cumsum
// In tiles of 32, with a carry between them.
KERNEL cumsum(float* y, float* x, long rows, long n) {
    float carry;
    EACH(row, rows) {
        carry = 0;
        for (long start = 0; start < n; start += 32) {
            float running = 0;
            for (long i = start; i < start + 32 && i < n; ++i) {
                running += x[row * n + i];
                y[row * n + i] = carry + running;
            }
            carry += running;
        }
    }
}

// == rotate
KERNEL rotate(float* y, float* x, float* cos, float* sin, long rows, long length, long n) {
    EACH(row, rows) EACH(i, n) {
        long table = row % length * n + i;
        float partner = i < n / 2 ? -x[row * n + i + n / 2] : x[row * n + i - n / 2];
        y[row * n + i] = x[row * n + i] * cos[table] + partner * sin[table];
    }
}

// == relu relu6 leaky_relu hardswish hardtanh gelu gelu_tanh silu sigmoid
#define POINTWISE(name, value) \
    KERNEL name(float* y, float* in, long count) { EACH(i, count) { float x = in[i]; y[i] = value; } }

// == relu
POINTWISE(relu, fmaxf(x, 0))

// == relu6
POINTWISE(relu6, fminf(fmaxf(0, x), 6))

// == leaky_relu
POINTWISE(leaky_relu, x > 0 ? x : 0.1f * x)

// == hardswish
POINTWISE(hardswish, x * fminf(fmaxf((x + 3) / 6, 0), 1))

// == hardtanh
POINTWISE(hardtanh, fminf(fmaxf(x, -1), 1))

// == gelu
POINTWISE(gelu, x / 2 * erfcf(-x * 0.70710678f))

// == gelu_tanh
POINTWISE(gelu_tanh, x / 2 * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x))))

// == silu
POINTWISE(silu, x / (1 + expf(-x)))

// == sigmoid
POINTWISE(sigmoid, 1 / (1 + expf(-x)))
