"""The process that keeps the units true to the files."""
