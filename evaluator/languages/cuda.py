"""CUDA C++, built with nvcc and loaded with ctypes or `load_inline`."""

from evaluator.languages.language import Language

LANGUAGE = Language(
    name="cuda",
    title="CUDA C++",
    is_used=lambda signs: "cuda_sources" in signs.keywords or signs.has_text("__global__"),
    needs="nvcc",
    fix="nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME.",
    builds_at_import=True,
    compilers=("nvcc", "ptxas", "ninja"),
)
