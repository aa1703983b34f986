"""Run llama.cpp models as systemd units."""

__version__ = "1.1.0"
