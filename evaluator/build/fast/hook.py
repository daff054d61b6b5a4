"""Makes torch try the fast build of an extension first. If that fails, the stock build decides."""

import ctypes
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluator.build.fast import precompiled
from evaluator.build.fast.plan import Plan, quote
from evaluator.build.fast.slimming import can_slim, slim_headers
from evaluator.text import digest

_FLAGS_THAT_ADD_SOURCE = ("-I", "-include", "-imacros", "-iquote", "--include", "--pre-include", "@")


def install(headers: Path) -> None:
    """`headers` is the folder that `shared_headers` gave."""
    from torch.utils import cpp_extension

    # By this step torch has written the sources and the plan, so it alone decides what the arguments mean.
    stock: Callable[..., None] | None = getattr(cpp_extension, "_run_ninja_build", None)
    if stock is None:
        return
    torch_include = Path(cpp_extension.include_paths()[0])

    def build(build_directory: str, *arguments: Any, **keywords: Any) -> None:
        with suppress(OSError, ValueError):
            if _built_fast(Plan(Path(build_directory).absolute()), headers, torch_include):
                return
        stock(build_directory, *arguments, **keywords)

    cpp_extension._run_ninja_build = build  # type: ignore[assignment]


def _built_fast(plan: Plan, headers: Path, torch_include: Path) -> bool:
    """The fast build is tried once. Later imports find its outcome in the folder."""
    sources = {path: path.read_text() for path in plan.sources}
    outcome = plan.folder / f"{digest(plan.text + str(sources))[:32]}.outcome"
    if not outcome.exists():
        for earlier in plan.folder.glob("*.outcome"):
            earlier.unlink()
        suits = _suits(plan, sources, headers)
        worked = suits and _compile(plan, sources, headers, torch_include) and _loads(plan.library)
        outcome.write_text("fast" if worked else "stock")
    return outcome.read_text() == "fast" and plan.library.exists()


def _suits(plan: Plan, sources: dict[Path, str], headers: Path) -> bool:
    if any(flag.startswith(_FLAGS_THAT_ADD_SOURCE) for flag in plan.flags):
        return False
    doubtful = precompiled.doubtful_macros(headers)
    return all(can_slim(_macros(plan) + text, doubtful) for text in sources.values())


def _macros(plan: Plan) -> str:
    return "".join(f"#define {flag[2:].replace('=', ' ', 1)}\n" for flag in plan.flags if flag.startswith("-D"))


def _compile(plan: Plan, sources: dict[Path, str], headers: Path, torch_include: Path) -> bool:
    additions = []
    for variable, suffix in [("cflags", ".cpp"), ("cuda_cflags", ".cu")]:
        texts = [text for path, text in sources.items() if (path.suffix == ".cu") == (suffix == ".cu")]
        folder = plan.folder / f"slim{suffix}"
        _write(folder, slim_headers("\n".join([_macros(plan), *texts]), torch_include))
        additions.append(f"{variable} = -isystem {quote(folder)} ${variable}")
    # Anything before the include, such as a macro, could change what the header means.
    starts = [text.startswith("#include <torch/extension.h>") for path, text in sources.items() if path.suffix != ".cu"]
    if all(starts):
        additions += precompiled.additions(headers, plan.extra_cflags)
    return plan.run(additions)


def _write(folder: Path, files: dict[str, str]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def _loads(library: Path) -> bool:
    """A definition that the slim headers lack shows only now, as an undefined symbol."""
    try:
        ctypes.CDLL(str(library))
    except OSError:
        return False
    return True
