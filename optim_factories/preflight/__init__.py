"""Seeing a run before it starts: validate, explain, plot, and the check at submission."""
