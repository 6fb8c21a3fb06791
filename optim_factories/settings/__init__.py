"""Turns a config's values into frozen, checked settings. Standard library only."""
