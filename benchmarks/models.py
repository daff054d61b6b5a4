"""`optimize` on three whole models, with no model service. It needs torchvision and transformers."""

import argparse
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from agent import optimize
from agent.report.console import say_table

Example = tuple[nn.Module, torch.Tensor]


class Stage(nn.Sequential):
    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        for size in (channels_in, channels):
            self.extend([nn.Conv3d(size, channels, 3, padding=1), nn.InstanceNorm3d(channels, affine=True)])
            self.append(nn.LeakyReLU(inplace=True))


class UNet3d(nn.Module):
    """Three levels, with the instance norm and leaky ReLU that are usual in medical segmentation."""

    def __init__(self, width: int = 16, classes: int = 4) -> None:
        super().__init__()
        self.down1, self.down2 = Stage(1, width), Stage(width, 2 * width)
        self.bottom, self.pool = Stage(2 * width, 4 * width), nn.MaxPool3d(2)
        self.grow2, self.up2 = nn.ConvTranspose3d(4 * width, 2 * width, 2, 2), Stage(4 * width, 2 * width)
        self.grow1, self.up1 = nn.ConvTranspose3d(2 * width, width, 2, 2), Stage(2 * width, width)
        self.head = nn.Conv3d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first = self.down1(x)
        second = self.down2(self.pool(first))
        x = self.bottom(self.pool(second))
        x = self.up2(torch.cat([self.grow2(x), second], 1))
        x = self.up1(torch.cat([self.grow1(x), first], 1))
        return self.head(x).softmax(1)


def resnet18(on_gpu: bool) -> Example:
    return import_module("torchvision.models").resnet18(), torch.randn(128 if on_gpu else 2, 3, 224, 224)


def unet3d(on_gpu: bool) -> Example:
    return UNet3d(), torch.randn(2, 1, 96, 96, 96) if on_gpu else torch.randn(2, 1, 24, 24, 24)


def gpt2_block(on_gpu: bool) -> Example:
    gpt2 = import_module("transformers.models.gpt2.modeling_gpt2")
    block = gpt2.GPT2Block(gpt2.GPT2Config(attn_implementation="sdpa"), layer_idx=0)
    return block, torch.randn(16, 1024, 768) if on_gpu else torch.randn(2, 128, 768)


MODELS: dict[str, Callable[[bool], Example]] = {make.__name__: make for make in (resnet18, unet3d, gpt2_block)}
_COLUMNS = {"eager": "eager", "fused": "with kernels", "compile": "torch.compile", "fused_compile": "with kernels"}


def measure(name: str, device: str, workspace: Path, jobs: int | None) -> list[str]:
    model, inputs = MODELS[name](device != "cpu")
    start = time.monotonic()
    result = optimize(model.to(device).eval(), inputs.to(device), workspace=workspace, jobs=jobs)
    print(f"{name}\n{result}\n", flush=True)
    result.save(workspace / f"{name}.py")
    return [
        f"{name} {list(inputs.shape)}",
        *(f"{result.times_ms[column]:.3g}" if column in result.times_ms else "" for column in _COLUMNS),
        *(
            f"{result.speedups[baseline]:.2f}" if baseline in result.speedups else ""
            for baseline in ("eager", "compile")
        ),
        f"{(time.monotonic() - start) / 60:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"from {', '.join(MODELS)}; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workspace", type=Path, help="keeps the runs and the saved files")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--tf32", action="store_true", help="allow TF32 for matrix products too")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    torch.backends.cuda.matmul.allow_tf32 = arguments.tf32
    with tempfile.TemporaryDirectory() as folder:
        workspace = arguments.workspace or Path(folder)
        rows = [measure(name, arguments.device, workspace, arguments.jobs) for name in arguments.names or MODELS]
    times = [f"{title}, ms" for title in _COLUMNS.values()]
    say_table(["model", *times, "vs eager", "vs torch.compile", "minutes"], rows, "markdown")


if __name__ == "__main__":
    main()
