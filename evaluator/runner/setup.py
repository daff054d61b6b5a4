"""The first thing that a candidate's worker does. It imports no torch, whose threads would escape the sandbox."""

import os
import sys
import tempfile
from pathlib import Path

from evaluator.facts import Machine
from evaluator.process.sandbox import Grants, confine


def start_cuda(device: str) -> None:
    from cuda.bindings import driver

    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(int(device.removeprefix("cuda:")))[1])


def enter_sandbox(grants: Grants, machine: Machine, build: Path, scratch: Path) -> None:
    os.chdir(scratch)
    tempfile.tempdir = None
    sys.dont_write_bytecode = True
    os.environ.pop("FUSEWRIGHT_CACHE", None)
    os.environ.update(
        HOME=str(scratch),
        TMPDIR=str(scratch),
        XDG_CACHE_HOME=str(build),
        TORCH_EXTENSIONS_DIR=str(build / "extensions"),
        TORCHINDUCTOR_CACHE_DIR=str(build / "inductor"),
        TRITON_CACHE_DIR=str(build / "triton"),
        CUDA_CACHE_PATH=str(build / "cuda"),
    )
    if grants.gpu:
        digits = machine.architecture.removeprefix("sm_")
        os.environ["TORCH_CUDA_ARCH_LIST"] = f"{digits[:-1]}.{digits[-1]}"
    if (reached := confine(grants)).level != machine.isolation.level:
        raise OSError(f"the sandbox reached level '{reached.level}', not '{machine.isolation.level}'")
