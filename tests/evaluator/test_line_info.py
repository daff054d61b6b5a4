import re
from pathlib import Path

from sources import Task

TASK = Task("return x + 1", "torch.rand(8)")
BUILD = """
import os, pathlib, subprocess, tempfile
with tempfile.TemporaryDirectory() as folder:
    (code := pathlib.Path(folder, "fill.cu")).write_text('#include "one.h"\\n__global__ void a(int* y) { *y = ONE; }')
    pathlib.Path(folder, "one.h").write_text("#define ONE 1")
    subprocess.run(["nvcc", "-ptx", code, "-o", os.environ["XDG_CACHE_HOME"] + "/fill.ptx"], check=True)
"""


def test_a_profiler_finds_the_source_that_a_candidate_has_deleted(evaluator, nvcc):
    def files_named(line_info):
        def read(_, candidate):
            return re.findall(r'\.file\s+\d+ "(.*?)"', (candidate.build / "fill.ptx").read_text())

        source = TASK.candidate(top=BUILD)
        return evaluator._hand_over(TASK.problem, source, TASK.settings, False, read, bool, line_info=line_info)

    assert not files_named(line_info=False)
    (path,) = files_named(line_info=True)
    assert "*y = ONE" in Path(path).read_text()
