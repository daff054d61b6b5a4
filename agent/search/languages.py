"""The kernel languages that a model may write in."""

from agent.search.session import Session
from evaluator.device.architectures import Architecture
from evaluator.facts import Machine
from evaluator.languages import LANGUAGES, Language


def buildable(machine: Machine) -> list[Language]:
    """Those that run on the machine's device, and whose tools it has."""
    on_gpu = Architecture.of(machine.architecture) is not None
    return [each for each in LANGUAGES.values() if each.on_gpu == on_gpu and each.needs in machine.versions]


def offered(session: Session) -> list[Language]:
    """The one that --backend names, or else all that the machine builds, with its default first."""
    first = LANGUAGES[session.backend]
    others = [] if session.options.backend else [each for each in buildable(session.machine) if each is not first]
    return [first, *others] if first.needs in session.machine.versions or not others else others
