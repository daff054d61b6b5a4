"""The first thing that a candidate's worker does. It imports no torch, whose threads would escape the sandbox."""

import importlib.util
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from evaluator.errors import MachineError
from evaluator.facts import Machine
from evaluator.process.access import PACKAGE
from evaluator.process.candidate import Provisions
from evaluator.process.pretrained import CACHE_SETTINGS
from evaluator.process.sandbox import Grants, confine
from evaluator.runner.line_info import keep_lines


def start_cuda(device: str) -> None:
    from cuda.bindings import driver

    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(int(device.removeprefix("cuda:")))[1])


def enter_sandbox(grants: Grants, machine: Machine, build: Path, scratch: Path, provisions: Provisions) -> None:
    pretrained = provisions.pretrained
    os.chdir(scratch)
    tempfile.tempdir = None
    sys.dont_write_bytecode = True
    for name in ("FUSEWRIGHT_CACHE", "TORCH_HOME", *CACHE_SETTINGS):
        os.environ.pop(name, None)
    if pretrained.hub_cache:
        os.environ.update(HF_HUB_CACHE=str(pretrained.hub_cache))
    os.environ.update(
        HOME=str(scratch),
        TMPDIR=str(scratch),
        XDG_CACHE_HOME=str(build),
        TORCH_EXTENSIONS_DIR=str(build / "extensions"),
        TORCHINDUCTOR_CACHE_DIR=str(build / "inductor"),
        TRITON_CACHE_DIR=str(build / "triton"),
        CUDA_CACHE_PATH=str(build / "cuda"),
        HF_HUB_OFFLINE="1",
    )
    if provisions.line_info:
        keep_lines(build)
    if grants.gpu:
        digits = machine.architecture.removeprefix("sm_")
        os.environ["TORCH_CUDA_ARCH_LIST"] = f"{digits[:-1]}.{digits[-1]}"
    torch_spec = importlib.util.find_spec("torch")
    assert torch_spec and torch_spec.origin
    if (reached := confine(grants)).level != machine.isolation.level:
        raise OSError(f"the sandbox reached level '{reached.level}', not '{machine.isolation.level}'")
    _check_access(Path(torch_spec.origin).parent, "install Python's packages")
    _check_access(PACKAGE, "install fusewright")
    _check_access(build, "set FUSEWRIGHT_CACHE to a folder")
    _check_access(scratch, "set TMPDIR to a folder")
    exec(provisions.preamble, {"__file__": str(build / "candidate.py")})
    for name, model in pretrained.links.items():
        for link in (scratch / name, build / name):  # for a path from the current folder, and one from `__file__`
            with suppress(OSError):  # it is there from an earlier use, or the candidate will say what it lacks
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(model)


def _check_access(folder: Path, fix: str) -> None:
    """Landlock's rules have no effect on some shared file systems, so that even a granted folder is closed."""
    try:
        os.scandir(folder).close()
    except PermissionError:
        raise MachineError(
            f"Landlock denies {folder} though it was granted, as happens on WSL2's /mnt/c and on Docker Desktop's "
            f"bind mounts. To mend this, {fix} on a Linux file system, such as your WSL home or a Docker volume."
        ) from None
