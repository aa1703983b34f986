"""The control socket: its interface and its client. Imports nothing else of llamad."""
