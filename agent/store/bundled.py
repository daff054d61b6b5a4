"""The prompts, problems and solutions that come with fusewright."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel carries them inside the package. In a checkout they lie beside it.
IN_CHECKOUT = (_PACKAGE.parent / "pyproject.toml").is_file() and (_PACKAGE.parent / "prompts").is_dir()
_ROOT = _PACKAGE.parent if IN_CHECKOUT else _PACKAGE / "data"

PROMPTS = _ROOT / "prompts"
PROBLEMS = _ROOT / "problems"
SOLUTIONS = _ROOT / "solutions"
