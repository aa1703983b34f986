"""Reads and compiles the config folder, and tells each model's supervisor what its file says."""
