"""A small compiler from a problem to a `ModelNew` with fused kernels: trace, rewrite, plan, emit, tune.

It imports torch, so it runs only in a worker. `job.fuse` is the way in.
"""
