"""Converts the setups that people already run into llamad's TOML. Nothing here runs any of its input."""
