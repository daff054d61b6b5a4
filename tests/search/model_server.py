"""A scripted OpenAI-compatible server on the loopback interface, and a tiny problem for it to answer."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from sources import Task

ROOT = Path(__file__).parents[2]
KEY = "test-0123456789abcdefghij"
TASK = Task("return torch.relu(x) * 2", "torch.randn(16, 64)")
RIGHT = TASK.candidate("return x + x.abs()")
WRONG = TASK.candidate("return x * 2")
BROKEN = TASK.candidate("return x +* 2")
USAGE = {"prompt_tokens": 100, "completion_tokens": 20}


@dataclass
class Answer:
    body: str = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    endless: bool = False  # keep-alive newlines follow until the client leaves


def whole(value, status=200, **headers):
    return Answer(json.dumps(value), status, {"Content-Type": "application/json", **headers})


def refusal(status, message, code=None, **headers):
    return whole({"error": {"message": message, "code": code}}, status, **{"Retry-After": "0", **headers})


def stream(*events):
    lines = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
    return Answer("".join(f"data: {line}\n\n" for line in lines), headers={"Content-Type": "text/event-stream"})


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def says(text, finish="stop", **usage):
    halves = [delta(content=text[: len(text) // 2]), delta(content=text[len(text) // 2 :])]
    return stream(*halves, delta(finish), {"choices": [], "usage": USAGE | usage}, "[DONE]")


def writes(code, **usage):
    return says(f"Here it is:\n\n```python\n{code}```\n", **usage)


class ModelServer(ThreadingHTTPServer):
    """Gives its answers in order. The last is repeated. An answer may be a function of the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answers, self.requests, self.paths, self.keys = [], [], [], []
        self.lock, self.closing = threading.Lock(), threading.Event()

    @property
    def prompts(self):
        return [request["messages"][0]["content"] for request in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.paths.append(self.path)
            server.keys.append(self.headers["Authorization"])
            answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        answer = answer(request) if callable(answer) else answer
        with suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.body.encode())
            while answer.endless and not server.closing.wait(0.05):
                self.wfile.write(b"\n")

    def log_message(self, *_):
        pass


def start(*arguments):
    command = [sys.executable, "-m", "agent", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, timeout=300):
    """The exit code, the JSON lines that have a status, and standard error."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert "Traceback" not in errors and KEY not in output + errors, errors
    return process.returncode, [line for line in map(json.loads, output.splitlines()) if "status" in line], errors


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
