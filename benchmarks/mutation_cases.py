"""The mutation benchmark's data: a right candidate for each problem, the mistakes, and why some are harmless."""

# ruff: noqa: E501  (the table reads best at one mistake a line)

_IMAGE = {"batch_size": 2, "in_channels": 6, "out_channels": 10, "height": 11, "width": 14}

# problem: (small sizes that are neither square nor whole tiles, forward()'s arguments, its result)
CANDIDATES: dict[str, tuple[dict[str, int], str, str]] = {
    "attention_bias": (
        {"batch_size": 2, "heads": 3, "length": 21, "head_size": 10},
        "q, k, v",
        "matmul(softmax(matmul(q, k) * q.shape[-1] ** -0.5 + self.bias, 3), v.mT)",
    ),
    "conv1d_dilated_silu_avgpool": (
        {"batch_size": 2, "in_channels": 6, "out_channels": 10, "length": 72},
        "x",
        "mean(apply('silu', conv(x, self.conv)), pool_size)",
    ),
    "conv2d_depthwise_relu6_pointwise": (
        {"batch_size": 2, "channels": 10, "height": 11, "width": 13},
        "x",
        "x + conv(apply('relu6', conv(x, self.depthwise)), self.pointwise)",
    ),
    "conv2d_groupnorm_silu": (_IMAGE | {"groups": 5}, "x", "apply('silu', norm(conv(x, self.conv), self.norm))"),
    "conv2d_relu_hardswish": (_IMAGE | {"width": 15}, "x", "apply('hardswish', apply('relu', conv(x, self.conv)))"),
    "conv2d_strided_batchnorm_relu_maxpool": (
        _IMAGE | {"in_channels": 3, "height": 21, "width": 26},
        "x",
        "max_pool(apply('relu', norm(conv(x, self.conv), self.norm)), 3, 2, 1)",
    ),
    "conv3d_leakyrelu_maxpool": (
        _IMAGE | {"in_channels": 3, "depth": 4, "height": 6, "width": 10},
        "x",
        "max_pool(apply('leaky_relu', conv(x, self.conv)), 2, 2)",
    ),
    "convtranspose2d_add_min_gelu_multiply": (
        _IMAGE | {"height": 5, "width": 6},
        "x",
        "apply('gelu', (conv(x, self.conv_transpose) + self.add_value).clamp(max=0)) * self.multiply_value",
    ),
    "convtranspose2d_maxpool_hardtanh_mean_tanh": (
        _IMAGE | {"batch_size": 7, "height": 10},
        "x",
        "mean(apply('hardtanh', max_pool(conv(x, self.conv_transpose), 2, 2)).flatten(2)).tanh()[..., None]",
    ),
    "convtranspose3d_scale_softmax": (
        {"batch_size": 2, "in_channels": 6, "depth": 2, "height": 4, "width": 3},
        "x",
        "softmax(conv(x, self.up) * self.scale, 1)",
    ),
    "cross_entropy": ({"batch_size": 37, "classes": 1003}, "x, targets", "cross_entropy(x, targets)"),
    "gated_cumsum": ({"batch_size": 7, "length": 301}, "x, gates", "cumsum(x * apply('sigmoid', gates))"),
    "linear_gelu_residual": (
        {"batch_size": 21, "features": 70},
        "x",
        "x + apply('gelu_tanh', matmul(x, self.linear.weight, self.linear.bias))",
    ),
    "linear_layernorm_relu": (
        {"batch_size": 21, "in_features": 38, "out_features": 102},
        "x",
        "apply('relu', norm(matmul(x, self.linear.weight, self.linear.bias), self.norm))",
    ),
    "linear_scale_mean_sigmoid": (
        {"batch_size": 70, "in_features": 38, "out_features": 102},
        "x",
        "apply('sigmoid', mean(matmul(x, self.linear.weight, self.linear.bias) * self.scale))[:, 0]",
    ),
    "resnet_block": (
        {"batch_size": 2, "channels": 6, "height": 11, "width": 13},
        "x",
        "apply('relu', x + norm(conv(apply('relu', norm(conv(x, self.conv1), self.norm1)), self.conv2), self.norm2))",
    ),
    "rmsnorm_residual": ({"batch_size": 7, "features": 301}, "x, other", "rms_norm(x + other, self.weight, self.eps)"),
    "rotary_embedding": (
        {"batch_size": 2, "heads": 3, "length": 21, "head_size": 10},
        "q, k",
        "rotate(q, self.cos, self.sin), rotate(k, self.cos, self.sin)",
    ),
    "softmax": ({"batch_size": 7, "features": 1003}, "x", "softmax(x / self.temperature, 1)"),
    "swiglu": (
        {"batch_size": 21, "features": 38, "hidden": 70},
        "x",
        "matmul(apply('silu', matmul(x, self.gate.weight)) * matmul(x, self.up.weight), self.down.weight)",
    ),
}

