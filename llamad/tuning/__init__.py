"""The search of `llamad tune`. Nothing here does I/O."""
