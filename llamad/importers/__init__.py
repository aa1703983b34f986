"""What people run today, as llamad's TOML. Nothing here runs any of its input."""
