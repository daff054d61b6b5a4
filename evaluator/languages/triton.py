"""Triton, which compiles a kernel inside its first launch."""

from collections.abc import Callable

from evaluator.languages.language import Language


def watch(report: Callable[[bool], None]) -> None:
    from triton import knobs

    knobs.runtime.jit_cache_hook = lambda **_: report(True)
    knobs.runtime.jit_post_compile_hook = lambda **_: report(False)


LANGUAGE = Language(
    name="triton",
    title="Triton",
    is_used=lambda signs: signs.has_import("triton"),
    needs="triton",
    fix="Triton is not installed. Run `pip install triton`.",
    compile_methods=("triton.runtime.build._build",),  # its launchers are C, and have no hook
    watch=watch,
)
