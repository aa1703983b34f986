"""What llamad knows about llama.cpp: its options, files, routes, use of memory and ways to fail."""
