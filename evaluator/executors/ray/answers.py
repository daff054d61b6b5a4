"""What comes back from a cluster is JSON: a result, or an error with the name of its class."""

import traceback
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from evaluator.errors import PASSED_ON, FusewrightError, MachineError
from evaluator.text import normalise


class _Answer(BaseModel):
    result: Any = None
    error: str | None = None
    message: str = ""


def answer(work: Callable[[], Any]) -> bytes:
    try:
        return to_json({"result": work()})
    except FusewrightError as error:
        name, message = type(error).__name__, str(error)
    except Exception:
        name, message = MachineError.__name__, f"The evaluator failed:\n{traceback.format_exc()}"
    return to_json({"error": name, "message": normalise(message)})


def result_of(payload: bytes) -> Any:
    """The result in an answer. Its error is raised."""
    found = _Answer.model_validate_json(payload)
    if found.error:
        raise PASSED_ON.get(found.error, MachineError)(found.message)
    return found.result


def last_line(text: object) -> str:
    """Of one of Ray's errors or logs, the line that names the cause."""
    return str(text).strip().rpartition("\n")[2].strip()[:500]