# kind: {mistake: (text in loops.cpp, its replacement)}. Each is seeded into every candidate that has the text.
MISTAKES: dict[str, dict[str, tuple[str, str]]] = {
    "dropped tail": {
        "matmul without the tail of K": ("EACH(k, K)", "EACH(k, K / 4 * 4)"),
        "matmul without its last rows": ("EACH(m, M)", "EACH(m, M / 4 * 4)"),
        "conv without its last column": ("EACH(v, out[2]) {\n        float sum", "EACH(v, out[2] - 1) { float sum"),
        "conv without its last channels": ("EACH(c, depth)", "EACH(c, depth / 4 * 4)"),
        "pool without its last column": ("EACH(k, size[2])", "EACH(k, size[2] - 1)"),
        "mean without its last value": ("EACH(i, window)", "EACH(i, window - 1)"),
        "variance without its tail": ("EACH(i, n) squares", "EACH(i, n / 8 * 8) squares"),
        "RMS without its tail": ("EACH(i, n) power", "EACH(i, n / 8 * 8) power"),
        "softmax's sum without its tail": ("EACH(i, n) {\n        float higher", "EACH(i, n / 4 * 4) { float higher"),
        "activation without its last value": ("EACH(i, count)", "EACH(i, count - 1)"),
    },
    "dropped mask": {
        "conv reads past the right edge": ("at[i] < in[i];", "(i == 2 || at[i] < in[i]);"),
        "conv reads before the left edge": ("at[i] >= 0 &&", "(i == 2 || at[i] >= 0) &&"),
        "pool reads before the left edge": (" && column >= 0", ""),
        "softmax reads a whole last tile": ("EACH(i, n) {\n        float higher", "EACH(i, (n + 3) / 4 * 4) { float higher"),
        "scan writes a whole last tile": ("i < start + 32 && i < n", "i < start + 32"),
        "activation writes one value too many": ("EACH(i, count)", "EACH(i, count + 1)"),
        "softmax without a guard for -inf": ("if (higher == -INFINITY) continue;", ""),
    },
    "wrong stride or index": {
        "matmul's weight transposed": ("w[(b * N + n) * K + k]", "w[(b * K + k) * N + n]"),
        "matmul's bias by row": ("bias[n]", "bias[m % N]"),
        "conv's height for its width": ("* in[2] + at[2]]", "* in[1] + at[2]]"),
        "conv's taps reversed": ("* taps + tap]", "* taps + taps - 1 - tap]"),
        "pool's height for its width": ("* in[2] + column]", "* in[1] + column]"),
        "norm's scale by group": ("gamma[c]", "gamma[g % channels]"),
        "RMS norm's scale by row": ("weight[j]", "weight[row % n]"),
        "targets read as 32 bits": ("targets[row]", "((int*)targets)[row]"),
        "rotation by the wrong position": ("row % length", "row / length % length"),
        "rotation of neighbours": ("i < n / 2 ? -x[row * n + i + n / 2] : x[row * n + i - n / 2]", "(i % 2 ? 1 : -1) * x[row * n + (i ^ 1)]"),
    },
    "wrong start value": {
        "pool's maximum from 0": ("best = -INFINITY", "best = 0"),
        "pool's maximum from -1e4": ("best = -INFINITY", "best = -1e4f"),
        "softmax's maximum from 0": ("top = -INFINITY", "top = 0"),
        "scan's carry not reset": ("carry = 0;", "if (!row) carry = 0;"),
        "scan's carry not summed": ("carry += running", "carry = running"),
    },
    "wrong eps or constant": {
        "norm without eps": ("variance + eps", "variance"),
        "norm with a tenth of eps": ("variance + eps", "variance + eps / 10"),
        "norm with eps outside the root": ("sqrtf(variance + eps)", "(sqrtf(variance) + eps)"),
        "unbiased variance": ("squares / n", "squares / (n - 1)"),
        "RMS norm without eps": ("power / n + eps", "power / n"),
        "RMS norm with ten times eps": ("power / n + eps", "power / n + eps * 10"),
        "the default slope": ("0.1f * x", "0.01f * x"),
        "GELU's tanh form for the exact one": ("erfcf(-x * 0.70710678f)", "(1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)))"),
        "GELU's constant cut short": ("0.79788456f * (x", "0.797f * (x"),
    },
    "dropped step": {
        "conv without its bias": ("(bias ? bias[f] : 0)", "0"),
        "matmul without its bias": ("(bias ? bias[n] : 0)", "0"),
        "norm without its shift": (" + beta[c]", ""),
        "softmax without rescaling": ("mass * expf(top - higher)", "mass"),
        "ReLU6 without its cap": ("fminf(fmaxf(0, x), 6)", "fmaxf(0, x)"),
        "HardSwish without its cap": ("fminf(fmaxf((x + 3) / 6, 0), 1)", "fmaxf((x + 3) / 6, 0)"),
        "hardtanh without its lower bound": ("fmaxf(x, -1)", "x"),
    },
    "unstable formula": {
        "variance as E[x^2] - E[x]^2": ("float variance = squares / n;", "squares = 0; EACH(i, n) squares += x[at(i)] * x[at(i)]; float variance = fmaxf(squares / n - centre * centre, 0);"),
        "softmax without a maximum": ("top = -INFINITY, mass = 0;", "top = mass = 0; EACH(i, n) mass += expf(x[i * step]); return;"),
        "SiLU that overflows": ("x / (1 + expf(-x))", "x * expf(x) / (1 + expf(x))"),
        "sigmoid that overflows": ("1 / (1 + expf(-x))", "expf(x) / (1 + expf(x))"),
    },
    "low precision": {
        "matmul's sum in 11 bits": ("EACH(k, K) sum +=", "EACH(k, K) sum = tf32(sum) +"),
        "matmul's operand in TF32": ("x[(b * M + m) * K + k]", "tf32(x[(b * M + m) * K + k])"),
        "conv's sum in 11 bits": ("sum += value", "sum = tf32(sum) + value"),
        "conv's operand in bf16": ("sum += value", "sum += bf16(value)"),
        "mean's sum in bf16": ("total +=", "total = bf16(total) +"),
        "variance's sum in 11 bits": ("squares += (x", "squares = tf32(squares) + (x"),
        "RMS's sum in 11 bits": ("power +=", "power = tf32(power) +"),
        "softmax's sum in 11 bits": ("mass = mass *", "mass = tf32(mass) *"),
        "loss's sum in 11 bits": ("loss +=", "loss = tf32(loss) +"),
        "scan's carry in 11 bits": ("carry + running;", "tf32(carry) + running;"),
        "rotation's table in bf16": ("cos[table]", "bf16(cos[table])"),
    },
}  # fmt: skip

