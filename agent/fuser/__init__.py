"""A small compiler from a problem to a `ModelNew` with fused kernels: import, rewrite, plan, print, tune.

`compiler.py` has the stages in order. They import torch, so `proposer.fuse` runs them in a worker.
"""
