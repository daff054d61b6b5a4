"""Prints a schedule as Triton, C++ and PyTorch. It takes no decisions about fusion."""
