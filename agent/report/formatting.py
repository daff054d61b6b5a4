"""Verdicts and names as text, for the command line, the API and the HTML page alike."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evaluator import Verdict
    from evaluator.verdict import CompileReport

_BEYOND_ASCII = re.compile(r"[^\t\n -~]")
_BASELINE_NAMES = {"eager": "eager", "compile": "torch.compile", "max-autotune": "max-autotune"}


def printable(text: str) -> str:
    """Spell out control codes, and the characters that hide or reorder text."""
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)


def describe(verdict: "Verdict") -> str:
    """A first line that gives the outcome, and indented lines that qualify it."""
    if not verdict.verified:
        return "\n    ".join([verdict.status, *verdict.reason.splitlines()])
    facts = [
        f"{verdict.time_ms:.4g} ms",
        *(f"{value:.2f}x {baseline_name(name)}" for name, value in verdict.speedups.items()),
    ]
    if verdict.own_kernel_share is not None:
        facts.append(f"{verdict.own_kernel_share:.0%} in its own kernels")
    remarks = [
        *verdict.labels.values(),
        *([describe_sizes(verdict)] if verdict.sizes else []),
        *(f"the time of {baseline_name(name)} is that of launching it" for name in verdict.launch_bound),
        *_unfrozen(verdict),
        *_training_memory(verdict),
        *(f"tuned: {name} = {value}" for name, value in verdict.tuned.items()),
        *(f"no {name} baseline: {why}" for name, why in verdict.left_out.items() if name in _BASELINE_NAMES),
    ]
    return "\n    ".join([f"verified  {', '.join(facts)}", *remarks])


def describe_sizes(verdict: "Verdict") -> str:
    spans = {name: [size.values[name] for size in verdict.sizes] for name in verdict.sizes[0].values}
    ranges = ", ".join(f"{name} {min(values)}..{max(values)}" for name, values in spans.items())
    return f"right at {len(verdict.sizes)} sampled sizes of {ranges}"


def size_lines(verdict: "Verdict") -> list[str]:
    """A line for each sampled size."""
    lines = []
    for size in verdict.sizes:
        facts = ["own kernels" if size.own_kernels else "library calls"]
        if size.timing:
            facts.append(f"{size.timing.median_ms:.4g} ms")
        facts += [f"{speedup:.2f}x {baseline_name(name)}" for name, speedup in size.speedups.items()]
        if size.memchecked:
            facts.append("memcheck passed")
        lines.append(f"{', '.join(f'{name}={value}' for name, value in size.values.items())}: {', '.join(facts)}")
    return lines


def describe_compilation(report: "CompileReport") -> str:
    values = ", ".join(f"{name} = {value}" for name, value in report.values.items())
    outcome = ["does not compile" if report.error else "compiles"]
    outcome += [f"for {report.architecture}"] if report.architecture else []
    outcome += [f"with {values}"] if values else []
    kernels = [
        f"{kernel.name}: {kernel.registers} registers, {kernel.spill_bytes} bytes spilled, "
        f"{kernel.stack_bytes} bytes of stack, {kernel.shared_bytes} bytes of shared memory"
        for kernel in report.kernels
    ]
    stopped = f"Without a device, the call got no further than this:\n{report.stopped}" if report.stopped else ""
    return "\n    ".join(
        [
            " ".join(outcome),
            *report.error.splitlines(),
            *kernels,
            *report.loops,
            *report.warnings,
            *stopped.splitlines(),
        ]
    )


def _unfrozen(verdict: "Verdict") -> list[str]:
    """Only where deriving weights costs more than the noise of a few calls."""
    if verdict.timing and verdict.unfrozen_ms and verdict.unfrozen_ms > 1.25 * verdict.timing.high_ms:
        return [f"{verdict.unfrozen_ms:.4g} ms when the weights change before every call"]
    return []


def _training_memory(verdict: "Verdict") -> list[str]:
    timings = [("", verdict.timing), *((f" for {baseline_name(name)}", t) for name, t in verdict.baselines.items())]

    def line(title: str, field: str) -> list[str]:
        sizes = [f"{size / 2**20:,.1f} MiB{who}" for who, t in timings if (size := getattr(t, field)) is not None]
        return [f"{title}: {', '.join(sizes)}"] if sizes else []

    saved = line("saved for the backward pass", "saved_bytes")
    return saved and saved + line("peak memory", "peak_memory_bytes")


def baseline_name(name: str) -> str:
    return _BASELINE_NAMES.get(name, f"the {name}")
