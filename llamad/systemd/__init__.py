"""Unit text, transient units and D-Bus."""
