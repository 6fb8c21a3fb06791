"""Helpers, oracles and the stand-ins for a GPU."""
