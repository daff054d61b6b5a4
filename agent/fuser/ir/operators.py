"""The one table of operators. Inside a kernel every value is an fp32 number, and a comparison gives 1 or 0."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Operator:
    """A pointwise operator's code in Triton, C++ and PyTorch. Underscores mark helpers from the templates."""

    triton: str
    cpp: str
    torch: str
    increasing: bool = False  # in its first argument, whatever the others are


def _everywhere(code: str, increasing: bool = False) -> Operator:
    return Operator(code, code, code, increasing)


def _helper(name: str, torch: str, arity: int = 1, increasing: bool = False) -> Operator:
    arguments = ", ".join(f"{{{position}}}" for position in range(arity))
    return Operator(f"_{name}({arguments})", f"_{name}({arguments})", f"{torch}({arguments})", increasing)


def _comparison(sign: str) -> Operator:
    return Operator(f"tl.where({{0}} {sign} {{1}}, 1.0, 0.0)", f"float({{0}} {sign} {{1}})", f"({{0}} {sign} {{1}})")


POINTWISE = {
    "copy": _everywhere("{0}"),
    "add": _everywhere("{0} + {1}", increasing=True),
    "sub": _everywhere("{0} - {1}", increasing=True),
    "mul": _everywhere("{0} * {1}"),
    "div": _everywhere("{0} / {1}"),
    "neg": _everywhere("-{0}"),
    "square": _everywhere("{0} * {0}"),
    "to_fp16": Operator("{0}.to(tl.float16).to(tl.float32)", "float(_Float16({0}))", "{0}.half()"),
    "to_bf16": Operator("{0}.to(tl.bfloat16).to(tl.float32)", "float(__bf16({0}))", "{0}.bfloat16()"),
    "minus_peak": Operator("_minus_peak({0}, {1})", "_minus_peak({0}, {1})", "{0} - {1}"),
    "abs": Operator("tl.abs({0})", "fabsf({0})", "torch.abs({0})"),
    "exp": Operator("_exp({0})", "expf({0})", "torch.exp({0})", increasing=True),
    "log": Operator("tl.log({0})", "logf({0})", "torch.log({0})"),
    "sqrt": Operator("tl.sqrt({0})", "sqrtf({0})", "torch.sqrt({0})"),
    "rsqrt": Operator("tl.rsqrt({0})", "1 / sqrtf({0})", "torch.rsqrt({0})"),
    "sin": Operator("tl.sin({0})", "sinf({0})", "torch.sin({0})"),
    "cos": Operator("tl.cos({0})", "cosf({0})", "torch.cos({0})"),
    "erf": Operator("tl.erf({0})", "erff({0})", "torch.erf({0})", increasing=True),
    "where": Operator("tl.where({0} != 0, {1}, {2})", "{0} != 0 ? {1} : {2}", "torch.where({0} != 0, {1}, {2})"),
    "maximum": _helper("maximum", "torch.clamp_min", arity=2, increasing=True),
    "minimum": _helper("minimum", "torch.clamp_max", arity=2, increasing=True),
    "sigmoid": _helper("sigmoid", "torch.sigmoid", increasing=True),
    "tanh": _helper("tanh", "torch.tanh", increasing=True),
    "softplus": _helper("softplus", "torch.nn.functional.softplus", increasing=True),
    "expm1": _helper("expm1", "torch.expm1", increasing=True),
    "gelu": _helper("gelu", "torch.nn.functional.gelu"),
    "mish": _helper("mish", "torch.nn.functional.mish"),
    **{
        name: _comparison(sign)
        for name, sign in {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()
    },
}


@dataclass(frozen=True)
class Reduction:
    """A reduction's code. C++ builds its loop from `combine` and `identity`."""

    combine: str  # the pointwise operator that joins two partial results
    identity: float
    triton: str  # of a tile `{0}` along axis `{1}`
    torch: str  # of a tensor `{0}` over dimensions `{1}`
    averages: bool = False


_SUM = "tl.sum({0}, {1}, keep_dims=True)"
REDUCTIONS = {
    "sum": Reduction("add", 0.0, _SUM, "{0}.float().sum({1}, keepdim=True)"),
    "mean": Reduction("add", 0.0, _SUM, "{0}.float().mean({1}, keepdim=True)", averages=True),
    "var": Reduction("add", 0.0, _SUM, "{0}.float().var({1}, correction=0, keepdim=True)", averages=True),
    "max": Reduction(
        "maximum", -float("inf"), "tl.reduce({0}, {1}, _maximum, keep_dims=True)", "{0}.float().amax({1}, keepdim=True)"
    ),
    "min": Reduction(
        "minimum", float("inf"), "tl.reduce({0}, {1}, _minimum, keep_dims=True)", "{0}.float().amin({1}, keepdim=True)"
    ),
}
