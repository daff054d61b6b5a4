"""Judges someone else's KernelBench run, under that benchmark's protocol and ours."""
