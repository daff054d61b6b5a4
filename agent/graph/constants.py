"""Finds a problem in a graph at other constants, such as another width, and works out their values.

The operators are matched with all sizes ignored. Each constant is then changed in turn, to see which measurable thing
follows it: a dimension of a weight or an input, or a number in an operator. That thing is read off the graph. The
values are only a guess until the problem, with them set, matches in full.
"""

import itertools
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from agent.graph.blocks import Block, memory_order
from agent.graph.matching import Match, Matcher
from agent.graph.signatures import signature_of
from agent.graph.skeletons import Skeleton
from agent.graph.terms import Term, hint, terms_under
from evaluator import Problem
from evaluator.source.axes import axes_of
from evaluator.source.constants import constants, value_of

Measures = dict[Hashable, Any]
_MOST_SKELETONS = 4


class Family:
    """One problem at any values of its constants."""

    def __init__(self, problem: Problem, dtype: torch.dtype | None, training: bool, device: torch.device) -> None:
        self._problem, self._conditions, self._device = problem, (dtype, training), device
        values = {name: value_of(problem.source, name) for name in sorted(constants(problem.source))}
        self._axes = axes_of(problem.source)
        self._values = {name: value for name, value in values.items() if type(value) in (int, float)}
        # A size of 1 would hide its dimension.
        self._base = {name: 2 for name in self._axes if self._values.get(name) == 1}
        self._block = self._block_at(self._base)
        self._measures = _measures(self._block)
        self._slopes: dict[str, dict[Hashable, Fraction]] = {}

    def find(self, matcher: Matcher) -> Iterator[tuple[dict[str, Any], list[Match]]]:
        """Each set of overrides at which the graph holds the problem, with its places."""
        guesses: list[dict[str, Any]] = []
        for skeletons in matcher.search.at_each_root(self._block.pattern, lambda _, term: term.op != "number"):
            for skeleton in itertools.islice(skeletons, _MOST_SKELETONS):
                if (guess := self._solve(self._observe(matcher, skeleton))) not in guesses:
                    guesses.append(guess)
        for guess in guesses:
            try:
                block = self._block_at(guess, with_axes=True)
                matches = [match for match in matcher.find(block) if not match.objection and self._is_at(match, guess)]
            except Exception:  # the problem does not run with these values
                continue
            if matches:
                yield guess, matches

    def _is_at(self, match: Match, guess: dict[str, Any]) -> bool:
        """With axes a guess matches at other sizes too, which have guesses of their own."""
        layouts = self._block_at(guess).signature.layouts
        inputs = [(name, each) for name, each in match.operands.items() if isinstance(name, int)]
        return all(tuple(map(hint, each.shape)) == layouts[name].shape for name, each in inputs)

    def _block_at(self, overrides: dict[str, Any], with_axes: bool = False) -> Block:
        problem = self._problem.with_overrides(overrides)
        return Block(signature_of(problem, self._axes if with_axes else {}, *self._conditions), self._device)

    def _observe(self, matcher: Matcher, skeleton: Skeleton) -> Measures:
        pattern, seen = self._block.pattern, Measures()
        for leaf, name in pattern.leaves.items():
            if term := skeleton.pairs.get(leaf):
                like = self._block.signature.layouts[name] if isinstance(name, int) else self._block.weights[name]
                tensor = matcher.flow.holders[term][0].tensor
                sizes = _sizes_like(
                    like, tensor, by_memory=isinstance(name, int), transposed=leaf in skeleton.transposed
                )
                seen |= {(name, dim): size for dim, size in sizes.items()}
        for key, term in _numbered_terms(self._block).items():
            if theirs := skeleton.pairs.get(term):
                seen |= {(key, n): hint(number) for n, number in enumerate(_numbers_in(theirs))}
        return seen

    def _solve(self, seen: Measures) -> dict[str, Any]:
        """Constants that change the most come first, so that one which others are derived from is set before them."""
        overrides: dict[str, Any] = {}
        if not self._base and all(self._measures.get(key, value) == value for key, value in seen.items()):
            return overrides
        for name in sorted(self._values, key=lambda name: -len(self._followers(name))):
            source = self._problem.with_overrides(overrides).source
            for key, slope in self._followers(name).items():
                start = self._base.get(name, self._values[name])
                if key in seen and not any(key in self._followers(other) for other in self._narrower_than(name)):
                    value = start + (Fraction(seen[key]) - Fraction(self._measures[key])) / slope
                    value = float(f"{float(value):.7g}") if isinstance(start, float) else round(value)
                    overrides |= {} if value == value_of(source, name) else {name: value}
                    break
        return overrides

    def _narrower_than(self, name: str) -> list[str]:
        return [other for other in self._values if self._followers(other).keys() < self._followers(name).keys()]

    def _followers(self, name: str) -> dict[Hashable, Fraction]:
        """What changes with the constant, and by how much for each unit of it."""
        if name not in self._slopes:
            start = self._base.get(name, self._values[name])
            self._slopes[name] = {}
            for value in (2 * start or 1, start + 2):
                try:
                    moved = _measures(self._block_at(self._base | {name: value}))
                except Exception:
                    continue
                changes = {
                    key: Fraction(moved[key]) - Fraction(old) for key, old in self._measures.items() if key in moved
                }
                self._slopes[name] = {key: by / Fraction(value - start) for key, by in changes.items() if by}
                break
        return self._slopes[name]


def _measures(block: Block) -> Measures:
    tensors: dict[Any, Any] = {**block.weights, **dict(enumerate(block.signature.layouts))}
    sizes = {(name, dim): size for name, tensor in tensors.items() for dim, size in enumerate(tensor.shape)}
    terms = _numbered_terms(block).items()
    return sizes | {(key, n): number for key, term in terms for n, number in enumerate(_numbers_in(term))}


def _numbered_terms(block: Block) -> dict[tuple[str, int], Term]:
    """As the n-th term with its operator, which mostly still holds when a constant adds or removes a step."""
    terms = sorted(terms_under(value.term for value in block.pattern.outputs if value), key=lambda term: term.op)
    return {(op, n): term for op, alike in itertools.groupby(terms, lambda t: t.op) for n, term in enumerate(alike)}


def _numbers_in(term: Term) -> list[Any]:
    """Its settings and numeric operands, and the sizes that an operand is split into, such as a number of heads."""
    operands = [
        each.attributes if each.op == "number" else each.sizes if each.op == "split" else () for each in term.operands
    ]
    leaves = map(hint, tree_leaves([term.attributes, operands]))
    return [leaf for leaf in leaves if type(leaf) in (int, float) and abs(leaf) < float("inf")]


def _sizes_like(like: Any, tensor: torch.Tensor, by_memory: bool, transposed: bool) -> dict[int, int]:
    """The tensor's sizes, by the dimensions of the problem's tensor that they probably stand for."""
    sizes = list(map(hint, tensor.shape))
    if by_memory:
        sizes, dims = [sizes[dim] for dim in memory_order(tensor.stride())], memory_order(like.stride)
        extra = len(sizes) - len(dims)  # leading dimensions are merged, or missing
        sizes = [torch.Size(sizes[: extra + 1]).numel(), *sizes[extra + 1 :]] if extra > 0 else [1] * -extra + sizes
        return dict(zip(dims, sizes, strict=False))
    if len(sizes) == len(like.shape) and not transposed:
        return dict(enumerate(sizes))
    sizes = [size for size in sizes if size != 1][:: -1 if transposed else 1]
    return dict(zip((dim for dim, size in enumerate(like.shape) if size != 1), sizes, strict=False))
