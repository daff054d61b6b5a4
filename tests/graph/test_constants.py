"""A problem is found at other constants, with the overrides that make it fit."""

import torch
import torch.nn.functional as F
from sources import problem_text
from torch import nn

from agent.graph.constants import Family
from agent.graph.matching import Matcher
from evaluator import Problem

TOP = """
batch_size, size, channels = 1, 8, 4
wide = 2 * channels
window, stride, eps = 3, 1, 1e-5
AXES = {"batch_size": (1, 16), "size": (4, 32)}
"""
LAYERS = """
self.conv, self.norm = nn.Conv2d(channels, wide, window, stride, window // 2, bias=False), nn.BatchNorm2d(wide, eps)
self.project = nn.Conv2d(wide, channels, 1)
"""


class Stage(nn.Module):
    def __init__(self, channels, wide, window, stride, activation=F.silu):
        super().__init__()
        self.a = nn.Sequential(
            nn.Conv2d(channels, wide, window, stride, window // 2, bias=False), nn.BatchNorm2d(wide, 1e-3)
        )
        self.b, self.activation = nn.Linear(wide, channels), activation

    def forward(self, x):
        return self.b(self.activation(self.a(x)).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()


def test_other_widths_windows_strides_and_sizes():
    forward, inputs = (
        "return self.project(F.silu(self.norm(self.conv(x))))",
        "torch.randn(batch_size, channels, size, size)",
    )
    family = Family(
        Problem(name="stage", text=problem_text(LAYERS, forward, inputs, top=TOP)), None, False, torch.device("cpu")
    )
    found = []

    def backend(graph, _):
        found.extend((overrides, len(matches)) for overrides, matches in family.find(Matcher(graph)))
        return graph.forward

    stages = [Stage(6, 12, 3, 1), Stage(6, 12, 3, 1), Stage(6, 30, 5, 2), Stage(6, 12, 3, 1, F.gelu)]
    with torch.no_grad():
        torch.compile(nn.Sequential(*stages).eval(), backend=backend)(torch.randn(3, 6, 10, 10))
    shared = {"batch_size": 3, "size": 10, "channels": 6, "eps": 1e-3}
    assert found == [(shared, 2), (shared | {"wide": 30, "window": 5, "stride": 2}, 1)]
