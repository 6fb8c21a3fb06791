"""The learning rate as a pure function of the update count. Standard library only."""
