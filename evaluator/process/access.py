"""What a worker may see: its environment, and the files that a candidate may read."""

import os
import re
import shutil
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from evaluator.process import host
from evaluator.process.pretrained import CACHE_SETTINGS

# Variables that name files or folders of the toolchain, which a candidate may therefore read.
_TOOLCHAIN_PATHS = (
    *("CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "CONDA_BUILD_SYSROOT", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"),
    *("TRITON_CUOBJDUMP_PATH", "TRITON_NVDISASM_PATH", "TRITON_LIBDEVICE_PATH", "TRITON_LIBCUDA_PATH"),
    *("TRITON_CUDACRT_PATH", "TRITON_CUDART_PATH"),
)
_NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_INHERITED = (
    *("HOME", "USER", "LANG", "LC_ALL", "TMPDIR", "XDG_CACHE_HOME", "FUSEWRIGHT_CACHE"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "CONDA_PREFIX", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR"),
    *("CC", "CXX", "NVCC_CCBIN", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TRITON_INTERPRET"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_CORETYPE"),
    *_TOOLCHAIN_PATHS,
    *_NVCC_FLAGS,
    *CACHE_SETTINGS,
)
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys", "/nix/store", "/opt/nvidia"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/localtime"),
    *("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/os-release"),
)
PACKAGE = Path(__file__).resolve().parents[1]
# The start of a `python -c` program. `-c` puts the current folder first on the path, where a file could hide a package.
FIND_PACKAGE = f"import sys; del sys.path[0]; sys.path.append({str(PACKAGE.parent)!r})"


def environment() -> dict[str, str]:
    """An allow-list, so that no key or token reaches any worker."""
    allowed = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if host.core_quota():  # torch would start a thread for each of the machine's cores
        allowed.setdefault("OMP_NUM_THREADS", str(host.cores()))
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    # ninja lies beside the interpreter, which may be run without its virtual environment on PATH.
    path = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath), f"{toolkit}/bin"]
    return allowed | {
        "PATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "FUSEWRIGHT_WORKER": "1",  # a problem's embedded modules then come before any on disk
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for a GPU must not start CUDA, which does not survive a fork
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "GOMP_SPINCOUNT": "10000",  # the judge's idle threads must not spin through a runner's timed call
    }


def readable(private: Iterable[Path]) -> list[Path]:
    """The system, the Python installation and the toolchain, less any private folder that lies inside them."""
    hidden = {folder.resolve() for folder in (*private, Path.home() / ".local")}
    wanted = {path.resolve() for path in (*map(Path, _SYSTEM), *_python(), *_toolchain()) if os.access(path, os.R_OK)}
    return sorted({part for path in wanted for part in _without(path, hidden)})


def _python() -> Iterator[Path]:
    yield from map(Path, (sys.prefix, sys.base_prefix, site.getusersitepackages(), *site.getsitepackages()))
    yield from (Path(sys.executable).parent, Path(sys.prefix) / "pyvenv.cfg", PACKAGE)
    # Other entries of sys.path are the user's own code, unless packages were installed there.
    yield from (Path(entry) for entry in sys.path if entry and any(Path(entry).glob("*.dist-info")))


def _toolchain() -> Iterator[Path]:
    variables = environment()
    flags = " ".join(variables.get(name, "") for name in _NVCC_FLAGS)
    hosts = [*re.findall(r"(?:-ccbin|--compiler-bindir)[= ]+(\S+)", flags), *variables.get("NVCC_CCBIN", "").split()]
    compilers = [variables.get("CC", "cc"), variables.get("CXX", "c++"), *hosts, *(f"{folder}/g++" for folder in hosts)]
    for tool in (*compilers, "nvcc", "compute-sanitizer", "ncu"):
        if found := shutil.which(tool, path=variables["PATH"]):
            program = Path(found).resolve()
            yield program
            if program.parent.name == "bin":
                yield program.parents[1]
    if ninja := shutil.which("ninja", path=variables["PATH"]):
        yield Path(ninja)
    yield from map(Path, re.findall(r"(?:-I|-L|-isystem)[= ]*(/\S+)", flags))
    for name in _TOOLCHAIN_PATHS:
        yield from (Path(entry) for entry in variables.get(name, "").split(os.pathsep) if entry.startswith("/"))


def _without(path: Path, hidden: set[Path]) -> Iterator[Path]:
    if path in hidden:
        return
    if not any(path in folder.parents for folder in hidden):
        yield path
        return
    for child in path.iterdir():
        if not child.is_symlink():
            yield from _without(child, hidden)
