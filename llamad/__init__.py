"""Run llama.cpp models as systemd units."""

__version__ = "0.2.0"
