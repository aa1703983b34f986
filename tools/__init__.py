"""Generators for what the package and the docs derive from the code."""
