"""Tells a broken toolchain from a broken candidate, by building and running a kernel that is known to be right."""

import tempfile
import threading
from pathlib import Path

from evaluator.errors import Failure, MachineError
from evaluator.executors.samples import KERNELS
from evaluator.facts import Machine
from evaluator.process.candidate import Candidate, CandidateWorker
from evaluator.process.spawner import Spawner
from evaluator.settings import Settings

PYTHON_HEADERS = "Install Python's headers, for example with `apt install python3-dev`."
# A sign in the failure's text, and what to do about it.
_FIXES = {
    "Python.h": PYTHON_HEADERS,
    "unsupported GNU version": "Set NVCC_CCBIN to an older g++.",
    "Unsupported gpu architecture": "Install a CUDA toolkit that supports this GPU, and set CUDA_HOME.",
    "CUDA error 35": "The driver is too old for this nvcc. Update it, or set CUDA_HOME to an older toolkit.",
    "Failed to find C compiler": "Install gcc, or set CC.",
    "libcuda.so": "Set TRITON_LIBCUDA_PATH to the folder that holds the driver's libcuda.so.1.",
    "Ninja is required": "Run `pip install ninja`.",
    "Permission denied": "The sandbox reads only the toolchain's own folders. docs/sandbox.md says how to add one.",
}


class SelfTest:
    """Runs a language's sample in the real sandbox, once, after the first candidate in that language has failed."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner, self._lock = spawner, threading.Lock()
        self._faults: dict[tuple[str, str], str] = {}

    def check(self, source: str, language: str, machine: Machine) -> None:
        """Raises if a right candidate in this language would have failed too."""
        language = "triton" if language in ("gluon", "helion") else language  # they launch through it
        needs = [language, "load_inline"] if "load_inline" in source and language in ("cpp", "cuda") else [language]
        for name in filter(KERNELS.__contains__, needs):
            with self._lock:
                if (machine.device, name) not in self._faults:
                    self._faults[machine.device, name] = self._fault(name, machine)
            if fault := self._faults[machine.device, name]:
                fix = next((fix for sign, fix in _FIXES.items() if sign in fault), "Run `fusewright doctor`.")
                raise MachineError(f"This machine can't run even a minimal {name} kernel. {fix}\n{fault}")

    def _fault(self, name: str, machine: Machine) -> str:
        device = "cpu" if name in ("cpp", "load_inline") else machine.device
        source = f"{KERNELS[name]}\nModelNew()(torch.ones(256, device='{device}')).cpu()\n"
        with tempfile.TemporaryDirectory(prefix="fusewright-") as folder:
            try:
                CandidateWorker(
                    self._spawner, Candidate(source, Path(folder)), Settings(device=machine.device), machine
                ).close()
            except Failure as failure:
                return failure.reason
        return ""
