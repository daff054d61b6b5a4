"""An exported file as a repository for Hugging Face's `kernels` library, with one layer."""

import ast
import inspect
import json
import re
from pathlib import Path

from agent.store.files import write_output
from agent.store.solutions import Solution
from evaluator import Problem, UsageError, Venue
from evaluator.text import digest

_MARK = "<!-- Written by fusewright export -->"
_LAYERS = '''"""`kernelize` binds this forward() to your own module, whose weights the kernel reads."""

import copy

import torch

from . import fused


@torch.compiler.assume_constant_result  # so that it also runs, for real, while torch.compile traces
def _prepare(module):
    """Patch a shallow copy, which shares the module's layers and weights but has the original forward()."""
    twin = vars(module).get("_fused")
    if twin is None or twin._parameters is not module._parameters:
        twin = copy.copy(module)
        for name in ("forward", "_fused"):
            vars(twin).pop(name, None)
        vars(module)["_fused"] = fused.patch(twin)
    return True


class {layer}(torch.nn.Module):
    has_backward = False  # the kernel was verified without gradients
    can_torch_compile = True  # it was judged under torch.compile(fullgraph=True) when it was exported

    def forward(self, {parameters}):
        _prepare(self)
        if not torch.compiler.is_compiling():
            vars(self._fused).update({{k: v for k, v in vars(self).items() if k not in ("forward", "_fused")}})
        return self._fused.forward({arguments})
'''
_CARD = """---
tags:
- kernels
---
{mark}

# {name}

The layer `{layer}` replaces the forward pass of the module in `problem.py`. It was verified on {device}, for inference.
On other inputs or devices than those that were verified, the module's own forward pass runs.

```python
from pathlib import Path
from kernels import LocalLayerRepository, Mode, kernelize, replace_kernel_forward_from_hub, use_kernel_mapping

replace_kernel_forward_from_hub(Model, "{layer}")
repository = LocalLayerRepository(Path("PATH_TO_THIS_FOLDER"), layer_name="{layer}")
with use_kernel_mapping({{"{layer}": {{"{backend}": repository}}}}):
    model = kernelize(model.eval(), mode=Mode.INFERENCE, device="{backend}")
```
"""


def check_folder(folder: Path) -> None:
    """An export may replace an earlier one, and nothing else."""
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--format kernels writes a folder, and {folder} is a file. Choose another.")
    card = folder / "README.md"
    ours = card.is_file() and _MARK.encode() in card.read_bytes()
    if not ours and (taken := [path for path in (card, folder / "problem.py", folder / "build") if path.exists()]):
        raise UsageError(f"-o {folder} would overwrite {taken[0]}. Choose a new folder.")


def write_repository(folder: Path, exported: str, solution: Solution, venue: Venue) -> str:
    """`exported` is the text of a file that `export` has tested. Returns the layer's name."""
    check_folder(folder)
    problem, machine = solution.problem(), solution.record.machine
    words = re.findall(r"[a-z0-9]+", problem.name.lower())
    words = words if words and words[0][0].isalpha() and len("".join(words)) > 1 else ["fused", *words]
    name, layer, backend = "-".join(words), "".join(map(str.capitalize, words)), machine.device.partition(":")[0]
    layer = f"Fused{layer}" if layer in ("None", "True", "False") else layer
    parameters, arguments = venue.run_job(f"{__name__}:forward_signature", problem=problem)
    layers = _LAYERS.format(layer=layer, parameters=parameters, arguments=arguments)
    metadata = {
        "name": name,
        "id": f"_{'_'.join(words)}_{backend}_{digest(exported + layers)[:12]}",
        "version": 1,
        "license": "other",  # the kernel is its user's
        "python-depends": [],
        "backend": {"type": backend},
    }
    variant = f"build/torch-{backend}"
    device = re.sub(r"[^\w .@()-]", " ", machine.name)
    files = {
        "README.md": _CARD.format(mark=_MARK, name=name, layer=layer, device=device, backend=backend),
        "problem.py": problem.source,
        f"{variant}/fused.py": exported,
        f"{variant}/layers.py": layers,
        f"{variant}/__init__.py": 'from . import layers\nfrom .fused import patch\n\n__all__ = ["layers", "patch"]\n',
        f"{variant}/metadata.json": json.dumps(metadata, indent=1) + "\n",
    }
    for path, text in files.items():
        write_output(folder / path, text)
    return layer


def forward_signature(problem: Problem) -> tuple[str, str]:
    """A job for a worker. `kernelize` requires the module's own parameters, so this gives them and a call with them."""
    from evaluator.runner.loading import load_problem

    _, *parameters = inspect.signature(load_problem(problem).Model.forward).parameters.values()
    plain, call = [], []
    for parameter in parameters:
        default = parameter.default
        try:
            if default is not parameter.empty:
                ast.literal_eval(repr(default))
        except (ValueError, SyntaxError):
            raise UsageError(
                f"A layer can't hold the default of forward()'s `{parameter.name}`, which is not a plain value."
            ) from None
        plain.append(parameter.replace(annotation=parameter.empty))
        forms: dict[object, str] = {
            parameter.VAR_POSITIONAL: "*{0}",
            parameter.VAR_KEYWORD: "**{0}",
            parameter.KEYWORD_ONLY: "{0}={0}",
        }
        call.append(forms.get(parameter.kind, "{0}").format(parameter.name))
    return str(inspect.Signature(plain))[1:-1], ", ".join(call)
