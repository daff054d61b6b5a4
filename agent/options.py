"""Every setting, with its default. The command line overrides fusewright.toml, which overrides these."""

import ast
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from evaluator import Settings, UsageError
from evaluator.languages import LANGUAGES
from evaluator.limits import SOURCE_BYTES
from evaluator.source.axes import PREFIX, as_overrides, parse_range
from evaluator.text import read_text, suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SETTINGS_FILE = "fusewright.toml"
_DEVICES = "it must be auto, cpu, cuda or cuda:N, or a list like cuda:0,cuda:1"


class Options(Settings):
    """How to judge, and besides that how to search and where to keep the results."""

    workspace: Path = Path()
    backend: str | None = None
    overrides: dict[str, Any] = Field({}, alias="set")
    axes: dict[str, tuple[int, int]] = Field({}, alias="axis", exclude=True)  # loading adds them to `overrides`
    frozen: bool = False
    max_extra_memory: float | None = Field(None, ge=0)
    ray: str | None = Field(None, min_length=1)
    jobs: int | None = Field(None, ge=1, le=256)

    model: str | None = None
    base_url: str | None = None
    command: str | None = None
    author: str | None = None
    fuser: bool = True
    fresh: bool = False
    tidy: bool = False
    counters: bool = True
    turns: int = Field(4, ge=0)
    width: int = Field(3, ge=1, le=64)

    api: Literal["auto", "chat", "responses"] = "auto"
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    reasoning_effort: str | None = None
    reply_tokens: int | None = Field(None, gt=0)
    prompt_tokens: int = Field(24_000, gt=0)
    tool_calls: int = Field(4, ge=0)
    reply_timeout: float = Field(1200, gt=0)
    retries: int = Field(4, ge=0)
    input_price: float | None = Field(None, ge=0)
    output_price: float | None = Field(None, ge=0)

    max_minutes: float | None = Field(None, gt=0)
    max_tokens: int | None = Field(None, gt=0)
    max_cost: float | None = Field(None, gt=0)
    plateau: int = Field(3, ge=1)
    near_floor: float = Field(1.1, ge=0)
    max_loss: float = Field(0.25, ge=0, le=1)

    @field_validator("backend")
    @classmethod
    def _is_a_language(cls, value: str | None) -> str | None:
        if value is not None and value not in LANGUAGES:
            raise ValueError(f"it should be one of {', '.join(map(repr, LANGUAGES))}")
        return value

    @field_validator("baselines", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value

    @field_validator("overrides", mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if isinstance(value, dict):  # a quoted number in the settings file means the number
            return {name: _literal(given) if isinstance(given, str) else given for name, given in value.items()}
        return dict(map(_override, value)) if isinstance(value, list) else value

    @field_validator("axes", mode="before")
    @classmethod
    def _parse_ranges(cls, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            value = dict(map(_axis, [value] if isinstance(value, str) else value))
        return {name: parse_range(ends) for name, ends in value.items()} if isinstance(value, Mapping) else value

    @property
    def settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in Settings.model_fields})

    def was_set(self, name: str) -> bool:
        return name in self.model_fields_set


def load_options(given: dict[str, Any], saved: dict[str, Any] | None = None) -> Options:
    """`given` comes from the command line, and `saved` from a run that is being resumed."""
    workspace = Path(given.get("workspace", ".")).expanduser()
    if workspace.exists() and not workspace.is_dir():
        raise UsageError(f"--workspace {workspace} is not a folder.")
    defaults = _read_file(workspace / SETTINGS_FILE) if saved is None else saved
    if given.keys() & {"model", "command"}:  # naming one proposer replaces the other
        defaults = {name: value for name, value in defaults.items() if name not in ("model", "command")}
    overrides = _validated(defaults, SETTINGS_FILE).overrides | typed_options(given).overrides
    options = _validated(defaults | given | {"set": overrides, "workspace": workspace}, None)
    if options.model and options.command:
        raise UsageError("Give --model or --command, not both.")
    return options


def typed_options(given: dict[str, Any]) -> Options:
    """The command line alone."""
    return _validated(given, None)


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        values = tomllib.loads(read_text(path, SOURCE_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    return {name.replace("-", "_"): value for name, value in values.items()}


def _validated(values: dict[str, Any], file: str | None) -> Options:
    try:
        options = Options.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            known = [field.alias or key for key, field in Options.model_fields.items()]
            start = f"{file}: unknown" if file else "Unknown"
            raise UsageError(f"{start} setting '{name}'.{suggestion(name, known)}") from None
        where = f"{file}: {name} =" if file else f"--{name.replace('_', '-')}"
        expected = _DEVICES if name == "device" else first["msg"].replace("Input", "it")
        raise UsageError(f"{where} {values[name]!r}: {expected.removeprefix('Value error, ')}.") from None
    if not options.axes:
        return options
    return options.model_copy(update={"overrides": as_overrides(options.axes) | options.overrides})


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text


def _axis(text: str) -> tuple[str, str]:
    name, equals, ends = (part.strip() for part in str(text).partition("="))
    if not (equals and name.isidentifier()):
        raise ValueError("write it as NAME=LOW..HIGH")
    return name, ends


def _override(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in str(text).partition("="))
    if name.startswith(PREFIX):  # an axis, as a record lists it
        return name, "{}..{}".format(*parse_range(value.strip("'\"")))
    if not (equals and name.isidentifier() and value):
        raise ValueError("write it as NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        if value.isidentifier():
            return name, {"true": True, "false": False}.get(value, value)
        raise ValueError("the value must be a Python literal, such as 8, 0.5, (3, 3) or 'same'") from None
