"""`doctor`: what this machine can do, and what it lacks."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from agent.options import Options, load_options
from agent.report.console import say_json, say_table
from agent.search.venues import open_venue
from evaluator import FusewrightError, MachineError, Settings, Venue
from evaluator.device.architectures import Architecture
from evaluator.executors import samples
from evaluator.executors.self_test import PYTHON_HEADERS
from evaluator.facts import Machine
from evaluator.process.cache_root import cache_root
from evaluator.text import shorten

# tool: (what it is for, how to get it, whether only a GPU needs it)
_TOOLS = {
    "torch": ("everything", "pip install torch", False),
    "c++": ("C++ kernels and torch.compile", "install g++, or set CXX", False),
    "ninja": ("candidates that use load_inline", "pip install ninja", False),
    "triton": ("Triton kernels and the fuser on a GPU", "pip install triton", True),
    "nvcc": ("CUDA C++ kernels", "install the CUDA toolkit, or set CUDA_HOME", True),
    "compute-sanitizer": ("memcheck before a GPU kernel is stored", "install the CUDA toolkit", True),
    "ncu": ("hardware counters in prompts", "install Nsight Compute", True),
}
_SANDBOX_FIXES = {"landlock": "Landlock needs Linux 5.13 or newer", "seccomp": "seccomp needs libseccomp2"}


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def doctor(given: dict[str, Any], as_json: bool) -> int:
    """Fails where a kernel in the language that `run` would use is not verified."""
    options = load_options(given)
    with open_venue(options) as venue:
        machine = venue.machine(options.device)
        checks = [*_hardware(machine), *_tools(venue, machine), *_kernels(venue, machine, options), *_setup(options)]
    if as_json:
        for check in checks:
            say_json({"check": check.name, "ok": check.ok, "detail": check.detail})
    else:
        say_table(["check", "state", "detail"], [[c.name, "ok" if c.ok else "missing", c.detail] for c in checks])
    needed = f"{options.backend or ('cpp' if machine.device == 'cpu' else 'triton')} kernel"
    return 0 if any(check.name == needed and check.ok for check in checks) else MachineError.exit_code


def _hardware(machine: Machine) -> Iterator[Check]:
    size = f"{machine.cores} cores, {machine.memory_bytes >> 30} GiB"
    yield Check("device", True, f"{machine.name} ({machine.architecture}, {size})")
    if architecture := Architecture.of(machine.architecture):
        old = "" if architecture.suits_triton else "; Triton uses no tensor cores here, so prefer --backend cuda"
        yield Check("GPU", True, f"driver {machine.versions.get('driver', 'unknown')}{old}")
    else:
        yield Check("GPU", False, "none in use: kernels are C++, at smaller sizes")
    level, means = machine.isolation.level, machine.isolation.means
    fixes = "".join(f"; {fix}" for name, fix in _SANDBOX_FIXES.items() if name not in means)
    yield Check("sandbox", level == "full", f"{level}: {', '.join(means) or 'no means'}{fixes}")


def _tools(venue: Venue, machine: Machine) -> Iterator[Check]:
    for tool, (purpose, fix, gpu_only) in _TOOLS.items():
        if machine.device != "cpu" or not gpu_only or tool in machine.versions:
            yield Check(tool, tool in machine.versions, machine.versions.get(tool, f"needed for {purpose}: {fix}"))
    if venue.run_job("evaluator.device.machine:has_python_headers"):
        yield Check("Python.h", True, machine.versions["python"])
    else:
        yield Check("Python.h", False, f"needed for Triton, load_inline and torch.compile. {PYTHON_HEADERS}")


def _kernels(venue: Venue, machine: Machine, options: Options) -> Iterator[Check]:
    """Each is built and judged as a candidate is, in the real sandbox."""
    limits = options.settings.model_dump(include={"timeout", "build_timeout", "require_sandbox"})
    settings = Settings(device=machine.device, baselines=("eager",), **limits)
    for name in ("triton", "cuda") if settings.on_gpu else ("cpp", "load_inline"):
        try:
            verdict = venue.evaluate(samples.PROBLEM, samples.KERNELS[name], settings, stock_build=True)
            detail = "built and verified" if verdict.verified else f"{verdict.status}: {verdict.reason}"
            yield Check(f"{name} kernel", verdict.verified, shorten(detail, 500))
            if name == "triton" and verdict.verified and "compute-sanitizer" in machine.versions:
                checked = venue.memcheck(samples.PROBLEM, samples.KERNELS[name], settings, verdict)
                yield Check("memcheck", checked.memcheck == "passed", checked.reason or checked.memcheck)
        except FusewrightError as error:
            yield Check(f"{name} kernel", False, shorten(str(error), 500))


def _setup(options: Options) -> Iterator[Check]:
    if options.command or options.base_url or os.environ.keys() & {"OPENAI_API_KEY", "OPENAI_BASE_URL"}:
        yield Check("model", True, "configured")
    else:
        yield Check("model", False, "the fuser needs none; for --model, set OPENAI_API_KEY or --base-url")
    yield Check("cache", True, str(cache_root()))
