"""Finds the candidate in what a model wrote."""
