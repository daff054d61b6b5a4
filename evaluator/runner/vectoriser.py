"""What GCC's vectoriser says of a candidate's C++ loops."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

_REMARK = re.compile(r"^(.+?):(\d+):\d+: (?:optimized: +(loop vectorized.*)|missed: +(couldn't vectorize loop))", re.M)
_CAUSE = re.compile(r"missed: +(?:not vectorized: )?([^:\n]*)")
_MOST_LOOPS = 16


class Vectoriser:
    """Puts a script before the compiler that keeps its remarks and the sources. It changes this process for good."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "vectoriser"
        self._folder.mkdir()

    def listen(self) -> None:
        for name, command in [("c++", "c++"), ("g++", "g++"), ("cxx", os.environ.get("CXX", ""))]:
            if (compiler := shutil.which(command)) and _is_gcc(compiler):
                self._intercept(name, compiler)
        if (self._folder / "cxx").exists():
            os.environ["CXX"] = str(self._folder / "cxx")
        os.environ["PATH"] = f"{self._folder}{os.pathsep}{os.environ['PATH']}"

    def loops(self) -> list[str]:
        """A line for each loop of the candidate's own, which it quotes."""
        said: dict[tuple[str, int], str] = {}
        for log in sorted(self._folder.glob("*.log")):
            text = log.read_text(errors="replace")
            for remark in _REMARK.finditer(text):
                place, cause = (Path(remark[1]).name, int(remark[2])), _CAUSE.search(text, remark.end())
                if remark[3]:
                    said[place] = remark[3].removeprefix("loop ")
                else:
                    said.setdefault(place, f"not vectorized ({cause[1].strip(' .') if cause else 'no cause given'})")
        quoted = [(self._line(*place), outcome) for place, outcome in sorted(said.items())]
        return [f"`{line}`: {outcome}" for line, outcome in quoted if line][:_MOST_LOOPS]

    def _line(self, file: str, number: int) -> str:
        """Empty for a header's."""
        path = self._folder / file
        lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
        return "".join(lines[number - 1 : number]).strip()[:100]

    def _intercept(self, name: str, compiler: str) -> None:
        script, folder = self._folder / name, shlex.quote(str(self._folder))
        script.touch(0o755)  # the sandbox ignores chmod
        script.write_text(
            "#!/bin/sh\n"
            'for word; do case "$word" in *.cpp | *.cc | *.cxx | *.c)\n'
            f'cat "$word" > {folder}/"${{word##*/}}";; esac; done\n'
            f'exec {shlex.quote(compiler)} "$@" -fopt-info-vec-optimized-missed={folder}/$$.log\n'
        )


def _is_gcc(compiler: str) -> bool:
    return "Free Software Foundation" in subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
