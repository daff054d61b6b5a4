"""Talks to language models, and finds the candidates in their replies."""