# (mistake, problems, why the candidate is still right)
HARMLESS: list[tuple[str, list[str], str]] = [
    ("conv reads past the right edge", ["conv2d_relu_hardswish"], "No padding, so no tap lies outside."),
    ("conv reads before the left edge", ["conv2d_relu_hardswish"], "No padding, so no tap lies outside."),
    (
        "pool reads before the left edge",
        ["conv3d_leakyrelu_maxpool", "convtranspose2d_maxpool_hardtanh_mean_tanh"],
        "No padding, so no tap lies outside.",
    ),
    ("conv without its bias", ["conv2d_strided_batchnorm_relu_maxpool", "resnet_block"], "The layers have no bias."),
    ("matmul without its bias", ["attention_bias", "swiglu"], "The products have no bias."),
    ("matmul's bias by row", ["attention_bias", "swiglu"], "The products have no bias."),
    ("norm's scale by group", ["conv2d_strided_batchnorm_relu_maxpool", "resnet_block"], "Each channel is a group."),
    ("pool's maximum from 0", ["conv2d_strided_batchnorm_relu_maxpool"], "A ReLU comes first."),
    ("pool's maximum from -1e4", ["conv2d_strided_batchnorm_relu_maxpool"], "A ReLU comes first."),
    ("pool's maximum from -1e4", ["convtranspose2d_maxpool_hardtanh_mean_tanh"], "A clamp to -1 follows."),
    (
        "softmax without a guard for -inf",
        ["attention_bias", "convtranspose3d_scale_softmax"],
        "The scores are sums of products, which are finite for finite inputs and weights.",
    ),
    (
        "variance as E[x^2] - E[x]^2",
        ["conv2d_strided_batchnorm_relu_maxpool", "resnet_block"],
        "With no bias and zero padding, the border makes the spread grow with the mean, so little cancels.",
    ),
]
