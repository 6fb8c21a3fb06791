"""The ways to run an update: its own passes, or a library's kernel that does the same arithmetic."""
