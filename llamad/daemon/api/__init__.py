"""The sockets' methods."""
