"""Lazy configs, their registration with NeMo-Run, and reading them from arguments and files."""
