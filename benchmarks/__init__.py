"""Measurements behind the figures in docs/benchmarks.md. Run them from the checkout: `python -m benchmarks.NAME`."""
