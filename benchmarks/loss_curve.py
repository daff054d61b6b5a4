"""Trains one small ConvNeXt three times on a GPU: in eager mode, under torch.compile and under the backend.

All start from the same weights and see the same batches. It exits 0 if kernels with a backward pass were used, the
loss fell, and the backend's curve follows the plain one about as closely as torch.compile's does.
"""

import argparse
import copy
import json
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from agent.model.backend import backend, replacements
from agent.report.console import say, say_table

_WIDTH, _CLASSES, _BATCH, _SIZE = 96, 100, 64, 64
_ROWS = 10
# The distance between two runs is itself noise, which changes with the order of every sum.
_MOST_RATIO = 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.depthwise, self.norm = nn.Conv2d(_WIDTH, _WIDTH, 7, padding=3, groups=_WIDTH), nn.LayerNorm(_WIDTH, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))
        self.gamma = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + (self.gamma * self.mlp(self.norm(self.depthwise(x).permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, _WIDTH, 4, 4), nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _CLASSES))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


def train(model: nn.Module, compiler: Callable[[nn.Module], Any], steps: int) -> torch.Tensor:
    """Each class is a random texture under noise. The optimiser keeps its own copy of the weights, in fp32."""
    masters: list[torch.Tensor] = [nn.Parameter(weight.detach().float()) for weight in model.parameters()]
    weights = list[torch.Tensor](model.parameters())
    optimiser, function, losses = torch.optim.AdamW(masters, 1e-3, fused=True), compiler(model), []
    device = weights[0].device
    generator = torch.Generator(device).manual_seed(1)
    textures = torch.randn(_CLASSES, 3, 8, 8, generator=generator, device=device).tile(_SIZE // 8, _SIZE // 8)
    for _ in range(steps):
        labels = torch.randint(_CLASSES, (_BATCH,), generator=generator, device=device)
        images = 0.3 * textures[labels] + torch.randn(_BATCH, 3, _SIZE, _SIZE, generator=generator, device=device)
        torch.compiler.cudagraph_mark_step_begin()
        loss = F.cross_entropy(function(images.to(torch.bfloat16, memory_format=torch.channels_last)).float(), labels)
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = torch.empty_like(master).copy_(gradient)
        optimiser.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loss_curve", description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workspace", help="use its solutions too")
    parser.add_argument("--json", action="store_true", help="print every step's loss")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or arguments.steps < _ROWS:
        parser.error(f"it needs an NVIDIA GPU, and at least {_ROWS} steps")
    torch.manual_seed(0)
    start = Classifier().to("cuda", torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    options: Any = {"mode": "reduce-overhead", "workspace": arguments.workspace}
    compilers: dict[str, Callable[[nn.Module], Any]] = {
        "plain": lambda model: model,
        "torch.compile": lambda model: torch.compile(model, mode="reduce-overhead"),
        "fusewright": lambda model: torch.compile(model, backend=backend, options=options),
    }
    curves = {name: train(copy.deepcopy(start), compiler, arguments.steps) for name, compiler in compilers.items()}
    distances = {name: float((curves[name] - curves["plain"]).square().mean().sqrt()) for name in list(curves)[1:]}
    used = dict(Counter(each.kernel for each in replacements() if each.replaced))
    means = {name: [float(part.mean()) for part in curve.tensor_split(_ROWS)] for name, curve in curves.items()}
    has_learnt = means["fusewright"][-1] < means["fusewright"][0] / 2
    follows = distances["fusewright"] <= _MOST_RATIO * distances["torch.compile"]
    if arguments.json:
        losses = {name: curve.tolist() for name, curve in curves.items()}
        print(json.dumps({"replaced": used, "distances": distances, "losses": losses}))
    else:
        rows = [[str(part + 1), *(f"{own[part]:.4f}" for own in means.values())] for part in range(_ROWS)]
        rows.append(["RMS distance from plain", "", *(f"{distance:.2g}" for distance in distances.values())])
        say_table(["mean loss, by tenths of the run", *curves], rows, "markdown")
        say(f"Replaced: {used}" if used else "\n".join(["No kernel was used.", *map(str, replacements())]))
    return int(not (used and has_learnt and follows))


if __name__ == "__main__":
    sys.exit(main())
