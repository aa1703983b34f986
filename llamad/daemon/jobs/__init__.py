"""Long work that a user starts: downloads and the trials of `llamad tune`."""
