"""The build that torch has planned in a folder, and variations of it."""

import re
import shlex
import subprocess
from pathlib import Path

from evaluator.build.fast.slimming import INCLUDE


class Plan:
    """Reads the `build.ninja` that torch wrote. That file and the sources stay as they are."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "fast.log"
        self.text = (folder / "build.ninja").read_text()

    @property
    def library(self) -> Path:
        return self.folder / self._after("default ")

    @property
    def sources(self) -> list[Path]:
        found = re.findall(r"^build \S+: (?:\w+_)?compile (.+)$", self.text, re.MULTILINE)
        return [Path(path.replace("$ ", " ")) for path in found]

    @property
    def flags(self) -> list[str]:
        return shlex.split(f"{self._after('cflags = ')} {self._after('cuda_cflags = ')}")

    @property
    def extra_cflags(self) -> list[str]:
        """Those that follow torch's own, the last of which names the standard."""
        return shlex.split(re.split(r" -fPIC -std=\S+", self._after("cflags = "), maxsplit=1)[-1])

    def run(self, additions: list[str], *targets: str) -> bool:
        """Build with the slim headers, and with more lines for ninja. Says whether that worked."""
        search = f"-isystem {quote(INCLUDE)}"
        lines = [
            "include build.ninja",
            "stock_cflags = $cflags",
            f"cflags = {search} $cflags",
            f"cuda_cflags = {search} $cuda_cflags",
        ]
        (self.folder / "fast.ninja").write_text("\n".join([*lines, *additions, ""]))
        with self.log.open("w") as log:
            command = ["ninja", "-v", "-f", "fast.ninja", *targets]
            return subprocess.run(command, cwd=self.folder, stdout=log, stderr=log).returncode == 0

    def _after(self, start: str) -> str:
        return next((line.removeprefix(start) for line in self.text.splitlines() if line.startswith(start)), "")


def quote(path: Path) -> str:
    """For the shell, inside a ninja file."""
    return shlex.quote(str(path)).replace("$", "$$")
