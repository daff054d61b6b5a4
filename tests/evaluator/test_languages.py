"""Telling a candidate's language, and noticing when it compiles."""

import subprocess
import sys

import pytest

from evaluator.source.static import backend_of


@pytest.mark.parametrize(
    ("source", "label"),
    [
        ("import triton.language as tl", "triton"),
        ("import triton\nfrom triton.experimental import gluon", "gluon"),
        ("from triton.experimental.gluon import language as gl", "gluon"),
        ("import cutlass.cute as cute", "cute"),
        ("import tilelang.language as T", "tilelang"),
        ("import helion, triton", "helion"),
        ("import triton\nCODE = '#include <x>\\n__global__ void k() {}'", "cuda"),
        ("CODE = 'extern \"C\" void k() {}'", "cpp"),
        ("import tritonic\nfrom . import cutlass", "torch"),
    ],
)
def test_a_source_is_labelled_by_its_language(source, label):
    assert backend_of(source) == label


def test_compilers_are_noticed_wherever_they_run():
    script = """
import subprocess, sys, types
from dataclasses import replace
from evaluator.languages import LANGUAGES
from evaluator.runner.compile_watch import CompileWatch

class Compiler:
    def lower(self):
        subprocess.run("c++ --version", shell=True, capture_output=True)
        print("lowered")

watch = CompileWatch(print)
for language in LANGUAGES.values():
    watch.add(language)
subprocess.run(["true"])
subprocess.check_call(["c++", "--version"], stdout=subprocess.DEVNULL)
watch.add(replace(LANGUAGES["cute"], compile_methods=("__main__:Compiler.lower",)))
Compiler().lower()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False", "True", "lowered", "False"], done.stderr
