"""Writes the kernels that the plan asks for."""
