"""Run llama.cpp models as systemd units."""

__version__ = "1.0.0"
