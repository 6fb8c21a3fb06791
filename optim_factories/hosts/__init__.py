"""Adapters to the trainers that drive an optimizer. They know nothing of each other."""
