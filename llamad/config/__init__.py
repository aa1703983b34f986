"""Reading and validating the TOML files."""
