"""Ray probes the network, so whatever starts it is in cluster_scenarios.py, which .ci/cluster runs in namespaces."""

import importlib.util
import os
import socket
import subprocess
import sys

import pytest
from commands import ROOT

from evaluator import MachineError, Problem, ProblemError, UsageError
from evaluator.executors.ray import Cluster, problem_files

needs_ray = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")


@needs_ray
@pytest.mark.parametrize("address", ["local", "head", "http://head:8265", "head:99999", "user:secret@head:6379"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        Cluster(address)


@needs_ray
def test_a_closed_port_is_reported_before_ray_starts():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(MachineError, match=r"Can't reach a Ray cluster at .*Connection refused"):
            Cluster(f"127.0.0.1:{unused.getsockname()[1]}")


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MachineError, match="--ray needs Ray"):
        Cluster("127.0.0.1:1")


def test_the_command_imports_neither_ray_nor_torch():
    code = "import sys, agent.search.venues; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return Problem.load(folder / "net.py")


def test_only_what_a_problem_names_is_carried(tmp_path):
    needed = {
        "net.pt": "",
        "sizes.py": "import net_parts",
        "net_parts/__init__.py": "",
        "net_parts/blocks.py": "from . import norms\nfrom .deep.layer import Layer\nTABLE = 'table.csv'",
        "net_parts/norms.py": "import sizes",
        "net_parts/deep/layer.py": "from ..broken import thing",
        "net_parts/broken.py": "def (",
        "net_parts/table.csv": "",
        "data/mean.npy": "",
    }
    strings = ["data/mean.npy", ".env", "../outside.txt", str(tmp_path / "outside.txt"), "data", "\0", "x" * 5000]
    others = dict.fromkeys(
        [".env", "../outside.txt", "other.py", "other.pt", "net_parts/unused.py", "data/big.npy"], ""
    )
    text = f"import torch, sizes\nfrom net_parts.blocks import Block\nNAMES = {strings!r}"
    problem = write(tmp_path / "project", needed | others | {"net.py": text})
    assert set(problem_files.read(problem_files.listing(problem, problem.folder))) == set(needed)


def test_files_that_are_too_large_are_refused(tmp_path):
    problem = write(tmp_path, {"net.py": "", "net.pt": ""})
    os.truncate(tmp_path / "net.pt", 3 * 2**30)
    with pytest.raises(ProblemError, match=r"take 3\.0 GiB"):
        problem_files.listing(problem, tmp_path)


def test_a_node_fetches_files_once_and_keeps_no_half_of_them(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    key = problem_files.key_of({"a/b.pt": b"weights"})
    clashing = {"half": b"", "half/way": b""}
    with (
        pytest.raises(MachineError, match="Can't put the problem's files"),
        problem_files.unpacked(key, lambda: clashing),
    ):
        pass
    for fetch in (lambda: {"a/b.pt": b"weights"}, lambda: pytest.fail("fetched again")):
        with problem_files.unpacked(key, fetch) as folder:
            assert [path.name for path in folder.iterdir()] == ["a"]
            assert (folder / "a/b.pt").read_bytes() == b"weights"
