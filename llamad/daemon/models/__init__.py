"""One supervisor for each model, and the work that it has done."""
