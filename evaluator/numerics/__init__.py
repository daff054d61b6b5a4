"""Compares tensors, and decides how much error is allowed."""
