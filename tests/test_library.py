"""The bundled GPU kernels build with today's compilers, and each source is stored once."""

import importlib.metadata
import shutil
import subprocess
from collections import Counter

import pytest

from agent.store import bundled
from agent.store.layout import folders_in
from agent.store.sharing import share_sources
from agent.store.solutions import load_solution
from evaluator import Settings
from evaluator.text import digest

SOLUTIONS = [load_solution(folder) for folder in sorted(folders_in(bundled.SOLUTIONS, None))]
ONE_FOR_EACH_SOURCE = {s.record.source_sha256: s for s in SOLUTIONS if s.record.machine.device != "cpu"}.values()


def test_each_source_is_stored_once():
    files = {solution.path.resolve(): solution.record.source_sha256 for solution in SOLUTIONS}
    assert max(Counter(files.values()).values()) == 1


def test_a_shared_source_outlives_one_record_and_goes_with_the_last(tmp_path):
    folders = [tmp_path / "block" / "gpu" / name for name in "abc"]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "kernel.py").write_text("source\n")
    for gone, folder in enumerate(folders):
        share_sources(tmp_path)
        assert {(each / "kernel.py").read_text() for each in folders[gone:]} == {"source\n"}
        assert len(list(tmp_path.glob("kernels/*"))) == 1
        shutil.rmtree(folder)
    share_sources(tmp_path)
    assert not list(tmp_path.glob("kernels/*"))


@pytest.mark.slow
@pytest.mark.parametrize("solution", ONE_FOR_EACH_SOURCE, ids=lambda s: f"{s.record.contest.problem}-{s.record.verdict.backend}")  # fmt: skip
def test_it_compiles_for_its_architecture(solution, evaluator, nvcc, cache):
    record = solution.record
    compilers = subprocess.check_output(["nvcc", "--version"], text=True), importlib.metadata.version("triton")
    key = f"library/{digest(repr((record.source_sha256, record.contest.key, compilers)))}"
    if not cache.get(key, False):
        settings = Settings(precision=record.contest.precision, mode=record.contest.mode)
        (report,) = evaluator.check(solution.problem(), solution.source(), settings, record.machine.architecture)
        assert report.kernels and not report.error, report
        cache.set(key, True)
