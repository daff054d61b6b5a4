"""Writes fixtures/ by running the released commit. Nothing else may change that folder.

git worktree add ../released 067bdcc
PYTHONPATH=$PWD/../released python tests/released/record_release.py
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from released_contract import COMMANDS, FIXTURES, RECORDED_FOLDER, exported_names, fields_in, flags_in

PROBLEM = """import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(features))

    def forward(self, x):
        return torch.relu(x * self.gain + 1)


batch_size = 8
features = 32


def get_inputs():
    return [torch.randn(batch_size, features)]


def get_init_inputs():
    return [features]
"""
CANDIDATE = PROBLEM.partition("\n\nbatch_size")[0].replace("class Model", "class ModelNew")
INPUTS = {
    "scale.py": PROBLEM,
    "shift.py": PROBLEM.replace("features = 32", "features = 16"),
    "first.py": PROBLEM.replace("features = 32", "features = 8"),
    "second.py": PROBLEM.replace("features = 32", "features = 4"),
    "reply.md": f"```python\n{CANDIDATE}```\n",
    "level1/1_Scale.py": PROBLEM,
    "samples/level_1_problem_1_sample_0_kernel.py": CANDIDATE,
    "fusewright.toml": "timeout = 300\n\n[set]\nbatch_size = 4\n",
}
COMMAND = [sys.executable, "-m", "agent"]
QUICK = ["--device", "cpu", "--baselines", "eager"]
SCRIPTED = ["--command", "cat reply.md", "--no-fuser", "--turns", "1", "--width", "1", *QUICK]


def output_of(*arguments, cwd):
    return subprocess.run([*COMMAND, *arguments], cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout


def interrupt(*problems, cwd):
    """Press Ctrl-C once the last problem's reply is on disk."""
    logs = f"runs/*-{Path(problems[-1]).stem}-*/events.jsonl"
    with subprocess.Popen([*COMMAND, "run", *problems, *SCRIPTED], cwd=cwd) as process:
        while process.poll() is None and not any(b"proposed" in log.read_bytes() for log in cwd.glob(logs)):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)


def line_fields(*arguments, cwd):
    shapes = [fields_in(json.loads(line)) for line in output_of(*arguments, "--json", cwd=cwd).splitlines()]
    return [shape for index, shape in enumerate(shapes) if shape not in shapes[:index]]


def save(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")


def record(workspace):
    for name, text in INPUTS.items():
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_text(text)
    output_of("run", "scale.py", *QUICK, cwd=workspace)
    output_of("export", "scale", "-o", "fast.py", *QUICK, cwd=workspace)
    interrupt("shift.py", cwd=workspace)
    interrupt("first.py", "second.py", cwd=workspace)

    shutil.rmtree(FIXTURES / "workspace", ignore_errors=True)
    shutil.copytree(workspace, FIXTURES / "workspace", ignore=shutil.ignore_patterns("*.lock", "__pycache__"))
    for file in (FIXTURES / "workspace").rglob("*.json*"):
        file.write_text(file.read_text().replace(str(workspace), RECORDED_FOLDER))

    run, suite = next(workspace.glob("runs/*-shift-*")), next(workspace.glob("runs/*-suite-*.json"))
    commands = {"run": ["run", "--resume", run.name], "suite": ["run", "--resume", suite.stem], **COMMANDS}
    save("json_fields.json", {name: line_fields(*command, cwd=workspace) for name, command in commands.items()})
    names = re.findall(r"^  (\w+)  ", output_of("--help", cwd=workspace), re.MULTILINE)
    save("flags.json", {name: flags_in(output_of(name, "--help", cwd=workspace)) for name in names})
    save("exported_names.json", exported_names())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on that it ignores Ctrl-C
    with tempfile.TemporaryDirectory() as folder:
        record(Path(os.path.realpath(folder)))
