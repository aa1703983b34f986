"""`make demo`. The tests get their real servers and model from here too."""
