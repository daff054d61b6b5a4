"""The first step of matching: finds where a graph has a pattern's operators, wired in the same way.

Sizes, numbers and the order of dimensions are ignored, so this only proposes what each leaf might stand for.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from agent.graph.blocks import Pattern
from agent.graph.dataflow import Dataflow, without_views
from agent.graph.terms import COMMUTATIVE, Term

_MOST_CHOICES = 256  # at one root, so that the search stays linear in the graph
_NEAREST = 32  # how many terms around the first output are tried for each further one

Pairs = dict[Term, Term]  # from the pattern's terms to the graph's


@dataclass(frozen=True)
class Skeleton:
    pairs: Pairs
    transposed: frozenset[Term]  # the pattern's matrices that the graph holds the other way round


class SkeletonSearch:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._by_op: dict[str, list[Term]] = defaultdict(list)
        self._ranks: dict[Term, int] = {}
        for term in sorted(flow.holders, key=lambda term: term.age):
            self._ranks[term] = len(self._ranks)
            self._by_op[term.op].append(term)

    def at_each_root(self, pattern: Pattern, fits: Callable[[Term, Term], bool]) -> Iterator[Iterator[Skeleton]]:
        """`fits` says whether a leaf may stand for a term."""
        outputs = {without_views(value.term) for value in pattern.outputs if value}
        roots = sorted(outputs, key=lambda term: -term.age)
        for term in self._by_op[roots[0].op] if roots else ():
            yield self._extend(pattern, fits, Skeleton({}, frozenset()), roots, [term])

    def _extend(
        self,
        pattern: Pattern,
        fits: Callable[[Term, Term], bool],
        known: Skeleton,
        roots: list[Term],
        tried: list[Term],
    ) -> Iterator[Skeleton]:
        for term in tried:
            for skeleton in self._descend(pattern, fits, known, roots[0], term):
                if rest := [root for root in roots if root not in skeleton.pairs]:
                    near = sorted(self._by_op[rest[0].op], key=lambda t: abs(self._ranks[t] - self._ranks[term]))
                    yield from self._extend(pattern, fits, skeleton, rest, near[:_NEAREST])
                else:
                    yield skeleton

    def _descend(
        self, pattern: Pattern, fits: Callable[[Term, Term], bool], known: Skeleton, root: Term, term: Term
    ) -> Iterator[Skeleton]:
        """Depth first, with a choice at each commutative operator."""

        def agree(ours: Term, theirs: Term, pairs: Pairs) -> bool:
            if ours in pairs:
                return pairs[ours] is theirs
            if ours in pattern.leaves:
                return theirs in self._flow.holders and fits(ours, theirs)
            return ours.op == theirs.op != "leaf" and len(ours.operands) == len(theirs.operands)

        choices = [(dict(known.pairs), set(known.transposed), [(root, term)])]
        for _ in range(_MOST_CHOICES):
            if not choices:
                return
            pairs, transposed, pending = choices.pop()
            while pending:
                ours, theirs = pending.pop()
                if not agree(ours, theirs, pairs):
                    break
                if ours in pairs or ours.op == "number":  # one number of the pattern's may be two at other sizes
                    continue
                pairs[ours] = theirs
                slots = range(len(ours.operands))
                options = []
                for order in itertools.permutations(slots) if ours.op in COMMUTATIVE else [slots]:
                    below = [(without_views(ours.operands[n]), without_views(theirs.operands[order[n]])) for n in slots]
                    if all(agree(*pair, pairs) for pair in below):
                        turned = [below[n][0] for n in slots if ours.reduced[n][:1] != theirs.reduced[order[n]][:1]]
                        options.append((below, set(turned if ours.op == "matmul" else ())))
                if not options:
                    break
                choices += [(dict(pairs), transposed | turned, pending + below) for below, turned in options[1:]]
                pending += options[0][0]
                transposed |= options[0][1]
            else:
                yield Skeleton(pairs, frozenset(transposed))
