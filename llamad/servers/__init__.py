"""The kinds of server that a file can describe, one module each."""
