"""`doctor`: what this machine can do, and what it lacks."""

import os
from typing import Any

from agent.options import load_options
from agent.report.console import say_json, say_table
from agent.search.venues import open_venue
from evaluator import MachineError
from evaluator.process.cache_root import cache_root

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


def doctor(given: dict[str, Any], as_json: bool) -> int:
    options = load_options(given)
    with open_venue(options) as evaluator:
        machine = evaluator.machine(options.device)
    on_gpu, isolation = machine.device != "cpu", machine.isolation
    checks = [
        (
            "device",
            True,
            f"{machine.name} ({machine.architecture}, {machine.cores} cores, {machine.memory_bytes >> 30} GiB)",
        ),
        (
            "GPU",
            on_gpu,
            f"driver {machine.versions.get('driver', 'unknown')}"
            if on_gpu
            else "none in use: kernels are C++, at smaller sizes",
        ),
        ("sandbox", isolation.level == "full", f"{isolation.level}: {', '.join(isolation.means) or 'no means'}"),
    ]
    for tool, (purpose, fix, gpu_only) in _TOOLS.items():
        if on_gpu or not gpu_only or tool in machine.versions:
            checks.append((tool, tool in machine.versions, machine.versions.get(tool, f"needed for {purpose}: {fix}")))
    has_model = bool(options.command or options.base_url or os.environ.keys() & {"OPENAI_API_KEY", "OPENAI_BASE_URL"})
    checks.append(
        (
            "model",
            has_model,
            "configured" if has_model else "the fuser needs none; for --model, set OPENAI_API_KEY or --base-url",
        )
    )
    checks.append(("cache", True, str(cache_root())))
    if as_json:
        for name, present, detail in checks:
            say_json({"check": name, "ok": present, "detail": detail})
    else:
        say_table(
            ["check", "state", "detail"],
            [[name, "ok" if present else "missing", detail] for name, present, detail in checks],
        )
    return 0 if ("triton" if on_gpu else "c++") in machine.versions else MachineError.exit_code
