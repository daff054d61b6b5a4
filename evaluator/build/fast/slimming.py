"""Cuts torch's headers down to what one source names. A declaration that is never named cannot change a meaning."""

import re
from pathlib import Path

INCLUDE = Path(__file__).with_name("include")

_API = "torch/csrc/api/include/"
_FACTORIES = "torch/csrc/autograd/generated/variable_factories.h"
# A source that matches may depend on a part of torch that it does not name, or that has no slim form.
_NEEDS_EVERYTHING = re.compile(
    r"""
      \bnamespace\s+(\w+\s*=\s*)?(::\s*)?(at|torch|c10)\s*[;{]
    | \#\s*define\b.*(?<![\w.>])(at|torch|c10)\b(?!\s*::)
    | \w\s*\#\#
    | __has_include | AT_PER_OPERATOR_HEADERS | TORCH_ASSERT_
    | \#\s*include\s*(?![\s<]|"(torch/|ATen/|c10/|cuda\w*\.h"))
    | \#\s*include\s*[<"](\.|/|torch/(?!(extension|torch|all|types|cuda|library)\.h))
    | \bat\s*::\s*native\b
    | \btorch\s*::\s*(autograd|data|detail|enumtype|fft|jit|load|mps|nested|nn|optim|print|python|save|serialize
                      |sparse|special|utils|xpu)\b
    """,
    re.VERBOSE,
)
# Parts of <ATen/ATen.h>, <torch/types.h>, <torch/all.h> and <torch/extension.h>, each with the names that call for it.
_ATEN_PARTS = {
    "ATen/Context.h": r"\b(globalContext|manual_seed|has[A-Z]\w+|getNumGPUs|NoTF32Guard)\b",
    "ATen/DeviceGuard.h": r"\b(device_of|cat)\b",
    "ATen/TensorIndexing.h": r"\bindexing\b|[.>:]\s*index(_put_?)?\s*\(",
    "ATen/TensorUtils.h": r"\b(TensorArg|TensorGeometry|check(All|Same|Dim|Size|Contiguous|Scalar|Device)\w*)\b",
    "ATen/core/ivalue.h": r"\b(IValue|List|Dict)\b",
}
_TYPES_PARTS = {
    "torch/csrc/api/include/torch/detail/TensorDataContainer.h": r"::\s*tensor\b",
    "torch/library.h": r"\b(TORCH_LIBRARY\w*|Library)\b",
}
_FRONTEND_PARTS = {
    "ATen/Parallel.h": r"\b(parallel_(for|reduce)|[gs]et_num_threads|get_thread_num|in_parallel_\w+|divup|omp_\w+)\b",
    "random": r"\b(mt19937\w*|random_device|\w+_distribution)\b",
}
_PYTHON_PARTS = {"slim/binding.h": r"\b(py|pybind11|PYBIND11_\w+|wrap_pybind_function\w*|HANDLE_TH_ERRORS)\b"}

_CONDITION = re.compile(r"#\s*(?:el)?if(?:n?def)?\b(.*)")
_INCLUDE_LINE = re.compile(r"^#include <(.+)>.*\n", re.MULTILINE)
_INLINE_FUNCTION = re.compile(r"^inline [^(\n]*?(\w+)\(.*?^}\n", re.MULTILINE | re.DOTALL)
_OPERATOR_SUFFIX = re.compile(r"(_symint)?(_outf?)?$")


def can_slim(source: str, doubtful_macros: set[str]) -> bool:
    """A missing declaration stops the compiler, but a missing macro would quietly turn an `#if` the other way."""
    source = source.replace("\\\n", "")
    tested = re.findall(r"\w+", " ".join(_CONDITION.findall(source)))
    return doubtful_macros.isdisjoint(tested) and not _NEEDS_EVERYTHING.search(source)


def slim_headers(source: str, torch_include: Path) -> dict[str, str]:
    """The files, by name, that go before torch's own on the include path, together with those in `INCLUDE`."""
    names = set(re.findall(r"\w+", source)) | {"empty_like"}  # the arithmetic operators call it
    if not re.search(r"::\s*tensor\b", source):
        names.discard("tensor")  # a common name for a variable, and a costly one

    def real(header: str) -> str:
        return (torch_include / header).read_text()

    def parts(table: dict[str, str]) -> list[str]:
        return [header for header, pattern in table.items() if re.search(pattern, source)]

    roots = {_OPERATOR_SUFFIX.sub("", name) for name in names}
    wanted = {f"ATen/ops/{form}.h" for root in roots for form in (root, root.rstrip("_"), root.strip("_"))}
    operators = sorted(wanted.intersection(_INCLUDE_LINE.findall(real("ATen/Functions.h"))))
    factories = _only(names, real(_FACTORIES)).replace("autograd::make_variable", "slim::make_variable")
    return {
        **{header: _operator(real(header)) for header in operators},
        "ATen/Functions.h": _including(operators, _only(names, real("ATen/Functions.h"))),
        "ATen/ATen.h": _including(["ATen/Functions.h", "ATen/TensorOperators.h", *parts(_ATEN_PARTS)]),
        _FACTORIES: _including(["slim/variable.h"], factories),
        "torch/types.h": _including(["ATen/ATen.h", *parts(_TYPES_PARTS), _FACTORIES], real(_API + "torch/types.h")),
        "slim/frontend.h": _including(parts(_FRONTEND_PARTS)),
        "slim/python.h": _including(parts(_PYTHON_PARTS)),
    }


def _operator(header: str) -> str:
    return _including([name for name in _INCLUDE_LINE.findall(header) if name.startswith("ATen/ops/")], header)


def _only(names: set[str], header: str) -> str:
    return _INLINE_FUNCTION.sub(lambda function: function[0] if function[1] in names else "", header)


def _including(headers: list[str], text: str = "") -> str:
    """`text`, with `headers` in place of its own includes."""
    includes = "".join(f"#include <{header}>\n" for header in ("slim/core.h", *headers))
    return f"#pragma once\n{includes}{_INCLUDE_LINE.sub('', text)}"
