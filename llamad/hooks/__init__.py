"""The small programs that the units run around llama-server. Standard library only, and quick to start.

All but `prepare` run in the model's own sandbox, since its environment may name libraries that a user can write.
"""
