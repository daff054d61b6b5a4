"""TileLang, which lowers a kernel to CUDA C++ when it is first asked for."""

from evaluator.languages.language import Language

LANGUAGE = Language(
    name="tilelang",
    title="TileLang",
    is_used=lambda signs: signs.has_import("tilelang"),
    needs="tilelang",
    fix="TileLang is not installed. Run `pip install tilelang`.",
    compile_methods=("tilelang.jit.kernel:JITKernel._compile_and_create_adapter",),
    caches={"TILELANG_CACHE_DIR": "tilelang"},
)
