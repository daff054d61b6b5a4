"""CuTe DSL: CUTLASS's Python language, which compiles through MLIR inside the process."""

from evaluator.languages.language import Language

LANGUAGE = Language(
    name="cute",
    title="CuTe DSL",
    is_used=lambda signs: signs.has_import("cutlass"),
    needs="nvidia-cutlass-dsl",
    fix="CuTe DSL is not installed. Run `pip install nvidia-cutlass-dsl`.",
    compile_methods=("cutlass.base_dsl.dsl:BaseDSL.compile_and_jit",),
    caches={"CUTE_DSL_CACHE_DIR": "cute"},
)
