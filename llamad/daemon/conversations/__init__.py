"""Saves conversations when their model leaves, and restores them when it returns."""
