"""Evaluations on a Ray cluster. Importing this package imports neither Ray nor torch.

Cluster (the command) -> relay (Ray's driver) -> Dispatcher -> Pool -> EvaluatorActor (on a node) -> Evaluator
"""

from evaluator.executors.ray.client import Cluster

__all__ = ["Cluster"]
