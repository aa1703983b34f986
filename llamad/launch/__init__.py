"""Everything that is needed to start one model: its command, its sandbox's mounts and its GPU pin."""
