"""The mutation benchmark's cases stay in step with its kernels and with the problems."""

from benchmarks import mutation
from benchmarks.mutation_cases import CANDIDATES, HARMLESS, MISTAKES


def test_every_mistake_is_seeded_somewhere():
    seeded = {(mistake, name) for name in CANDIDATES for mistake in mutation.mutants(mutation.kernels_for(name))}
    assert {mistake for mistake, _ in seeded} == {mistake for kind in MISTAKES.values() for mistake in kind}
    assert {(mistake, name) for mistake, names, _ in HARMLESS for name in names} <= seeded
