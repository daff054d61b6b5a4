"""Prints a region as an ordinary problem, the way a person would write it. The text holds no value of any tensor."""
