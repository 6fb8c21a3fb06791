"""What an optimizer and a schedule are, and turning a config's values into checked settings. Standard library only."""
