"""What any optimizer can gain, one per file. Importing a file registers it."""

from optim_factories.modifiers import cautious_decay  # noqa: F401
