"""Chooses the code that a prompt shows: worked examples for the device, and a stored solution to a similar problem."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.fuser.proposer import AUTHOR as FUSER
from agent.search.languages import offered
from agent.search.session import Session
from agent.search.structure import likeness
from agent.store import bundled
from agent.store.outcomes import overall_outcome
from agent.store.records import Record
from agent.store.solutions import Solution
from evaluator import UsageError
from evaluator.device.architectures import Architecture
from evaluator.facts import Machine
from evaluator.languages import Language

_FOLDER = bundled.PROMPTS / "examples"
_ALIKE = 0.5
_FIRST_TRITON_FOR_TMA = (3, 6)  # the oldest that the example is written for


@dataclass(frozen=True)
class Example:
    """A problem, and a good answer in each of some languages, by their titles."""

    problem: str
    answers: dict[str, str]


def worked_example(session: Session) -> Example | None:
    """In the default language. The others get theirs here too, unless the tensor-core example shows them."""
    languages = offered(session)
    if session.settings.backward:
        return _example(_FOLDER / "backward", {each.title: f"{each.name}_kernel.py" for each in languages})
    shown = tensor_core_example(session)
    wanted = [each for each in languages if each is languages[0] or not (shown and each.title in shown.answers)]
    return _example(_FOLDER, {language.title: f"{language.name}_kernel.py" for language in wanted})


def tensor_core_example(session: Session) -> Example | None:
    if not session.description.cost.flops:
        return None
    files = {language.title: tensor_core_file(language, session.machine) for language in offered(session)}
    return _example(_FOLDER / "tensor_cores", {title: name for title, name in files.items() if name})


def tensor_core_file(language: Language, machine: Machine) -> str | None:
    """The example that uses this GPU's tensor cores with the installed version of the language."""
    architecture = Architecture.of(machine.architecture)
    if architecture is None:
        return None
    if language.name == "triton" and architecture.suits_triton:
        version = tuple(int(part) for part in machine.versions.get("triton", "0").split(".")[:2] if part.isdigit())
        has_tma = architecture.capability >= 90 and version >= _FIRST_TRITON_FOR_TMA
        return "triton_tma_kernel.py" if has_tma else "triton_kernel.py"
    return "cuda_kernel.py" if language.name == "cuda" and architecture.capability >= 70 else None


def similar_solution(session: Session) -> Solution | None:
    """A model's winning kernel for the most similar graph, in the same types and for the same tensor cores."""
    text = session.problem.text
    half = _has_half([str(value) for value in (*session.description.inputs, *session.description.outputs)])

    def suits(record: Record) -> bool:
        return (
            record.contest.problem != session.problem.name
            and record.contest.backward == session.settings.backward
            and record.origin.author != FUSER
            and overall_outcome(record.verdict) == "win"
            and _has_half(record.inputs + record.outputs) == half
            and _generation(record.machine) == _generation(session.machine)
        )

    found = []
    for language in offered(session):
        for solution in session.solutions.nearest(language.name, lambda other: likeness(text, other), _ALIKE):
            with suppress(UsageError):  # it has been edited since it was verified
                if suits(solution.record) and solution.source():
                    found.append((likeness(text, solution.problem().text), solution))
                    break
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _example(folder: Path, files: dict[str, str]) -> Example | None:
    paths = {title: folder / name for title, name in files.items()}
    answers = {title: path.read_text(encoding="utf-8") for title, path in paths.items() if path.exists()}
    return Example((folder / "problem.py").read_text(encoding="utf-8"), answers) if answers else None


def _has_half(tensors: list[str]) -> bool:
    return any(tensor.startswith(("float16", "bfloat16")) for tensor in tensors)


def _generation(machine: Machine) -> str:
    architecture = Architecture.of(machine.architecture)
    return architecture.tensor_core_instruction if architecture else "cpu"
