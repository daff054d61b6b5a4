"""Marks the end of a prompt's unchanging start, for the models that cache only up to a mark."""

import re
from typing import Any

_CHANGING = re.compile(r"^# (Attempts so far|Your task)$", re.MULTILINE)  # headings of prompts/prompt.md.jinja
_FIRST_GPT_WITH_MARKS = (5, 6)


def cache_mark(model: str) -> dict[str, Any]:
    """Empty for a model that caches any repeated start, or whose way is unknown."""
    if "claude" in model.lower():
        return {"cache_control": {"type": "ephemeral"}}
    version = re.search(r"\bgpt-(\d)(?:\.(\d+))?(?!\d)", model)
    if version and (int(version[1]), int(version[2] or 0)) >= _FIRST_GPT_WITH_MARKS:
        return {"prompt_cache_breakpoint": {"mode": "explicit"}}
    return {}


def marked(prompt: str, mark: dict[str, Any], part_type: str) -> str | list[dict[str, Any]]:
    """A message's content: the prompt as it is, or in two parts with the mark on the first."""
    changing = _CHANGING.search(prompt)
    if not (mark and changing and changing.start()):
        return prompt
    start, rest = prompt[: changing.start()], prompt[changing.start() :]
    return [{"type": part_type, "text": start, **mark}, {"type": part_type, "text": rest}]
