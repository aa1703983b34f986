"""The daemon's decisions, as functions of values and the time. Nothing here does I/O."""
