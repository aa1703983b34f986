"""Cards, what a model needs of them, and where it fits. Nothing here does I/O."""
