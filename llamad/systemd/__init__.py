"""Unit text, D-Bus and the journal."""
