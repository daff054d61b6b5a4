"""Where in a kernel's code its warps spend their time, from Nsight Compute's samples."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from evaluator.judge.tools import NSIGHT_COMPUTE
from evaluator.verdict import Stretch

SAMPLER = [*NSIGHT_COMPUTE, "--section=SourceCounters", "--page=source", "--print-source=cuda,sass"]

# Shares of a kernel's samples. Together they give a few dozen stretches.
_STANDS_ALONE, _LONGEST, _SLIGHTEST = 0.015, 0.05, 0.004


class _Instruction(NamedTuple):
    text: str
    line: str
    counts: Counter[str]  # by the names of Nsight Compute's columns

    @property
    def samples(self) -> int:
        return self.counts["# Samples"]

    @property
    def opcode(self) -> str:
        return next(word for word in self.text.split() if not word.startswith("@")).partition(".")[0]


def stretches(log: str) -> dict[str, list[Stretch]]:
    """For each kernel that was built with line information, in the order of its instructions."""
    found = {}
    for name, by_address in _kernels(log).items():
        code = [by_address[address] for address in sorted(by_address)]
        if (whole := _total(code))["# Samples"]:
            found[name] = [_describe(part, whole) for part in _cut(code, whole["# Samples"])]
    return found


def _kernels(log: str) -> dict[str, dict[int, _Instruction]]:
    """The page lists each file's lines, with each line's instructions below it."""
    kernels: dict[str, dict[int, _Instruction]] = {}
    name, line, columns = "", "", list[str]()
    for record in log.split("\n"):  # it is no true CSV, since quotes in the source are not escaped
        match row := record.strip()[1:-1].split('","'):
            case ["Function Name", function]:
                name = function[:90]
            case ["Line No", *_]:
                columns = row
            case ["", _, address, text, *_] if address.startswith("0x"):
                counts = Counter({key: int(cell) for key, cell in zip(columns, row, strict=False) if cell.isdecimal()})
                kernels.setdefault(name, {}).setdefault(int(address, 16), _Instruction(text, line, counts))
            case [number, text, *_] if number.isdecimal():
                line = text.strip()
    return kernels


def _cut(code: list[_Instruction], samples: int) -> Iterator[list[_Instruction]]:
    """Most lines that wait are in inlined helpers. Only their place in the code tells one wait from another."""
    start = own = 0
    for end, instruction in enumerate(code, 1):
        own += instruction.samples
        borders_on_a_wait = any(each.samples >= _STANDS_ALONE * samples for each in code[end - 1 : end + 1])
        if borders_on_a_wait or own >= _LONGEST * samples or end == len(code):
            if own >= _SLIGHTEST * samples:
                yield code[start:end]
            start, own = end, 0


def _describe(part: list[_Instruction], whole: Counter[str]) -> Stretch:
    own, lines = _total(part), Counter[str]()
    for instruction in part:
        lines[instruction.line] += instruction.samples
    stalls = Counter({key[6:]: count for key, count in own.items() if key.startswith("stall_") and " " not in key})
    stalls["wgmma or other"] = own["# Samples"] - stalls.total()  # the page has no column for that wait
    return Stretch(
        percent=100 * own["# Samples"] / whole["# Samples"],
        instructions=len(part),
        opcodes=dict(Counter(instruction.opcode for instruction in part).most_common(4)),
        runs=max(instruction.counts["Instructions Executed"] for instruction in part),
        stalls={reason: 100 * count / own["# Samples"] for reason, count in (+stalls).most_common(2)},
        bank_conflicts=100 * own["L1 Wavefronts Shared Excessive"] / max(1, whole["L1 Wavefronts Shared"]),
        line=lines.most_common(1)[0][0][:140],
    )


def _total(code: list[_Instruction]) -> Counter[str]:
    total = Counter[str]()
    for instruction in code:
        total.update(instruction.counts)
    return +total
