"""Compiles one model's settings into its launch, with the checks that need the disk or the binary."""
