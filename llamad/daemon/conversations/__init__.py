"""Saves each conversation before it is displaced, and restores it for the request that goes on with it."""
