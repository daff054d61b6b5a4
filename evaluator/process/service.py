"""The worker's end of its channel: carry out requests until the owner hangs up."""

import faulthandler
import os
import pickle
import pkgutil
import socket
import traceback
from typing import Any

from pydantic_core import to_json

from evaluator.errors import Failure, FusewrightError
from evaluator.process import channel
from evaluator.text import normalise

_owner: socket.socket  # a process serves one owner for its whole life


def serve(descriptor: int) -> None:
    global _owner
    _owner = socket.socket(fileno=descriptor)
    _owner.set_inheritable(False)
    faulthandler.enable(all_threads=False)
    service, pid = None, os.getpid()
    while True:
        try:
            payload, descriptors = channel.receive(_owner)
        except EOFError:
            return
        answer: dict[str, Any]
        try:
            verb, name, arguments = pickle.loads(payload)
            function = getattr(service, name) if verb == "call" else pkgutil.resolve_name(name)
            result = function(*descriptors, **arguments)
            if verb == "start":
                service, result = result, None
            answer = {"result": result}
        except Failure as failure:
            answer = {"error": failure.status, "message": normalise(failure.reason)}
        except FusewrightError as error:
            answer = {"error": type(error).__name__, "message": normalise(str(error))}
        except Exception:
            answer = {"error": "unexpected", "message": normalise(traceback.format_exc())}
        if os.getpid() != pid:  # a forked copy came back here, and must not answer too
            return
        tell(answer)


def report_compiling(compiling: bool) -> None:
    """Say that this process starts or stops compiling, which counts against the build's time limit."""
    tell({"compiling": compiling})


def become(command: list[str], code: str) -> None:
    """Replace this process with `command`, which ends in a Python interpreter that runs `code` and serves on."""
    _owner.set_inheritable(True)
    tell({"result": None})
    os.execvp(command[0], [*command, "-c", f"{code}\nfrom {__name__} import serve\nserve({_owner.fileno()})"])


def tell(message: dict[str, Any]) -> None:
    channel.send(_owner, to_json(message))
