"""Finds out what this machine is and has."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import torch

from evaluator.errors import MachineError
from evaluator.facts import Machine
from evaluator.languages import LANGUAGES
from evaluator.process import host
from evaluator.process.sandbox import Grants, confine


def probe(device: str) -> Machine:
    """Runs in a worker of its own, because the only sure test of the sandbox is to enter it."""
    versions = _versions()
    cpu_name = _cpu_name()
    isolation = confine(Grants(read=[Path("/")], write=[], gpu=True))
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return Machine(
            device="cpu",
            name=cpu_name,
            architecture=torch.backends.cpu.get_cpu_capability(),
            cores=torch.get_num_threads(),
            memory_bytes=host.total_memory(),
            versions=versions,
            isolation=isolation,
        )
    index = int(device.partition(":")[2] or 0)
    if torch.version.hip:
        raise MachineError(
            f"torch {torch.__version__} is a ROCm build, and fusewright supports only NVIDIA's GPUs. Use --device cpu."
        )
    if not torch.version.cuda:
        fix = "Use --device cpu, or install a CUDA build."
        raise MachineError(f"No GPU for --device {device}: torch {torch.__version__} is a CPU build. {fix}")
    if index >= (count := torch.cuda.device_count()):
        raise MachineError(
            f"No GPU for --device {device}: torch sees {count}. Check `nvidia-smi`, or use --device cpu."
        )
    driver = _tool_version("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    try:
        properties = torch.cuda.get_device_properties(index)
    except RuntimeError as error:
        raise MachineError(
            f"CUDA does not start. torch is built for CUDA {torch.version.cuda}, and the driver's version is "
            f"{driver or 'unknown'}. Update the driver, install a torch for an older CUDA, or use --device cpu.\n"
            f"{str(error).strip()[:300]}"
        ) from None
    return Machine(
        device=f"cuda:{index}",
        name=properties.name,
        architecture=f"sm_{properties.major}{properties.minor}",
        cores=properties.multi_processor_count,
        memory_bytes=properties.total_memory,
        versions=versions | {"cuda": torch.version.cuda} | ({"driver": driver} if driver else {}),
        isolation=isolation,
    )


def has_python_headers() -> bool:
    """Triton's launchers, `load_inline` and torch.compile all include Python.h."""
    return Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file()


def _cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1].strip() if found else f"{platform.machine()} CPU"


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in sorted({language.needs for language in LANGUAGES.values() if not language.builds_at_import}):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    tools = {
        "c++": os.environ.get("CXX", "c++"),
        **{name: name for name in ("nvcc", "ninja", "compute-sanitizer", "ncu")},
    }
    return versions | {name: found for name, tool in tools.items() if (found := _tool_version(tool, "--version"))}


def _tool_version(*command: str) -> str | None:
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"\d+\.\d+(\.\d+)*", output)
    return found[0] if found else None
