"""Opens the place where evaluations run."""

import importlib.util

from agent.options import Options
from evaluator import Evaluator, MachineError, Venue


def open_venue(options: Options) -> Venue:
    if options.ray is None:
        return Evaluator([options.workspace])
    if importlib.util.find_spec("ray") is None:
        raise MachineError("--ray needs the `ray` package. Run `pip install ray`, at the cluster's version.")
    from evaluator.cluster import Cluster

    return Cluster(options.ray)
