"""Decisions with no I/O: what a launch is, and what it may see and claim."""
