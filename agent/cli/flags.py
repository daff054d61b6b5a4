"""Options that several commands share. agent.options checks them and holds the defaults that the help names."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

# name: (placeholder, help). A switch has no placeholder.
Flags = dict[str, tuple[str | None, str]]

WORKSPACE: Flags = {"workspace": ("DIR", "Where solutions/, runs/ and fusewright.toml are. Default: here.")}
JUDGING: Flags = {
    "device": ("auto|cpu|cuda[:N]", "Where to run. cuda:0,cuda:1 uses both. Default: auto."),
    "backend": (
        "cuda|triton|cpp",
        "What a model writes; also gluon, cute, tilelang or helion. By default, any that builds here.",
    ),
    "precision": (
        "default|fp32|tf32|fp16|bf16|native",
        "The lowest precision allowed, for baselines too. `native` keeps the problem's own types.",
    ),
    "protocol": ("strict|kernelbench", "Our checks, or only KernelBench's. Default: strict."),
    "mode": ("default|eval", "The mode that the constructor leaves, or inference mode."),
    "backward": (None, "Judge a training step: the forward pass, and then every gradient."),
    "set": ("NAME=VALUE", "Replace a constant of the problem. May be repeated."),
    "axis": ("NAME=LOW..HIGH", "Judge over this range of a constant. May be repeated."),
    "baselines": ("LIST", "From eager, compile and max-autotune. Default: eager,compile."),
    "timeout": ("SECONDS", "For one candidate's run, builds apart. Default: 120."),
    "build_timeout": ("SECONDS", "For one candidate's build. Default: 600."),
    "memory_limit_gb": ("GIB", "A candidate's host memory. Three quarters of the machine's, unless set."),
    "require_sandbox": (None, "Refuse to judge where the sandbox is incomplete."),
    "hide_values": (None, "Keep the values of weights and inputs out of verdicts, and so out of prompts."),
    "ray": ("ADDRESS", "Send evaluations to this Ray cluster."),
    **WORKSPACE,
}
COMPILING: Flags = {
    name: JUDGING[name]
    for name in ("precision", "mode", "backward", "set", "build_timeout", "require_sandbox", "workspace")
}
JOBS: Flags = {"jobs": ("N", "Problems worked on at a time. One for each device, unless set.")}
AUTHOR: Flags = {"author": ("NAME", "Who wrote the candidates, for the record.")}
TIDY: Flags = {"tidy": (None, "Have the best kernel cleaned up and commented. It is stored if it is no slower.")}
PROMPTING: Flags = {
    "prompt_tokens": ("N", "Leave parts of the prompt out to stay within this. Default: 24000."),
    "counters": (None, "Put Nsight Compute's counters in prompts, or on a CPU the vectoriser's report."),
}
SEARCH: Flags = {
    "model": ("NAME", "A model behind an OpenAI-compatible endpoint. The key is read from OPENAI_API_KEY."),
    "base_url": ("URL", "The endpoint. OPENAI_BASE_URL or OpenAI's, unless set."),
    "command": ("CMD", "Instead of --model: a shell command that reads a prompt and prints a reply."),
    "fuser": (None, "Start from the built-in fuser's kernel."),
    "fresh": (None, "Start without this problem's stored solutions and earlier runs."),
    "max_extra_memory": (
        "GIB",
        "What the fuser's kernels may use beyond eager mode's peak. By default, room for copies of the weights.",
    ),
    "turns": ("N", "Rounds of asking the model. Default: 4."),
    "width": ("N", "Candidates a turn. Default: 3."),
    "max_minutes": ("N", "Start no turn after this long."),
    "max_tokens": ("N", "Start no turn after this many tokens in all."),
    "max_cost": ("N", "Start no turn after spending this much."),
    "plateau": ("N", "Stop after this many turns without a gain. Default: 3."),
    "near_floor": ("FACTOR", "Stop within this factor of the time to move the inputs and outputs. Default: 1.1."),
    **TIDY,
    **AUTHOR,
}
MODEL: Flags = {
    "api": ("auto|chat|responses", "Which of OpenAI's APIs to speak."),
    "temperature": ("N", "Sent only if set."),
    "top_p": ("N", "Sent only if set."),
    "reasoning_effort": ("LEVEL", "Sent only if set."),
    "reply_tokens": ("N", "The most tokens in a reply. Sent only if set."),
    "tool_calls": ("N", "How often the model may check or profile a draft before each reply. Default: 4."),
    "reply_timeout": ("SECONDS", "The deadline for one reply. Default: 1200."),
    "retries": ("N", "Tries after a failure that can pass. Default: 4."),
    "input_price": ("N", "For a million tokens, where the provider reports no cost."),
    "output_price": ("N", "For a million tokens, likewise."),
    **PROMPTING,
}
FROZEN: Flags = {"frozen": (None, "Keep what kernels derive from the weights. The weights must then not change.")}
GATE: Flags = {
    "max_loss": ("SHARE", "Fail a kernel that has lost more than this share of its speed-up. Default: 0.25.")
}

Json = Annotated[bool, typer.Option("--json", help="One JSON object a line on standard output, and nothing else.")]


def with_flags(*groups: Flags) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command these options. Those that the user typed reach it as the dictionary `given`."""
    added = [_parameter(name, *entry) for flags in groups for name, entry in flags.items()]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> Any:
            given = {parameter.name: values.pop(parameter.name) for parameter in added}
            return command(given={name: value for name, value in given.items() if value not in (None, [])}, **values)

        own = [
            p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(command).parameters.values() if p.name != "given"
        ]
        wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return wrapper

    return decorate


def _parameter(name: str, placeholder: str | None, text: str) -> inspect.Parameter:
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(
        flag if placeholder else f"{flag}/--no-{flag[2:]}", metavar=placeholder, help=text, show_default=False
    )
    kind: Any = (list[str] if name in ("set", "axis") else str if placeholder else bool) | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
