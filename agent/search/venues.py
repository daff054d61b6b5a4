"""Opens the place where evaluations run."""

from agent.options import Options
from evaluator import Evaluator, Venue
from evaluator.executors.ray import Cluster


def open_venue(options: Options) -> Venue:
    return Evaluator([options.workspace]) if options.ray is None else Cluster(options.ray)
