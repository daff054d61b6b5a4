"""Helion, which generates Triton inside a kernel's first call."""

from evaluator.languages import triton
from evaluator.languages.language import Language

LANGUAGE = Language(
    name="helion",
    title="Helion",
    is_used=lambda signs: signs.has_import("helion"),
    needs="helion",
    fix="Helion is not installed. Run `pip install helion`.",
    compile_methods=(
        "helion.runtime.kernel:BoundKernel.__init__",
        "helion.runtime.kernel:BoundKernel.compile_config",
        *triton.LANGUAGE.compile_methods,
    ),
    watch=triton.watch,
    caches={"HELION_CACHE_DIR": "helion"},
)
