"""Finds the Hugging Face models that a problem names, so that candidates load them offline and with no token."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

CACHE_SETTINGS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_REPOSITORY = re.compile(r"[\w.-]{1,96}(/[\w.-]{1,96})?")
# A local model may share its folder with the user's other files, so only these are granted.
_MODEL_FILES = (
    *("config.json", "*_config.json", "*.index.json", "*.safetensors", "*model*.bin"),
    *("tokenizer.*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)


@dataclass(frozen=True)
class Pretrained:
    """What a candidate needs for the problem's `from_pretrained` calls."""

    readable: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # of the local models, which transformers lists
    links: dict[str, Path] = field(default_factory=dict)  # the local models that are named by a relative path
    hub_cache: Path | None = None


def pretrained_in(source: str, folder: Path | None) -> Pretrained:
    """From a problem's source, which is trusted. A candidate's own text must never widen its sandbox."""
    if "from_pretrained" not in source:
        return Pretrained()
    readable, folders, links, hub = [], [], {}, _hub_cache()
    for name in _strings_in(source):
        with suppress(OSError, ValueError, RuntimeError):  # most strings are no paths
            places = (place / Path(name).expanduser() for place in (Path.cwd(), folder or Path.cwd()))
            if model := next((place for place in places if (place / "config.json").is_file()), None):
                folders.append(model.resolve())
                readable += [file.resolve() for pattern in _MODEL_FILES for file in model.glob(pattern)]
                if not Path(name).expanduser().is_absolute() and ".." not in Path(name).parts and Path(name).name:
                    links[name] = model.resolve()
            elif _REPOSITORY.fullmatch(name) and (cached := hub / f"models--{name.replace('/', '--')}").is_dir():
                readable += [cached.resolve(), *(file.resolve() for file in cached.glob("snapshots/**/*"))]
    return Pretrained(sorted(set(readable)), folders, links, hub)


def _hub_cache() -> Path:
    """As huggingface_hub finds it. Importing that library would take longer than the whole search."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def _strings_in(source: str) -> Iterator[str]:
    """Also those of embedded modules, and the tails of paths like `HERE / "models" / "tiny"`."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if text := _path_in(node):
                yield from _strings_in(text) if "\n" in text else [text]


def _path_in(node: ast.AST) -> str:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return "/".join(filter(None, [_path_in(node.left), _path_in(node.right)]))
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("path.join", "Path")):
        return "/".join(filter(None, map(_path_in, node.args)))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
