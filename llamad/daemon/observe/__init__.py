"""What the daemon shows of itself. Nothing here starts, wakes or holds a model."""
