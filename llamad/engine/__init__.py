"""llama.cpp: its options, its files, its use of memory and its routes."""
