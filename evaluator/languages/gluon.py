"""Gluon: Triton's lower-level language, with explicit layouts. It shares Triton's compiler and cache."""

from dataclasses import replace

from evaluator.languages import triton

LANGUAGE = replace(
    triton.LANGUAGE, name="gluon", title="Gluon", is_used=lambda signs: signs.has_import("triton.experimental.gluon")
)
