"""Reads and rewrites Python source without running it."""
