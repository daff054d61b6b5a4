"""Splices kernels with a backward pass into the places of a graph that need gradients."""

import itertools
from dataclasses import replace
from typing import Any

from torch import fx

from agent.export.runtime.launchers import failure_of
from agent.export.runtime.plans import Plan, plan_for
from agent.export.runtime.step_matching import StepMatcher, needs_gradient, redirects_gradients
from agent.export.runtime.step_ops import call_step
from agent.export.runtime.steps import StepLauncher
from agent.graph.matching import Match


class StepSplicer:
    launchers = StepLauncher

    def __init__(self, module: fx.GraphModule) -> None:
        self.matcher = StepMatcher(module)
        self._plans: dict[int, Plan] = {}

    def find(self, launcher: StepLauncher) -> list[Match]:
        """Places that need no gradient are left out."""
        return [
            replace(match, objection=match.objection or self._objection(launcher, match))
            for match in self.matcher.find(launcher.block)
            if any(map(needs_gradient, match.computing))
        ]

    def prepare(self, launcher: StepLauncher, match: Match) -> str:
        """Tries the kernel at the place's sizes. Empty if it can stand in."""
        operands = [match.operands[name] for name in launcher.names]
        try:
            plan = plan_for(launcher, _needs(launcher, match), [each.shape for each in operands])
        except Exception as error:
            return failure_of(error)
        flow, holders = self.matcher.flow, [*(each.holder for each in operands), *(h for _, h in match.outputs)]
        kept = [holder for number, holder in enumerate(holders) if holder and number in plan.kept]
        end = max(holder.position for _, holder in match.outputs if holder)
        if any(at > end for h in kept for storage in flow.storages[h.node] for at in flow.write_positions[storage]):
            return "a tensor that the kernel keeps for its backward pass is overwritten later"
        self._plans[id(match)] = plan
        self.matcher.hand_over_statistics(match)
        return ""

    def stand_in(self, match: Match, operands: dict[int | str, Any], shapes: list[list[Any]]) -> Any:
        return call_step(self._plans[id(match)], operands, shapes)

    def _objection(self, launcher: StepLauncher, match: Match) -> str:
        if launcher.block.pattern.updated:
            return "it overwrites an input, which only a forward kernel may do"
        needs = _needs(launcher, match)
        if not any(needs) or redirects_gradients(self.matcher.flow, match):
            return "a gradient is stopped in it, as by detach() or no_grad()"
        if not all(itertools.compress(launcher.differentiable, needs)):
            return "it trains a tensor that is no parameter in the kernel's problem"
        return ""


def _needs(launcher: StepLauncher, match: Match) -> list[bool]:
    return [needs_gradient(match.operands[name].holder.node) for name in launcher.names]
