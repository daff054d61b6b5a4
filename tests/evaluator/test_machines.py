"""Other systems and toolchains. Where one can't be had, the nearest real mechanism stands in for it."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from sources import GPU, Task, native

from evaluator import Evaluator, MachineError
from evaluator.device import machine
from evaluator.device.architectures import Architecture
from evaluator.device.gpu_lock import GpuLock
from evaluator.executors.samples import KERNELS
from evaluator.executors.self_test import SelfTest
from evaluator.judge import tools
from evaluator.limits import GIB
from evaluator.process import access, host
from evaluator.process.spawner import Spawner

RELU = Task("return torch.relu(x)", "torch.rand(8, 33)")


def python(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", dedent(script), *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def landlock(evaluator):
    if "landlock" not in evaluator.machine("cpu").isolation.means:
        pytest.skip("this kernel lacks Landlock")


def test_tritons_cache_works_under_the_first_version_of_landlock(landlock, tmp_path):
    """A newer kernel applies a version 1 ruleset as an old one does."""
    script = """
        import os, sys
        from pathlib import Path
        import py_landlock.landlock
        from triton.runtime.cache import FileCacheManager
        from evaluator.process.access import readable
        from evaluator.process.sandbox import Grants, confine

        py_landlock.landlock.get_abi_version = lambda: 1
        os.chdir(sys.argv[1])
        os.environ["TRITON_CACHE_DIR"], plain_rename = sys.argv[1], os.rename
        confine(Grants(readable([]), [Path.cwd()], gpu=False))
        print(Path(FileCacheManager("key").put(b"binary", "kernel.cubin")).read_text())
        Path("a/inner").mkdir(parents=True)
        Path("a/inner/tool").touch(0o755)
        try:
            plain_rename("a/inner", "moved")
        except OSError as error:
            print(error.errno)
        Path("a/inner").rename("moved")
        print(os.access("moved/tool", os.X_OK), os.listdir("a"))
    """
    done = python(script, tmp_path)
    assert done.stdout.splitlines() == ["binary", str(errno.EXDEV), "True []"], done.stderr


def test_a_folder_on_which_landlocks_rules_have_no_effect_is_named(landlock, evaluator, tmp_path):
    script = """
        import sys
        from pathlib import Path
        from evaluator.facts import Machine
        from evaluator.process.access import readable
        from evaluator.process.candidate import Provisions
        from evaluator.process.sandbox import Grants
        from evaluator.runner.setup import enter_sandbox

        build, scratch = map(Path, sys.argv[1:3])
        grants = Grants(readable([]), [scratch], gpu=False)  # as if the rule for the build folder were lost
        enter_sandbox(grants, Machine.model_validate_json(sys.argv[3]), build, scratch, Provisions())
    """
    for name in ("build", "scratch"):
        (tmp_path / name).mkdir()
    done = python(script, tmp_path / "build", tmp_path / "scratch", evaluator.machine("cpu").model_dump_json())
    assert f"MachineError: Landlock denies {tmp_path}/build" in done.stderr and "FUSEWRIGHT_CACHE" in done.stderr


def test_the_gpu_lock_works_where_flock_is_a_byte_range_lock_as_on_nfs(monkeypatch):
    """Such a lock can be shared only on a file that is open for reading."""
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)
    with closing(GpuLock("on-nfs")) as lock:
        lock.claim("shared")
        lock.claim("exclusive")
        assert f" WRITE {os.getpid()} " in " ".join(Path("/proc/locks").read_text().split())


def test_a_problem_may_set_the_new_tf32_flags(evaluator):
    top = "torch.backends.cuda.matmul.fp32_precision = 'tf32'"
    verdict = Task("return x @ x", "torch.rand(8, 8)", top=top).judge(evaluator)
    assert verdict.verified, verdict.reason


def test_a_memcheck_that_could_not_attach_is_not_a_pass():
    banner = "========= COMPUTE-SANITIZER\n"
    assert not tools.unchecked(f"{banner}========= ERROR SUMMARY: 0 errors\n")
    assert "Device not supported" in tools.unchecked(f"{banner}========= Error: Device not supported.\n")
    assert tools.unchecked("")


CGROUPS = {
    "v2, limited at the job as under Slurm": (
        "0::/slurm/job_1/step_0\n",
        {
            "slurm/job_1/step_0/memory.max": "max", "slurm/job_1/step_0/cpu.max": "max 100000",
            "slurm/job_1/memory.max": GIB, "slurm/job_1/memory.current": GIB // 2,
            "slurm/job_1/memory.stat": f"anon 1\ninactive_file {GIB // 4}", "slurm/job_1/cpu.max": "50000 100000",
        },
    ),
    "v1, in a container that sees only its own group": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
        {
            "memory/memory.limit_in_bytes": GIB, "memory/memory.usage_in_bytes": GIB // 2,
            "memory/memory.stat": f"total_inactive_file {GIB // 4}",
            "cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000,
        },
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CGROUPS)
def test_cgroup_limits_count(name, monkeypatch, tmp_path):
    membership, files = CGROUPS[name]
    for file, content in {"membership": membership.strip(), **files}.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"{content}\n")
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (host.total_memory(), host.available_memory(), host.cores()) == (GIB, GIB * 3 // 4, 1)
    assert access.environment()["OMP_NUM_THREADS"] == "1"


@pytest.mark.parametrize(
    ("cuda", "hip", "message"), [("13.0", None, "built for CUDA 13.0.*Update the driver"), (None, "7.0", "ROCm build")]
)
def test_a_gpu_that_torch_cannot_use_is_explained(cuda, hip, message, monkeypatch):
    def too_old(_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(machine, "confine", lambda _: None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_properties": too_old,
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    with pytest.raises(MachineError, match=message):
        machine.probe("auto")


def test_windows_is_refused_in_a_sentence():
    script = """
        import sys
        sys.modules["fcntl"] = sys.modules["resource"] = None
        from agent.cli.app import main
        main()
    """
    done = python(script, "doctor")
    assert done.returncode == 3 and "only on Linux" in done.stderr and "Traceback" not in done.stderr


def test_a_toolchain_that_variables_point_to_reaches_the_sandbox(monkeypatch, tmp_path):
    for folder in ("include", "nvcc_include", "gcc/bin"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "include/site.h").write_text("int answer() { return 42; }\n")
    (tmp_path / "gcc/bin/g++").touch(0o755)
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", f"{tmp_path}/include")
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", f"-ccbin={tmp_path}/gcc/bin -I{tmp_path}/nvcc_include")
    assert {tmp_path / "gcc", tmp_path / "nvcc_include"} <= set(access.readable([]))
    with Evaluator() as fresh:
        top = native("#include <site.h>") + "import os\nassert '-ccbin' in os.environ['NVCC_PREPEND_FLAGS']"
        assert RELU.judge(fresh, top=top).verified


def test_missing_python_headers_are_the_machines_fault(evaluator, monkeypatch, tmp_path):
    """The real compiler, without the option that finds those headers."""
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/bash\nexec c++ "${@/*include\\/python3*/\\/nowhere}"\n')
    compiler.chmod(0o755)
    here = evaluator.machine("cpu")
    monkeypatch.setenv("CXX", str(compiler))
    spawner = Spawner()
    try:
        SelfTest(spawner).check(KERNELS["cpp"], "cpp", here)
        with pytest.raises(MachineError, match="python3-dev"):
            SelfTest(spawner).check(KERNELS["load_inline"], "cpp", here)
    finally:
        spawner.close()


@pytest.mark.parametrize(
    ("name", "target", "instruction"),
    [("sm_75", "sm_75", "mma.sync"), ("sm_90", "sm_90a", "wgmma"), ("sm_100", "sm_100a", "tcgen05"), ("sm_120", "sm_120a", "mma.sync")],
)  # fmt: skip
def test_each_architecture_gets_its_own_target_and_advice(name, target, instruction, nvcc, tmp_path):
    architecture = Architecture.of(name)
    assert architecture.target == target and instruction in str(architecture)
    assert ("no TF32" in str(architecture)) == (name == "sm_75")
    if name.replace("sm", "compute") in subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split():
        subprocess.run(
            [nvcc, f"-arch={target}", "--dryrun", "-cubin", "-x", "cu", "-"],
            cwd=tmp_path,
            check=True,
            capture_output=True,
            input="",
            text=True,
        )


@pytest.mark.gpu
def test_gpu_memory_is_shared_by_ipc_handle_where_descriptors_are_refused(evaluator):
    """The problem runs in the judge, so it can make the driver refuse there as WSL2's does."""
    top = """
        from cuda.bindings import driver
        driver.cuMemCreate = lambda *_: (driver.CUresult.CUDA_ERROR_INVALID_VALUE, None)
    """
    task = Task("return torch.relu(x)", "torch.rand(8, 33)", top=top, settings=GPU)
    verdict = task.judge(evaluator)
    assert verdict.verified, verdict.reason
    assert task.judge(evaluator, "return x").status == "incorrect"


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["triton", "cuda", "load_inline"])
def test_the_gpu_samples_pass_the_self_test(language, evaluator):
    spawner = Spawner()
    try:
        SelfTest(spawner).check("", language, evaluator.machine("cuda"))
    finally:
        spawner.close()
